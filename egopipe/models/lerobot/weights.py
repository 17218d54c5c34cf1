"""Loads a policy's initial weights: a LeRobot folder, a ResNet's weights, or SmolVLA's VLM."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import read_json
from egopipe.base.text import counted
from egopipe.models.downloads import locate
from egopipe.models.exporting import LEROBOT_MODES
from egopipe.models.lerobot.model import IMAGES, PRETRAINED_ASSET
from egopipe.models.lerobot.presets import PRESETS, REPLACED
from egopipe.models.lerobot.settings import LeRobotSettings

_TENSORS, _CONFIG = "model.safetensors", "config.json"
_REMEDY = "Set model.weights to a LeRobot `pretrained_model` folder."
_NAMES_SHOWN = 3
# Older LeRobot versions kept the dataset's statistics among the weights, under these prefixes.
_OLD_STATISTICS = ("normalize_inputs.", "normalize_targets.", "unnormalize_outputs.")
# Diffusion Policy wraps the ResNet in a Sequential, which numbers its parts.
_NUMBERED = {"conv1": "0", "bn1": "1", "layer1": "4", "layer2": "5", "layer3": "6", "layer4": "7"}


def download(settings: LeRobotSettings) -> None:
    """Download everything that the settings name on the hub into its cache."""
    assets = fetch_assets(settings, ())
    if settings.weights:
        _weights_file(settings.weights)
    elif source := settings.backbone_source():
        _backbone_file(source)
    elif getattr(settings.preset, "load_vlm_weights", False):
        _vlm_tensors(_with_inherited(settings, assets)["vlm_model_name"])


def fetch_assets(settings: LeRobotSettings, prompts: Sequence[str]) -> dict[str, bytes]:
    """Read the pretrained policy's config, and for SmolVLA the VLM's config and tokenizer."""
    assets = {}
    if settings.weights:
        assets[PRETRAINED_ASSET] = json.dumps(_pretrained(settings, settings.weights)).encode()
    if settings.policy == "smolvla":
        assets |= _vlm_files(_with_inherited(settings, assets), prompts)
    return assets


def load_weights(settings: LeRobotSettings, model: Any) -> None:
    """Load the whole policy if `weights` is set, and otherwise its pretrained backbone, if it has one."""
    if settings.weights:
        _load_policy(settings.weights, model)
    elif source := settings.backbone_source():
        tensors = _read(_backbone_file(source))
        for backbone in model.backbones():
            _load_backbone(backbone, tensors, source)
    elif getattr(settings.preset, "load_vlm_weights", False):
        vlm, name = model.policy.model.vlm_with_expert.vlm, model.config.vlm_model_name
        own = vlm.state_dict()  # which lacks the layers that SmolVLA cuts off
        tensors = {key: tensor for key, tensor in _vlm_tensors(name).items() if key in own}
        _load_strictly(vlm, tensors, name, "Name a SmolVLM in model.settings.vlm_model_name.")
    elif settings.policy == "smolvla" and (
        model.config.train_expert_only or model.config.freeze_vision_encoder
    ):
        raise InputError(
            "SmolVLA's VLM would start from random weights and stay frozen, so it would hardly learn. Set "
            "model.weights to lerobot/smolvla_base, or model.settings.load_vlm_weights to true. To train "
            "it from scratch, set train_expert_only and freeze_vision_encoder to false there."
        )


def _pretrained(settings: LeRobotSettings, source: str) -> dict[str, Any]:
    """Read a pretrained policy's settings, chunk length, normalization modes and camera sizes."""
    if Path(source).expanduser().is_file():
        raise InputError(f"{source} is a file, and the weights need the config beside them. {_REMEDY}")
    file = locate(source, [_CONFIG], "model.weights")
    config, kind = read_json(file, _REMEDY), PRESETS[settings.policy]
    if not isinstance(config, dict) or config.get("type") not in PRESETS:
        raise InputError(f"{file} is not the config of LeRobot's {', '.join(PRESETS)}. {_REMEDY}")
    if (found := config.pop("type")) != settings.policy:
        raise InputError(
            f"{file} is of the policy {found}, and model.policy is {settings.policy}. Set it to {found}."
        )
    if unknown := sorted(config.keys() - kind.names() - REPLACED.keys()):
        raise InputError(
            f"{file} has the settings {', '.join(unknown)}, which {settings.label} lacks in LeRobot 0.7. "
            "Remove them from a copy, if they do not change the network."
        )
    for key in ("use_peft", "adapt_to_pi_aloha"):
        if config.get(key):
            console.warn(f"{file} sets {key}, which this run does not inherit. {REPLACED[key]}.")
    try:
        if key := next(_needed_before_training(settings, config), ""):
            raise InputError(
                f"{file} has `{key}: {json.dumps(config[key])}`, which egopipe must know before it reads "
                "that file. Add it to model.settings."
            )
        return {
            "settings": kind.inherited(config),
            "length": config.get("chunk_size") or config.get("horizon"),
            "modes": dict(config.get("normalization_mapping") or {}),
            "cameras": {
                key.removeprefix(IMAGES): list(feature["shape"][1:])
                for key, feature in (config.get("input_features") or {}).items()
                if feature["type"] == "VISUAL"
            },
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} does not list its features as LeRobot does ({error!r}). {_REMEDY}"
        ) from error


