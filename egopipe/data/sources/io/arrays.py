"""Reads HDF5 and zarr arrays with one row per frame, as numbers or as a camera."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Footage, Frame
from egopipe.data.sources.io.images import footage_of, frame_from_array, frame_from_bytes, image_size

_BLOCK_BYTES = 16 * 2**20
_ENCODED_IMAGE_BYTES = 2**18  # a guess, for arrays that do not state the size of a row


@dataclass(frozen=True)
class ArrayInfo:
    """The location, shape and storage of an array."""

    file: Path
    key: str
    shape: tuple[int, ...]  # never empty
    dtype: np.dtype
    chunks: tuple[int, ...]  # the shape of what is unpacked in one piece
    codec: str = "raw"
    lossless: bool = True

    def __str__(self) -> str:
        return f"{self.key!r} in {self.file}"

    @property
    def chunk_rows(self) -> int:
        return max(1, self.chunks[0])

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def holds_bytes(self) -> bool:
        """Returns whether each row is a string of bytes, or of uint8 padded to one length."""
        if len(self.shape) == 1:
            return self.dtype.kind in "OSV"
        return len(self.shape) == 2 and self.dtype == np.uint8

    @property
    def holds_pixels(self) -> bool:
        return self.is_numeric and image_size(self.shape[1:]) is not None

    def blocks(self, rows: range) -> Iterator[slice]:
        """Yields `rows` in pieces of bounded size that split no chunk, so that none is unpacked twice."""
        row_bytes = self.width * self.dtype.itemsize
        block_bytes = min(self.chunk_rows, self.shape[0]) * row_bytes
        if max(block_bytes, math.prod(self.chunks) * self.dtype.itemsize) > limits.MAX_READ_BYTES:
            raise InputError(
                f"{self} has chunks of {self.chunk_rows:,} rows of {row_bytes:,} bytes, and the limit is "
                f"{limits.MAX_READ_BYTES // 2**30} GiB a chunk. Save it in smaller chunks."
            )
        if self.dtype.kind == "O":
            row_bytes = _ENCODED_IMAGE_BYTES
        step = self.chunk_rows * max(1, _BLOCK_BYTES // max(1, row_bytes * self.chunk_rows))
        for start in range(rows.start - rows.start % step, rows.stop, step):
            yield slice(max(start, rows.start), min(start + step, rows.stop))


class StoredArray(Protocol):
    """The interface that HDF5 and zarr arrays share."""

    @property
    def info(self) -> ArrayInfo: ...

    def read(self, rows: range) -> Iterator[np.ndarray]:
        """Yields the rows in blocks. Raises InputError for rows that are damaged or were never written."""

    def warnings(self, rows: range) -> list[str]:
        """Returns warnings about rows that can be read but may be wrong."""

    def files(self, rows: range) -> list[Path]:
        """Returns the files that hold these rows."""

    def packed(self, rows: range) -> Iterator[bytes] | None:
        """Returns the rows' compressed bytes if each row is its own chunk and slow to decode, else None."""

    def cached(self, rows: range, digests: FileDigests, compute: Callable[[], str]) -> str:
        """Returns the result of `compute`, cached for as long as the rows' files stay the same."""


def check_rows(array: ArrayInfo, rows: range) -> None:
    """Refuses rows that lie beyond the array or exceed the limit."""
    limits.check_rows(rows.stop - rows.start, f"An episode of {array.file}")
    if array.shape[0] < rows.stop:
        raise InputError(
            f"{array} has {array.shape[0]} rows, and the episode needs {rows.stop}. "
            "Record or copy the episode again."
        )


def read_numbers(array: StoredArray, rows: range) -> np.ndarray:
    info = array.info
    check_rows(info, rows)
    limits.check_numbers(len(rows) * info.width, info)
    return np.concatenate([np.empty((0, *info.shape[1:]), info.dtype), *array.read(rows)])


@dataclass(frozen=True)
class ArrayCamera:
    """A camera whose frames are rows of an array, as pixels or as encoded images."""

    array: StoredArray
    rows: range
    bgr: bool = False

    def probe(self, digests: FileDigests) -> Footage:
        info = self.array.info
        check_rows(info, self.rows)
        first = self._first_frame()
        limits.check_frame_size(first.height, first.width, info)
        content = self.array.cached(self.rows, digests, self._digest)
        return replace(first, digest=fingerprint([content, first.height, first.width, self.bgr]))

    def frames(self) -> Iterator[Frame]:
        return self._as_frames(self._each_row())

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        blocks = ((row, block) for row in rows for block in self.array.read(self.rows[row : row + 1]))
        return self._as_frames((f"Frame {row} of {self.array.info}", block[0]) for row, block in blocks)

    def _as_frames(self, rows: Iterator[tuple[str, np.ndarray]]) -> Iterator[Frame]:
        check_rows(self.array.info, self.rows)
        if self.array.info.holds_bytes:
            for where, row in rows:
                yield frame_from_bytes(bytes(row), where, bgr=self.bgr)
        else:
            white = self._white()
            for where, row in rows:
                yield frame_from_array(row, where, bgr=self.bgr, white=white)

    def files(self) -> list[Path]:
        return self.array.files(self.rows)

    def _each_row(self, count: int | None = None) -> Iterator[tuple[str, np.ndarray]]:
        rows = (row for block in self.array.read(self.rows[:count]) for row in block)
        for number, row in enumerate(rows):
            yield f"Frame {number} of {self.array.info}", row

    def _encoded(self, count: int | None = None) -> Iterator[tuple[str, bytes]]:
        return ((where, bytes(row)) for where, row in self._each_row(count))

    def _first_frame(self) -> Footage:
        info = self.array.info
        if size := image_size(info.shape[1:]):
            return Footage(*size, info.codec, info.lossless, digest="")
        if info.holds_bytes:
            return footage_of(self._encoded(count=1))
        raise InputError(
            f"{info} has the shape {info.shape}, and so holds no colour images. "
            "Leave the episode out, or the camera with `cameras`."
        )

    def _digest(self) -> str:
        packed = self.array.packed(self.rows)
        if not packed and self.array.info.holds_bytes:
            return footage_of(self._encoded()).digest
        digest = hashlib.sha256()
        blocks = (np.ascontiguousarray(block).data for block in self.array.read(self.rows))
        for piece in packed or blocks:
            digest.update(piece)
        return digest.hexdigest()

    def _white(self) -> int:
        """Returns the value of white. Floats run to 1 or to 255, and only the values tell which."""
        if self.array.info.dtype.kind != "f":
            return 255
        return 255 if any(block.max() > 1.001 for block in self.array.read(self.rows)) else 1
