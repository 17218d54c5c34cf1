"""A robot's poses as its model sees them, which is where they have a range. In the world they have none."""

from typing import NamedTuple

import numpy as np

from egopipe.actions.framed import Framed
from egopipe.actions.norm_stats import Summary
from egopipe.actions.poses import POSITION
from egopipe.policy.robot import Robot


class Ranges(NamedTuple):
    dimensions: list[int]
    names: list[str]
    ends: np.ndarray  # (dimension, 2)


class PoseRanges:
    """Covers positions and grippers. Rotations wrap, or lie within their bounds whatever is sent."""

    def __init__(self, robot: Robot, convention: Framed) -> None:
        self._convention = convention
        state_names, action_names = robot.space.names(None, tuple(robot.action_names or ()))
        self.state = _ranges(robot.stats.state, state_names)
        self.actions = _ranges(robot.stats.actions, action_names)

    def values(self, state: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Takes one recorded state (1, D) and its chunk (steps, D), and returns the covered dimensions."""
        seen, steps = (
            self._convention.encode_state(state),
            self._convention.encode_steps(state, actions[None]),
        )
        return seen[:, self.state.dimensions], steps[0][:, self.actions.dimensions]


def pose_ranges(robot: Robot) -> PoseRanges | None:
    """A person's hands drive nothing, and get no warnings."""
    convention = robot.space.convention
    if isinstance(convention, Framed) and convention.arms.has_grippers:
        return PoseRanges(robot, convention)
    return None


def _ranges(summary: Summary | None, names: tuple[str, ...]) -> Ranges:
    if summary is None or summary.min is None or summary.max is None:  # as in openpi's files
        return Ranges([], [], np.empty((0, 2)))
    kept = [n for n, name in enumerate(names) if name.split("_")[1] in (*POSITION, "gripper")]
    low, high = np.atleast_2d(summary.min).min(axis=0), np.atleast_2d(summary.max).max(axis=0)
    return Ranges(kept, [names[n] for n in kept], np.stack([low[kept], high[kept]], axis=1))
