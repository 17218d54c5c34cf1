"""Stores the frozen text encoder's output for each training prompt, so a model file needs no encoder."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from egopipe.base.errors import InputError, suggest

_ASSET = "prompt_features.safetensors"
_KEY_PREFIX = "prompt:"  # safetensors reserves some names, and a prompt may be any text
_STORED_TYPE = torch.bfloat16
_NEW_PROMPTS_KEPT = 1024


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

    def encode_new_prompts_with(self, encode: Callable[[str], Tensor]) -> None:
        self._encode = lru_cache(_NEW_PROMPTS_KEPT)(lambda prompt: encode(prompt).to(_STORED_TYPE))

    def batch(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Pad the prompts' states to the longest, and add a mask if any was padded."""
        states = [self._states(prompt) for prompt in prompts]
        lengths = torch.tensor([len(each) for each in states])
        batch = {"text": pad_sequence(states, batch_first=True)}
        if lengths.min() < lengths.max():
            batch["text_visible"] = torch.arange(int(lengths.max())) < lengths[:, None]
        return batch

    def _states(self, prompt: str) -> Tensor:
        if prompt in self.stored:
            return self.stored[prompt]
        if self._encode is None:
            raise InputError(
                f"The model was not trained on the prompt {prompt!r}. {suggest(prompt, self.stored)}"
            )
        return self._encode(prompt)
