"""Prompts that say nothing, which a model would train on without complaint."""

from collections.abc import Mapping, Sequence

from egopipe.base import console
from egopipe.config.models import ModelSettings
from egopipe.data.store import StoredEpisode

_PLACEHOLDERS = {"": "an empty task", "debug": "the task 'debug', which is EgoVerse's placeholder"}


def warn_of_empty_prompts(model: ModelSettings, datasets: Mapping[str, Sequence[StoredEpisode]]) -> None:
    tasks = {task for episodes in datasets.values() for each in episodes for task in each.tasks or [""]}
    # To a model that only tells its tasks apart, the words of a single one mean nothing.
    if not model.capabilities.reads_prompt or (model.capabilities.prompt_is_label and len(tasks) == 1):
        return
    for name, episodes in datasets.items():
        for text, description in _PLACEHOLDERS.items():
            if found := [each.id for each in episodes if text in map(str.strip, each.tasks or [""])]:
                console.warn(
                    f"{len(found):,} of {len(episodes):,} episodes of {name}, such as {found[0]}, have "
                    f"{description}. {model.label} takes that as its prompt. Describe the task in the "
                    f"recordings, or for all episodes in datasets.{name}.task."
                )
