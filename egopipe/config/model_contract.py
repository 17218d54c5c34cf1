"""The objects in which a model's settings tell egopipe what the model needs and what it can do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings

MOST_HISTORY = 256

_Settings = TypeVar("_Settings")
ExportLimits = tuple[list[str], list[str]]  # what `Export.unsupported` and `Export.nonstandard` will return


@dataclass(frozen=True)
class Window:
    """The frames and actions around the present that make one sample."""

    chunk_length: int
    """The actions that the model predicts, from the present on."""
    history: tuple[int, ...] | None = None
    """The frames that it reads, as offsets from the present: (-1, 0) is the last two. States and images then
    have a time axis. With None they have none, and show only the present."""
    past_actions: int = 0
    """The actions before the present that training puts in front of each chunk."""
    dropped_last_frames: int = 0
    """The frames at the end of each episode at which no training sample starts."""

    def __post_init__(self) -> None:
        if (frames := self.history) is None:
            return
        if not (0 < len(frames) <= MOST_HISTORY and frames[-1] == 0 and list(frames) == sorted(set(frames))):
            raise ValueError(
                f"the model's history is {frames}. It should be up to {MOST_HISTORY} frames in rising "
                "order that end in 0, the present, such as (-1, 0)"
            )


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """Facts about a model that egopipe needs before it builds one."""

    reads_prompt: bool = False
    """An observation must name its task, if the model was trained on several."""
    prompt_is_label: bool = False
    """The model tells prompts apart, but does not read their words."""
    reads_state: bool = True
    """False if the model ignores the state, so that training must not nudge it."""
    max_delay: int | None = None
    """The longest delay of real-time chunking that training simulates, which may be 0. None if the model
    has no `continue_actions`."""
    fixed_shapes: bool = True
    """False if a batch is padded to its longest sample, so that its samples affect each other's rounding."""
    mixes_samples: bool = False
    """A sample's loss depends on its batch, as with batch norm, so `train.accumulate` changes the result."""
    bfloat16_on_cpu: bool = False
    """`precision: auto` chooses bfloat16 on a CPU that supports it."""
    float16: bool = False
    """`precision: auto` chooses float16 on a GPU without bfloat16."""
    exports_onnx: bool = False
    """`torch.export` can trace `sample_actions` for any batch size, and `host_context` ignores the state."""
    datasets_with_slots: frozenset[str] = frozenset()
    """The datasets whose action dimensions the settings place by number, so that nothing may reorder them."""
    memory_advice: str = ""
    """A sentence to add to the out-of-memory error."""


@dataclass(frozen=True)
class Pretrained(Generic[_Settings]):
    """Loads what a model needs from outside the config, such as weights or a tokenizer.

    This base class loads nothing. A subclass overrides what it needs, and imports torch inside its methods.
    """

    settings: _Settings

    def input_files(self) -> dict[str, str]:
        """Return the dotted keys that name a path or a hub repository, with their values.

        A run's fingerprint covers the content of a local file, and not its path.
        """
        return {}

    def hub_names(self) -> list[str]:
        """Return the repositories that must be downloaded before training."""
        return [source for source in self.input_files().values() if not Path(source).expanduser().exists()]

    def download(self) -> None:
        """Download everything that `hub_names` lists into the Hugging Face cache."""

    def fetch_assets(self, prompts: Sequence[str]) -> dict[str, bytes]:
        """Return the `assets` for `ModelSettings.build`. `prompts` are those of the training data."""
        return {}

    def load_weights(self, model: Any) -> None:
        """Copy the pretrained weights into a newly built model."""


@dataclass(frozen=True)
class Exporter:
    """How a model is written in another library's format."""

    factory: str
    """The "module:name" of a callable that takes the trained model and its robot, and returns an `Export`."""
    limits: Callable[[ActionSettings, bool], ExportLimits] = lambda actions, per_step: ([], [])
    """Lists what the config already rules out, so that a user learns of it before training. It takes the
    dataset's action settings, and whether its statistics are kept for each step."""


def refuse_removed_hooks(subclass: type, replacements: Mapping[str, str]) -> None:
    """Raise if a class defines hooks of egopipe 0.2, which nothing would call any more."""
    moves = [f"{old} to {new}" for old, new in replacements.items() if hasattr(subclass, old)]
    if moves:
        raise InputError(
            f"{subclass.__module__}.{subclass.__name__} defines hooks that egopipe 0.3 no longer calls. "
            f"Upgrade its package, or move {', '.join(moves)}, as egopipe's CHANGELOG.md describes"
        )
