"""Where datasets and models meet. With `ModelSettings`, this is all that egopipe knows of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
from torch import Generator, Tensor, nn

from egopipe.config.cameras import Role
from egopipe.config.model_contract import refuse_removed_hooks
from egopipe.models.token_rows import TokenRows


@dataclass(frozen=True)
class Embodiment:
    """One dataset's robot or person, as the model sees it."""

    name: str
    cameras: tuple[str, ...]
    state_dim: int  # 0 without a state
    action_dim: int
    horizon: int
    roles: Mapping[str, Role] = field(default_factory=dict)  # of each camera
    frame_sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # height and width, as stored
    normalization: str = "quantile"


@dataclass(frozen=True)
class Observation:
    """A batch from one embodiment, on the model's device.

    If the model's settings declare a history of T frames, images are (B, T, 3, H, W) and the state is
    (B, T, state_dim), oldest first. An episode's first frame stands in for any frame before it.
    """

    embodiment: str
    images: Mapping[str, Tensor]  # float32 (B, 3, H, W) in [0, 1]; a camera that no sample has is left out
    state: Tensor  # float32 (B, state_dim), normalized
    context: Mapping[str, Tensor]  # what `PolicyModel.host_context` returned


@dataclass(frozen=True)
class Example:
    """A batch of observations with their recorded actions, and the model's random draws for them.

    Any `Window.past_actions` stand before the `horizon` steps, in `actions` and `action_is_pad`.
    """

    observation: Observation
    actions: Tensor  # float32 (B, horizon, action_dim), normalized
    action_is_pad: Tensor  # bool (B, horizon): the step lies past the episode's end
    draws: Mapping[str, Tensor]  # what `PolicyModel.draw` returned, a row for each sample


@dataclass(frozen=True)
class ActionPrefix:
    """What is left of the chunk that runs while the next one is computed, encoded for the new observation."""

    actions: Tensor  # float32 (B, horizon, action_dim), normalized
    held: Tensor  # bool (B, horizon): the steps that will have run when the new chunk arrives
    weights: Tensor | None  # like `actions`: how strongly each guides. None asks for the trained form

    def widened(self, widen: Callable[[Tensor], Tensor]) -> "ActionPrefix":
        """For a network whose actions are padded with zeros."""
        return ActionPrefix(
            widen(self.actions), self.held, None if self.weights is None else widen(self.weights)
        )


Sampler = Callable[[Observation, Tensor], Tensor]


class PolicyModel(nn.Module, ABC):
    """A network that training and `Policy` can run. It reads no file.

    To be loaded from a model file, it must keep all of its tensors in its `state_dict`.
    """

    image_size: int | None = None
    """The square that frames are letterboxed to before augmentation; None takes them as stored."""

    recomputes_blocks: bool = False
    """Whether the backward pass runs the repeated blocks again."""

    max_delay: int | None = None
    """The longest delay that training simulated, which may be 0. None if there is no `continue_actions`."""

    TAKES_FAST_PATHS: ClassVar[bool] = False
    """True allows CUDA graphs and bfloat16 working weights. It promises that `forward` and `sample_actions`
    never wait for the device, and that the shapes of their inputs alone decide what they launch."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        refuse_removed_hooks(cls, {"own_rates": "lr_overrides()", "adapted": "remap_state_dict()"})

    @abstractmethod
    def cameras(self, embodiment: str) -> tuple[str, ...]:
        """The embodiment's cameras that this model reads."""

    def draw(self, embodiment: str, samples: int, generator: Generator) -> dict[str, Tensor]:
        """Draw the random numbers of a training batch on the CPU, with `samples` rows in each tensor.

        The seed and the step decide `generator`, so a sample gets the same draws on any number of devices.
        """
        return {}

    def noise_shape(self, embodiment: str) -> tuple[int, ...]:
        """The shape of the standard normal noise that `sample_actions` takes for one observation.

        The default is empty, for a model that samples nothing.
        """
        return (0,)

    def host_context(
        self, embodiment: str, prompts: Sequence[str], state: np.ndarray, present: Mapping[str, np.ndarray]
    ) -> dict[str, Tensor]:
        """Make CPU tensors, such as tokens and masks, that `forward` could only make with a host sync.

        It runs on a loader thread. `state` is that of the `Observation`, and `present` has a bool per sample
        for each camera in `Observation.images`. A sample that lacks a camera has black frames for it.
        """
        return {}

    @abstractmethod
    def forward(self, examples: Sequence[Example]) -> tuple[list[Tensor], Tensor | None]:
        """Return each example's float32 losses (B,), and any auxiliary loss, already weighted.

        There is one example for each dataset.
        Every trainable parameter must get a gradient, if only a zero one, or the ranks fall out of step.
        """

    @abstractmethod
    def sample_actions(self, observation: Observation, noise: Tensor) -> Tensor:
        """Normalized float32 actions (B, horizon, action_dim)."""

    def continue_actions(self, observation: Observation, noise: Tensor, previous: ActionPrefix) -> Tensor:
        """Like `sample_actions`, but agreeing with the previous chunk. `flow.sample` does the work."""
        raise NotImplementedError

    def repeated_blocks(self) -> list[nn.Module]:
        """The modules that the trainer may compile in place and shard, each free of graph breaks."""
        return []

    def outer_layers(self) -> list[nn.Module]:
        """The first and last layers, which keep AdamW when Muon trains the other matrices."""
        return []

    def lr_overrides(self) -> dict[str, float]:
        """The peak learning rate of each parameter, by name, that does not train at `train.lr`."""
        return {}

    def token_tables(self) -> dict[str, Tensor]:
        """The trainable tables, by name, of which a training's prompts reach only a few rows."""
        return {}

    def train_token_rows(self, prompts: Sequence[str]) -> dict[str, TokenRows]:
        """From now on, train only those rows of the `token_tables` that these prompts can reach."""
        return {}

    def prepare_for_inference(self) -> None:
        """Adjust the trained model before a `Policy` takes it. This method alone may read files."""
        return

    def store_in_bfloat16(self) -> None:
        """Before sampling under autocast, convert once the weights that it would convert in every call."""
        return

    def lean_sampler(self) -> Sampler:
        """Prepare a trained model for CUDA graphs, and return `sample_actions` or a leaner equal of it."""
        return self.sample_actions

    def is_adapter(self, parameter: str) -> bool:
        """Whether a parameter may start fresh on top of the weights of a model that lacks it."""
        return False

    def remap_state_dict(
        self, weights: Mapping[str, Tensor], assets: Mapping[str, bytes]
    ) -> dict[str, Tensor]:
        """Fit to this model the weights of the one in `init_from`, which was built with `assets`."""
        return dict(weights)

    def assets(self) -> dict[str, bytes]:
        """What the model file must carry beside the weights to rebuild this model offline."""
        return {}


class Export(Protocol):
    """A trained model on its way into another library's format."""

    def unsupported(self) -> list[str]:
        """A sentence for each thing that the format cannot represent."""

    def nonstandard(self) -> list[str]:
        """A clause for each reason why only a patched loader could read the folder."""

    def write(self, folder: Path) -> list[str]:
        """Fill the folder, and return what the user should know to load it."""
