"""Slices in `state` and `action`, such as `state[0:2]`.

A reader is only ever asked for whole columns, so slices work in every format. This imports no NumPy.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from egopipe.base.errors import InputError
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources import limits

if TYPE_CHECKING:
    from egopipe.data.sources.episode import Episode, Source, Table

_BOUND = r"\s*([-+]?[0-9]{1,18})?\s*"
_SLICE = re.compile(rf"(.+)\[{_BOUND}:{_BOUND}(?::{_BOUND})?\]", re.S)
_EPISODES_MEASURED = 3  # so that one odd episode does not decide a column's width


@dataclass(frozen=True)
class Cut:
    """The dimensions that are kept of the state or the action, once its whole columns are joined."""

    what: str
    width: int
    kept: list[int]

    def apply(self, table: "Table", episode: "Episode") -> "Table":
        values, names = getattr(table, self.what), getattr(table, f"{self.what}_names")
        if (found := _width(table, self.what)) != self.width:
            raise InputError(
                f"The {self.what} columns of {episode.file} have {found} dimensions, and {self.width} were "
                "expected, so its slices would mean something else. Leave the episode out."
            )
        kept_names = names and tuple(names[dimension] for dimension in self.kept)
        changes = {self.what: values.take(self.kept, axis=1), f"{self.what}_names": kept_names}
        return replace(table, **changes)


def with_sliced_columns(settings: ReadSettings) -> ReadSettings:
    """Adds the columns that slices may refer to. Only a reader can tell a slice from a column's name."""
    for what in ("state", "action"):
        entries = getattr(settings, what) or ()
        if columns := [match[1] for match in map(_SLICE.fullmatch, entries) if match]:
            settings = settings.model_copy(update={what: (*entries, *columns)})
    return settings


def open_sliced(
    read: Callable[[ReadSettings], "Source"], settings: ReadSettings
) -> tuple["Source", list[Cut]]:
    """Reads the source with whole columns, and returns it with the cuts that its tables then need."""

    def alone(what: str, column: str) -> "Source":
        return read(settings.model_copy(update={"cameras": (), "state": (), "action": (), what: (column,)}))

    def split(what: str, entry: str) -> tuple[str, slice | None]:
        if not (match := _SLICE.fullmatch(entry)):
            return entry, None
        try:
            if any(entry in column for column in getattr(alone(what, entry), f"{what}_columns")):
                return entry, None
        except InputError:
            pass  # no column has this name
        return match[1], slice(*(bound and int(bound) for bound in match.groups()[1:]))

    pieces = {
        what: [split(what, entry) for entry in getattr(settings, what) or ()] for what in ("state", "action")
    }
    pieces = {what: each for what, each in pieces.items() if any(part for _, part in each)}
    columns = {what: tuple(dict.fromkeys(column for column, _ in each)) for what, each in pieces.items()}
    source, cuts = read(settings.model_copy(update=columns)), []
    for what, own in columns.items():
        places, end = {}, 0
        for column in own:
            width = _usual_width(source if len(own) == 1 else alone(what, column), what)
            places[column], end = range(end, end + width), end + width
        entries = getattr(settings, what)
        kept = [
            dimension
            for entry, (column, part) in zip(entries, pieces[what], strict=True)
            for dimension in _dimensions(places[column], part, f"{what}: {entry!r}", column)
        ]
        if len(set(kept)) < len(kept):
            raise InputError(f"{what}: {', '.join(entries)} choose some dimension twice. List each once.")
        cuts.append(Cut(what, end, kept))
        source = replace(source, **{f"{what}_columns": entries})
    return source, cuts


def _dimensions(whole: range, part: slice | None, where: str, column: str) -> range:
    if part is None:
        return whole
    width = len(whole)
    # Python would shorten a slice that reaches past the end, and so hide the mistake.
    last = width - 1 if (part.step or 1) < 0 else width
    is_outside = any(not -width <= bound <= last for bound in (part.start or 0, part.stop or 0))
    if is_outside or part.step == 0 or not whole[part]:
        raise InputError(
            f"{where} {'is out of range' if is_outside else 'chooses nothing'}: the column {column!r} has "
            f"{width} dimensions, which are {column}[0:{width}]. Correct the slice."
        )
    return whole[part]


def _usual_width(source: "Source", what: str) -> int:
    widths: list[int] = []
    fault = None
    for episode in source.episodes:
        try:
            with limits.reading(episode.file):
                widths.append(_width(episode.table(), what))
        except InputError as error:
            fault = fault or error
        if len(widths) == _EPISODES_MEASURED:
            break
    if fault and not widths:
        raise fault
    return Counter(widths).most_common(1)[0][0]


def _width(table: "Table", what: str) -> int:
    values = getattr(table, what)
    return 0 if values is None else values.shape[1]
