"""Encode recorded states and actions for a model, and decode its actions.

An ONNX export traces `encode_state` and `decode_actions` with arrays that hold no values. So all that they
call makes new arrays with `like=`, and counts samples by `shape`, since `len` would fix their number.
"""

import math
from collections.abc import Sequence

import numpy as np

from egopipe.actions.camera_frame import CameraFrame, extrinsics_in_use
from egopipe.actions.egocentric import Egocentric
from egopipe.actions.framed import PoseConvention
from egopipe.actions.joint_poses import JointPoses, with_kinematics
from egopipe.actions.joints import AlohaJoints, Joints, Names
from egopipe.actions.naming import Vector, resolved
from egopipe.actions.poses import Arms
from egopipe.actions.relative_pose import RelativePose
from egopipe.actions.steps import HandSteps
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

CONVENTIONS: dict[str, type[Joints | Egocentric | RelativePose | CameraFrame]] = {
    "none": Joints,
    "aloha": AlohaJoints,
    "egocentric": Egocentric,
    "relative_pose": RelativePose,
    "camera_frame": CameraFrame,
}


class ActionSpace:
    """The mapping between recorded states and actions and a model's inputs and outputs.

    The sample at frame t is the state at t and a window of the actions at t + `offsets`. A window that passes
    the end of its episode repeats the last action. Arrays are float32, and `state` is always as recorded: (B,
    state_dim), which is (B, 0) for recordings without a state.

    Args:
        settings: The `actions` section of the config. `self.settings` is a copy with dimension numbers in
            place of names, and the kinematics in place of a URDF's path.
        state_dim: The width of the recorded state.
        action_dim: The width of the recorded action.
        state_names: The names of the state's dimensions, which select and pair joints.
        action_names: The same for the action.
    """

    def __init__(
        self,
        settings: ActionSettings,
        state_dim: int,
        action_dim: int,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
    ) -> None:
        if action_dim < 1:
            raise InputError(
                "The recordings have no actions. Name their column with the dataset's `action` key."
            )
        state, action = Vector(state_dim, state_names), Vector(action_dim, action_names)
        if settings.urdf:
            settings = with_kinematics(settings, state, action)
        elif settings.extrinsics:
            in_use = extrinsics_in_use(settings, state_dim, action_dim, action_names)
            settings = settings.model_copy(update={"extrinsics": in_use})
        self.settings = settings = resolved(settings, state, action)
        self.state_dim, self.action_dim = state_dim, action_dim
        self.horizon, self.ticks = settings.horizon, settings.ticks
        convention = HandSteps if settings.step_size else CONVENTIONS[settings.convention]
        self.convention = (JointPoses if settings.urdf else convention)(settings, state_dim, action_dim)
        self.offsets = self.convention.offsets
        state_names, action_names = self.names(None, None)
        self.model_state_dim, self.model_action_dim = len(state_names), len(action_names)

    @property
    def arms(self) -> Arms | None:
        """The layout of the recorded action under a pose convention, or None for joints."""
        return self.convention.arms if isinstance(self.convention, PoseConvention) else None

    @property
    def is_of_a_person(self) -> bool:
        """Whether the actions are a person's hands."""
        return isinstance(self.convention, Egocentric)

    def names(self, state_names: Names | None, action_names: Names | None) -> tuple[Names, Names]:
        """Return the names of the model's state and action dimensions, from the recorded names if any."""
        return self.convention.names(
            _or_numbered(state_names, "state", self.state_dim),
            _or_numbered(action_names, "action", self.action_dim),
        )

    def encode_state(self, state: np.ndarray) -> np.ndarray:
        """Encode (..., state_dim) as (..., model_state_dim). Each row is encoded by itself."""
        *leading, width = np.shape(state)
        rows = _float32(state).reshape(math.prod(leading), width)
        return self.convention.encode_state(rows).reshape(*leading, self.model_state_dim)

    def encode_actions(self, state: np.ndarray, window: np.ndarray) -> np.ndarray:
        """Encode a window (B, len(offsets), action_dim) as (B, horizon, model_action_dim)."""
        return self.convention.encode_actions(_float32(state), _float32(window))

    def encode_ticks(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Encode an action for each tick (B, ticks, action_dim). This undoes `decode_actions`."""
        settings = self.settings
        return self.encode_actions(state, actions[:, :: settings.stride // settings.frames_per_tick])

    def encode_path(self, state: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Encode any number of recorded hand actions (T, action_dim) as moves from one state (state_dim,)."""
        assert isinstance(self.convention, PoseConvention | HandSteps | JointPoses)
        return self.convention.encode_steps(_float32(state)[None], _float32(actions)[None])[0]

    def reached(self, state: np.ndarray) -> np.ndarray | None:
        """Return states as the actions that would hold them, if those are poses or joints with a URDF."""
        if isinstance(self.convention, JointPoses):
            return state[..., [place for _, place in sorted(self.convention.pairs.items())]]
        return state[..., -self.action_dim :] if self.arms else None

    def tracked_frames(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Return a mask of the frames of one episode in which no pose marks lost tracking."""
        if isinstance(self.convention, PoseConvention):
            return self.convention.tracked_frames(state, action)
        return np.ones(len(action), bool)

    def encode_padding(self, is_pad: np.ndarray) -> np.ndarray:
        """Convert a window's padding mask (B, len(offsets)) to the chunk's (B, horizon)."""
        return self.convention.encode_padding(is_pad)

    def decode_actions(self, state: np.ndarray, chunk: np.ndarray) -> np.ndarray:
        """Decode (B, horizon, model_action_dim) as (B, ticks, action_dim), in the recording's units."""
        return self.convention.decode_actions(_float32(state), _float32(chunk))

    def usable_frames(
        self,
        state: np.ndarray,
        action: np.ndarray,
        history: Sequence[int] | None = None,
        offsets: Sequence[int] | None = None,
    ) -> np.ndarray | None:
        """Return a mask of the frames of one episode that can start a sample, or None if all can.

        A frame is unusable if tracking was lost in its action window, or in the observation window whose
        offsets `history` gives. `offsets` replace the action window's own.
        """
        if not isinstance(self.convention, PoseConvention):
            return None
        return self.convention.usable_frames(state, action, history or (0,), offsets or self.offsets)


def _float32(values: np.ndarray) -> np.ndarray:
    is_array = hasattr(values, "__array_function__")
    return np.asarray(values, dtype=np.float32, like=values if is_array else None)


def _or_numbered(names: Names | None, kind: str, width: int) -> Names:
    return tuple(names) if names and len(names) == width else tuple(f"{kind}_{i}" for i in range(width))
