"""Reads HPT's image encoders, and runs its frozen text encoder."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from egopipe.base.console import progress
from egopipe.base.errors import InputError, suggest
from egopipe.models.downloads import locate
from egopipe.models.hpt.encoders import create_backbone
from egopipe.models.hpt.model import Hpt
from egopipe.models.hpt.prompts import pack_prompts
from egopipe.models.hpt.settings import HptSettings

_MOST_TOKENS = 128


def fetch_assets(settings: HptSettings, prompts: Sequence[str]) -> dict[str, bytes]:
    """Encode each prompt with the text encoder, if the model has one."""
    if not settings.text_encoder:
        return {}
    encoder = _TextEncoder(settings.text_encoder)
    distinct = sorted(set(prompts)) or [""]
    features = {}
    with progress("Encoding prompts", len(distinct), "prompts") as advance:
        for prompt in distinct:
            features[prompt] = encoder(prompt)
            advance()
    return pack_prompts(features)


def allow_new_prompts(settings: HptSettings, model: Hpt) -> None:
    """Make `model` load the text encoder when it first gets a prompt that it was not trained on."""
    source, prompts = settings.text_encoder, model.prompts
    if not (source and prompts):
        return

    @cache
    def checked_encoder() -> _TextEncoder:
        encoder = _TextEncoder(source)
        known, stored = next(reversed(prompts.stored.items()))
        if not _alike(encoder(known), stored.float()):
            raise InputError(f"{source} is no longer the text encoder that the model was trained with.")
        return encoder

    def encode(prompt: str) -> Tensor:
        try:
            encoder = checked_encoder()
        except InputError as error:
            raise InputError(
                f"The prompt {prompt!r} is new, and needs the text encoder. {error} The prompts of training"
                f" work without it. {suggest(prompt, prompts.stored)}"
            ) from error
        return encoder(prompt)

    prompts.encode_new_prompts_with(encode)


def download(settings: HptSettings) -> None:
    """Download the text encoder and the image encoder's weights into the hub's cache."""
    fetch_assets(settings, [])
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
            f"The weights of {settings.encoder} could not be fetched ({_one_line(error)}). Check the"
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


class _TextEncoder:
    """Encodes one prompt at a time as float32 (tokens, width), so that no padding can change it."""

    def __init__(self, source: str) -> None:
        try:
            import transformers
        except ImportError as error:
            raise InputError(
                "model.text_encoder needs transformers. Run `pip install transformers`."
            ) from error
        folder = Path(source).expanduser()
        name = str(folder) if folder.exists() else source
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, report = transformers.AutoModel.from_pretrained(
                name,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:
            raise InputError(
                f"The text encoder {source} could not be loaded ({_one_line(error)}). Check the connection,"
                " and that model.text_encoder is a name on the hub or a folder with safetensors weights."
            ) from error
        # transformers fills in what is missing with random numbers, and a missing vocabulary with nothing.
        is_seq2seq = model.config.is_encoder_decoder
        unused = ("pooler.", "decoder.") if is_seq2seq else ("pooler.",)
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
            raise InputError(f"The text encoder {source} has no weights for {missing[0]}. Download it again.")
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise InputError(f"The text encoder {source} has no vocabulary. Add its tokenizer's files.")
        self._model: Any = model.get_encoder() if is_seq2seq else model

    @torch.no_grad()
    def __call__(self, prompt: str) -> Tensor:
        tokens = self._tokenizer(prompt, truncation=True, max_length=_MOST_TOKENS)["input_ids"]
        if not tokens:
            return torch.zeros(1, self._model.config.hidden_size)
        with torch.autocast("cpu", enabled=False):
            return self._model(input_ids=torch.tensor([tokens])).last_hidden_state[0]


def _alike(states: Tensor, stored: Tensor) -> bool:
    """Return whether two encodings are equal, apart from rounding in storage or on another machine."""
    return states.shape == stored.shape and bool((states - stored).norm() <= 0.02 * stored.norm())


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
