"""The `model` section of a run that trains one of LeRobot's policies."""

import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, ValidationInfo, field_validator

from egopipe.base.errors import InputError, suggest
from egopipe.config.actions import ActionSettings
from egopipe.config.base import UnknownKey
from egopipe.config.cameras import Cameras
from egopipe.config.model_contract import Capabilities, Exporter, ExportLimits, Pretrained, Window
from egopipe.config.models import ModelSettings
from egopipe.models.lerobot.presets import (
    PRESETS,
    REPLACED,
    DiffusionPreset,
    Preset,
    ResNetPreset,
    SmolVlaPreset,
)

if TYPE_CHECKING:
    from egopipe.config.runs import RunConfig
    from egopipe.models.interface import Embodiment, PolicyModel

_PACKAGES = {"act": (), "diffusion": ("diffusers",), "smolvla": ("transformers", "num2words")}
_UNSUPPORTED = {
    "pi05": "egopipe has a pi0.5 of its own, which loads LeRobot's weights. Set model.name to pi05",
    "tdmpc": "TD-MPC learns from rewards, which a store does not keep",
    "gaussian_actor": "it learns from rewards, which a store does not keep",
    "vqbet": "VQ-BeT trains in two phases, with a schedule that egopipe lacks",
}
_TORCHVISION_WEIGHTS = re.compile(r"(?:(?P<network>\w+)_Weights\.)?(?P<version>IMAGENET1K_V[12]|DEFAULT)")
_ONLY_IN_LEROBOT = ("n_action_steps", "temporal_ensemble_coeff")