def _needed_before_training(settings: LeRobotSettings, config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the pretrained settings that the config must repeat.

    They change the history, the chunk length or the normalization, which are decided before any download.
    """
    own = settings.preset.model_dump()
    if config.get("n_obs_steps", own["n_obs_steps"]) != own["n_obs_steps"]:
        yield "n_obs_steps"
    if len(config.get("down_dims", ())) > len(own.get("down_dims", ())):
        yield "down_dims"
    if config.get("clip_sample") is False and "clip_sample" not in settings.settings:
        yield "clip_sample"


def _with_inherited(settings: LeRobotSettings, assets: Mapping[str, bytes]) -> dict[str, Any]:
    inherited = json.loads(assets.get(PRETRAINED_ASSET, b"{}")).get("settings", {})
    return settings.preset.model_dump() | inherited | settings.settings


def _weights_file(source: str) -> Path:
    return locate(source, [_TENSORS], "model.weights")


def _backbone_file(source: str) -> Path:
    try:
        return locate(source, [_TENSORS], "model.weights")
    except InputError as error:
        raise InputError(
            f"The ResNet's ImageNet weights cannot be fetched from {source} on the hub "
            f"({' '.join(str(error.__cause__).split())}). Run `egopipe fetch` where there is a network, "
            "or set model.settings.pretrained_backbone_weights to null."
        ) from error


def _read(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{file} is not a whole safetensors file ({error}). Copy or download it again."
        ) from error


def _load_policy(source: str, model: Any) -> None:
    trained_with = model.pretrained["length"]
    now = model.settings.preset.past_steps + model.embodiment.horizon
    if model.settings.policy == "act" and trained_with not in (None, now):
        raise InputError(
            f"{source} predicts {trained_with} steps, and this run's chunks have {now}. Set `chunk_size: "
            f"{trained_with}` in model.settings."
        )
    tensors = {
        name.replace("_orig_mod.", ""): tensor  # which LeRobot's `compile_model` leaves in the names
        for name, tensor in _read(_weights_file(source)).items()
        if not name.startswith(_OLD_STATISTICS)
    }
    remedy = "Use the same robot and frame size, and drop model.settings that change the network."
    _load_strictly(model.policy, tensors, source, remedy)
    console.notice(f"Starting from the weights of {source}.")
    if trained_with not in (None, now):
        console.notice(f"It predicted {trained_with} steps, and now predicts {now}.")
    for change in _changed_inputs(model):
        console.warn(f"{source} {change}")


def _changed_inputs(model: Any) -> Iterator[str]:
    """Yield a warning for each way in which this run's inputs differ from the pretrained policy's."""
    robot, before = model.embodiment, model.pretrained["cameras"]
    modes = {model.pretrained["modes"].get(kind) for kind in ("STATE", "ACTION")} - {None}
    if modes - {own := LEROBOT_MODES[robot.normalization]}:
        yield (
            f"normalized by {' and '.join(sorted(modes))}, and this run's {robot.normalization} is {own}. "
            "Set the run's `normalization` to keep the scale."
        )
    is_scaled = model.settings.policy == "smolvla" or getattr(model.config, "resize_shape", None)
    for place, name in enumerate(model.cameras(robot.name)):
        was = name if name in before else next(iter(list(before)[place:]), None)
        if was not in (name, None) and model.settings.policy != "act":  # whose cameras share all weights
            yield f"had the camera {was} where this run has {name}. rename_cameras pairs them otherwise."
        if was and not is_scaled and list(size := robot.frame_sizes[name]) != before[was]:
            then, now = ("x".join(map(str, each)) for each in (before[was], size))
            yield f"saw {was} at {then}, and this run has {name} at {now}. images.size can keep the size."


def _load_backbone(backbone: nn.Module, tensors: Mapping[str, Tensor], source: str) -> None:
    names = _NUMBERED if isinstance(backbone, nn.Sequential) else {}
    own, renamed = backbone.state_dict(), {}
    for name, tensor in tensors.items():
        part, _, rest = name.partition(".")
        if part != "fc" and not name.endswith("num_batches_tracked"):
            renamed[f"{names.get(part, part)}.{rest}"] = tensor
    counters = {name: tensor for name, tensor in own.items() if name.endswith("num_batches_tracked")}
    _load_strictly(backbone, renamed | counters, source, "Check model.settings.vision_backbone.")


def _load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], source: str, remedy: str) -> None:
    """Load `tensors` into `module`, or raise an error that lists those which do not fit."""
    own = module.state_dict()
    faults = [f"{name} is missing" for name in own if name not in tensors]
    for name, tensor in tensors.items():
        if name not in own:
            faults.append(f"{name} is unexpected")
        elif tensor.shape != own[name].shape:
            faults.append(f"{name} is {list(tensor.shape)} in place of {list(own[name].shape)}")
    if faults:
        raise InputError(
            f"{source} does not fit this run's model in {counted(len(faults), 'tensor')}: "
            f"{'; '.join(faults[:_NAMES_SHOWN])}. {remedy}"
        )
    module.load_state_dict(tensors)


@contextmanager
def _reading_vlm(name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the revision to pass to transformers, and turn its errors into an `InputError`."""
    folder, (repository, _, revision) = Path(name).expanduser(), name.partition("@")
    try:
        yield (str(folder), "main") if folder.exists() else (repository, revision or "main")
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"SmolVLA's VLM {name} cannot be read ({' '.join(str(error).split())[:300]}). Check the "
            "connection, or set model.settings.vlm_model_name to a SmolVLM's folder or hub name."
        ) from error


