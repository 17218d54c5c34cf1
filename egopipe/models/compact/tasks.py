"""Finds which of its training tasks a prompt asks `compact` for."""

import json
from collections.abc import Mapping
from functools import lru_cache

from torch import Tensor
from torch.nn import functional

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.models.compact.settings import TASKS_ASSET, CompactSettings
from egopipe.models.prompts import PromptFeatures

_LEAST_SIMILARITY = 0.5  # with all-MiniLM-L6-v2, rewordings lie above this and most other requests below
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

    def _find_nearest(self, prompt: str) -> str:
        assert self._features, "without an encoder, check_prompt refuses a new prompt"
        asked = self._features.states(prompt)
        scores = {task: similarity(asked, self._features.states(task)) for task in self.texts}
        task = max(scores, key=scores.__getitem__)
        if scores[task] < _LEAST_SIMILARITY:
            raise InputError(
                f"compact does only the tasks that it was trained on, and {prompt!r} resembles none of "
                f"them. The nearest is {task!r}."
            )
        console.warn(f"The prompt {prompt!r} is new, and is taken to mean {task!r}.")
        return task


def similarity(one: Tensor, other: Tensor) -> float:
    """Compare two texts' (tokens, width) states, from -1 to 1.

    As in BERTScore, it is the mean cosine of each token with its best match in the other text.
    """
    cosines = functional.normalize(one.float(), dim=1) @ functional.normalize(other.float(), dim=1).T
    return float(cosines.amax(dim=0).mean() + cosines.amax(dim=1).mean()) / 2
