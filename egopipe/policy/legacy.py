"""Read the header of a model file of any version, and upgrade it to the current form.

Version 1, which release 0.1 wrote, lacks the cameras' roles and the recorded ranges. Its settings may also
exceed the limits that a config now has. Files before release 0.3 lack keys whose defaults would now give
`compact` another network.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from egopipe.actions.joints import GRIPPERS
from egopipe.config.base import without_limits
from egopipe.config.legacy import implied_roles
from egopipe.config.runs import RunConfig
from egopipe.models.compact.settings import AS_IN_0_2
from egopipe.policy.recorded import RecordedRanges, range_of
from egopipe.policy.robot import Robot


@without_limits()
def read_header(stored: Mapping[str, Any]) -> tuple[RunConfig, list[Robot]]:
    """Return the run's settings and the robots of a loaded model file."""
    settings = RunConfig.model_validate(_upgraded_settings(stored["settings"]))
    return settings, [_upgraded_robot(robot, settings) for robot in stored["robots"]]


def _upgraded_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    if stored["model"]["name"] != "compact":
        return dict(stored)
    return {**stored, "model": AS_IN_0_2 | stored["model"], "train": {"state": "shown"} | stored["train"]}


def _upgraded_robot(stored: Mapping[str, Any], settings: RunConfig) -> Robot:
    robot = Robot.from_dict(stored)
    if stored.get("roles") is None:
        robot = replace(robot, roles=implied_roles(settings.model, list(robot.cameras)))
    if stored.get("recorded") is None:
        robot = replace(robot, recorded=ranges_from_statistics(robot))
    return robot


def ranges_from_statistics(robot: Robot) -> RecordedRanges:
    """Estimate the recorded ranges from the normalization statistics. The estimate is never too narrow."""
    space, stats = robot.space, robot.stats
    if space.convention.has_poses or any(each.min is None for each in stats.summaries.values()):
        return RecordedRanges()
    state = np.zeros((2, 0))
    if stats.state and robot.state_dim:
        state = np.array(
            [stats.state.statistics[end][..., : robot.state_dim].ravel() for end in ("min", "max")]
        )
    if space.convention.uses_pi_joints:  # flipping the signs again undoes it; a gripper opens from 0 to 1
        state[:, GRIPPERS] = 0
        state = space.encode_state(state)
        state[:, GRIPPERS] = [[0], [1]]
    ends = np.vstack([stats.actions.statistics[end][..., : robot.action_dim] for end in ("min", "max")])
    actions = space.decode_actions(state, np.stack([ends, ends])).reshape(-1, robot.action_dim)
    return RecordedRanges(state_range=range_of(state), action_range=range_of(actions))
