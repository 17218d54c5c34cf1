"""UMI's convention: each gripper's future poses in the frame of its current pose.

State and action hold x, y, z, a rotation and the gripper's opening for one or two arms. Nothing that the
model sees depends on the frame in which they were recorded.
"""

from collections.abc import Sequence

import numpy as np

from egopipe.actions.framed import PoseConvention
from egopipe.actions.joints import Names
from egopipe.actions.poses import Arms, Poses
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

_ALL_ARMS = [
    Arms(count, has_quaternions, has_grippers=True) for count in (1, 2) for has_quaternions in (False, True)
]
_LAYOUTS = {arms.width: arms for arms in _ALL_ARMS}


class RelativePose(PoseConvention):
    """Express each gripper's poses relative to its current pose."""

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        if action_dim not in _LAYOUTS or state_dim != action_dim:
            raise InputError(
                "actions.convention is relative_pose, which needs x, y, z, a rotation and a gripper for each "
                "arm, in the state and in the action (7 or 14 dimensions with rotation vectors, 8 or 16 with "
                f"quaternions), but the recordings have {state_dim} and {action_dim}. Choose those columns "
                "with `state` and `action`, or set it to none."
            )
        super().__init__(settings, _LAYOUTS[action_dim])

    def owners(self, action_names: Sequence[str] | None) -> Names:
        return self.arms.owners(action_names) or tuple(f"robot{n}" for n in range(self.arms.count))

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        """Return the names of the model's state and action dimensions."""
        owners = self.owners(action_names)
        state: list[str] = []
        action: list[str] = []
        for owner, other in zip(owners, reversed(owners), strict=True):
            state += [f"{owner}_{part}_from_{other}" for part in self._pose_names if other != owner]
            state += [f"{owner}_gripper"]
            action += [*(f"{owner}_{part}_relative" for part in self._pose_names), f"{owner}_gripper"]
        return tuple(state), tuple(action)

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        """Return each gripper's opening. With two arms, it follows that arm's pose relative to the other."""
        if self.arms.count == 1:
            return self._require_tracking(state)[:, -1:].copy()
        exchanged = np.roll(state, self.arms.width // 2, axis=1)
        return self.encode_steps(exchanged, state[:, None])[:, 0]

    def _origin(self, state: np.ndarray) -> Poses:
        return self._current_poses(state)
