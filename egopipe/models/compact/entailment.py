"""Judges whether two texts agree or contradict each other, with a model of natural language inference.

A text encoder puts "open the door" beside "close the door". A model that reads both at once tells them apart.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from egopipe.base.errors import InputError
from egopipe.models.prompts import load_text_model

_KEY = "model.entailment_model"
_LABELS = ("entailment", "contradiction")
_MOST_TOKENS = 256  # of a pair


class Entailment:
    """A transformers classifier of pairs of texts."""

    def __init__(self, source: str) -> None:
        self._tokenizer, self._model = load_text_model(_KEY, source, "AutoModelForSequenceClassification")
        columns = {label.lower(): column for column, label in self._model.config.id2label.items()}
        if not columns.keys() >= set(_LABELS):
            raise InputError(
                f"{_KEY}: {source} does not judge entailment and contradiction. Name a model that was "
                "trained for natural language inference."
            )
        self._columns = [columns[label] for label in _LABELS]

    @torch.no_grad()
    def __call__(self, prompt: str, tasks: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the probabilities of entailment and of contradiction, each (2, tasks).

        In the first row the prompt is the premise, and in the second the task is.
        """
        prompts = [prompt] * len(tasks)
        pairs = self._tokenizer(
            [*prompts, *tasks],
            [*tasks, *prompts],
            padding=True,
            truncation=True,
            max_length=_MOST_TOKENS,
            return_tensors="pt",
        )
        with torch.autocast("cpu", enabled=False):
            probabilities = self._model(**pairs).logits.softmax(dim=1)
        entails, contradicts = probabilities[:, self._columns].T.unflatten(1, (2, -1))
        return entails, contradicts
