"""Selects episodes by id and by outcome."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.config.datasets import ReadSettings
from egopipe.data.episode_ids import named_by
from egopipe.data.marks import failed_among
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Episode

_Episode = TypeVar("_Episode", bound=Episode)


def distinct_ids(episodes: Sequence[Episode], source: str) -> list[str]:
    """Returns the episodes' ids, and refuses an empty source or a repeated id."""
    ids = Counter(episode.id for episode in episodes)
    if not ids:
        raise InputError(f"{source} holds no episodes. Check the path.")
    repeated, uses = ids.most_common(1)[0]
    if uses > 1:
        raise InputError(f"{source} has {uses} episodes with the id {repeated!r}. Rename or remove one.")
    return list(ids)


class Ids:
    """All episode ids of a source, chosen or not. Ids in an unopened recording are accepted unchecked."""

    def __init__(self, ids: Collection[str], unopened: Collection[str], source: str) -> None:
        self._ids, self._source = set(ids), source
        self._unopened = [f"{name}/" for name in unopened]

    def named(self, entries: Iterable[str], key: str) -> set[str]:
        """Returns the ids that these entries match. `key` names the setting in errors."""
        known = [
            entry for entry in entries if not any(f"{entry}/".startswith(prefix) for prefix in self._unopened)
        ]
        ids = {*self._ids, *(f"{prefix}*" for prefix in self._unopened)} if self._unopened else self._ids
        return named_by(known, ids, f"{key}: {self._source}") & self._ids

    def chosen(self, settings: ReadSettings) -> set[str]:
        include, exclude = settings.episodes.include, settings.episodes.exclude
        included = self._ids if include is None else self.named(include, "episodes.include")
        if wanted := included - self.named(exclude, "episodes.exclude"):
            return wanted
        raise InputError(
            f"episodes.include and episodes.exclude leave no episode of {self._source}. Change them."
        )


def in_natural_order(episodes: Iterable[_Episode]) -> list[_Episode]:
    return sorted(episodes, key=lambda each: natural_key(each.id))


def failed_episodes(episodes: Sequence[Episode]) -> list[str]:
    outcomes = {}
    for episode in episodes:
        with suppress(InputError), limits.reading(episode.file):  # the survey reports it
            outcomes[episode.id] = episode.table().outcome
    return failed_among(outcomes)
