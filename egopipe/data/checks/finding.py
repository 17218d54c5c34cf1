"""The result of a check, and helpers that write its remedy."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from egopipe.data.episode_ids import as_ranges

_ENTRIES_PASTED = 12


@dataclass(frozen=True)
class Finding:
    """A warning or a note. One with an empty text only flags its episodes."""

    text: str
    flag: str | None = None  # a short label for each of `episodes` on the dataset's page
    episodes: Collection[str] = ()
    is_note: bool = False  # states an assumption, so clean data gets it too


def as_setting(episodes: Collection[str]) -> str:
    """Write episode ids as a list to paste into a config."""
    entries = as_ranges(episodes)
    text = json.dumps(entries[:_ENTRIES_PASTED], ensure_ascii=False)
    return text if len(entries) <= _ENTRIES_PASTED else f"{text[:-1]}, ...]"


def exclusion(episodes: Collection[str]) -> str:
    """Write the setting that excludes these episodes."""
    rest = "" if len(as_ranges(episodes)) <= _ENTRIES_PASTED else " (the dataset's page gives the whole list)"
    return f"`episodes: {{exclude: {as_setting(episodes)}}}`{rest}"
