"""Parses the dimensions of a state or an action that a setting names: numbers, ranges, slices or names."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from egopipe.base.errors import InputError, suggest
from egopipe.base.text import wildcard

_BOUND = r"\s*([-+]?[0-9]{1,18})?\s*"
_SLICE = re.compile(rf"{_BOUND}:{_BOUND}(?::{_BOUND})?")
_INDEX = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
_RANGE = re.compile(r"\s*([0-9]{1,18})\s*-\s*([0-9]{1,18})\s*")
BRACKETS = re.compile(r"(.+)\[([^\[\]]+)\]", re.S)


def named(entry: str, names: Sequence[str] | None) -> list[int]:
    """Return the dimensions that have this name, or else those that it matches as a wildcard."""
    exact = [number for number, name in enumerate(names or ()) if name == entry]
    return exact or [number for number, name in enumerate(names or ()) if wildcard(entry).fullmatch(name)]


def chosen(entry: str, names: Sequence[str] | None, width: int, whole: str, where: str) -> list[int]:
    """Return the dimensions that `entry` selects. In messages, `whole` is the vector and `where` the
    setting."""
    if not _INDEX.fullmatch(entry) and (found := named(entry, names)):
        if "*" not in entry and len(found) > 1:
            raise InputError(
                f"{where}: {whole} has {len(found)} dimensions named {entry!r}, which are {spans(found)}. "
                "Give the number of the one that is meant."
            )
        return found
    if (inner := BRACKETS.fullmatch(entry)) and inner[1] == whole:
        return chosen(inner[2], names, width, whole, where)
    if (part := _as_slice(entry)) is None:
        if not names and "," not in entry:
            raise InputError(f"{where}: the dimensions of {whole} have no names. Give numbers, as in 0-5.")
        if "," in entry:
            pieces = filter(None, map(str.strip, entry.split(",")))
            return [number for piece in pieces for number in chosen(piece, names, width, whole, where)]
        raise InputError(f"{where}: {whole} has no joint {entry!r}. {suggest(entry, names or ())}")
    # Python would shorten a slice that reaches past the end, and so hide the mistake.
    last = width - 1 if (part.step or 1) < 0 else width
    is_outside = any(not -width <= bound <= last for bound in (part.start or 0, part.stop or 0))
    if is_outside or part.step == 0 or not range(width)[part]:
        raise InputError(
            f"{where} {'is out of range' if is_outside else 'chooses nothing'}: the column {whole!r} has "
            f"{width} dimensions, which are {whole}[0:{width}]. Correct the slice."
        )
    return list(range(width)[part])


def _as_slice(entry: str) -> slice | None:
    """Parse an index, an inclusive range or a slice. Returns None for anything else."""
    if _INDEX.fullmatch(entry):
        return slice(int(entry), int(entry) + 1 or None)
    if span := _RANGE.fullmatch(entry):
        return slice(int(span[1]), int(span[2]) + 1)
    bounds = _SLICE.fullmatch(entry)
    return slice(*(bound and int(bound) for bound in bounds.groups())) if bounds else None


def spans(dimensions: Iterable[int]) -> str:
    """Format dimensions as ranges, such as "0-5,7"."""
    runs = []
    # Consecutive dimensions have the same difference between their value and their index.
    for _, run in groupby(enumerate(sorted(set(dimensions))), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (dimension for _, dimension in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(runs)
