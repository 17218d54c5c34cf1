"""What a check has found."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from egopipe.data.episode_ids import as_ranges

_ENTRIES_PASTED = 12


@dataclass(frozen=True)
class Finding:
    text: str
    flag: str | None = None  # a word or two for the rows of `episodes` on the dataset's page
    episodes: Collection[str] = ()
    is_note: bool = False  # an assumption, which clean data gets too


def as_setting(episodes: Collection[str]) -> str:
    """Writes episodes as a list to paste into a config."""
    entries = as_ranges(episodes)
    text = json.dumps(entries[:_ENTRIES_PASTED], ensure_ascii=False)
    return text if len(entries) <= _ENTRIES_PASTED else f"{text[:-1]}, ...]"


def exclusion(episodes: Collection[str]) -> str:
    rest = "" if len(as_ranges(episodes)) <= _ENTRIES_PASTED else " (the dataset's page gives the whole list)"
    return f"`episodes: {{exclude: {as_setting(episodes)}}}`{rest}"
