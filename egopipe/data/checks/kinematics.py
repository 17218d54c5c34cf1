"""Check that recorded joints and grippers fit the URDF that turns them into poses."""

import math
from collections.abc import Iterator

import numpy as np

from egopipe.actions.joint_poses import ArmPoses
from egopipe.actions.naming import Vector
from egopipe.base.text import some
from egopipe.config.actions import ActionSettings
from egopipe.config.urdf import JointUnit, Kinematics, UrdfSettings
from egopipe.data.checks.finding import Finding
from egopipe.data.checks.profile import Profile, stacked

_BEYOND = 0.1  # a calibration may overstep a limit by this fraction of the joint's range
_MOST_RADIANS = 4 * math.pi
_LEAST_GRASP = 0.1  # the fraction of its range that a gripper moves through


def likely_unit(profiles: list[Profile], kinematics: Kinematics) -> JointUnit:
    """Return radians or degrees, by the size of the recorded angles."""
    return "degrees" if _largest_angle(profiles, kinematics) > _MOST_RADIANS else "radians"


def may_be_percent(profiles: list[Profile], kinematics: Kinematics) -> bool:
    """Return whether the recorded angles could be degrees or percent alike."""
    return _MOST_RADIANS < _largest_angle(profiles, kinematics) <= 100


def _largest_angle(profiles: list[Profile], kinematics: Kinematics) -> float:
    angles = [joint.state for arm in kinematics.arms for joint in arm.joints if not joint.slides]
    return float(np.abs(_ends(profiles, "state")[:, angles]).max(initial=0))


def gripper_ends(profiles: list[Profile], kinematics: Kinematics) -> list[float]:
    """Return the least and the greatest command of the grippers, rounded."""
    ends = _ends(profiles, "action")[:, [arm.gripper.action for arm in kinematics.arms]]
    low, high = (float(f"{each:.3g}") for each in (ends.min(), ends.max()))
    return [low, high if high > low else low + 1]


def misfits(
    profiles: list[Profile], given: ActionSettings, converter: ArmPoses, action: Vector
) -> Iterator[Finding]:
    """Find a wrong unit, joints far beyond their limits, and a wrong range of the grippers."""
    kinematics, ends = Kinematics(arms=converter.arms), _ends(profiles, "action")
    unit, likely = (
        given.urdf.unit if isinstance(given.urdf, UrdfSettings) else None,
        likely_unit(profiles, kinematics),
    )
    if unit and (unit == "radians") != (likely == "radians"):
        yield Finding(
            f"The joints look like {likely}, and are taken for {unit}, so the grippers' poses are wrong. Set "
            f"`actions: {{urdf: {{unit: {likely}}}}}`.",
            kind="wrong_convention",
            subject="unit",
        )
    elif _are_steps(profiles, converter):
        yield Finding(
            "The episodes' first actions lie far from their joints. So they may be steps or velocities, "
            "where actions.urdf needs the joints to reach. Name the state's columns in `action` too.",
            kind="wrong_convention",
            subject="steps",
        )
    elif beyond := list(_beyond_their_limits(ends, converter, action)):
        yield Finding(
            f"The actions go far beyond the URDF's limits, to which the policy keeps: {some(beyond)}. The "
            "recordings probably have other zeros, signs or units. Use the URDF of the arm's calibration, or "
            "correct its limits.",
            kind="wrong_convention",
            subject="limits",
        )
    closed, opened = given.gripper_range or (0, 1)
    grasps = (ends[:, [arm.gripper.action for arm in converter.arms]] - closed) / (opened - closed)
    if np.abs(grasps - 0.5).max() > 0.5 + _BEYOND or 0 < np.ptp(grasps) < _LEAST_GRASP:
        low, high = gripper_ends(profiles, kinematics)
        yield Finding(
            f"The gripper's commands run from {low:g} to {high:g}, and {closed:g} is taken for closed and "
            f"{opened:g} for open. Set actions.gripper_range to [{low:g}, {high:g}], closed first.",
            kind="wrong_convention",
            subject="gripper range",
        )


def _are_steps(profiles: list[Profile], converter: ArmPoses) -> bool:
    """Return whether actions lie further from their joints than half of the way that those move in all."""
    joints = [joint for arm in converter.arms for joint in arm.joints]
    in_state, in_action = [each.state for each in joints], [each.action for each in joints]
    gap = (
        stacked(profiles, "action", "first")[:, in_action] - stacked(profiles, "state", "first")[:, in_state]
    )
    moved = (stacked(profiles, "state", "high") - stacked(profiles, "state", "low"))[:, in_state]
    return bool(np.median(np.linalg.norm(gap, axis=1)) > np.median(np.linalg.norm(moved, axis=1)) / 2)


def _beyond_their_limits(ends: np.ndarray, converter: ArmPoses, action: Vector) -> Iterator[str]:
    for arm in converter.arms:
        for joint, (low, high) in zip(arm.joints, converter.positions(arm, ends, "action").T, strict=True):
            lower, upper = joint.limits or (low, high)
            if max(lower - low, high - upper) > _BEYOND * (upper - lower):
                recorded = " to ".join(f"{each:.4g}" for each in ends[:, joint.action])
                limits = " to ".join(f"{(each - joint.zero) / joint.scale:.4g}" for each in (lower, upper))
                yield f"{action.in_words(joint.action)} is {recorded} (limits {limits})"


def _ends(profiles: list[Profile], what: str) -> np.ndarray:
    """Return the least and the greatest value of each dimension, as two rows."""
    return np.stack([stacked(profiles, what, "low").min(axis=0), stacked(profiles, what, "high").max(axis=0)])
