"""Turns the task and the state into the token ids that pi0.5 reads."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from sentencepiece import SentencePieceProcessor

from egopipe.base.errors import InputError

LONGEST_PROMPT = 8192  # Gemma's context


class Tokenizer(Protocol):
    """The part of SentencePiece that a prompt needs."""

    def encode(self, text: str, /) -> list[int]: ...
    def bos_id(self) -> int: ...
    def vocab_size(self) -> int: ...


class ByteTokenizer:
    """Tokenizes text as UTF-8 bytes. The first ids are PaliGemma's padding, end and start tokens."""

    _RESERVED = 3

    def encode(self, text: str, /) -> list[int]:
        return [self._RESERVED + byte for byte in text.encode()]

    def bos_id(self) -> int:
        return 2

    def vocab_size(self) -> int:
        return self._RESERVED + 256


def make_tokenizer(sentencepiece_model: bytes | None) -> Tokenizer:
    if sentencepiece_model is None:
        return ByteTokenizer()
    return SentencePieceProcessor(model_proto=sentencepiece_model)


def state_bins(state: np.ndarray) -> list[int]:
    """Discretize [-1, 1) into 256 bins. As in openpi, larger values join the last and smaller ones get -1."""
    return np.clip(np.floor(128 * state) + 128, -1, 255).astype(int).tolist()


def prompt_ids(tokenizer: Tokenizer, task: str, state: np.ndarray | None) -> list[int]:
    """Tokenize a task and a state. The prompt is never truncated, since its end holds the state."""
    task = task.strip().replace("_", " ").replace("\n", " ")
    if state is None:
        ids = tokenizer.encode(task) + tokenizer.encode("\n")
    else:
        bins = " ".join(map(str, state_bins(state)))
        ids = tokenizer.encode(f"Task: {task}, State: {bins};\nAction: ")
    if len(ids) >= LONGEST_PROMPT:
        raise InputError(
            f"The prompt for the task {task[:60]!r} has {len(ids) + 1} tokens, and pi0.5 reads at most "
            f"{LONGEST_PROMPT}. Shorten the task, or set model.state_in_prompt to false if the state is wide."
        )
    return [tokenizer.bos_id(), *ids]


def reachable_ids(tokenizer: Tokenizer, tasks: Sequence[str]) -> set[int]:
    """Return every token id that these tasks' prompts can contain, for any state, and the padding id."""
    levels = (np.arange(-1, 256) + 0.5) / 128 - 1  # the centre of each state bin
    prompts = [
        prompt_ids(tokenizer, task, state) for task in tasks for state in (None, levels[:1], levels[-1:])
    ]
    prompts += [prompt_ids(tokenizer, "", np.full(3, level)) for level in levels]
    return {0}.union(*prompts)
