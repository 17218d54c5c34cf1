"""The CSV, parquet or NPZ table that lies beside a video, and which of its columns mean what."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.data.sources import limits
from egopipe.data.sources.arrays import MAX_READ_BYTES
from egopipe.data.sources.choosing import choose
from egopipe.data.sources.spreadsheet import Spreadsheet

_USUAL_NAMES = {"state": ("observation.state", "state", "states", "qpos"), "action": ("action", "actions")}
_TIME_NAME = re.compile(r"(?:t|time|timestamps?)(?:[ _(\[]+(s|sec|seconds|ms|us|ns)[)\]]?)?", re.I)
_SECONDS_PER_UNIT = {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}


class Sidecar(Protocol):
    names: list[str]

    def numbers(self, name: str) -> np.ndarray: ...

    def texts(self, name: str) -> list[str]: ...


class _Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _explaining(path):
            metadata = pq.read_metadata(path)
            _check_size(
                sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)), path
            )
            with pq.ParquetFile(path) as file:
                self._table = file.read(use_threads=False)
        self.names: list[str] = self._table.column_names

    def numbers(self, name: str) -> np.ndarray:
        with _explaining(self._path):
            values = self._table.column(name).to_pylist()
        try:
            return np.array(values, np.float64)  # a null becomes NaN, and is reported as that
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The column {name!r} of {self._path} does not hold equally many numbers in each row. "
                "Correct it, or choose other columns."
            ) from error

    def texts(self, name: str) -> list[str]:
        return [str(value or "") for value in self._table.column(name).to_pylist()]


class _Npz:
    def __init__(self, path: Path) -> None:
        self._path = path
        with _explaining(path), zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), path)
            self.names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]

    def numbers(self, name: str) -> np.ndarray:
        with _explaining(self._path), np.load(self._path, allow_pickle=False) as arrays:
            try:
                return arrays[name]
            except ValueError as error:
                raise InputError(
                    f"Cannot read {name!r} in {self._path}, which is damaged or holds Python objects, "
                    "and egopipe never unpickles. Save it as a plain array."
                ) from error

    def texts(self, name: str) -> list[str]:
        return self.numbers(name).astype(str).ravel().tolist()


_READERS: dict[str, Callable[[Path], Sidecar]] = {
    ".csv": Spreadsheet,
    ".tsv": Spreadsheet,
    ".parquet": _Parquet,
    ".npz": _Npz,
}
SUFFIXES = tuple(_READERS)


def open_sidecar(path: Path) -> Sidecar:
    limits.check_file(path)
    _check_size(path.stat().st_size, path)
    return _READERS[path.suffix.lower()](path)


def choose_columns(
    requested: Sequence[str] | None, what: str, names: Sequence[str], file: Path
) -> tuple[str, ...]:
    """A name stands for that column, or else for all that it begins, as `state` does for `state_0`."""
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


def time_column(names: Sequence[str]) -> tuple[str, float] | None:
    """The column of times, and the seconds in its unit."""
    for name in names:
        if match := _TIME_NAME.fullmatch(name):
            return name, _SECONDS_PER_UNIT.get((match[1] or "").lower(), 1.0)
    return None


def task_column(names: Sequence[str]) -> str | None:
    return next((name for name in names if name.lower() == "task"), None)


def _check_size(size: int, path: Path) -> None:
    if size > MAX_READ_BYTES:
        raise InputError(
            f"{path} holds {size / 2**30:.1f} GiB, and the limit for a table is "
            f"{MAX_READ_BYTES // 2**30} GiB. Remove the columns that are not needed."
        )


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        KeyError,
        MemoryError,
        RuntimeError,
        pa.ArrowException,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} ({path.stat().st_size:,} bytes) is truncated or damaged: {error}. Copy or save it again."
        ) from error
