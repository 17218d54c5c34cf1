"""Actions with one number for each joint, absolute or relative to the current state."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

Names: TypeAlias = tuple[str, ...]

# openpi's description of the ALOHA robot.
_ALOHA_WIDTH = 14
_FLIPPED_JOINTS = [1, 2, 8, 9]
_GRIPPERS = [6, 13]
_FINGER_CLOSED_M, _FINGER_TRAVEL_M = 0.01844, 0.03956
_HORN_RADIUS_M, _LINK_LENGTH_M = 0.022, 0.036
_STATE_ANGLE_CLOSED, _STATE_ANGLE_RANGE = 0.5476, 1.082
_ACTION_ANGLE_CLOSED, _ACTION_ANGLE_RANGE = -1.1689, 2.1123


class Joints:
    """Every step of a delta dimension has the state at t subtracted, not the step before it."""

    has_poses = False  # whether an action is hand poses, to which the chunk is stretched
    uses_pi_joints = False  # whether joints are converted as openpi's `adapt_to_pi` does
    ignored_cameras: Names = ()  # those that a client may send though no model reads them

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        self.offsets = tuple(range(settings.horizon))
        self._action_dim = action_dim
        self._delta = settings.delta_dimensions
        if self._delta and self._delta[-1] >= min(state_dim, action_dim):
            raise InputError(
                f"actions.delta names dimension {self._delta[-1]}, but the recordings have {state_dim} state "
                f"and {action_dim} action dimensions, counted from 0. Name only dimensions that both have, "
                "or set it to none."
            )

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        return state_names, action_names

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        return state

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        return window - self._origin(state) if self._delta else window

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return is_pad

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        return chunk + self._origin(state) if self._delta else chunk

    def usable_frames(
        self, state: np.ndarray, action: np.ndarray, history: Sequence[int]
    ) -> np.ndarray | None:
        return None

    def _origin(self, state: np.ndarray) -> np.ndarray:
        origin = np.zeros((len(state), 1, self._action_dim), np.float32)
        origin[:, 0, self._delta] = self.encode_state(state)[:, self._delta]
        return origin


class Aloha(Joints):
    """The joint signs and gripper angles that pi0 and pi0.5 were trained with. Deltas are taken after them.

    openpi converts a measured gripper and a commanded one by different formulae, and so does this.
    """

    uses_pi_joints = True
    ignored_cameras = ("cam_low",)  # openpi's ALOHA clients may send it, and openpi drops it as well

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        if (state_dim, action_dim) != (_ALOHA_WIDTH, _ALOHA_WIDTH):
            raise InputError(
                f"actions.convention is aloha, which needs {_ALOHA_WIDTH} state and {_ALOHA_WIDTH} action "
                f"dimensions, but the recordings have {state_dim} and {action_dim}. Set it to none."
            )
        super().__init__(settings, state_dim, action_dim)
        self._scale = np.ones(_ALOHA_WIDTH, np.float32)
        self._scale[_FLIPPED_JOINTS] = -1
        self._scale[_GRIPPERS] = _ACTION_ANGLE_RANGE
        self._shift = np.zeros(_ALOHA_WIDTH, np.float32)
        self._shift[_GRIPPERS] = _ACTION_ANGLE_CLOSED

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        encoded = state.copy()
        encoded[:, _FLIPPED_JOINTS] *= -1
        encoded[:, _GRIPPERS] = _measured_gripper_angle(state[:, _GRIPPERS].astype(np.float64))
        return encoded

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        return super().encode_actions(state, window * self._scale + self._shift)

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        return (super().decode_actions(state, chunk) - self._shift) / self._scale


def _measured_gripper_angle(opening: np.ndarray) -> np.ndarray:
    finger = _FINGER_CLOSED_M + _FINGER_TRAVEL_M * opening
    sine = (_HORN_RADIUS_M**2 + finger**2 - _LINK_LENGTH_M**2) / (2 * _HORN_RADIUS_M * finger)
    return (np.arcsin(np.clip(sine, -1, 1)) - _STATE_ANGLE_CLOSED) / _STATE_ANGLE_RANGE
