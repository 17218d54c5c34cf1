"""The base of the pose conventions, in which a chunk is future poses relative to one origin."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.joints import Names
from egopipe.actions.poses import POSITION, Arms, Poses, components, joined
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

_ROTATIONS = {
    "euler": (("yaw", "pitch", "roll"), rotations.to_euler, rotations.from_euler),
    "6d": (("r11", "r21", "r31", "r12", "r22", "r32"), rotations.to_6d, rotations.from_6d),
}


class PoseConvention(ABC):
    """Encode poses in a frame of reference that a subclass chooses with `_origin`.

    The recorded state must end with the current poses, in the layout of the action. `ActionSpace` documents
    the encoding methods.
    """

    has_poses = True
    uses_pi_joints = False
    ignored_cameras: Names = ()
    _LOST = "a pose that marks lost tracking (a value from 1e8, or a zero quaternion)"

    def __init__(self, settings: ActionSettings, arms: Arms) -> None:
        self.arms = arms
        self.offsets = tuple(range(0, settings.frames, settings.stride))
        rotation_names, self._from_quaternion, self._to_quaternion = _ROTATIONS[settings.rotation]
        self._pose_names = (*POSITION, *rotation_names)
        # A chunk may have more steps than the window has frames. Each step is interpolated at `_fraction` of
        # the way from frame `_before` to frame `_after`.
        last_frame, last_step = len(self.offsets) - 1, max(1, settings.horizon - 1)
        self._before, remainder = np.divmod(np.arange(settings.horizon) * last_frame, last_step)
        self._after = self._before + (remainder > 0)
        self._fraction = remainder / last_step

    @abstractmethod
    def _origin(self, state: np.ndarray) -> Poses:
        """Return the pose that each sample is expressed relative to, in the recorded frame."""

    def owners(self, action_names: Sequence[str] | None) -> Names:
        """Return a name for each arm or hand."""
        return self.arms.owners(action_names) or (("left", "right") if self.arms.count == 2 else ("hand",))

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        parts = (*self._pose_names, *self.arms.gripper)
        names = tuple(f"{owner}_{part}" for owner in self.owners(action_names) for part in parts)
        return names, names

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        return self.encode_steps(state, state[:, None, -self.arms.width :])[:, 0]

    def encode_steps(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Encode any number of steps one by one, without interpolation."""
        return self._encoded(self._relative_to_origin(state, steps))

    def from_origin(self, state: np.ndarray, steps: np.ndarray) -> Poses:
        """Return the poses of (sample, step, width) relative to each state's origin, tracked or not."""
        return self.arms.split(steps).relative_to(self._origin(state))

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        poses = self._relative_to_origin(state, window)
        return self._encoded(poses if len(self.offsets) == len(self._fraction) else self._interpolate(poses))

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return is_pad[:, self._after]

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        """Convert a model's chunk back to poses in the recorded frame and layout."""
        position, rotation, gripper = components(chunk, self.arms.count, self.arms.has_grippers)
        poses = Poses(position, self._to_quaternion(rotation), gripper)
        poses = poses.from_relative(self._origin(self._require_tracking(state)))
        flip = self._needs_sign_flip(poses.rotation, state)
        return self.arms.join(replace(poses, rotation=np.where(flip, -poses.rotation, poses.rotation)))

    def usable_frames(
        self, state: np.ndarray, action: np.ndarray, history: Sequence[int]
    ) -> np.ndarray | None:
        """Return a mask of the frames whose observation and action windows have no lost tracking."""
        frames = np.arange(len(action))[:, None]
        lost_state = self._lost(state).take(frames + history, mode="clip").any(axis=1)
        lost_action = self._lost(action).take(frames + self.offsets, mode="clip").any(axis=1)
        return np.asarray(~(lost_state | lost_action))

    def _needs_sign_flip(self, rotation: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Return where a quaternion's sign opposes the current one.

        Flipping it keeps commands continuous, since q and -q are one rotation.
        """
        return (rotation * self._current_poses(state).rotation).sum(axis=0) < 0

    def _lost(self, rows: np.ndarray) -> np.ndarray:
        """Return, for each row, whether it marks lost tracking."""
        return self.arms.lost(rows)

    def _require_tracking(self, state: np.ndarray) -> np.ndarray:
        if self._lost(state).any():
            raise InputError(f"The state holds {self._LOST}. Leave out such frames.")
        return state

    def _current_poses(self, state: np.ndarray) -> Poses:
        return self.arms.split(state[:, None, -self.arms.width :])

    def _relative_to_origin(self, state: np.ndarray, rows: np.ndarray) -> Poses:
        return self.from_origin(self._require_tracking(state), rows)

    def _encoded(self, poses: Poses) -> np.ndarray:
        return joined(poses.position, self._from_quaternion(poses.rotation), poses.gripper)

    def _interpolate(self, poses: Poses) -> Poses:
        """Resample the window's poses to `horizon` steps: linearly, and with slerp for rotations."""

        def ends(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return values.take(self._before, axis=-1), values.take(self._after, axis=-1)

        def between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            return start + self._fraction * (end - start)

        rotation = rotations.slerp(*ends(poses.rotation), self._fraction)
        return Poses(between(*ends(poses.position)), rotation, between(*ends(poses.gripper)))
