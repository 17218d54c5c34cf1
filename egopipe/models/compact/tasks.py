"""Finds which of its training tasks a prompt asks `compact` for."""

import json
from collections.abc import Mapping
from functools import cached_property, lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.models.compact.entailment import Entailment
from egopipe.models.compact.settings import TASKS_ASSET, CompactSettings
from egopipe.models.prompts import PromptFeatures

_CANDIDATES = 4  # the most similar tasks, which the entailment model judges
_LEAST_SIMILARITY = 0.5  # with sentence encoders, rewordings lie above this and most other requests below
_AGREEMENT_WEIGHT = 0.1  # enough to decide between similar tasks, but not to lift a dissimilar one
_TIE = 0.005  # scores that are nearer than this decide nothing
_SURE = 0.9  # a probability
_REWORDINGS_KEPT = 1024


class Tasks:
    """The training tasks, in the order of the model's task tables.

    With a text encoder, any other prompt stands for the task that is nearest in meaning. A policy this small
    can do only what it was shown, and a blend of two tasks' embeddings would do neither.
    """

    def __init__(self, settings: CompactSettings, assets: Mapping[str, bytes]) -> None:
        self.texts: list[str] = json.loads(assets[TASKS_ASSET])
        self._settings, self._rows = settings, {task: row for row, task in enumerate(self.texts)}
        self._features = PromptFeatures(assets) if settings.text_encoder else None
        self._nearest = lru_cache(_REWORDINGS_KEPT)(self._find_nearest)

    def allow_rewordings(self) -> None:
        """Load the text encoder, if the model has one, when a new prompt first comes."""
        if self._features and self._settings.text_encoder:
            self._features.allow_new_prompts(self._settings.text_encoder)

    def row(self, prompt: str) -> int:
        if prompt in self._rows or len(self.texts) <= 1:
            return self._rows.get(prompt, 0)
        self._settings.check_prompt(prompt, self.texts)
        return self._rows[self._nearest(prompt)]

    @cached_property
    def _judge(self) -> Entailment:
        return Entailment(self._settings.entailment_model)

    def _find_nearest(self, prompt: str) -> str:
        """Rank the most similar tasks by how far they also agree with the prompt, and refuse if in doubt."""
        assert self._features, "without an encoder, check_prompt refuses a new prompt"
        asked = self._features.states(prompt)
        of_all = torch.tensor([similarity(asked, self._features.states(task)) for task in self.texts])
        similarities, rows = of_all.topk(min(_CANDIDATES, len(self.texts)))
        candidates = [self.texts[row] for row in rows]
        entails, contradicts = self._judge(prompt, candidates)
        scores = similarities + _AGREEMENT_WEIGHT * (entails - contradicts).mean(dim=0)
        best, second = scores.topk(2).indices.tolist()
        task, rival = candidates[best], candidates[second]

        if similarities[best] < _LEAST_SIMILARITY:
            raise _refusal(prompt, f"resembles none of them. The nearest is {task!r}")
        if contradicts[:, best].min() > _SURE:
            raise _refusal(prompt, f"seems to contradict the nearest, {task!r}")
        if scores[best] - scores[second] < _TIE and not self._mean_the_same(task, rival):
            raise _refusal(prompt, f"may mean {task!r} or {rival!r}")
        console.warn(f"The prompt {prompt!r} is new, and is taken to mean {task!r}.")
        return task

    def _mean_the_same(self, task: str, other: str) -> bool:
        entails, _ = self._judge(task, [other])
        return bool(entails.min() > _SURE)


def _refusal(prompt: str, reason: str) -> InputError:
    return InputError(
        f"compact does only the tasks that it was trained on, and {prompt!r} {reason}. A task's own words "
        "always work."
    )


def similarity(one: Tensor, other: Tensor) -> float:
    """Compare two texts' (tokens, width) states, from -1 to 1.

    As in BERTScore, it is the mean cosine of each token with its best match in the other text.
    """
    cosines = functional.normalize(one.float(), dim=1) @ functional.normalize(other.float(), dim=1).T
    return float(cosines.amax(dim=0).mean() + cosines.amax(dim=1).mean()) / 2
