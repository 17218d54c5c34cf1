"""Reads the CSV, parquet or NPZ table beside a video, and finds its state, action, time and task columns."""

import lzma
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.base.text import decode, truth_of
from egopipe.base.threads import READING_NPY
from egopipe.data.sources import limits
from egopipe.data.sources.formats.choosing import choose
from egopipe.data.sources.io import parquet
from egopipe.data.sources.io.spreadsheet import Spreadsheet

_MAX_COLUMNS = 10_000
_USUAL_NAMES = {"state": ("observation.state", "state", "states", "qpos"), "action": ("action", "actions")}
_TIME_NAME = re.compile(r"(?:t|time|time[ _]?stamps?)(?:[ _(\[]+(s|sec|seconds|ms|us|ns)[)\]]?)?", re.I)
_FRAME_NAME = re.compile(r"frame([ _]?(index|idx|id|number|no))?", re.I)
_DAMAGE = (
    *(OSError, EOFError, ValueError, KeyError, OverflowError, RuntimeError),
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
_SECONDS_PER_UNIT = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Sidecar(Protocol):
    """The interface of a table file, whatever its type."""

    names: list[str]
    warnings: list[str]  # about the columns that have been read

    def use(self, names: Sequence[str], with_gaps: Sequence[str] = ()) -> None:
        """Declares the state, action and time columns. Call it before `numbers`.

        In the columns `with_gaps`, an empty cell is NaN.
        """

    def numbers(self, name: str) -> np.ndarray: ...

    def texts(self, name: str) -> list[str]: ...


class _Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.warnings: list[str] = []
        self._table: pa.Table | None = None
        with parquet.opened(path) as file:
            self.names: list[str] = file.schema_arrow.names

    def use(self, names: Sequence[str], with_gaps: Sequence[str] = ()) -> None:
        self._table = self._read(names)

    def numbers(self, name: str) -> np.ndarray:
        column = self._column(name)
        try:
            if not parquet.holds_numbers(column.type):  # such as decimals, or digits as text
                column = column.cast(pa.float64())
            return parquet.numbers(column, name, self._path).astype(np.float64, copy=False)
        except (InputError, pa.ArrowException) as error:
            raise InputError(
                f"The column {name!r} of {self._path} does not hold equally many numbers in each row. "
                "Correct it, or choose other columns."
            ) from error

    def texts(self, name: str) -> list[str]:
        column = self._column(name)
        with limits.reading(self._path, *_DAMAGE):
            values = (column.cast(pa.string()) if pa.types.is_temporal(column.type) else column).to_pylist()
        return _texts(value or "" for value in values)

    def _column(self, name: str) -> pa.ChunkedArray:
        return (self._table if self._table and name in self._table.schema.names else self._read([name]))[name]

    def _read(self, names: Sequence[str]) -> pa.Table:
        with parquet.opened(self._path) as file:
            return parquet.read(file, list(dict.fromkeys(names)), self._path)


class _Npz:
    def __init__(self, path: Path) -> None:
        self._path = path
        with limits.reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
        self._sizes = {each.filename.removesuffix(".npy"): each.file_size for each in members}
        self.names = list(self._sizes)
        self.warnings: list[str] = []

    def use(self, names: Sequence[str], with_gaps: Sequence[str] = ()) -> None:
        limits.check_unpacked(sum(self._sizes[name] for name in set(names)), self._path)

    def numbers(self, name: str) -> np.ndarray:
        self.use([name])
        with (
            limits.reading(self._path, *_DAMAGE),
            zipfile.ZipFile(self._path) as zipped,
            zipped.open(f"{name}.npy") as file,
            READING_NPY,
        ):
            try:
                values = np.lib.format.read_array(file, allow_pickle=False)
            except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
                raise InputError(
                    f"Cannot read {name!r} in {self._path}, which is damaged or holds Python objects, "
                    "and egopipe never unpickles. Save it as a plain array."
                ) from error
        limits.check_rows(len(values) if values.ndim else 1, self._path, "rows")
        return values

    def texts(self, name: str) -> list[str]:
        values = self.numbers(name)
        limits.check_rows(values.size, self._path, "texts")
        return _texts((values.astype(str) if values.dtype.kind in "biufM" else values).ravel().tolist())


def _texts(values: Iterable[object]) -> list[str]:
    decoded = cache(decode)  # a task is repeated in every row
    return [decoded(value) if isinstance(value, bytes) else str(value) for value in values]


_READERS: dict[str, Callable[[Path], Sidecar]] = {
    ".csv": Spreadsheet,
    ".tsv": Spreadsheet,
    ".parquet": _Parquet,
    ".npz": _Npz,
}


def open_sidecar(path: Path) -> Sidecar:
    limits.check_file(path)
    table = _READERS[path.suffix.lower()](path)
    if len(table.names) > _MAX_COLUMNS:
        raise InputError(
            f"{path} has {len(table.names):,} columns, and the limit is {_MAX_COLUMNS:,}. "
            "Remove those that are not needed."
        )
    return table


def choose_columns(
    requested: Sequence[str] | None, what: str, names: Sequence[str], file: Path
) -> tuple[str, ...]:
    """Returns the chosen columns. A name also matches columns that it prefixes, as `state` does `state_0`."""
    if requested is None:
        return next(filter(None, (_family(name, names) for name in _USUAL_NAMES[what])), ())
    columns = [column for name in requested for column in _family(name, names) or (name,)]
    return choose(columns, names, "column", file)


def _family(name: str, names: Sequence[str]) -> tuple[str, ...]:
    if name in names:
        return (name,)
    members = [each for each in names if re.fullmatch(rf"{re.escape(name)}([\W_].*|\d+)?", each, re.I | re.S)]
    numbered = all(re.fullmatch(r"[\W_]*\d+\W*", member[len(name) :]) for member in members)
    return tuple(sorted(members, key=natural_key) if numbered else members)


def mark_values(table: Sidecar, name: str) -> np.ndarray:
    """Returns a column of marks, which people also fill with words, or only in part.

    An empty cell is NaN, and one that cannot be read is infinite.
    """

    def number(cell: str) -> float:
        if (truth := truth_of(cell)) is not None:
            return truth
        try:
            return float(cell.replace(",", ".") or "nan")
        except ValueError:
            return np.inf

    with suppress(InputError):
        if (values := table.numbers(name)).dtype.kind in "biuf":
            return values.astype(np.float64).ravel()
    try:
        return np.array([number(cell.strip()) for cell in table.texts(name)], np.float64)
    except InputError:
        return np.array([np.inf])


def time_columns(names: Sequence[str]) -> dict[str, float]:
    """Returns the columns that are named like times, each with the seconds in its unit."""
    matches = filter(None, map(_TIME_NAME.fullmatch, names))
    return {match[0]: _SECONDS_PER_UNIT.get((match[1] or "").lower(), 1.0) for match in matches}


def task_column(names: Sequence[str]) -> str | None:
    return next((name for name in names if name.lower() == "task"), None)


def frame_column(names: Sequence[str]) -> str | None:
    return next((name for name in names if _FRAME_NAME.fullmatch(name)), None)
