"""How far actions lie from the recorded ones."""

import numpy as np

from egopipe.robots import Robot

_POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
_POSE_ERRORS = ("x", "y", "z", "angle")


def has_poses(robot: Robot) -> bool:
    return robot.actions.convention == "egocentric"


def action_names(robot: Robot) -> list[str]:
    if has_poses(robot):
        return _per_hand(robot, _POSE)
    _, names = robot.space.names(None, tuple(robot.action_names or ()))
    return list(names)


def error_names(robot: Robot) -> list[str]:
    """What to call each column of `absolute_errors`."""
    return _per_hand(robot, _POSE_ERRORS) if has_poses(robot) else action_names(robot)


def absolute_errors(actions: np.ndarray, recorded: np.ndarray, poses: bool) -> np.ndarray:
    """Per joint. A pose has x, y, z and one angle in radians, since q and -q are the same rotation."""
    actions, recorded = np.broadcast_arrays(actions.astype(np.float64), recorded.astype(np.float64))
    if not poses:
        return np.abs(actions - recorded)
    leading = recorded.shape[:-1]
    ours, theirs = (each.reshape(*leading, -1, len(_POSE)) for each in (actions, recorded))
    cosine = np.abs((_unit(ours[..., 3:]) * _unit(theirs[..., 3:])).sum(axis=-1, keepdims=True))
    angle = 2 * np.arccos(np.minimum(cosine, 1))
    return np.concatenate([np.abs(ours[..., :3] - theirs[..., :3]), angle], axis=-1).reshape(*leading, -1)


def _unit(quaternions: np.ndarray) -> np.ndarray:
    return quaternions / np.maximum(np.linalg.norm(quaternions, axis=-1, keepdims=True), 1e-12)


def _per_hand(robot: Robot, parts: tuple[str, ...]) -> list[str]:
    hands = ("left", "right") if robot.action_dim > len(_POSE) else ("hand",)
    return [f"{hand}_{part}" for hand in hands for part in parts]
