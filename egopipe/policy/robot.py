"""The description of a dataset's robot or person, and the packing of observations.

Training and serving share both.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import NormStats
from egopipe.actions.normalize import Mode, Normalizer
from egopipe.config.actions import ActionSettings
from egopipe.config.cameras import Cameras, Role
from egopipe.images import Crop, letterbox, rotated_size, to_unit_float
from egopipe.models.interface import Embodiment, Observation, PolicyModel
from egopipe.policy.input_transform import InputTransform
from egopipe.policy.recorded import RecordedRanges

Augment = Callable[[Mapping[str, Tensor], Mapping[str, Tensor]], Mapping[str, Tensor]]


@dataclass(frozen=True)
class Robot:
    """One dataset as a model was trained on it. A model file stores this beside the weights."""

    name: str  # the dataset's
    cameras: Mapping[str, tuple[int, int]]  # the height and width of the stored frames
    sometimes_absent: Sequence[str]  # the cameras that some episodes lack
    state_dim: int  # as recorded; 0 without a state
    action_dim: int
    state_names: Sequence[str] | None
    action_names: Sequence[str] | None
    fps: float
    tasks: Sequence[str]
    generated: bool
    actions: ActionSettings  # with numbers in place of joints' names
    stats: NormStats
    normalization: Mode
    roles: Mapping[str, Role] = field(default_factory=dict)  # of each camera
    history: Sequence[int] | None = None  # the observation window, as in the model's `Window.history`
    intake: InputTransform | None = None  # None if observations were stored as the robot sends them
    recorded: RecordedRanges = field(default_factory=RecordedRanges)
    hides_state: bool = False  # the model gets zeros in its place
    # Under `state` or `action`, the recorded dimension for each of the model's, where those differ.
    joint_order: Mapping[str, Sequence[int]] = field(default_factory=dict)

    def view(self, camera: str) -> tuple[int, str | None]:
        """Return the rotation in degrees and the flip that the policy applies to a camera's images."""
        degrees, flip = (self.intake or InputTransform()).get("views", {}).get(camera, (0, None))
        return degrees, flip

    def crop(self, camera: str) -> Crop | None:
        """Return the crop that the policy takes from a camera's images, once they are upright."""
        return (self.intake or InputTransform()).get("crops", {}).get(camera)

    def sent_size(self, camera: str) -> tuple[int, int]:
        """Return the height and width of a whole frame, as a robot sends it, that loses no detail."""
        height, width = crop["whole"] if (crop := self.crop(camera)) else self.cameras[camera]
        return rotated_size(height, width, self.view(camera)[0])

    def role(self, camera: str) -> Role:
        return Cameras(list(self.cameras), self.roles).role(camera)

    @property
    def rate(self) -> float:
        """The rate in Hz at which actions are played, and at which `history` is counted."""
        return self.fps / self.actions.frames_per_tick

    @property
    def history_frames(self) -> list[int] | None:
        """The observation window, in recorded frames."""
        return None if self.history is None else [self.actions.frames_per_tick * n for n in self.history]

    def present_state(self, state: np.ndarray) -> np.ndarray:
        """Return the current state (B, state_dim) of each observation window. Actions are relative to it."""
        return state if self.history is None else state[:, -1]

    def model_state(self, state: np.ndarray) -> np.ndarray:
        """Encode and normalize recorded states (..., state_dim), as the model gets them."""
        return self.normalized_state(self.space.encode_state(state))

    def normalized_state(self, encoded: np.ndarray) -> np.ndarray:
        """Do that for states that are already encoded."""
        normalized = self.normalizer.state(encoded)
        return np.zeros_like(normalized) if self.hides_state else normalized

    def recorded_actions(self, state: np.ndarray, normalized: np.ndarray) -> np.ndarray:
        """Convert the model's chunks to absolute actions in the recordings' units, from the present state."""
        return self.space.decode_actions(state, self.normalizer.unnormalize_actions(normalized))

    @cached_property
    def space(self) -> ActionSpace:
        return ActionSpace(self.actions, self.state_dim, self.action_dim)

    @cached_property
    def normalizer(self) -> Normalizer:
        return Normalizer(self.stats, self.normalization, self.space, self.joint_order)

    @property
    def embodiment(self) -> Embodiment:
        """The shapes that a model is built for."""
        space = self.space
        return Embodiment(
            self.name,
            tuple(self.cameras),
            space.model_state_dim,
            space.model_action_dim,
            space.horizon,
            self.roles,
            self.cameras,
            self.normalization,
            self.hides_state,
            self.actions.relative,
        )

    def to_dict(self) -> dict[str, Any]:
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        return plain | {"actions": self.actions.model_dump(mode="json"), "stats": self.stats.to_dict()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        parsed = {
            "actions": ActionSettings(**stored["actions"]),
            "stats": NormStats.from_dict(stored["stats"]),
        }
        return cls(**{**stored, **parsed})


@dataclass(frozen=True)
class PackedObservation:
    """A batch of observations for the copy to the device, with its frames still in uint8."""

    embodiment: str
    frames: Mapping[str, Tensor]  # (B, H, W, 3), or (B, T, H, W, 3) with an observation window
    present: Mapping[str, Tensor]  # bool (B,)
    state: Tensor
    context: Mapping[str, Tensor]

    def unpack(self, image_size: int | None, augment: Augment | None = None) -> Observation:
        """Convert the frames to the model's float images: letterboxed, and augmented if asked."""
        images = {}
        for name, frames in self.frames.items():
            flat = to_unit_float(frames.flatten(0, -4)).permute(0, 3, 1, 2)
            flat = flat if image_size is None else letterbox(flat, image_size)
            images[name] = flat.unflatten(0, frames.shape[:-3]) if frames.ndim == 5 else flat
        augmented = augment(images, self.present) if augment else images
        return Observation(self.embodiment, augmented, self.state, self.context)


def pack_observation(
    model: PolicyModel,
    robot: Robot,
    frames: Mapping[str, np.ndarray],
    present: Mapping[str, np.ndarray],
    state: np.ndarray,
    prompts: Sequence[str],
) -> PackedObservation:
    """Have the model prepare a batch's context, such as tokens, and pack it with the frames and the state.

    The frames must have their stored size, and the state must come from `Robot.model_state`.
    """
    cameras = [name for name in model.cameras(robot.name) if name in present and present[name].any()]
    context = model.host_context(robot.name, prompts, state, {name: present[name] for name in cameras})
    return PackedObservation(
        embodiment=robot.name,
        frames={name: torch.from_numpy(frames[name]) for name in cameras},
        present={name: torch.from_numpy(present[name]) for name in cameras},
        state=torch.from_numpy(state),
        context=context,
    )
