"""What the conventions for poses share: a chunk is the coming poses, as seen from one origin."""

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


class Framed(ABC):
    """The recorded state ends with the present poses, in the layout of the action."""

    has_poses = True
    uses_pi_joints = False
    ignored_cameras: Names = ()
    _LOST = "a pose that marks lost tracking (a value from 1e8, or a zero quaternion)"

    def __init__(self, settings: ActionSettings, arms: Arms) -> None:
        self.arms = arms
        self.offsets = tuple(range(0, settings.frames, settings.stride))
        rotation_names, self._from_quaternion, self._to_quaternion = _ROTATIONS[settings.rotation]
        self._pose_names = (*POSITION, *rotation_names)
        # Each step lies `_share` of the way from the window's frame `_before` to its frame `_after`.
        last_frame, last_step = len(self.offsets) - 1, max(1, settings.horizon - 1)
        self._before, remainder = np.divmod(np.arange(settings.horizon) * last_frame, last_step)
        self._after = self._before + (remainder > 0)
        self._share = remainder / last_step

    @abstractmethod
    def _origin(self, state: np.ndarray) -> Poses:
        """The pose from which each sample is seen, in the recorded frame."""

    def owners(self, action_names: Sequence[str] | None) -> Names:
        return self.arms.owners(action_names) or (("left", "right") if self.arms.count == 2 else ("hand",))

    def names(self, state_names: Names, action_names: Names) -> tuple[Names, Names]:
        parts = (*self._pose_names, *self.arms.gripper)
        names = tuple(f"{owner}_{part}" for owner in self.owners(action_names) for part in parts)
        return names, names

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        return self.encode_steps(state, state[:, None, -self.arms.width :])[:, 0]

    def encode_steps(self, state: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Encodes each of any number of steps by itself, without stretching."""
        return self._encoded(self._seen(state, steps))

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        seen = self._seen(state, window)
        return self._encoded(seen if len(self.offsets) == len(self._share) else self._stretched(seen))

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        return is_pad[:, self._after]

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        position, rotation, gripper = components(chunk, self.arms.count, self.arms.has_grippers)
        poses = Poses(position, self._to_quaternion(rotation), gripper)
        poses = poses.placed_at(self._origin(self._tracked(state)))
        is_turned_over = self._is_turned_over(poses.rotation, state)
        return self.arms.join(replace(poses, rotation=np.where(is_turned_over, -1, 1) * poses.rotation))

    def usable_frames(
        self, state: np.ndarray, action: np.ndarray, history: Sequence[int]
    ) -> np.ndarray | None:
        frames = np.arange(len(action))[:, None]
        lost_state = self._lost(state).take(frames + history, mode="clip").any(axis=1)
        lost_action = self._lost(action).take(frames + self.offsets, mode="clip").any(axis=1)
        return np.asarray(~(lost_state | lost_action))

    def _is_turned_over(self, rotation: np.ndarray, state: np.ndarray) -> np.ndarray:
        """A rotation has two spellings. A robot gets the one that goes on from its state without a jump."""
        return np.asarray((rotation * self._present(state).rotation).sum(axis=0) < 0)

    def _lost(self, rows: np.ndarray) -> np.ndarray:
        return self.arms.lost(rows)

    def _tracked(self, state: np.ndarray) -> np.ndarray:
        if self._lost(state).any():
            raise InputError(f"The state holds {self._LOST}. Leave out such frames.")
        return state

    def _present(self, state: np.ndarray) -> Poses:
        return self.arms.split(state[:, None, -self.arms.width :])

    def _seen(self, state: np.ndarray, rows: np.ndarray) -> Poses:
        return self.arms.split(rows).seen_from(self._origin(self._tracked(state)))

    def _encoded(self, poses: Poses) -> np.ndarray:
        return joined(poses.position, self._from_quaternion(poses.rotation), poses.gripper)

    def _stretched(self, poses: Poses) -> Poses:
        def ends(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return values.take(self._before, axis=-1), values.take(self._after, axis=-1)

        def between(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            return start + self._share * (end - start)

        rotation = rotations.slerp(*ends(poses.rotation), self._share)
        return Poses(between(*ends(poses.position)), rotation, between(*ends(poses.gripper)))
