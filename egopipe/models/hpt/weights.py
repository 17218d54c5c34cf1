"""Reads the pretrained weights of HPT's image encoders."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from egopipe.base.errors import InputError
from egopipe.base.text import one_line
from egopipe.models.downloads import locate
from egopipe.models.hpt.encoders import create_backbone
from egopipe.models.hpt.model import Hpt
from egopipe.models.hpt.settings import HptSettings
from egopipe.models.prompts import encode_prompts


def download(settings: HptSettings) -> None:
    """Download the text encoder and the image encoder's weights into the hub's cache."""
    encode_prompts(settings.language_model, [])
    if settings.pretrained:
        _encoder_weights(settings)


def _encoder_weights(settings: HptSettings) -> dict[str, Tensor]:
    return _from_file(settings, settings.encoder_weights) if settings.encoder_weights else _from_hub(settings)


def load_weights(settings: HptSettings, model: Hpt) -> None:
    """Start every camera's encoder from the pretrained weights, if the settings ask for them."""
    if not (settings.pretrained and model.encoders):
        return
    weights = _encoder_weights(settings)
    for encoder in model.encoders:
        backbone = encoder.get_submodule("backbone")
        # The backbone's own state adds the constant buffers that timm does not publish.
        backbone.load_state_dict(backbone.state_dict() | weights)


def _from_hub(settings: HptSettings) -> dict[str, Tensor]:
    try:
        return create_backbone(settings, download=True).state_dict()
    except Exception as error:
        raise InputError(
            f"The weights of {settings.encoder} could not be fetched ({one_line(error)}). Check the"
            " connection, set model.encoder_weights to a local file, or set model.pretrained: false."
        ) from error


def _from_file(settings: HptSettings, source: str) -> dict[str, Tensor]:
    file = locate(source, ["model.safetensors"], "model.encoder_weights")
    remedy = f"Set model.encoder_weights to timm's model.safetensors for {settings.encoder}."
    try:
        found = load_file(file)
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {file} as safetensors: {error}. {remedy}") from error
    with torch.device("meta"):
        backbone = create_backbone(settings)
    expected = backbone.state_dict()
    classifiers = backbone.pretrained_cfg.get("classifier") or ()
    unused = (classifiers,) if isinstance(classifiers, str) else classifiers
    found = {name: tensor for name, tensor in found.items() if name.rpartition(".")[0] not in unused}
    for name in sorted(expected.keys() | found.keys()):
        if name not in expected or name not in found or found[name].shape != expected[name].shape:
            fault = "unexpected" if name not in expected else "missing or of another shape"
            raise InputError(f"{file} does not fit the encoder: {name} is {fault}. {remedy}")
    return found
