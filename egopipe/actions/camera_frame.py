"""EgoVerse's convention for robots: each arm's future poses in the frame of a fixed camera.

This matches how human recordings are encoded. State and action hold x, y, z, qw, qx, qy, qz and the gripper's
opening for each arm, the left one first. Each recorded pose is in the frame of its arm's base.
"""

from collections.abc import Sequence

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.framed import PoseConvention
from egopipe.actions.joints import Names
from egopipe.actions.poses import Arms, Poses
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.extrinsics import SIDES, Extrinsics, matrices_of

_LAYOUTS = {arms.width: arms for arms in (Arms(1, has_grippers=True), Arms(2, has_grippers=True))}


class CameraFrame(PoseConvention):
    """Express poses in the frame of the camera that `actions.extrinsics` places."""

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        super().__init__(settings, _arms(state_dim, action_dim))
        extrinsics = extrinsics_in_use(settings, state_dim, action_dim, None)
        self._sides = tuple(extrinsics)
        self._camera = camera_poses(extrinsics)

    def owners(self, action_names: Sequence[str] | None) -> Names:
        return self._sides

    def _origin(self, state: np.ndarray) -> Poses:
        return self._camera


def camera_poses(extrinsics: Extrinsics) -> Poses:
    """Return the camera's pose in the frame of each arm's base."""
    # (column, row, arm, 1, 1): columns 0 and 1 give the rotation, and column 3 the position.
    matrices = np.array(list(extrinsics.values())).transpose(2, 1, 0)[..., None, None]
    return Poses(matrices[3], rotations.from_6d(np.concatenate(matrices[:2])), np.empty(0))


def extrinsics_in_use(
    settings: ActionSettings, state_dim: int, action_dim: int, action_names: Sequence[str] | None
) -> Extrinsics:
    """Return the camera's pose for each recorded arm, in the recording's order."""
    arms = step_layout(settings, action_dim) if settings.step_size else _arms(state_dim, action_dim)
    given = matrices_of(settings.extrinsics)
    named = arms.owners(action_names) if arms.width == action_dim else None
    if named == SIDES[::-1]:
        raise InputError(
            "actions.convention is camera_frame, which needs the left arm first, but the recordings begin "
            "with the right one. Order them with `state` and `action`."
        )
    if named and set(named) <= set(SIDES):
        sides = named
    elif arms.count == 2:
        sides = SIDES
    else:
        sides = tuple(given)
    if len(sides) != arms.count:
        raise InputError(
            "The recordings have one arm, and its names do not say which. Give actions.extrinsics for "
            "`left` or for `right` alone."
        )
    return of_the_arms(given, sides)


def of_the_arms(given: Extrinsics, sides: Sequence[str]) -> Extrinsics:
    """Return the camera's pose for these arms, in their order."""
    if lacking := [side for side in sides if side not in given]:
        raise InputError(f"actions.extrinsics lacks `{lacking[0]}`, an arm that the recordings have. Add it.")
    return {side: given[side] for side in sides}


def step_layout(settings: ActionSettings, action_dim: int) -> Arms:
    """Return the arms of a robot with a `step_size`, or refuse its width. Their rotations may be missing."""
    width = 7 if len(settings.step_size or ()) == 2 else 4
    if action_dim not in (width, 2 * width):
        raise InputError(
            f"The recordings have {action_dim} action dimensions, and this actions.step_size needs {width} "
            "for each of one or two arms. Give [metres] for x, y, z and a gripper, or [metres, radians] if a "
            "rotation vector stands before the gripper. Choose those columns with `action`."
        )
    return Arms(action_dim // width, has_quaternions=False, has_grippers=True)


def _arms(state_dim: int, action_dim: int) -> Arms:
    """Return the layout for these widths, or refuse them."""
    if action_dim not in _LAYOUTS or state_dim != action_dim:
        raise InputError(
            "actions.convention is camera_frame, which needs x, y, z, qw, qx, qy, qz and a gripper for each "
            "arm, in the state and in the action (8 or 16 dimensions), but the recordings have "
            f"{state_dim} and {action_dim}. Choose those columns with `state` and `action`. If the actions "
            "are displacements, set actions.step_size, and if they are joints, actions.urdf. For people, "
            "set the convention to egocentric."
        )
    return _LAYOUTS[action_dim]
