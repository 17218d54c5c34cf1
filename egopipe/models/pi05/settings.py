"""The `model` section of a run that trains pi0.5."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.base import Count, Limit, Names, Section
from egopipe.config.cameras import Cameras
from egopipe.config.model_contract import Capabilities, Exporter, ExportLimits, Pretrained
from egopipe.config.models import ModelSettings
from egopipe.models.flow_settings import FlowSettings
from egopipe.models.pi05.cameras import slots_of

if TYPE_CHECKING:
    from egopipe.models.interface import Embodiment
    from egopipe.models.pi05.model import Pi05

# openpi crops to 212 of 224 pixels a side.
AUGMENT: dict[str, Any] = {
    "brightness": 0.3,
    "contrast": 0.4,
    "saturation": 0.5,
    "crop_scale": (0.896, 0.896),
    "rotation": 5.0,
}
PUBLISHED_WEIGHTS = "lerobot/pi05_base"
PUBLISHED_TOKENIZER = "google/paligemma-3b-pt-224"

_EXPORTS = {
    "openpi": "egopipe.models.pi05.export.openpi:OpenpiExport",
    "lerobot": "egopipe.models.pi05.export.lerobot:LeRobotExport",
}
_PathOrName = Annotated[str, Field(min_length=1)]


class CameraSlots(Section):
    base: Names = ()
    """The camera that shows the scene; a list gives one for each dataset. A dataset that has a camera named
    in any slot uses the named cameras only. Other datasets' slots follow from their cameras' roles."""
    left_wrist: Names = ()
    """The camera on the left or only wrist."""
    right_wrist: Names = ()
    """The camera on the right wrist."""


class Pi05Settings(FlowSettings):
    NEUTRAL: ClassVar[frozenset[str]] = frozenset({"activation_checkpointing"})
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset(
        {"max_delay", "noise_draws", "time_alpha", "standardize_images"}
    )

    name: Literal["pi05"] = "pi05"
    """The model: pi0.5, a vision-language-action model."""
    size: Literal["micro", "tiny", "small", "base"] = "tiny"
    """`base` is the published model. `micro` and `tiny` train on a CPU."""
    weights: _PathOrName | None = None
    """The initial weights: an openpi or LeRobot folder, a safetensors file, a hub name
    (`owner/name[@revision]`) or `random`. Unless set, `base` takes `lerobot/pi05_base`, others `random`."""
    tokenizer: _PathOrName | None = None
    """A SentencePiece file, a folder or hub name that has `tokenizer.model`, or `bytes`. Unless set, `bytes`
    with random weights and otherwise `google/paligemma-3b-pt-224`."""
    mode: Literal["full", "expert_only", "lora"] = "full"
    """What trains: everything, the action expert alone, or the vision tower and low-rank adapters.
    With `lora`, `train.ema` defaults to null."""
    lora_rank: Annotated[Count, Limit(1024)] = 16
    """Rank of the language model's adapters in `lora` mode. The expert's have twice this rank."""
    cameras: CameraSlots = CameraSlots()
    state_in_prompt: bool = True
    """Write the state into the prompt, which is the only way that it reaches the model."""
    standardize_images: bool = False
    """Subtract each frame's mean colour, and scale it to a standard deviation of 1. From random weights,
    the model then learns to use its cameras far sooner. It turns `augment.rotation` off by default, and
    does not work with pretrained weights or native exports."""
    mask_padded_dims: bool = False
    """Leave out of the loss the zeros that pad an action to 32 dimensions, as LeRobot does."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: far less memory for about a third more work."""

    @model_validator(mode="after")
    def _rank_needs_lora(self) -> Self:
        if self.mode != "lora" and self.lora_rank != Pi05Settings.model_fields["lora_rank"].default:
            raise ValueError("lora_rank has no effect unless mode is lora")
        return self

    @model_validator(mode="after")
    def _standardizing_needs_random_weights(self) -> Self:
        if self.standardize_images and self.weights_source():
            raise ValueError(
                "pretrained weights expect plain frames, so standardize_images needs weights: random"
            )
        return self

    def build(self, embodiments: Sequence["Embodiment"], assets: Mapping[str, bytes]) -> "Pi05":
        from egopipe.models.pi05.model import Pi05

        return Pi05(self, embodiments, assets)

    @property
    def label(self) -> str:
        return f"{self.name} {self.size}"

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            reads_prompt=True,
            reads_state=self.state_in_prompt,
            max_delay=self.max_delay,
            fixed_shapes=not self.state_in_prompt,
            memory_advice="model.activation_checkpointing and model.mode: lora also save memory.",
        )

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        # A rotation's black corners would change a standardized frame's scale, but only in training.
        augment = AUGMENT | {"rotation": 0.0} if self.standardize_images else AUGMENT
        return {"augment": augment, "train": {"ema": None} if self.mode == "lora" else {}}

    def check_start(self, earlier: ModelSettings, path: Path) -> None:
        if isinstance(earlier, Pi05Settings) and earlier.standardize_images != self.standardize_images:
            raise InputError(
                f"{path} was trained on frames that were scaled differently. Set model.standardize_images to "
                f"{str(earlier.standardize_images).lower()}, or remove init_from."
            )

    def camera_places(self, datasets: Sequence[Cameras]) -> list[dict[str, str]]:
        def places(cameras: Cameras) -> dict[str, str]:
            try:
                return {
                    camera: f"the slot {slot}" for slot, camera in slots_of(self.cameras, "", cameras).items()
                }
            except InputError:  # building the model reports it, with the dataset's name
                return {}

        return list(map(places, datasets))

    def weights_source(self) -> str | None:
        """Return the path or hub name of the initial weights, or None for random ones."""
        if self.weights is None:
            return PUBLISHED_WEIGHTS if self.size == "base" else None
        return None if self.weights == "random" else self.weights

    def tokenizer_source(self) -> str | None:
        """Return the path or hub name of the SentencePiece model, or None for the byte tokenizer."""
        if self.tokenizer is None:
            return PUBLISHED_TOKENIZER if self.weights_source() else None
        return None if self.tokenizer == "bytes" else self.tokenizer

    def pretrained_parts(self) -> "Pi05Pretrained":
        return Pi05Pretrained(self)

    def _export_limits(self, target: str, actions: ActionSettings, per_step: bool) -> ExportLimits:
        from egopipe.models.pi05.export import limits

        return limits.unsupported_settings(target, self, actions, per_step), limits.nonstandard_settings(self)

    @property
    def exporters(self) -> Mapping[str, Exporter]:
        return {
            target: Exporter(factory, partial(self._export_limits, target))
            for target, factory in _EXPORTS.items()
        }


class Pi05Pretrained(Pretrained[Pi05Settings]):
    """Loads pi0.5's tokenizer and initial weights."""

    def input_files(self) -> dict[str, str]:
        sources = {"weights": self.settings.weights_source(), "tokenizer": self.settings.tokenizer_source()}
        return {key: source for key, source in sources.items() if source}

    def download(self) -> None:
        from egopipe.models.pi05.weights import download

        download(self.settings)

    def fetch_assets(self, prompts: Sequence[str]) -> dict[str, bytes]:
        from egopipe.models.pi05.weights import fetch_assets

        return fetch_assets(self.settings)

    def load_weights(self, model: Any) -> None:
        from egopipe.models.pi05.weights import load_weights

        load_weights(self.settings, model)
