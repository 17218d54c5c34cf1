"""The `model` section of a run that trains HPT."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from egopipe.base.errors import InputError, suggest
from egopipe.config.base import Integer, Limit, Names, NotNegative, Share
from egopipe.config.cameras import Cameras
from egopipe.config.model_contract import Capabilities, Pretrained
from egopipe.models.flow_settings import FlowSettings, SamplingSteps

if TYPE_CHECKING:
    from egopipe.config.runs import RunConfig
    from egopipe.models.hpt.model import Hpt
    from egopipe.models.interface import Embodiment

LABELS = "labels"  # in place of a text encoder's name
AUGMENT: dict[str, Any] = {"brightness": 0.1, "contrast": 0.1, "saturation": 0.1, "hue": 0.05}
TRAIN: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "weight_decay": 1e-4, "ema": None}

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


class HptSettings(FlowSettings):
    UNHASHED_AT_DEFAULT: ClassVar[frozenset[str]] = frozenset({"max_delay", "noise_draws", "time_alpha"})
    NEUTRAL: ClassVar[frozenset[str]] = frozenset({"match_slots"})
    DOCTOR_SETTINGS: ClassVar[dict[str, Any] | None] = {"size": "tiny"}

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
    image_size: Annotated[Annotated[Integer, Field(ge=32)] | None, Limit(2048)] = None
    """Side of the square that frames are letterboxed to; null keeps their size. The size tiny uses 64."""
    text_encoder: str | None = None
    """A transformers model, by name or folder, that reads the prompt. 300m uses Qwen3-Embedding-0.6B.
    `labels` needs no download: it tells the training prompts apart, and refuses any other."""
    shared_cameras: Names | None = None
    """Cameras, one per dataset, that share an encoder. null takes each one's first scene camera."""
    heads: Literal["separate", "shared"] = "separate"
    """A flow head for each dataset, or one that is as wide as the widest action."""
    action_slots: dict[str, tuple[Annotated[Integer, Field(ge=0), Limit(4095)], ...]] = Field(
        default_factory=dict
    )
    """For each dataset, the dimensions of the shared head (below 4096) that its actions go to. The default
    is the first ones, in order."""
    match_slots: Literal["position"] | None = None
    """With `position`, actions may share a dimension of the head although their names differ."""
    ot_weight: NotNegative = 0.0
    """Weight of the optimal-transport loss that aligns the datasets' features. EgoBridge uses 0.7."""
    dropout: Share = 0.1
    """Attention dropout in the stems and the head. The size tiny uses 0."""
    stochastic_depth: Share = 0.1
    """Probability of skipping the trunk's last block; earlier blocks are skipped less often. The size tiny
    uses 0."""
    sampling_steps: SamplingSteps = 50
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
        if self.match_slots and self.heads != "shared":
            raise ValueError("match_slots needs heads: shared")
        return self

    def build(self, embodiments: Sequence["Embodiment"], assets: Mapping[str, bytes]) -> "Hpt":
        from egopipe.models.hpt.model import Hpt

        return Hpt(self, embodiments, assets)

    @property
    def label(self) -> str:
        return f"{self.name} {self.size}"

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            reads_prompt=bool(self.text_encoder),
            prompt_is_label=self.text_encoder == LABELS,
            max_delay=self.max_delay,
            float16=True,
            datasets_with_slots=frozenset(self.action_slots),
            exports_onnx=True,
        )

    @property
    def language_model(self) -> str | None:
        """The transformers model that `text_encoder` names, if it names one."""
        return None if self.text_encoder == LABELS else self.text_encoder

    def check_prompt(self, prompt: str, tasks: Sequence[str]) -> None:
        if self.text_encoder == LABELS and prompt not in tasks:
            raise InputError(
                f"With `text_encoder: {LABELS}`, HPT knows its tasks by their exact words, and {prompt!r} is "
                f"none of them. {suggest(prompt, tasks)}"
            )

    def check(self, run: "RunConfig", action_names: Mapping[str, Sequence[str]]) -> list[str]:
        if not action_names or self.heads != "shared" or self.match_slots:
            return []
        from egopipe.models.hpt.slots import check_slots

        check_slots(self.action_slots, action_names)
        return []

    def run_defaults(self) -> dict[str, dict[str, Any]]:
        return {"augment": AUGMENT, "train": TRAIN}

    def shared_among(self, cameras: Cameras) -> list[str]:
        """Return the cameras of one dataset that use the encoder which all datasets share."""
        if self.shared_cameras is not None:
            return [camera for camera in cameras.names if camera in self.shared_cameras]
        return [camera for camera in cameras.names if cameras.role(camera) == "scene"][:1]

    def camera_stems(self, datasets: Sequence[Cameras]) -> list[dict[str, int]]:
        """For each dataset, map its cameras to encoder numbers, in the order in which the trunk reads
        them.

        A dataset's own encoders come first. The shared encoder has the number 0, and comes last.
        """
        shared = list(map(self.shared_among, datasets))
        numbers = count(1 if any(shared) else 0)
        return [
            {name: next(numbers) for name in cameras.names if name not in common} | dict.fromkeys(common, 0)
            for cameras, common in zip(datasets, shared, strict=True)
        ]

    def camera_places(self, datasets: Sequence[Cameras]) -> list[dict[str, str]]:
        return [{name: f"encoder {n}" for name, n in stems.items()} for stems in self.camera_stems(datasets)]

    def without_dropout(self) -> Self:
        return self.model_copy(update={"dropout": 0.0, "stochastic_depth": 0.0})

    def pretrained_parts(self) -> "HptPretrained":
        return HptPretrained(self)


class HptPretrained(Pretrained[HptSettings]):
    """Loads the image encoders' weights, and runs the text encoder on the training prompts."""

    def input_files(self) -> dict[str, str]:
        values = {
            "encoder_weights": self.settings.encoder_weights,
            "text_encoder": self.settings.language_model,
        }
        return {key: value for key, value in values.items() if value}

    def hub_names(self) -> list[str]:
        names = super().hub_names()
        if self.settings.pretrained and not self.settings.encoder_weights:
            names.append(self.settings.encoder)
        return names

    def download(self) -> None:
        from egopipe.models.hpt.weights import download

        download(self.settings)

    def fetch_assets(self, prompts: Sequence[str]) -> dict[str, bytes]:
        from egopipe.models.prompts import encode_prompts, label_prompts

        if self.settings.text_encoder == LABELS:
            return label_prompts(prompts)
        return encode_prompts(self.settings.text_encoder, prompts)

    def load_weights(self, model: Any) -> None:
        from egopipe.models.hpt.weights import load_weights

        load_weights(self.settings, model)
