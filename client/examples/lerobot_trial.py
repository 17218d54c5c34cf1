"""Trials on a LeRobot robot, with a policy that was trained on that robot's recordings."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from egopipe_client import Client, ClientError, Unsafe

_CATCHING_UP = 1.5  # how much faster than the leader a joint may move until it has met it


class Person(Protocol):
    """Someone who watches a trial, with a hand on a leader arm."""

    leader: Any  # a LeRobot teleoperator
    has_control: bool
    success: bool | None  # once the person has judged the trial, which ends it

    def look(self) -> None:
        """Bring `has_control` and `success` up to date."""


class Clutch:
    """Makes a follower track a leader that stands elsewhere, without a jump.

    A joint moves only while the leader's does, in the same direction, and never past it. From where they
    meet, it follows exactly.
    """

    def __init__(self, goal: Sequence[float] | np.ndarray) -> None:
        self._goal = np.array(goal, np.float64)
        self._leader: np.ndarray | None = None

    def follow(self, pose: Sequence[float]) -> np.ndarray:
        leader = np.array(pose, np.float64)
        moved = leader - (leader if self._leader is None else self._leader)
        reach = _CATCHING_UP * moved
        self._goal = self._goal + np.clip(leader - self._goal, reach.clip(max=0), reach.clip(min=0))
        self._leader = leader
        return self._goal


def run_trial(
    robot: Any, client: Client, seconds: float, task: str | None = None, person: Person | None = None
) -> None:
    """Run the policy on a connected robot for `seconds`. Afterwards, call `client.end_episode(success)`."""
    about = client.metadata
    measured = robots_names(about["state_names"], about["state_dim"], robot.observation_features)
    commanded = robots_names(about["action_names"], about["action_dim"], robot.action_features)
    clutch, sent = None, None
    for _ in client.ticks(round(seconds * client.fps)):
        seen, takeover = robot.get_observation(), None
        if person:
            person.look()
            if person.success is not None:
                return
        if person and person.has_control:
            # It starts from the last goal, not from the joints, so that a gripper keeps its squeeze.
            clutch = clutch or Clutch([(sent or seen)[joint] for joint in commanded])
            pose = person.leader.get_action()
            takeover = clutch.follow([pose[joint] for joint in commanded])
        else:
            clutch = None
        observation = {
            "state": [seen[joint] for joint in measured],
            "images": {camera: seen[camera] for camera in about["image_sizes"] if camera in seen},
            "prompt": task,
        }
        try:
            action = client.step(observation, takeover)
        except Unsafe as warning:
            if person is None or person.has_control:
                raise
            print(f"{warning}\nThe policy has stopped, and you have control.")
            person.has_control = True
            continue
        goal = dict(zip(commanded, action.tolist(), strict=True))
        sent = robot.send_action(goal) or goal
        client.executed([sent[joint] for joint in commanded])  # max_relative_target may have cut it


def robots_names(recorded: Sequence[str] | None, width: int, features: Collection[str]) -> list[str]:
    """Return the robot's name for each recorded joint. `send_action` would pass over any other name."""
    names = [name if name in features else f"{name}.pos" for name in recorded or ()]
    if len(names) != width or not set(names) <= set(features):
        raise ClientError(
            f"The model's joints are {recorded or 'unnamed'}, and the robot has {list(features)}. Train on "
            "this robot's recordings, or map the joints in a loop of your own."
        )
    return names
