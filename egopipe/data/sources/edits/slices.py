"""Implements slices and joint names in `state` and `action`, such as `state[0:2]` or `left_gripper`.

Readers are asked only for whole columns, so these work in every format. Does not import NumPy.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

from egopipe.base.errors import InputError, suggest
from egopipe.config import dimensions
from egopipe.config.datasets import ReadSettings
from egopipe.config.dimensions import BRACKETS
from egopipe.data.sources import limits

if TYPE_CHECKING:
    from egopipe.data.sources.episode import Episode, Source, Table

Read = Callable[[ReadSettings], "Source"]

_OF_A_COLUMN = re.compile(r"(.+)(?:\[[^\[\]]+\]|\.[0-9]+)", re.S)
_EPISODES_MEASURED = 3  # so that one odd episode does not decide a column's width


@dataclass(frozen=True)
class Cut:
    """The dimensions that are kept of the state or the action, once its whole columns are joined."""

    what: str
    width: int
    kept: Sequence[int]

    def apply(self, table: "Table", episode: "Episode") -> "Table":
        values, names = getattr(table, self.what), getattr(table, f"{self.what}_names")
        if (found := shape_of(table, self.what).width) != self.width:
            raise InputError(
                f"The {self.what} columns of {episode.file} have {found} dimensions, and {self.width} were "
                "expected, so the slices would select other values. Leave the episode out."
            )
        kept_names = names and tuple(names[dimension] for dimension in self.kept)
        changes = {self.what: values.take(self.kept, axis=1), f"{self.what}_names": kept_names}
        return replace(table, **changes)


class Shape(NamedTuple):
    width: int
    names: tuple[str, ...] | None


def with_sliced_columns(settings: ReadSettings) -> ReadSettings:
    """Adds the columns that slices may refer to, so that their files are declared too."""
    for what in ("state", "action"):
        entries = getattr(settings, what) or ()
        columns = [match[1] for match in map(_OF_A_COLUMN.fullmatch, entries) if match]
        if any("*" in entry for entry in entries):
            columns.append("")  # a suffix that matches every array
        if columns:
            settings = settings.model_copy(update={what: (*entries, *columns)})
    return settings


def may_use_detected_columns(settings: ReadSettings) -> ReadSettings:
    """Unsets `state` or `action` where an entry such as `state[...]` may slice the default columns."""
    named = [w for w in ("state", "action") if any(e.startswith(f"{w}[") for e in getattr(settings, w) or ())]
    return settings.model_copy(update=dict.fromkeys(named))


def open_sliced(read: Read, settings: ReadSettings) -> tuple["Source", list[Cut]]:
    """Reads the source with whole columns, and returns it with the cuts that its tables then need."""
    named = {what: entries for what in ("state", "action") if (entries := getattr(settings, what))}
    if not any(BRACKETS.fullmatch(entry) for entries in named.values() for entry in entries):
        try:
            return read(settings), []
        except InputError:
            if not named:
                raise
    plans = {what: _Vector(read, settings, what).plan(entries) for what, entries in named.items()}
    source = read(settings.model_copy(update={what: columns for what, (columns, _) in plans.items()}))
    cuts = [cut for _, cut in plans.values() if cut]
    return replace(source, **{f"{cut.what}_columns": named[cut.what] for cut in cuts}), cuts


class _Vector:
    """Resolves the entries of `state` or `action` into columns and dimensions, by reading those columns
    alone.
    """

    def __init__(self, read: Read, settings: ReadSettings, what: str) -> None:
        self._what = what
        bare = {"cameras": (), "state": (), "action": ()}
        self._alone = cache(lambda columns: read(settings.model_copy(update={**bare, what: columns})))
        self._shape = cache(lambda columns: usual_shape(self._alone(columns).episodes, what))

    def plan(self, entries: tuple[str, ...]) -> tuple[tuple[str, ...] | None, Cut | None]:
        """Returns the columns to read, or None for the detected ones, and what to keep of them."""
        if not any(map(BRACKETS.fullmatch, entries)):
            with suppress(InputError):
                self._alone(entries)
                return entries, None
        pieces = [self._split(entry) for entry in entries]
        if all(part is None for _, part in pieces):
            return entries, None
        groups = list(dict.fromkeys(columns for columns, _ in pieces))
        starts, end = {}, 0
        for columns in groups:
            starts[columns], end = end, end + self._shape(columns).width
        kept = []
        for entry, (columns, part) in zip(entries, pieces, strict=True):
            width, names = self._shape(columns)
            whole, where = columns[0] if columns else self._what, f"{self._what}: {entry!r}"
            own = range(width) if part is None else dimensions.chosen(part, names, width, whole, where)
            kept += [starts[columns] + dimension for dimension in own]
        if len(set(kept)) < len(kept):
            raise InputError(
                f"{self._what}: {', '.join(entries)} choose some dimension twice. List each once."
            )
        joined = tuple(column for columns in groups for column in columns or self._detected_columns)
        return None if groups == [None] else joined, Cut(self._what, end, kept)

    def _split(self, entry: str) -> tuple[tuple[str] | None, str | None]:
        """Returns an entry's column, or None for the detected ones, and which part of it is meant."""
        inner = BRACKETS.fullmatch(entry)
        if not inner and dimensions.named(entry, self._detected_names):
            return None, entry
        try:
            found = self._columns_of((entry,))
            if not inner or any(entry in column for column in found):
                return (entry,), None
        except InputError as error:
            if not inner:
                raise self._with_joints(error, entry) from None
        assert inner
        if dimensions.named(entry, self._detected_names) == [] or "*" in entry:
            try:
                is_detected = self._columns_of((inner[1],)) == self._detected_columns
                return None if is_detected and inner[1] == self._what else (inner[1],), inner[2]
            except InputError:
                if inner[1] != self._what or not self._detected_columns:
                    raise
            return None, inner[2]
        return None, entry

    def _columns_of(self, columns: tuple[str, ...] | None) -> tuple[str, ...]:
        return tuple(getattr(self._alone(columns), f"{self._what}_columns"))

    @cached_property
    def _detected_columns(self) -> tuple[str, ...]:
        with suppress(InputError):
            return self._columns_of(None)
        return ()

    @cached_property
    def _detected_names(self) -> tuple[str, ...]:
        with suppress(InputError):
            return self._shape(None).names or ()
        return ()

    def _with_joints(self, error: InputError, entry: str) -> InputError:
        """Adds the nearest joint name to an error about an unknown column."""
        if not self._detected_names or repr(entry) not in str(error):
            return error
        return InputError(f"{error} It is not a joint either. {suggest(entry, self._detected_names)}")


def first_tables(episodes: Sequence["Episode"], count: int = _EPISODES_MEASURED) -> list["Table"]:
    """Returns the first few tables that can be read, or raises the first fault if none can."""
    tables: list[Table] = []
    fault = None
    for episode in episodes:
        try:
            with limits.reading(episode.file):
                tables.append(episode.table())
        except InputError as error:
            fault = fault or error
        if len(tables) == count:
            break
    if fault and not tables:
        raise fault
    return tables


def usual_shape(episodes: Sequence["Episode"], what: str) -> Shape:
    shapes = Counter(shape_of(table, what) for table in first_tables(episodes))
    return shapes.most_common(1)[0][0] if shapes else Shape(0, None)


def shape_of(table: "Table", what: str) -> Shape:
    values = getattr(table, what)
    return Shape(0 if values is None else values.shape[1], getattr(table, f"{what}_names"))
