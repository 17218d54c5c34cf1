"""Cameras whose frames are encoded images inside the parquet files."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Footage, Frame
from egopipe.data.sources.formats.lerobot.metadata import RESTORE
from egopipe.data.sources.io import parquet
from egopipe.data.sources.io.images import footage_of, frame_from_bytes
from egopipe.data.sources.listing import inside

_KEPT_GROUP_BYTES = 48 * 2**20
_ROWS_PER_BATCH = 32


class ImageColumns:
    """Reads image cells in bounded memory. Small row groups are cached, since one can hold many episodes."""

    def __init__(self) -> None:
        self._groups = lru_cache(maxsize=8)(_row_groups)
        self._whole_group = lru_cache(maxsize=4)(_whole_group)
        # The image files that were read, for episodes whose cells hold paths.
        self.named_files: dict[tuple[Path, str, int], list[Path]] = {}

    def cells(self, path: Path, column: str, positions: np.ndarray) -> Iterator[Any]:
        starts, sizes = self._groups(path)
        groups = np.searchsorted(starts, positions, side="right") - 1
        breaks = np.flatnonzero((np.diff(groups) != 0) | (np.diff(positions) < 0)) + 1
        for run, group in zip(np.split(positions, breaks), groups[np.r_[0, breaks]].tolist(), strict=True):
            rows = (run - starts[group]).tolist()
            if sizes[group] <= _KEPT_GROUP_BYTES:
                cells = self._whole_group(path, column, group)
                yield from (cells[row].as_py() for row in rows)
            else:
                yield from _streamed(path, column, group, set(rows))


def _row_groups(path: Path) -> tuple[np.ndarray, list[int]]:
    """Returns the first row and the unpacked size of each group."""
    with parquet.opened(path) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    return np.cumsum([0, *(group.num_rows for group in groups)]), [group.total_byte_size for group in groups]


def _whole_group(path: Path, column: str, group: int) -> pa.ChunkedArray:
    with parquet.opened(path) as file:
        _require(column, file.schema_arrow, path)
        return parquet.read(file, [column], path, group)[column]


def _streamed(path: Path, column: str, group: int, rows: set[int]) -> Iterator[Any]:
    with parquet.opened(path) as file:
        _require(column, file.schema_arrow, path)
        stored = file.metadata.row_group(group)
        limits.check_unpacked(stored.total_byte_size // max(1, stored.num_rows // _ROWS_PER_BATCH), path)
        batches = file.iter_batches(_ROWS_PER_BATCH, [group], [column], use_threads=False)
        cells = (cell for batch in batches for cell in batch[column])
        for row, cell in zip(range(max(rows) + 1), cells, strict=False):
            if row in rows:
                yield cell.as_py()


def _require(column: str, schema: pa.Schema, path: Path) -> None:
    if column not in schema.names or not parquet.holds_images(schema.field(column).type):
        raise InputError(f"{path} has no column of images {column!r}, as other episodes have. {RESTORE}")


@dataclass(frozen=True)
class EmbeddedCamera:
    columns: ImageColumns
    root: Path
    path: Path
    column: str
    positions: np.ndarray

    def probe(self, digests: FileDigests) -> Footage:
        return footage_of(self._images())

    def frames(self) -> Iterator[Frame]:
        return (frame_from_bytes(data, where) for where, data in self._images())

    def files(self) -> Iterator[Path]:
        yield self.path
        yield from self.columns.named_files.get((self.path, self.column, int(self.positions[0])), ())

    def _images(self) -> Iterator[tuple[str, bytes]]:
        named = self.columns.named_files[self.path, self.column, int(self.positions[0])] = []
        for number, cell in enumerate(self.columns.cells(self.path, self.column, self.positions)):
            where = f"Frame {number} of {self.column} in {self.path}"
            data, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
            if not data and isinstance(name, str):
                file = inside(self.root, name)
                limits.check_file(file)
                named.append(file)
                data = file.read_bytes()
            if not data:
                raise InputError(f"{where} is empty. {RESTORE}")
            yield where, data
