"""Joint-space actions: one number for each joint, absolute or relative to the current state."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings, Angle
from egopipe.config.dimensions import spans

Names: TypeAlias = tuple[str, ...]
Quaternion: TypeAlias = tuple[float, float, float, float]

# openpi's description of the ALOHA robot.
_ALOHA_WIDTHS = (14, 16)  # Mobile ALOHA adds its base's two velocities, which stay as they are
_FLIPPED_JOINTS = [1, 2, 8, 9]
GRIPPERS = [6, 13]
_FINGER_CLOSED_M, _FINGER_TRAVEL_M = 0.01844, 0.03956
_HORN_RADIUS_M, _LINK_LENGTH_M = 0.022, 0.036
_STATE_ANGLE_CLOSED, _STATE_ANGLE_RANGE = 0.5476, 1.082
_ACTION_ANGLE_CLOSED, _ACTION_ANGLE_RANGE = -1.1689, 2.1123


class Joints:
    """Encode joint actions.

    `ActionSpace` documents the encoding methods.

    A delta dimension has the state at t subtracted from every step of the chunk. It is not the difference
    between consecutive steps.
    """

    has_poses = False  # whether actions are poses relative to an origin
    uses_pi_joints = False  # whether joints are converted as openpi's `adapt_to_pi` does
    ignored_cameras: Names = ()  # cameras that a client may send although no model reads them

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        self.offsets = tuple(range(settings.horizon))
        self._action_dim = action_dim
        self._delta, self._origins = settings.delta_dimensions, settings.delta_origins
        for in_action, in_state in reversed(list(zip(self._delta, self._origins, strict=True))):
            if in_action >= action_dim or in_state >= state_dim:
                raise InputError(
                    f"actions.delta names dimension {in_action}, but the recordings have {state_dim} state "
                    f"and {action_dim} action dimensions, counted from 0. Name only dimensions that both "
                    "have, or set it to none."
                )
        self._angles: dict[str, dict[int, Angle]] = {"state": {}, "action": {}}
        in_quaternions: dict[str, dict[int, Quaternion]] = {"state": {}, "action": {}}
        for key, angle in (settings.wrap or {}).items():
            what, _, number = key.removesuffix("]").partition("[")
            if isinstance(angle.around, tuple):
                in_quaternions[what][int(number)] = angle.around
            else:
                self._angles[what][int(number)] = angle
        self._quaternions = {what: _quaternions(own, what) for what, own in in_quaternions.items()}

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        return state_names, action_names

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        return self._converted_state(self._rewrapped(state, "state"))

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        """Convert a window of recorded actions, and subtract the state from the delta dimensions."""
        chunk = self._converted_actions(self._rewrapped(window, "action"))
        if not self._delta:
            return chunk
        chunk = chunk - self._origin(state)
        for dimension, angle in self._angles["action"].items():
            if dimension in self._delta:
                # Unwrap step by step from the state, so that a chunk may rotate by more than half a turn.
                jumps = np.rint(np.diff(chunk[..., dimension], axis=1, prepend=0) / angle.turn)
                chunk[..., dimension] -= angle.turn * jumps.cumsum(axis=1)
        return chunk

    @property
    def subtracts_only(self) -> bool:
        """Whether encoding is just a subtraction of the two `terms`. Delta angles also need unwrapping."""
        return self._angles["action"].keys().isdisjoint(self._delta)

    def terms(self, state: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the converted actions, and for each state the offset that its chunk subtracts."""
        return self._converted_actions(self._rewrapped(action, "action")), self._origin(state)[:, 0]

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return is_pad

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        """Add the state back to the delta dimensions.

        A delta angle continues from the state as it was sent, so it never jumps by a turn.
        """
        return chunk + self._origin(state) if self._delta else chunk

    def _rewrapped(self, values: np.ndarray, what: str) -> np.ndarray:
        return _centred(with_one_sign(values, self._quaternions[what]), self._angles[what])

    def _origin(self, state: np.ndarray) -> np.ndarray:
        """Return the offset (B, 1, action_dim) to subtract: the state in delta dimensions, else zero."""
        origin = np.zeros_like(state, np.float32, shape=(state.shape[0], 1, self._action_dim))
        state = with_one_sign(state, self._quaternions["state"])
        origin[:, 0, self._delta] = self._converted_state(state)[:, self._origins]
        return origin

    def _converted_state(self, state: np.ndarray) -> np.ndarray:
        return state

    def _converted_actions(self, window: np.ndarray) -> np.ndarray:
        return window


