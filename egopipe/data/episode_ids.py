"""Select episodes by id, by a range such as `10-19`, or by a wildcard. Does not import NumPy."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from itertools import accumulate

from egopipe.base.errors import InputError, suggest
from egopipe.base.files import natural_key
from egopipe.base.text import some, wildcard

_NUMBERED = re.compile(r"(|.*[^0-9])([0-9]{1,18})", re.S)
# The text before the first number may be repeated: demo_3-7 and demo_3-demo_7.
_RANGE = re.compile(r"(|.*[^0-9])([0-9]{1,18}) *- *(?:\1)?([0-9]{1,18})", re.S)


@lru_cache(4096)
def _pattern(entry: str, is_a_folder: bool) -> Callable[[str], object]:
    """Return a predicate for the ids that a wildcard, a range or a folder selects."""
    if "*" in entry:
        return wildcard(entry).fullmatch
    span, folder = None if is_a_folder else _RANGE.fullmatch(entry), f"{entry.rstrip('/')}/"

    def is_in_span(name: str) -> bool:
        own = _NUMBERED.fullmatch(name)
        return bool(span and own and own[1] == span[1] and int(span[2]) <= int(own[2]) <= int(span[3]))

    def matches(episode: str) -> bool:
        # A range may also name folders, as day_1-3 does.
        names = accumulate(episode.split("/"), "{}/{}".format) if span else ()
        return episode.startswith(folder) or any(map(is_in_span, names))

    return matches


def _pattern_among(entry: str, known: Collection[str]) -> Callable[[str], object]:
    """Return an entry's predicate. A known folder such as take_1-2 is not read as a range."""
    return _pattern(entry, "-" in entry and any(each.startswith(f"{entry}/") for each in known))


def matcher(entries: Iterable[str], known: Collection[str] = ()) -> Callable[[str], bool]:
    """Return a predicate for the ids that the entries select.

    An entry that is a `known` id selects only itself.
    """
    exact, known = set(entries), set(known)
    patterns = [_pattern_among(entry, known) for entry in exact - known if not entry.isdigit()]
    return lambda episode: episode in exact or any(matches(episode) for matches in patterns)


def named_by(entries: Iterable[str], ids: Collection[str], where: str) -> set[str]:
    """Return the ids that the entries select.

    An entry that selects none raises an error that begins with `where`.
    """
    known, found = set(ids), set()
    for entry in entries:
        own = {entry} if entry in known else set(filter(_pattern_among(entry, known), known))
        if not own:
            is_pattern = "*" in entry or _RANGE.fullmatch(entry)
            prefixed = [each for each in ids if each.endswith(f"/{entry}")]
            hint = f"It has {in_words(ids)}." if is_pattern and ids else suggest(entry, prefixed or ids)
            raise InputError(f"{where} has no episode {entry!r}. {hint}")
        found |= own
    return found


def as_ranges(ids: Iterable[str]) -> list[str]:
    """Return entries that select these ids, with three or more consecutive numbers written as a range."""
    runs: list[list[re.Match[str] | str]] = []
    for episode in sorted(set(ids), key=natural_key):
        own, last = _NUMBERED.fullmatch(episode), runs[-1][-1] if runs else None
        if own and isinstance(last, re.Match) and (last[1], int(last[2]) + 1) == (own[1], int(own[2])):
            runs[-1].append(own)
        else:
            runs.append([own or episode])
    entries = []
    for run in runs:
        texts = [each if isinstance(each, str) else each[0] for each in run]
        entries += texts if len(run) < 3 or "*" in texts[0] else [f"{texts[0]}-{run[-1][2]}"]
    return entries


def in_words(ids: Collection[str]) -> str:
    """Describe ids for a message, such as "episodes 3-7"."""
    noun = "episodes" if len(ids) > 1 else "episode"
    return f"{noun} {some(as_ranges(ids))}"
