"""EgoVerse's actions for people: where the hands will be, as seen from where the head is now.

The recorded state is the head's pose and then each hand's, and the action is each hand's. A pose is
x, y, z, qw, qx, qy, qz in the world.
"""

from collections.abc import Sequence

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.joints import Names
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

_POSE_WIDTH = 7
_FAR_AWAY = 1e8  # Aria recordings mark a lost pose with 1e9
_AT_THE_ORIGIN = (0, 0, 0, 1, 0, 0, 0)  # Mecka recordings mark it with this
_ROTATIONS = {
    "euler": (("yaw", "pitch", "roll"), rotations.to_euler, rotations.from_euler),
    "6d": (("r11", "r21", "r31", "r12", "r22", "r32"), rotations.to_6d, rotations.from_6d),
}


class Egocentric:
    """Within this class, poses are float64 arrays of (component, hand, sample, step)."""

    has_poses = True
    uses_pi_joints = False
    ignored_cameras: Names = ()

    def __init__(self, settings: ActionSettings, state_dim: int, action_dim: int) -> None:
        if action_dim not in (_POSE_WIDTH, 2 * _POSE_WIDTH) or state_dim != _POSE_WIDTH + action_dim:
            raise InputError(
                "actions.convention is egocentric, which needs a state of head and hand poses and an action "
                "of hand poses (21 and 14 dimensions, or 14 and 7 for one hand), but the recordings have "
                f"{state_dim} and {action_dim}. Set it to none."
            )
        self.offsets = tuple(range(0, settings.window, settings.stride))
        self._hands = action_dim // _POSE_WIDTH
        self._rotation_names, self._from_quaternion, self._to_quaternion = _ROTATIONS[settings.rotation]
        # Each step lies `_share` of the way from the window's frame `_before` to its frame `_after`.
        last_frame, last_step = len(self.offsets) - 1, max(1, settings.horizon - 1)
        self._before, remainder = np.divmod(np.arange(settings.horizon) * last_frame, last_step)
        self._after = self._before + (remainder > 0)
        self._share = remainder / last_step

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        hands = ("left", "right") if self._hands == 2 else ("hand",)
        names = tuple(f"{hand}_{part}" for hand in hands for part in ("x", "y", "z", *self._rotation_names))
        return names, names

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        position, rotation = _seen_from_head(state, state[:, None, _POSE_WIDTH:])
        return _joined(position, self._from_quaternion(rotation))[:, 0]

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        position, rotation = _seen_from_head(state, window)
        start, end = position.take(self._before, axis=-1), position.take(self._after, axis=-1)
        position = start + self._share * (end - start)
        start, end = rotation.take(self._before, axis=-1), rotation.take(self._after, axis=-1)
        return _joined(position, self._from_quaternion(rotations.slerp(start, end, self._share)))

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return is_pad[:, self._after]

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        head_position, head_rotation = _head(state)
        hands = _components(chunk, self._hands)
        rotation = rotations.compose(head_rotation, self._to_quaternion(hands[3:]))
        position = head_position + rotations.rotate(head_rotation, hands[:3])
        return _joined(position, np.where(rotation[0] < 0, -rotation, rotation))

    def usable_frames(
        self, state: np.ndarray, action: np.ndarray, history: Sequence[int]
    ) -> np.ndarray | None:
        frames = np.arange(len(action))[:, None]
        lost_state = lost_tracking(state).take(frames + history, mode="clip").any(axis=1)
        lost_action = lost_tracking(action).take(frames + self.offsets, mode="clip").any(axis=1)
        return np.asarray(~(lost_state | lost_action))


def lost_tracking(rows: np.ndarray) -> np.ndarray:
    """Whether any pose in each row bears a mark of lost tracking."""
    poses = rows.reshape(*rows.shape[:-1], rows.shape[-1] // _POSE_WIDTH, _POSE_WIDTH)
    far_away = (np.abs(poses) >= _FAR_AWAY).any(axis=-1)
    at_the_origin = (poses == _AT_THE_ORIGIN).all(axis=-1)
    no_rotation = (poses[..., 3:] == 0).all(axis=-1)
    return (far_away | at_the_origin | no_rotation).any(axis=-1)


def _head(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if lost_tracking(state).any():
        raise InputError(
            "The state holds a head or hand pose that marks lost tracking (a value from 1e8, a zero "
            "quaternion, or the origin with no rotation). Leave out such frames."
        )
    head = _components(state[:, None, :_POSE_WIDTH], count=1)
    return head[:3], rotations.unit(head[3:])


def _seen_from_head(state: np.ndarray, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    head_position, head_rotation = _head(state)
    to_head = rotations.inverse(head_rotation)
    hands = _components(poses, poses.shape[-1] // _POSE_WIDTH)
    position = rotations.rotate(to_head, hands[:3] - head_position)
    return position, rotations.compose(to_head, rotations.unit(hands[3:]))


def _components(rows: np.ndarray, count: int) -> np.ndarray:
    """Split (sample, step, `count` poses side by side)."""
    samples, steps, width = rows.shape
    poses = rows.reshape(samples, steps, count, width // count)
    return np.ascontiguousarray(poses.transpose(3, 2, 0, 1), dtype=np.float64)


def _joined(position: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """The inverse of `_components`."""
    poses = np.concatenate([position, rotation], dtype=np.float32)
    width, count, samples, steps = poses.shape
    return poses.transpose(2, 3, 1, 0).reshape(samples, steps, count * width)
