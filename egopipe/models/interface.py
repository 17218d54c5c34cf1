"""Where datasets and models meet. The trainer and `Policy` know nothing else of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn


@dataclass(frozen=True)
class Embodiment:
    """One dataset's robot or person, as the model sees it."""

    name: str
    cameras: tuple[str, ...]
    state_dim: int  # 0 without a state
    action_dim: int
    horizon: int


@dataclass(frozen=True)
class Observation:
    """A batch from one embodiment, on the model's device."""

    embodiment: str
    images: Mapping[str, Tensor]  # float32 (B, 3, H, W) in [0, 1]; a camera that no sample has is left out
    state: Tensor  # float32 (B, state_dim), normalized
    context: Mapping[str, Tensor]  # what `PolicyModel.host_context` returned


@dataclass(frozen=True)
class Example:
    """An observation, its answer, and the random draws of flow matching."""

    observation: Observation
    actions: Tensor  # float32 (B, horizon, action_dim), normalized
    action_is_pad: Tensor  # bool (B, horizon): the step lies past the episode's end
    noise: Tensor  # float32 (B, *noise_shape)
    time: Tensor  # float32 (B,); 1 is noise and 0 is data


class PolicyModel(nn.Module, ABC):
    image_size: int | None
    """The square that frames are letterboxed to before augmentation; None takes them as stored."""

    @abstractmethod
    def cameras(self, embodiment: str) -> tuple[str, ...]:
        """The embodiment's cameras that this model reads."""

    @abstractmethod
    def noise_shape(self, embodiment: str) -> tuple[int, int]: ...

    @abstractmethod
    def host_context(
        self, embodiment: str, prompts: Sequence[str], state: np.ndarray, present: Mapping[str, np.ndarray]
    ) -> dict[str, Tensor]:
        """CPU tensors, such as tokens and masks, for all that would need a host sync if done in `forward`.

        It runs on a loader thread. `state` is normalized, and `present` has a bool per sample for each
        camera in `Observation.images`.
        """

    @abstractmethod
    def forward(self, examples: Sequence[Example]) -> tuple[list[Tensor], Tensor | None]:
        """The float32 loss of each sample of each example, and any weighted loss that spans the examples.

        Every trainable parameter must get a gradient, if only a zero one, or the ranks fall out of step.
        """

    @abstractmethod
    def sample_actions(self, observation: Observation, noise: Tensor) -> Tensor:
        """Normalized float32 actions (B, horizon, action_dim)."""

    @abstractmethod
    def repeated_blocks(self) -> list[nn.Module]:
        """The modules that the trainer may compile in place, each free of graph breaks."""

    def is_adapter(self, parameter: str) -> bool:
        """Whether a parameter may start fresh on top of the weights of a model that lacks it."""
        return False

    def assets(self) -> dict[str, bytes]:
        """What the checkpoint must carry beside the weights to rebuild this model offline."""
        return {}
