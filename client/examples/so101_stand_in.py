"""A stand-in SO-101 with a cube on its table, and a scripted person, for trying takeovers without hardware.

The demonstrations only show the cube on the left, so a first policy fails where it lies on the right. See
docs/improving.md.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from lerobot_trial import run_trial

from egopipe_client import Client, ClientError
from egopipe_client.lerobot_files.layout import CAMERA, has_episodes
from egopipe_client.lerobot_files.videos import COMPACT
from egopipe_client.lerobot_files.writer import DatasetWriter, Episode

MOTORS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
JOINTS = [f"{motor}.pos" for motor in MOTORS]
TASK, FPS, SECONDS, SIDE = "pick the cube", 30, 5, 64
_OPEN, _SHUT = 40.0, 4.0
_NEAR = 7.0  # degrees, within which the gripper catches the cube
_SPEED = np.array([2, 2, 2, 2, 2, 4])  # of a person's hand, in degrees a tick
_PATIENCE = 15  # the ticks for which the person watches a policy that makes no progress
# Ranges of shoulder_pan: of the cube in demonstrations, of the cube in trials, and of the arm's start.
_LEFT, _FURTHER_RIGHT, _ANYWHERE = (-45, -10), (-20, 45), (-45, 45)


def pose_at(pan: float, lift: float, gripper: float) -> np.ndarray:
    """Return the joints that keep the gripper upright over a place on the table."""
    return np.array([pan, lift, -0.6 * lift, -0.4 * lift, 0.5 * pan, gripper])


class Arm:
    """The follower, with the methods of a LeRobot robot. Its joints lag behind their goals."""

    action_features: ClassVar = dict.fromkeys(JOINTS, float)
    observation_features: ClassVar = action_features | {"top": (SIDE, SIDE, 3)}

    def __init__(self) -> None:
        self._noise = np.random.default_rng(0)

    def set_up(self, random: np.random.Generator, pans: tuple[float, float]) -> None:
        self.cube = np.array([random.uniform(*pans), random.uniform(0, 35)])
        self.joints = self.goal = pose_at(random.uniform(*_ANYWHERE), random.uniform(-45, -35), _OPEN)

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.joints[:2] - self.cube))

    @property
    def has_cube(self) -> bool:
        return self.distance < _NEAR and self.joints[5] < 2 * _SHUT

    def get_observation(self) -> dict[str, Any]:
        frame = np.full((SIDE, SIDE, 3), 170, np.uint8)
        rows, columns = np.mgrid[-60 : 60 : SIDE * 1j, -60 : 60 : SIDE * 1j]
        pan, lift, *_, gripper = self.joints
        frame[(abs(columns - self.cube[0]) < 5) & (abs(rows - self.cube[1]) < 5)] = 210, 40, 40
        frame[(abs(abs(columns - pan) - 5 - gripper / 8) < 2) & (abs(rows - lift) < 6)] = 30, 30, 60
        frame += self._noise.integers(0, 9, frame.shape, np.uint8)  # as a sensor has
        return dict(zip(JOINTS, self.joints.tolist(), strict=True)) | {"top": frame}

    def send_action(self, action: dict[str, float]) -> dict[str, float]:
        self.goal = np.array([action[joint] for joint in JOINTS])
        self.joints = self.joints + 0.6 * (self.goal - self.joints)
        return action


class ScriptedPerson:
    """Takes over when the arm misses, shuts too early or stalls, and hands back once, above the cube."""

    def __init__(self, arm: Arm, helps: bool) -> None:
        self.leader, self.has_control, self.has_helped = self, False, False
        self.success: bool | None = None
        self._arm, self._helps, self._has_handed_back = arm, helps, False
        self._pose, self._least_left, self._stalled = arm.goal, np.inf, 0

    def look(self) -> None:
        arm = self._arm
        if arm.has_cube:
            self.success = True
        elif self.has_control and not self._helps:  # a warning has stopped the policy
            self.success = False
        elif not self.has_control:
            self._pose = arm.goal + 3  # the hand mirrors the arm only roughly
            left = arm.distance + (arm.joints[5] if arm.distance < _NEAR else _OPEN)
            self._stalled = 0 if left < self._least_left - 1 else self._stalled + 1
            self._least_left = left if self._stalled == 0 else self._least_left
            way, aim = arm.goal[:2] - arm.joints[:2], arm.cube - arm.joints[:2]
            misses = abs(way[0] * aim[1] - way[1] * aim[0]) > 2 * _NEAR * max(np.linalg.norm(way), 1)
            shuts_early = arm.distance > _NEAR and arm.goal[5] < 0.75 * _OPEN
            strays = misses or shuts_early or left > self._least_left + _NEAR
            self.has_control = self._helps and (strays or self._stalled > _PATIENCE)
        elif arm.distance < _NEAR / 2 and not self._has_handed_back:
            self.has_control, self._has_handed_back = False, True
            self._least_left, self._stalled = np.inf, 0

    def get_action(self) -> dict[str, float]:
        self._pose, self.has_helped = self._pose + next_move(self._arm), True
        return dict(zip(JOINTS, self._pose.tolist(), strict=True))


def next_move(arm: Arm) -> np.ndarray:
    """Return how a person would move the leader: straight to the cube, and then shut."""
    way = pose_at(*arm.cube, _SHUT if arm.distance < _NEAR / 2 else _OPEN) - arm.goal
    ticks = max(1, *abs(way[:5]) / _SPEED[:5])
    return np.append(way[:5] / ticks, way[5].clip(-_SPEED[5], _SPEED[5]))


def demonstrate(folder: Path, count: int) -> None:
    """Write demonstrations as `lerobot-record` would."""
    if has_episodes(folder):
        raise ClientError(f"{folder} holds episodes already. Name a new folder.")
    arm, random, episodes = Arm(), np.random.default_rng(0), []
    names = {"observation.state": JOINTS, "action": JOINTS}
    with DatasetWriter(folder, FPS, names, robot_type="so_follower", error=ClientError) as writer:
        for _ in range(count):
            arm.set_up(random, _LEFT)
            encoder, states, actions, held = writer.encoder(SIDE, SIDE, COMPACT), [], [], 0
            while held < 5:
                encoder.add(arm.get_observation()["top"])
                states.append(arm.joints)
                actions.append(arm.goal + next_move(arm) + random.normal(0, 0.2, len(JOINTS)))
                arm.send_action(dict(zip(JOINTS, actions[-1], strict=True)))
                held += arm.has_cube
            columns = {"observation.state": np.float32(states), "action": np.float32(actions)}
            episodes.append(Episode(columns, [TASK] * len(states), {CAMERA + "top": encoder.close()}))
        writer.add(episodes)


def try_policy(url: str, folder: Path, count: int, helps: bool) -> None:
    """Run trials. Those without help have the same cubes for every policy, and other ones than those with."""
    arm, random, unaided = Arm(), np.random.default_rng(1 if helps else 2), 0
    with Client(url, record=folder) as client:
        for number in range(count):
            arm.set_up(random, _FURTHER_RIGHT)
            person = ScriptedPerson(arm, helps)
            run_trial(arm, client, SECONDS, TASK, person)
            client.end_episode(bool(person.success))
            unaided += bool(person.success) and not person.has_helped
            helped = ", after a takeover" if person.has_helped else ""
            print(f"Trial {number + 1}: the cube is {'picked' if person.success else 'missed'}{helped}.")
    print(f"The policy picked {unaided} of {count} cubes unaided.")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "what",
        choices=["demonstrate", "correct", "judge"],
        help="Record demonstrations, trials with takeovers, or trials without.",
    )
    parser.add_argument("--record", type=Path, required=True, help="The folder for the episodes.")
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--url", default="ws://127.0.0.1:8000")
    options = parser.parse_args(arguments)
    if options.trials < 1:
        parser.error("--trials must be at least 1.")
    if options.what == "demonstrate":
        demonstrate(options.record.expanduser(), options.trials)
    else:
        try_policy(options.url, options.record, options.trials, helps=options.what == "correct")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except ClientError as error:
        sys.exit(str(error))
