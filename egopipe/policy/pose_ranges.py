"""The recorded ranges of a robot's poses, in the model's frame.

In the world frame they have no fixed range.
"""

from typing import NamedTuple

import numpy as np

from egopipe.actions.framed import PoseConvention
from egopipe.actions.norm_stats import Summary
from egopipe.actions.poses import POSITION
from egopipe.policy.robot import Robot


class Ranges(NamedTuple):
    """The recorded extremes of some dimensions, with their indices and names."""

    dimensions: list[int]
    names: list[str]
    ends: np.ndarray  # (dimension, 2)


class PoseRanges:
    """The ranges of positions and grippers. Rotations are left out, since they wrap or are bounded anyway."""

    def __init__(self, robot: Robot, convention: PoseConvention) -> None:
        self._convention = convention
        state_names, action_names = robot.space.names(None, tuple(robot.action_names or ()))
        self.state = _ranges(robot.stats.state, state_names)
        self.actions = _ranges(robot.stats.actions, action_names)

    def values(self, state: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Encode a recorded state (1, D) and its chunk (steps, D), and keep the dimensions with a range."""
        steps = self._convention.encode_steps(state, actions[None])
        return self.of_state(state), steps[0][:, self.actions.dimensions]

    def of_state(self, state: np.ndarray) -> np.ndarray:
        """Do that for a state alone."""
        return self._convention.encode_state(state)[:, self.state.dimensions]

    def distance(self, state: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Return the most that two states (D,) differ in any position, angle or gripper."""
        arms = self._convention.arms
        return arms.errors(state[-arms.width :], other[-arms.width :]).max(axis=0)


def pose_ranges(robot: Robot) -> PoseRanges | None:
    """Return the ranges for a robot with a pose convention, or None."""
    convention = robot.space.convention
    return PoseRanges(robot, convention) if isinstance(convention, PoseConvention) else None


def _ranges(summary: Summary | None, names: tuple[str, ...]) -> Ranges:
    if summary is None or summary.min is None or summary.max is None:  # as in openpi's files
        return Ranges([], [], np.empty((0, 2)))
    kept = [n for n, name in enumerate(names) if name.split("_")[1] in (*POSITION, "gripper")]
    low, high = np.atleast_2d(summary.min).min(axis=0), np.atleast_2d(summary.max).max(axis=0)
    return Ranges(kept, [names[n] for n in kept], np.stack([low[kept], high[kept]], axis=1))
