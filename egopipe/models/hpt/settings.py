"""The `model` section of a run that trains HPT."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from egopipe.config.base import Count, Integer, Names, NotNegative, Section, Share

# Where a size differs from the fields' own defaults.
_SIZE_DEFAULTS: dict[str, dict[str, Any]] = {
    "tiny": {
        "encoder": "tiny",
        "image_size": 64,
        "dropout": 0.0,
        "stochastic_depth": 0.0,
        "sampling_steps": 10,
    },
    "300m": {"text_encoder": "Qwen/Qwen3-Embedding-0.6B"},
}


class HptSettings(Section):
    NEUTRAL: ClassVar[frozenset[str]] = frozenset()

    name: Literal["hpt"] = "hpt"
    """The model: a Heterogeneous Pre-trained Transformer with a flow-matching head."""
    size: Literal["tiny", "default", "300m"] = "default"
    """tiny trains on a laptop; default and 300m are EgoVerse's."""
    encoder: str = "resnet18.a1_in1k"
    """The timm model that encodes each camera. The size tiny uses `tiny`, which needs no download."""
    pretrained: bool = True
    """Start the encoders from their published weights. The encoder `tiny` has none."""
    encoder_weights: str | None = None
    """A .safetensors file to take the encoder's weights from, in place of the hub."""
    image_size: Annotated[Integer, Field(ge=32)] | None = None
    """The square that frames are letterboxed to; null takes them as stored. The size tiny uses 64."""
    text_encoder: str | None = None
    """A transformers model, by name or folder, that reads the prompt. 300m uses Qwen3-Embedding-0.6B."""
    shared_cameras: Names | None = None
    """Cameras, one per dataset, that share an encoder. null takes each one's first that is not a wrist's."""
    heads: Literal["separate", "shared"] = "separate"
    """A flow head for each dataset, or one that is as wide as the widest action."""
    action_slots: dict[str, tuple[Annotated[Integer, Field(ge=0)], ...]] = Field(default_factory=dict)
    """Per dataset, the dimension of a shared head that each action dimension takes. Default: the first."""
    ot_weight: NotNegative = 0.0
    """Weight of the optimal-transport loss that aligns the datasets' features. EgoBridge uses 0.7."""
    mask_padded_steps: bool = False
    """Leave steps past an episode's end out of the loss."""
    dropout: Share = 0.1
    """Attention dropout in the stems and the head. The size tiny uses 0."""
    stochastic_depth: Share = 0.1
    """How often the trunk's last block is skipped; earlier ones less often. The size tiny uses 0."""
    sampling_steps: Count = 50
    """Euler steps from noise to an action chunk. The size tiny uses 10."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_size(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        settings = {**_SIZE_DEFAULTS.get(str(given.get("size")), {}), **given}
        return {
            "pretrained": settings.get("encoder") != "tiny" or bool(given.get("encoder_weights")),
            **settings,
        }

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.encoder_weights and not self.pretrained:
            raise ValueError("encoder_weights has no effect with pretrained: false. Remove one of them")
        if self.encoder == "tiny" and self.pretrained and not self.encoder_weights:
            raise ValueError("the encoder tiny has no pretrained weights. Set encoder: resnet18.a1_in1k")
        if self.action_slots and self.heads != "shared":
            raise ValueError("action_slots needs heads: shared")
        return self

    def input_files(self) -> dict[str, str]:
        """The keys whose values may be local paths."""
        values = {"encoder_weights": self.encoder_weights, "text_encoder": self.text_encoder}
        return {key: value for key, value in values.items() if value}

    def hub_names(self) -> list[str]:
        """What has to be downloaded before training."""
        names = [source for source in self.input_files().values() if not Path(source).expanduser().exists()]
        return [*names, self.encoder] if self.pretrained and not self.encoder_weights else names
