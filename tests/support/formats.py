"""Frame-numbered recordings in the formats other than LeRobot's, written as their own recorders do."""

import io
import json
import warnings
import zipfile
from functools import partial

import h5py
import numpy as np
import zarr
from PIL import Image

from tests.support import coded
from tests.support.numbered import numbered_frames, states

ALOHA_CAMERAS = ("cam_high", "cam_left_wrist")

# Cameras space their keyframes wider than LeRobot does, and reorder frames.
write_video = partial(coded.write_video, gop=12, b_frames=2)


def jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(file, "JPEG", quality=90)
    return file.getvalue()


def padded(pieces):
    width = max(map(len, pieces)) + 7
    return np.stack([np.frombuffer(piece.ljust(width, b"\0"), np.uint8) for piece in pieces])


def write_aloha(path, episode, length, layout="raw", cameras=ALOHA_CAMERAS, mobile=False, chunk=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["observations/qpos"] = states(episode, length, 14)
        file["observations/qvel"] = -states(episode, length, 14)
        file["action"] = states(episode, length, 14) + 0.5
        if mobile:
            file["base_action"] = np.tile([0.25, -0.75], (length, 1))
        for number, name in enumerate(cameras):
            key, frames = f"observations/images/{name}", numbered_frames(number, episode, length)
            exchanged = [jpeg(frame[..., ::-1]) for frame in frames] if layout != "raw" else []
            if layout == "raw":
                file.create_dataset(key, data=frames, chunks=(min(chunk, length), *frames.shape[1:]))
            elif layout == "padded":
                file[key] = padded(exchanged)
            else:
                rows = file.create_dataset(key, (length,), h5py.vlen_dtype(np.uint8))
                for row, data in enumerate(exchanged):
                    rows[row] = np.frombuffer(data, np.uint8)
    return path


def write_robomimic(path, lengths, compression=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": "Lift", "env_kwargs": {"control_freq": 25}})
        for episode, length in enumerate(lengths):
            demo, state = data.create_group(f"demo_{episode}"), states(episode, length, 9)
            demo["obs/robot0_eef_pos"], demo["obs/robot0_eef_quat"] = state[:, :3], state[:, 3:7]
            demo["obs/robot0_gripper_qpos"], demo["obs/object"] = state[:, 7:], -state
            demo["actions"], demo["rewards"] = state + 0.5, np.zeros(length)
            demo["obs/agentview_depth"] = np.zeros((length, 8, 8, 1), np.float32)
            demo["next_obs/agentview_image"] = numbered_frames(1, episode, length)
            demo.create_dataset(
                "obs/agentview_image", data=numbered_frames(0, episode, length), compression=compression
            )
    return path


def write_maniskill(path, cameras=True):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for episode in range(2):
            group, state = file.create_group(f"traj_{episode}"), states(episode, 4, 9)
            group["obs/agent/qpos"], group["obs/agent/qvel"] = state[:, :1], state[:, 1:2]
            group["obs/extra/tcp_pose"], group["obs/extra/obj_pose"] = state[:, 2:], -state
            group["actions"], group["success"] = state[:3] + 0.5, [False, True, bool(episode)]
            if cameras:
                group["obs/sensor_data/base_camera/rgb"] = numbered_frames(0, episode, 4)
                group["obs/sensor_data/base_camera/segmentation"] = numbered_frames(1, episode, 4)
                group["obs/sensor_param/base_camera/cam2world_gl"] = np.ones((4, 4, 4))
    options = {"env_kwargs": {"sim_config": {"control_freq": 25}}}
    path.with_suffix(".json").write_text(json.dumps({"env_info": options}))
    return path


def write_egoverse(path, episode, length, numbers=None, spans=(), block=100, sharded=True, **attributes):
    """Write one EgoVerse episode. `numbers` replaces a person's three poses."""
    if numbers is None:
        poses = np.split(states(episode, length, 21).astype(np.float64), 3, axis=1)
        numbers = dict(zip(("obs_head_pose", "left.obs_ee_pose", "right.obs_ee_pose"), poses, strict=True))
    group = zarr.open_group(path, mode="w", zarr_format=3)
    group.attrs.update({"total_frames": length, "fps": 30, "task_name": "fold", **attributes})
    padding = -length % block if sharded else 0
    for key, values in numbers.items():
        values = np.pad(values, [(0, padding), (0, 0)])
        shards = values.shape if sharded else None
        group.create_array(key, data=values, chunks=(block, values.shape[1]), shards=shards)
    frames = [jpeg(frame) for frame in numbered_frames(0, episode, length)]
    write_byte_strings(group, "images.front_1", frames + frames[-1:] * padding, sharded)
    write_byte_strings(group, "annotations", [json.dumps(span).encode() for span in spans], sharded=False)
    return path


def write_byte_strings(group, key, pieces, sharded):
    with warnings.catch_warnings(action="ignore"):  # the type has no specification yet
        shards = (len(pieces),) if sharded else None
        array = group.create_array(
            key,
            shape=(len(pieces),),
            dtype="variable_length_bytes",
            chunks=(1,),
            shards=shards,
            overwrite=True,
        )
        array[:] = np.array(pieces, object)


def write_replay(
    path, lengths, chunk=7, columns=None, camera="img", pixels=lambda frames: frames, codec="auto"
):
    """Write a replay buffer. `columns` maps names to the dimensions of the coded state that they hold."""
    state = np.concatenate([states(episode, length, 7) for episode, length in enumerate(lengths)])
    arrays = (
        {"state": state, "action": state + 0.5}
        if columns is None
        else {k: state[:, d] for k, d in columns.items()}
    )
    group = zarr.open_group(path, mode="w", zarr_format=2)
    group.create_array("meta/episode_ends", data=np.cumsum(lengths))
    for key, values in arrays.items():
        group.create_array(f"data/{key}", data=values, chunks=(chunk, values.shape[1]))
    if camera:
        frames = pixels(
            np.concatenate([numbered_frames(0, episode, length) for episode, length in enumerate(lengths)])
        )
        group.create_array(
            f"data/{camera}", data=frames, chunks=(chunk, *frames.shape[1:]), compressors=codec
        )
    return path


def write_real_robot(folder, lengths, speedup=3, keyframes=5):
    """Write Diffusion Policy's real-robot layout: rows at 10 Hz, and two cameras `speedup` times as fast."""
    buffer = write_replay(folder / "replay_buffer.zarr", lengths, camera=None)
    clock = np.concatenate([1.7e9 + 100 * episode + np.arange(n) / 10 for episode, n in enumerate(lengths)])
    zarr.open_group(buffer, mode="a").create_array("data/timestamp", data=clock)
    for episode, length in enumerate(lengths):
        for camera in range(2):
            frames = numbered_frames(camera, episode, length * speedup)
            write_video(folder / f"videos/{episode}/{camera}.mp4", frames, 10 * speedup, gop=keyframes)
    return folder


def zipped(folder, archive, prefix=""):
    with zipfile.ZipFile(archive, "w") as file:
        for member in sorted(folder.rglob("*")):
            file.write(member, prefix + member.relative_to(folder).as_posix())
    return archive


def write_csv(path, episode, length, times=None):
    rows = np.hstack([states(episode, length, 3), states(episode, length, 3) + 0.5]).tolist()
    lines = [["state_0", "state_1", "state_2", "action_0", "action_1", "action_2"], *rows]
    if times is not None:
        lines = [[time, *line] for time, line in zip(["timestamp", *times], lines, strict=True)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path