def _vlm_files(settings: Mapping[str, Any], prompts: Sequence[str]) -> dict[str, bytes]:
    from transformers import AutoProcessor, SmolVLMConfig

    from egopipe.models.lerobot.smolvla import VLM_ASSETS, SmolVla, as_a_line

    with (
        tempfile.TemporaryDirectory() as folder,
        _reading_vlm(settings["vlm_model_name"]) as (name, revision),
    ):
        processor = AutoProcessor.from_pretrained(name, revision=revision, trust_remote_code=False)
        processor.save_pretrained(folder)
        SmolVLMConfig.from_pretrained(name, revision=revision).save_pretrained(folder)
        files = {VLM_ASSETS + file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}
    most = settings.get("tokenizer_max_length", SmolVla.POLICY.config_class.tokenizer_max_length)
    lengths = {prompt: len(processor.tokenizer(as_a_line(prompt))["input_ids"]) for prompt in prompts}
    if isinstance(most, int) and (longest := max(lengths.values(), default=0)) > most:
        console.warn(
            f"SmolVLA reads {most} tokens of a prompt, and {max(lengths, key=lengths.__getitem__)!r} has "
            f"{longest}. Raise model.settings.tokenizer_max_length."
        )
    return files


def _vlm_tensors(source: str) -> dict[str, Tensor]:
    from transformers import AutoModelForImageTextToText

    with _reading_vlm(source) as (name, revision):
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            name, revision=revision, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    vlm, report = loaded
    return {key: tensor for key, tensor in vlm.state_dict().items() if key not in report["missing_keys"]}
