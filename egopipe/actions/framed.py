"""The base of the pose conventions, in which a chunk is future poses relative to one origin."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from egopipe.actions import rotations
from egopipe.actions.joints import Names
from egopipe.actions.poses import POSITION, Arms, Poses, Resampling, components, joined
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

ROTATIONS = {
    "euler": (("yaw", "pitch", "roll"), rotations.to_euler, rotations.from_euler),
    "6d": (("r11", "r21", "r31", "r12", "r22", "r32"), rotations.to_6d, rotations.from_6d),
}


class Gripper:
    """Converts a gripper's recorded values to an opening from 0 to 1, if `gripper_range` gives them."""

    def __init__(self, settings: ActionSettings) -> None:
        self._closed, opened = settings.gripper_range or (0.0, 1.0)
        self._travel = opened - self._closed

    def encoded(self, recorded: np.ndarray) -> np.ndarray:
        return (recorded - self._closed) / self._travel

    def decoded(self, opening: np.ndarray) -> np.ndarray:
        return opening * self._travel + self._closed


def relative_names(owners: Names, pose: Names, gripper: Names) -> tuple[Names, Names]:
    """Name the dimensions of the state and of a chunk under `relative`.

    The state has no rotation, since a hand and a gripper do not agree on which axes are their own.
    """
    state, chunk = (
        tuple(f"{owner}_{part}" for owner in owners for part in (*parts, *gripper))
        for parts in (POSITION, [f"{part}_move" for part in pose])
    )
    return state, chunk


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
        rotation_names, self._from_quaternion, self._to_quaternion = ROTATIONS[settings.rotation]
        self._pose_names = (*POSITION, *rotation_names)
        self._is_relative, self._gripper = settings.relative, Gripper(settings)
        # A chunk may have more steps than the window has frames, or fewer.
        self._to_steps = Resampling.evenly(len(self.offsets), settings.horizon)
        self._to_ticks = Resampling.evenly(settings.horizon, settings.ticks)
        self._horizon, self._ticks = settings.horizon, settings.ticks

    @abstractmethod
    def _origin(self, state: np.ndarray) -> Poses:
        """Return the pose that each sample is expressed relative to, in the recorded frame."""

    def owners(self, action_names: Sequence[str] | None) -> Names:
        """Return a name for each arm or hand."""
        return self.arms.owners(action_names) or (("left", "right") if self.arms.count == 2 else ("hand",))

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        if self._is_relative:
            return relative_names(self.owners(action_names), self._pose_names, self.arms.gripper)
        parts = (*self._pose_names, *self.arms.gripper)
        names = tuple(f"{owner}_{part}" for owner in self.owners(action_names) for part in parts)
        return names, names

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        if self._is_relative:
            present = self._present_poses(self._require_tracking(state))
            return joined(present.position, self._gripper.encoded(present.gripper))[:, 0]
        return self.encode_steps(state, state[:, None, -self.arms.width :])[:, 0]

    def encode_steps(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Encode any number of steps one by one, without interpolation."""
        return self.encoded(self._relative_to_origin(state, steps))

    def from_origin(self, state: np.ndarray, steps: np.ndarray) -> Poses:
        """Return the poses of (sample, step, width) relative to each state's origin, tracked or not."""
        return self.arms.split(steps).relative_to(self._origin(state))

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        poses = self._relative_to_origin(state, window)
        return self.encoded(poses if len(self.offsets) == self._horizon else self._to_steps.of(poses))

    def encoded(self, poses: Poses) -> np.ndarray:
        """Write poses that are in the model's frame as its rows."""
        gripper = self._gripper.encoded(poses.gripper)
        return joined(poses.position, self._from_quaternion(poses.rotation), gripper)

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return is_pad[:, self._to_steps.after]

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        """Convert a model's chunk back to a pose for each tick, in the recorded frame and layout."""
        position, rotation, gripper = components(chunk, self.arms.count, self.arms.has_grippers)
        poses = Poses(position, self._to_quaternion(rotation), self._gripper.decoded(gripper))
        if self._ticks != self._horizon:
            poses = self._to_ticks.of(poses)
        if self._is_relative:
            poses = poses.applied_to(self._present_poses(state))
        poses = poses.from_relative(self._origin(self._require_tracking(state)))
        flip = self._needs_sign_flip(poses.rotation, state)
        return self.arms.join(replace(poses, rotation=np.where(flip, -poses.rotation, poses.rotation)))

    def usable_frames(
        self, state: np.ndarray, action: np.ndarray, history: Sequence[int], offsets: Sequence[int]
    ) -> np.ndarray:
        """Return a mask of the frames whose observation and action windows have no lost tracking."""
        frames = np.arange(len(action))[:, None]
        lost_state = self._lost(state).take(frames + history, mode="clip").any(axis=1)
        lost_action = self._lost(action).take(frames + offsets, mode="clip").any(axis=1)
        return np.asarray(~(lost_state | lost_action))

    def tracked_frames(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Return a mask of the frames in which no pose marks lost tracking."""
        return ~(self._lost(state) | self._lost(action))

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

    def _present_poses(self, state: np.ndarray) -> Poses:
        """Return the current poses relative to the origin."""
        return self._current_poses(state).relative_to(self._origin(state))

    def _relative_to_origin(self, state: np.ndarray, rows: np.ndarray) -> Poses:
        poses = self.from_origin(self._require_tracking(state), rows)
        return poses.moves_from(self._present_poses(state)) if self._is_relative else poses
