"""Runs a frozen text encoder, and stores its output for each training prompt.

A model file therefore needs the encoder only for a prompt that it was not trained on.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from egopipe.base.console import progress
from egopipe.base.errors import InputError, suggest
from egopipe.base.text import one_line
from egopipe.models.low_precision import importing_torchao

_ASSET = "prompt_features.safetensors"
_KEY_PREFIX = "prompt:"  # safetensors reserves some names, and a prompt may be any text
_STORED_TYPE = torch.bfloat16
_NEW_PROMPTS_KEPT = 1024
_MOST_TOKENS = 128
_LABEL_WIDTH = 64


def encode_prompts(source: str | None, prompts: Sequence[str]) -> dict[str, bytes]:
    """Make the model's assets with the text encoder `source`. Without an encoder there are none."""
    if not source:
        return {}
    encoder = _TextEncoder(source)
    distinct = sorted(set(prompts)) or [""]
    features = {}
    with progress("Encoding prompts", len(distinct), "prompts") as advance:
        for prompt in distinct:
            features[prompt] = encoder(prompt)
            advance()
    return pack_prompts(features)


def label_prompts(prompts: Sequence[str]) -> dict[str, bytes]:
    """Make the model's assets with no encoder: each prompt is one random token, which its text seeds."""
    features = {}
    for prompt in prompts or [""]:
        generator = torch.Generator().manual_seed(zlib.crc32(prompt.encode()))
        features[prompt] = torch.randn(1, _LABEL_WIDTH, generator=generator)
    return pack_prompts(features)


def pack_prompts(features: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Make the model's assets from each prompt's (tokens, width) states."""
    tensors = {
        _KEY_PREFIX + prompt: states.to(_STORED_TYPE, copy=True) for prompt, states in features.items()
    }
    return {_ASSET: safetensors.torch.save(tensors)}


class PromptFeatures:
    """Looks up the stored text features of prompts, and can encode new ones on demand."""

    def __init__(self, assets: Mapping[str, bytes]) -> None:
        if _ASSET not in assets:
            raise InputError(f"model.text_encoder is set, but {_ASSET} is missing. Train the run again.")
        self.assets = {_ASSET: assets[_ASSET]}
        tensors = safetensors.torch.load(assets[_ASSET])
        self.stored = {key.removeprefix(_KEY_PREFIX): tensors[key] for key in sorted(tensors)}
        self.width = next(iter(self.stored.values())).shape[-1]
        self._encode: Callable[[str], Tensor] | None = None

    def allow_new_prompts(self, source: str) -> None:
        """Load the text encoder `source` when a prompt that was not trained on first comes."""

        @cache
        def checked_encoder() -> _TextEncoder:
            encoder = _TextEncoder(source)
            known, stored = next(reversed(self.stored.items()))
            if not _alike(encoder(known), stored.float()):
                raise InputError(f"{source} is no longer the text encoder that the model was trained with.")
            return encoder

        def encode(prompt: str) -> Tensor:
            try:
                encoder = checked_encoder()
            except InputError as error:
                raise InputError(
                    f"The prompt {prompt!r} is new, and needs the text encoder. {error} The prompts of "
                    f"training work without it. {suggest(prompt, self.stored)}"
                ) from error
            return encoder(prompt).to(_STORED_TYPE)

        self._encode = lru_cache(_NEW_PROMPTS_KEPT)(encode)

    def batch(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Pad the prompts' states to the longest, and add a mask if any was padded."""
        states = [self.states(prompt) for prompt in prompts]
        lengths = torch.tensor([len(each) for each in states])
        batch = {"text": pad_sequence(states, batch_first=True)}
        if lengths.min() < lengths.max():
            batch["text_visible"] = torch.arange(int(lengths.max())) < lengths[:, None]
        return batch

    def states(self, prompt: str) -> Tensor:
        """Return one prompt's (tokens, width) states."""
        if prompt in self.stored:
            return self.stored[prompt]
        if self._encode is None:
            raise InputError(
                f"The model was not trained on the prompt {prompt!r}. {suggest(prompt, self.stored)}"
            )
        return self._encode(prompt)


@importing_torchao()  # as transformers does, if it is installed
def load_text_model(key: str, source: str, kind: str = "AutoModel") -> tuple[Any, Any]:
    """Return the tokenizer and the float32 network of `source`, which the setting `key` names.

    `kind` is the transformers class that loads the network.
    """
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"{key} needs transformers. Run `pip install 'egopipe[text]'`.") from error
    folder = Path(source).expanduser()
    name = str(folder) if folder.exists() else source
    # This hides the bar for loading the weights, and leaves that of a download.
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, keys: bar(*args, **keys | {"disable": True}))
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model, report = getattr(transformers, kind).from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        raise InputError(
            f"The text model {source} could not be loaded ({one_line(error)}). Check the connection,"
            f" and that {key} is a name on the hub or a folder with safetensors weights."
        ) from error
    finally:
        transformers.logging.set_tqdm_hook(hook)
    # transformers fills in what is missing with random numbers, and a missing vocabulary with nothing.
    unused = ("pooler.", "decoder.") if model.config.is_encoder_decoder else ("pooler.",)
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unused)):
        raise InputError(f"{key}: {source} has no weights for {missing[0]}. Download it again.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{key}: {source} has no vocabulary. Add its tokenizer's files.")
    return tokenizer, model


class _TextEncoder:
    """Encodes one prompt at a time as float32 (tokens, width), so that no padding can change it."""

    def __init__(self, source: str) -> None:
        self._tokenizer, model = load_text_model("model.text_encoder", source)
        self._model: Any = model.get_encoder() if model.config.is_encoder_decoder else model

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