def _centred(values: np.ndarray, angles: Mapping[int, Angle]) -> np.ndarray:
    """Wrap each angle that has an `around` value to within half a turn of it."""
    centred = values.copy() if angles else values
    for dimension, angle in angles.items():
        if isinstance(angle.around, float):
            centred[..., dimension] -= angle.turn * np.rint(
                (values[..., dimension] - angle.around) / angle.turn
            )
    return centred


def _quaternions(by_dimension: Mapping[int, Quaternion], what: str) -> dict[int, Quaternion]:
    """Group the dimensions into fours. Return each group's `around`, under its first dimension."""
    starts = sorted(by_dimension)[::4]
    if by_dimension != {start + n: by_dimension[start] for start in starts for n in range(4)}:
        raise InputError(
            f"actions.wrap takes the {what}'s dimensions {spans(by_dimension)} for quaternions. Give each "
            f'four in a row, as in "{what}[3:7]".'
        )
    return {start: by_dimension[start] for start in starts}


def with_one_sign(values: np.ndarray, quaternions: Mapping[int, Quaternion]) -> np.ndarray:
    """Negate each quaternion that points away from its `around`. The rotation stays the same."""
    signed = values.copy() if quaternions else values
    for start, around in quaternions.items():
        four = signed[..., start : start + 4]
        signed[..., start : start + 4] = np.where(four @ np.array(around)[:, None] < 0, -four, four)
    return signed


class AlohaJoints(Joints):
    """Convert to the joint signs and gripper angles that pi0 and pi0.5 were trained with.

    Deltas are taken after the conversion. As in openpi, a measured gripper and a commanded one are converted
    by different formulae.
    """

    uses_pi_joints = True
    ignored_cameras = ("cam_low",)  # openpi's ALOHA clients may send it, and openpi drops it as well

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        if state_dim not in _ALOHA_WIDTHS or action_dim not in _ALOHA_WIDTHS:
            raise InputError(
                "actions.convention is aloha, which needs 14 state and 14 action dimensions, or 16 with "
                f"Mobile ALOHA's base, but the recordings have {state_dim} and {action_dim}. Set it to none."
            )
        super().__init__(settings, state_dim, action_dim)
        closed, opened = settings.gripper_range or (0.0, 1.0)
        self._closed: float = closed
        self._travel = opened - self._closed
        self._scale = np.ones(action_dim, np.float32)
        self._scale[_FLIPPED_JOINTS] = -1
        self._scale[GRIPPERS] = _ACTION_ANGLE_RANGE / self._travel
        self._shift = np.zeros(action_dim, np.float32)
        self._shift[GRIPPERS] = _ACTION_ANGLE_CLOSED - _ACTION_ANGLE_RANGE * self._closed / self._travel

    def _converted_state(self, state: np.ndarray) -> np.ndarray:
        encoded = state.copy()
        encoded[:, _FLIPPED_JOINTS] *= -1
        opening = (state[:, GRIPPERS].astype(np.float64) - self._closed) / self._travel
        encoded[:, GRIPPERS] = _measured_gripper_angle(opening)
        return encoded

    def _converted_actions(self, window: np.ndarray) -> np.ndarray:
        return window * self._scale + self._shift

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        return (super().decode_actions(state, chunk) - self._shift) / self._scale


def _measured_gripper_angle(opening: np.ndarray) -> np.ndarray:
    """Convert a gripper's linear opening in [0, 1] to its normalized servo angle, by the law of cosines."""
    finger = _FINGER_CLOSED_M + _FINGER_TRAVEL_M * opening
    sine = (_HORN_RADIUS_M**2 + finger**2 - _LINK_LENGTH_M**2) / (2 * _HORN_RADIUS_M * finger)
    return (np.arcsin(np.clip(sine, -1, 1)) - _STATE_ANGLE_CLOSED) / _STATE_ANGLE_RANGE
