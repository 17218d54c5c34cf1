"""The `model` section of a run that trains pi0.5."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from egopipe.config.base import Count, Names, Section

PUBLISHED_WEIGHTS = "lerobot/pi05_base"
PUBLISHED_TOKENIZER = "google/paligemma-3b-pt-224"

Source = Annotated[str, Field(min_length=1)]


class CameraSlots(Section):
    base: Names = ()
    """The camera that shows the scene; a list gives one for each dataset. A dataset that has a camera named
    in any slot uses the named cameras only. Other datasets' slots are detected from their cameras' names."""
    left_wrist: Names = ()
    """The camera on the left or only wrist."""
    right_wrist: Names = ()
    """The camera on the right wrist."""


class Pi05Settings(Section):
    NEUTRAL: ClassVar[frozenset[str]] = frozenset({"activation_checkpointing"})

    name: Literal["pi05"] = "pi05"
    """The model family."""
    size: Literal["tiny", "small", "base"] = "tiny"
    """`base` is the published model. `tiny` trains on a CPU."""
    weights: Source | None = None
    """Where training starts: an openpi or LeRobot folder, a safetensors file, a hub name
    (`owner/name[@revision]`) or `random`. Unless set, `base` takes `lerobot/pi05_base`, others `random`."""
    tokenizer: Source | None = None
    """A SentencePiece file, a folder or hub name that has `tokenizer.model`, or `bytes`. Unless set, `bytes`
    with random weights and otherwise `google/paligemma-3b-pt-224`."""
    mode: Literal["full", "expert_only", "lora"] = "full"
    """What trains: everything, the action expert alone, or the vision tower and low-rank adapters."""
    lora_rank: Count = 16
    """Rank of the language model's adapters in `lora` mode. The expert's have twice this rank."""
    cameras: CameraSlots = CameraSlots()
    state_in_prompt: bool = True
    """Write the state into the prompt, which is the only way that it reaches the model."""
    mask_padded_steps: bool = False
    """Leave the steps past an episode's end out of the loss."""
    mask_padded_dims: bool = False
    """Leave the zeros that pad an action to 32 dimensions out of the loss, as LeRobot does."""
    sampling_steps: Count = 10
    """Euler steps from noise to actions, at inference."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: far less memory for about a third more work."""

    @model_validator(mode="after")
    def _rank_needs_lora(self) -> Self:
        if self.mode != "lora" and self.lora_rank != Pi05Settings.model_fields["lora_rank"].default:
            raise ValueError("lora_rank has no effect unless mode is lora")
        return self

    def weights_source(self) -> str | None:
        """The path or hub name of the starting weights, or None for random ones."""
        if self.weights is None:
            return PUBLISHED_WEIGHTS if self.size == "base" else None
        return None if self.weights == "random" else self.weights

    def tokenizer_source(self) -> str | None:
        """The path or hub name of the SentencePiece model, or None for the byte tokenizer."""
        if self.tokenizer is None:
            return PUBLISHED_TOKENIZER if self.weights_source() else None
        return None if self.tokenizer == "bytes" else self.tokenizer

    def input_files(self) -> dict[str, str]:
        """The keys whose values may be local paths, which a fingerprint replaces with their content."""
        sources = {"weights": self.weights_source(), "tokenizer": self.tokenizer_source()}
        return {key: source for key, source in sources.items() if source}

    def hub_names(self) -> list[str]:
        """What has to be downloaded before training."""
        return [source for source in self.input_files().values() if not Path(source).expanduser().exists()]
