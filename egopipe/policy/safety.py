"""Set up the guard, which warns of requests that are unlike the recordings, for a trained model's robot."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from egopipe.policy.guards import guard
from egopipe.policy.guards.guard import FrozenCameraDetector
from egopipe.policy.guards.ranges import Ranges, start_warnings
from egopipe.policy.observations import expected_by
from egopipe.policy.pose_ranges import PoseRanges, pose_ranges
from egopipe.policy.robot import Robot

__all__ = ["FrozenCameraDetector", "Guard"]


class Guard(guard.Guard):
    """The guard of one robot. `cameras` are those that the model reads."""

    def __init__(self, robot: Robot, cameras: Sequence[str]) -> None:
        self.recorded = recorded = robot.recorded
        if poses := pose_ranges(robot):
            state = _ranges("state", poses.state.ends.tolist(), poses.state.names, robot)
            actions = _ranges("action", poses.actions.ends.tolist(), poses.actions.names, robot)
        else:
            state = _ranges("state", recorded.get("state_range", ()), robot.state_names, robot)
            actions = _ranges("action", recorded.get("action_range", ()), robot.action_names, robot)
        super().__init__(expected_by(robot, cameras, robot.intake), state, actions, poses)

    def state_warnings(self, state: np.ndarray) -> list[str]:
        """Warn if one state is far out of range, before there are any actions."""
        return self._range_warnings(
            self.poses.of_state(state[None]) if isinstance(self.poses, PoseRanges) else state[None]
        )

    def start_warnings(self, state: np.ndarray) -> list[str]:
        """Warn of an episode's first state, as the model reads it, that is in other units or out of order."""
        return start_warnings({**self.recorded, "state_names": self.ranges["state"]["names"]}, state)


def _ranges(
    of: Literal["state", "action"], ends: Sequence[Sequence[float]], names: Sequence[str] | None, robot: Robot
) -> Ranges:
    numbered = [f"{of}[{number}]" for number in range(len(ends))]
    turning = [number for number, key in enumerate(numbered) if key in (robot.actions.wrap or {})]
    return Ranges(of=of, ends=ends, names=names or numbered, turning=turning)
