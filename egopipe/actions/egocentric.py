"""EgoVerse's convention for people: future hand poses in the frame of the head's current pose.

The recorded state is the head's pose and then each hand's, and the action is each hand's. A pose is x, y, z,
qw, qx, qy, qz in the world frame. A hand's may be followed by its grasp, in the place of a robot's gripper.
"""

import numpy as np

from egopipe.actions.framed import PoseConvention
from egopipe.actions.poses import Arms, Poses
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

_HEAD = Arms(1)
_ALL_HANDS = [Arms(count, has_grippers=has_grasps) for count in (1, 2) for has_grasps in (False, True)]
_LAYOUTS = {hands.width: hands for hands in _ALL_HANDS}
_AT_THE_ORIGIN = (0, 0, 0, 1, 0, 0, 0)  # Mecka recordings mark a lost pose with this


class Egocentric(PoseConvention):
    """Express hand poses in the head's current frame."""

    _LOST = (
        "a head or hand pose that marks lost tracking (a value from 1e8, a zero quaternion, or the origin "
        "with no rotation)"
    )

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        if action_dim not in _LAYOUTS or state_dim != _HEAD.width + action_dim:
            is_robot = state_dim == action_dim and action_dim in (8, 16)
            raise InputError(
                "actions.convention is egocentric, which needs a state of head and hand poses and an action "
                "of hand poses (21 and 14 dimensions, or 14 and 7 for one hand, and one more in both for "
                f"each hand's grasp), but the recordings have {state_dim} and {action_dim}. Set it to "
                + ("camera_frame for one of EgoVerse's robots, or else to none." if is_robot else "none.")
            )
        super().__init__(settings, _LAYOUTS[action_dim])

    def _origin(self, state: np.ndarray) -> Poses:
        return _HEAD.split(state[:, None, : _HEAD.width])

    def _needs_sign_flip(self, rotation: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Mark quaternions with a negative w, so that decoded hand poses all have w >= 0."""
        return rotation[0] < 0

    def _lost(self, rows: np.ndarray) -> np.ndarray:
        if self.arms.has_grippers:
            width, hand = rows.shape[-1], len(self.arms.parts)
            grasps = range(width - self.arms.width + hand - 1, width, hand)
            rows = rows[..., [dimension for dimension in range(width) if dimension not in grasps]]
        return lost_tracking(rows)


def lost_tracking(rows: np.ndarray) -> np.ndarray:
    """Return, for each row, whether any of its poses is a marker for lost tracking."""
    poses = rows.reshape(*rows.shape[:-1], rows.shape[-1] // _HEAD.width, _HEAD.width)
    return (_HEAD.lost(poses) | (poses == _AT_THE_ORIGIN).all(axis=-1)).any(axis=-1)
