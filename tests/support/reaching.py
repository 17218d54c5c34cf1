"""A small arm that reaches for a cube: a Gymnasium environment, its recordings, and a person's."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

from tests.support.arms import JAW, SMALL, SMALL_NAMES, small_palm, urdf
from tests.support.coded import write_video
from tests.support.lerobot import TASKS, edit_features, edit_table, table_file, video_file, write_lerobot
from tests.support.people import CX, CY, FX, FY, HEIGHT, WIDTH, Person, swaying, write_egodex
from tests.support.poses import somewhere

FRAMES = 30
# At (-0.05, 0, 0.5), it looks at (0.25, 0, 0.1): its axes are the columns.
CAMERA = np.array([[0, -0.8, 0.6, -0.05], [-1, 0, 0, 0], [0, -0.6, -0.8, 0.5], [0, 0, 0, 1]])
_HOME, _SPREAD = np.array([0, -20, 20, 40, 0, 90]), np.array([30, 15, 15, 10, 10, 0])


def palm(joints):
    return small_palm(np.radians(joints[:5]))


def pixel(joints):
    x, y, z, _ = np.linalg.inv(CAMERA) @ palm(joints)[:, 3]
    return np.array([FX * x / z + CX, FY * y / z + CY])


def picture(joints, goal):
    """Return a grey frame with a red spot on the palm and a green one on the cube."""
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    spots = [np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 12) for x, y in (pixel(joints), pixel(goal))]
    flicker = 8 * np.sin(9 * joints[5] + rows // 8 + columns // 8)  # or the camera would count as frozen
    return np.uint8(60 + flicker[..., None] + 180 * np.stack([*spots, 0 * rows], axis=-1))


def motion(seed, frames):
    """Return joints in degrees, and the gripper in percent, that go from near home to a cube and close."""
    random = np.random.default_rng(seed)
    start = _HOME + _SPREAD * random.uniform(-0.3, 0.3, 6)
    goal = _HOME + _SPREAD * random.uniform(-1, 1, 6) * (1, 0.3, 0.3, 0.3, 1, 0) + (0, 30, -10, 0, 0, -85)
    return start + np.sin(np.linspace(0, np.pi / 2, frames))[:, None] * (goal - start)


def write_recordings(folder, robot_episodes=5, people_episodes=6):
    """Write `pick`, a LeRobot dataset, with `so101.urdf`, and `headset` in EgoDex's layout."""
    numbers = range(0, 2 * robot_episodes, 2)  # the even ones share a task
    root = write_lerobot(folder / "pick", dict.fromkeys(numbers, FRAMES), cameras=("top",))
    joints = {"dtype": "float32", "shape": [6], "names": SMALL_NAMES}
    camera = {"dtype": "video", "shape": [HEIGHT, WIDTH, 3]}
    edit_features(root, {"observation.state": joints, "action": joints, "observation.images.top": camera})
    for number in numbers:
        path = np.float32(motion(number, FRAMES + 1))
        rows = {"observation.state": list(path[:-1]), "action": list(path[1:] + np.float32(0.01))}
        edit_table(table_file(root, number), lambda columns, rows=rows: columns.update(rows))
        write_video(video_file(root, number), [picture(each, path[-1]) for each in path[:-1]], 30)
    (folder / "so101.urdf").write_text(urdf((SMALL, JAW)))
    for number in range(people_episodes):
        write_egodex(folder / f"headset/{number}.hdf5", _Reacher(100 + number), llm_description=TASKS[0])


def write_stepping(root, metres, turns=False, unit=1):
    """Write a LeRobot dataset of the same motions, whose actions are the palm's displacements."""
    write_lerobot(root, {0: FRAMES, 2: FRAMES}, cameras=("top",))
    features = {"observation.state": 4, "action": 7 if turns else 4}
    edit_features(
        root, {key: {"dtype": "float32", "shape": [n], "names": None} for key, n in features.items()}
    )
    edit_features(root, {"observation.images.top": {"dtype": "video", "shape": [HEIGHT, WIDTH, 3]}})
    for number in (0, 2):
        path = motion(number, FRAMES + 1)
        places, grip = np.array([palm(each)[:3, 3] for each in path]), path[:, 5:] / 100
        steps = np.diff(places, axis=0) / metres
        state, action = (
            np.hstack([unit * places, grip])[:-1],
            np.hstack([steps, steps[:, : 3 * turns], grip[1:]]),
        )
        rows = {"observation.state": list(np.float32(state)), "action": list(np.float32(action))}
        edit_table(table_file(root, number), lambda columns, rows=rows: columns.update(rows))
        write_video(video_file(root, number), [picture(each, path[-1]) for each in path[:-1]], 30)
    return root


class _Reacher(Person):
    """A person whose head is where the robot's camera is, and whose right hand is half as quick again."""

    def __init__(self, seed):
        super().__init__(seed, FRAMES * 2 // 3)
        self._path, world = motion(seed, self.frames), somewhere(seed)
        self.head = np.tile(world @ CAMERA, (self.frames, 1, 1))
        self.palms["right"] = world @ np.array([palm(each) for each in self._path])
        self.palms["left"] = self.head @ swaying(seed, self.frames, (-0.2, 0, 0.5), 0.001, 0.01)
        self.gaps = 0.02 + 0.0008 * self._path[:, 5]

    def images(self):
        return [picture(each, self._path[-1]) for each in self._path]


class Reach(gymnasium.Env):
    """The arm goes at once to the joints that it is given. Success is the palm within 2 cm of the cube."""

    metadata: ClassVar = {"render_modes": [], "render_fps": 30}

    def __init__(self, render_mode=None):
        self.action_space = Box(-180, 180, (6,))
        self.observation_space = Dict(joints=self.action_space, top=Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.joints, self.goal = np.float32(motion(seed, 2))
        return self.observe(), {}

    def step(self, action):
        self.joints = np.float32(action)
        gap = np.linalg.norm(palm(self.joints)[:3, 3] - palm(self.goal)[:3, 3])
        return self.observe(), -gap, False, False, {"is_success": gap < 0.02}

    def observe(self):
        return {"joints": self.joints, "top": picture(self.joints, self.goal)}


gymnasium.register("Reach-v0", Reach, max_episode_steps=FRAMES + 10)
