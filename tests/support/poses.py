"""Moving grippers, their recordings, and plain 4x4 matrices to check the conventions for poses against."""

import numpy as np
import zarr
from scipy.spatial.transform import Rotation

from tests.support.formats import write_egoverse, write_replay


def matrices(position, rotation):
    found = np.zeros((*np.shape(position)[:-1], 4, 4))
    found[..., :3, :3] = rotation.as_matrix().reshape(*found.shape[:-2], 3, 3)
    found[..., :3, 3], found[..., 3, 3] = position, 1
    return found


def somewhere(seed):
    random = np.random.default_rng(seed)
    return matrices(random.uniform(-2, 2, 3), Rotation.random(random_state=random))


def path(seed, frames):
    """Return the poses of a gripper that points down, so that its rotation vector keeps passing pi."""
    random, times = np.random.default_rng(seed), np.arange(frames)[:, None]
    position, turn = (size * np.sin(times / 9 + random.uniform(0, 6, 3)) for size in (0.1, 0.4))
    return matrices(
        np.add(position, [0.4, 0, 0.2]), Rotation.from_rotvec([np.pi, 0, 0]) * Rotation.from_rotvec(turn)
    )


def opening(seed, frames):
    return 0.04 + 0.04 * np.sin(np.arange(frames)[:, None] / 5 + seed)


def written(poses, form):
    """Convert (N, 4, 4) poses to rows of position and rotation, with the rotation in the given form."""
    rotation = Rotation.from_matrix(poses[:, :3, :3])
    spell = {
        "vector": rotation.as_rotvec,
        "quaternion": lambda: rotation.as_quat(canonical=True, scalar_first=True),
        "euler": lambda: rotation.as_euler("ZYX"),
        "6d": lambda: np.hstack([poses[:, :3, 0], poses[:, :3, 1]]),
    }
    return np.hstack([poses[:, :3, 3], spell[form]()])


def rows_of(paths, form):
    """Return rows with each arm's pose and gripper, side by side."""
    arms = (np.hstack([written(each, form), opening(n, len(each))]) for n, each in enumerate(paths))
    return np.hstack(list(arms)).astype(np.float32)


def poses_in(rows, arms):
    """Invert `rows_of`, and return the poses as (arm, row, 4, 4)."""
    found = []
    for arm in np.hsplit(np.float64(rows), arms):
        spelt = arm[:, 3:-1]
        is_vector = spelt.shape[1] == 3
        rotation = Rotation.from_rotvec(spelt) if is_vector else Rotation.from_quat(spelt, scalar_first=True)
        found.append(matrices(arm[:, :3], rotation))
    return np.array(found)


def write_umi(folder, lengths, arms=1, world=None):
    """Write a UMI replay buffer. `world` gives each episode's calibration tag."""
    write_replay(folder, lengths, columns={}, camera="camera0_rgb", chunk=sum(lengths))
    episodes = [
        rows_of(
            [(world(n) if world else np.eye(4)) @ path([n, arm], length) for arm in range(arms)], "vector"
        )
        for n, length in enumerate(lengths)
    ]
    group = zarr.open_group(folder, mode="a")
    for arm, rows in enumerate(np.hsplit(np.concatenate(episodes), arms)):
        parts = zip(("eef_pos", "eef_rot_axis_angle", "gripper_width"), np.hsplit(rows, [3, 6]), strict=True)
        for name, values in parts:
            group.create_array(f"data/robot{arm}_{name}", data=values)
    return folder


def write_eva(folder, episode, length, cameras, **attributes):
    """Write a robot's EgoVerse episode, whose arms move as `write_person`'s hands are seen to.

    `cameras` has the camera's pose for each side.
    """
    numbers = {}
    for side, camera in cameras.items():
        poses = written(camera @ path([episode, len(side)], length), "quaternion")
        numbers |= {f"{side}.{kind}_ee_pose": poses for kind in ("obs", "cmd")}
        numbers[f"{side}.gripper"] = opening(episode, length)
    return write_egoverse(folder, episode, length, numbers, block=length, **attributes)


def write_person(folder, episode, length, head):
    numbers = {"obs_head_pose": written(np.tile(head, (length, 1, 1)), "quaternion")}
    for side in ("left", "right"):
        numbers[f"{side}.obs_ee_pose"] = written(head @ path([episode, len(side)], length), "quaternion")
    return write_egoverse(folder, episode, length, numbers, block=length, embodiment="aria_bimanual")