class LeRobotSettings(ModelSettings):
    DOCTOR_SETTINGS: ClassVar[dict[str, Any] | None] = None  # it needs an extra, and has no fast paths

    name: Literal["lerobot"] = "lerobot"
    """The model: one of LeRobot's own policies. It needs the `lerobot` extra, and takes the defaults of
    `lerobot-train` for `train` and `normalization`."""
    policy: Literal["act", "diffusion", "smolvla"]
    """The LeRobot policy to train."""
    settings: Annotated[
        dict[str, JsonValue], BeforeValidator(lambda given: {} if given is None else given)
    ] = Field(default_factory=dict)
    """The policy's settings, named as in LeRobot's config class, such as `{dim_model: 256}`."""
    weights: str | None = None
    """A LeRobot `pretrained_model` folder, or a hub name such as lerobot/smolvla_base, to start from. Its
    config gives the network's settings."""

    @field_validator("policy", mode="before")
    @classmethod
    def _supported(cls, given: Any) -> Any:
        if not isinstance(given, str) or given in PRESETS:
            return given
        if given in _UNSUPPORTED:
            raise ValueError(f"{given} cannot be trained in this way: {_UNSUPPORTED[given]}")
        raise ValueError(
            f"egopipe runs LeRobot's {', '.join(PRESETS)}, and does not know the inputs and the loss of "
            f"{given!r}. {suggest(given, PRESETS)} egopipe.LeRobotView feeds any other in LeRobot's own loop"
        )

    @field_validator("settings")
    @classmethod
    def _known_to_the_policy(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if not (kind := PRESETS.get(info.data.get("policy", ""))):
            return given
        for key in given:
            if key in REPLACED:
                raise ValueError(f"egopipe does not take LeRobot's {key}. {REPLACED[key]}")
            if key not in kind.names():
                raise UnknownKey(key, suggest(key, kind.names()))
        preset = _preset(kind, given)
        if isinstance(preset, DiffusionPreset) and preset.chunk_length(1) < 1:
            raise ValueError("horizon counts from the oldest observation, so it cannot be below n_obs_steps")
        return given

    @classmethod
    def carried_over(cls, section: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
        kept = super().carried_over(section, change)
        before, after = (PRESETS.get(str(each.get("policy"))) for each in (section, change))
        if not (before and after and isinstance(settings := kept.get("settings"), dict)):
            return kept
        gone = before.names() - after.names()
        return kept | {"settings": {key: value for key, value in settings.items() if key not in gone}}

    @property
    def preset(self) -> Preset:
        return _preset(PRESETS[self.policy], self.settings)

    def require_lerobot(self) -> None:
        """Raise if LeRobot, or a package that this policy needs, is not installed."""
        if missing := [name for name in ("lerobot", *_PACKAGES[self.policy]) if not find_spec(name)]:
            raise InputError(
                f"{self.label} needs {missing[0]}, which is not installed. In Python 3.12 or later, install "
                "it with `pip install 'egopipe[lerobot]'`."
            )

    def build(self, embodiments: Sequence["Embodiment"], assets: Mapping[str, bytes]) -> "PolicyModel":
        self.require_lerobot()
        if self.policy == "act":
            from egopipe.models.lerobot.act import Act

            return Act(self, embodiments, assets)
        if self.policy == "diffusion":
            from egopipe.models.lerobot.diffusion import Diffusion

            return Diffusion(self, embodiments, assets)
        from egopipe.models.lerobot.smolvla import SmolVla

        return SmolVla(self, embodiments, assets)

    @property
    def label(self) -> str:
        return f"LeRobot's {PRESETS[self.policy].LABEL}"

    def window(self, horizon: int) -> Window:
        preset = self.preset
        past = preset.past_steps
        return Window(
            preset.chunk_length(horizon),
            history=tuple(range(-past, 1)) if past else None,
            past_actions=past,
            dropped_last_frames=getattr(preset, "drop_n_last_frames", 0),
        )

    @property
    def capabilities(self) -> Capabilities:
        # LeRobot's masked loss is a mean over all steps of a batch, which mixes its samples.
        if self.policy != "smolvla":
            return Capabilities(mixes_samples=True, exports_onnx=self.policy == "act")
        # SmolVLA is a flow model, so it can be guided towards the previous chunk.
        return Capabilities(mixes_samples=True, reads_prompt=True, max_delay=0, fixed_shapes=False)

    def check(self, run: "RunConfig", action_names: Mapping[str, Sequence[str]]) -> list[str]:
        normalization = run.normalization
        if getattr(self.preset, "clip_sample", False) and normalization != "minmax":
            raise InputError(
                f"Diffusion Policy clips its actions to the range from -1 to 1, which {normalization} "
                "normalization exceeds. Use minmax, or set model.settings.clip_sample to false"
            )
        return [
            f"model.settings.{key} takes effect only after `export --format lerobot`. In egopipe, the "
            "`execute` of the rollout or the client says how much of a chunk is executed."
            for key in _ONLY_IN_LEROBOT
            if self.settings.get(key) is not None
        ]

    def completed_run(self, given: dict[str, Any]) -> dict[str, Any]:
        run, train = {"normalization": self.preset.NORMALIZATION} | given, given.get("train") or {}
        return run | {"train": self.preset.train(train) | train} if isinstance(train, dict) else run

    def camera_places(self, datasets: Sequence[Cameras]) -> list[dict[str, str]]:
        return [{name: f"input {n}" for n, name in enumerate(each.names)} for each in datasets]

    def without_dropout(self) -> Self:
        if self.policy != "act":
            return self
        return self.model_copy(update={"settings": self.settings | {"dropout": 0.0}})

    def backbone_source(self) -> str | None:
        """Return the hub repository of the ResNet's ImageNet weights, or None if the run does not use
        them."""
        preset = self.preset
        if self.weights or not isinstance(preset, ResNetPreset) or not preset.pretrained_backbone_weights:
            return None
        given, network = preset.pretrained_backbone_weights, preset.vision_backbone
        if getattr(preset, "use_group_norm", False):
            raise InputError(
                "model.settings.use_group_norm replaces layers of the pretrained ResNet, which ruins it. Set "
                "pretrained_backbone_weights to null, or keep the batch norm."
            )
        found = _TORCHVISION_WEIGHTS.fullmatch(given)
        if not found or (found["network"] or network).lower() != network:
            raise InputError(
                f"model.settings.pretrained_backbone_weights is {given!r}, which names no weights of "
                f"{network}. Set it to IMAGENET1K_V1, IMAGENET1K_V2 or null."
            )
        has_one_version = network in ("resnet18", "resnet34")
        is_first = found["version"].endswith("V1") or (found["version"] == "DEFAULT" and has_one_version)
        return f"timm/{network}.{'tv' if is_first else 'tv2'}_in1k"

    def pretrained_parts(self) -> "LeRobotPretrained":
        return LeRobotPretrained(self)

    def _export_limits(self, actions: ActionSettings, per_step: bool) -> ExportLimits:
        used = {
            "Its actions are relative": actions.delta,
            f"actions.convention is {actions.convention}": actions.convention != "none",
            "Its statistics differ from step to step": per_step,
        }
        reason = f"and stock {PRESETS[self.policy].LABEL} has no step for that. Use --format lerobot-plugin."
        return [f"{what}, {reason}" for what, is_used in used.items() if is_used], []

    @property
    def exporters(self) -> Mapping[str, Exporter]:
        return {"lerobot": Exporter("egopipe.models.lerobot.export:StockExport", self._export_limits)}


def _preset(kind: type[Preset], settings: Mapping[str, Any]) -> Preset:
    return kind.model_validate({key: value for key, value in settings.items() if key in kind.model_fields})


class LeRobotPretrained(Pretrained[LeRobotSettings]):
    """Loads a LeRobot folder, the ResNet's ImageNet weights, or SmolVLA's VLM."""

    def input_files(self) -> dict[str, str]:
        model = self.settings
        values = {"weights": model.weights, "settings.vlm_model_name": model.settings.get("vlm_model_name")}
        return {key: str(value) for key, value in values.items() if value}

    def hub_names(self) -> list[str]:
        preset = self.settings.preset
        vlm = preset.vlm_model_name if isinstance(preset, SmolVlaPreset) else None
        sources = filter(None, (self.settings.weights, vlm, self.settings.backbone_source()))
        return [source for source in sources if not Path(source).expanduser().exists()]

    def download(self) -> None:
        self.settings.require_lerobot()
        from egopipe.models.lerobot.weights import download

        download(self.settings)

    def fetch_assets(self, prompts: Sequence[str]) -> dict[str, bytes]:
        self.settings.require_lerobot()
        from egopipe.models.lerobot.weights import fetch_assets

        return fetch_assets(self.settings, prompts)

    def load_weights(self, model: Any) -> None:
        from egopipe.models.lerobot.weights import load_weights

        load_weights(self.settings, model)
