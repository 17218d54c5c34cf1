"""Read frames directly from a zarr shard, through its index."""

import os
from pathlib import Path

import numpy as np
import simplejpeg

from egopipe.base.errors import InputError
from egopipe.data.store import zarr_layout as zarr
from egopipe.data.store.manifest import REPAIR, EpisodeRecord


class Shard:
    """A thread-safe reader for one camera of one episode.

    It keeps the index but no open file, so the limit on open files does not limit the number of shards.
    """

    def __init__(self, store_folder: Path, episode: EpisodeRecord, camera: str) -> None:
        record = episode.cameras[camera]
        self.frame_shape = (record.height, record.width, 3)
        self._path = os.fspath(store_folder / episode.path / record.shard)
        self._whose = f"episode {episode.id}, camera {camera}"
        self._is_jpeg = record.codec == "jpeg"

        size, tail_size = episode.files[record.shard].size, zarr.tail_size(episode.length)
        tail = np.empty(tail_size + 1, np.uint8)  # the extra byte detects a file that has grown
        if self._read(size - tail_size, tail) != tail_size:
            raise self._damaged(f"it has {Path(self._path).stat().st_size} bytes where {size} were written")
        if zarr.seal_of(tail[:-1].tobytes()) != record.seal:
            raise self._damaged("its index is not the one that was written")
        self._index = tail[zarr.CRC_SIZE : tail_size - zarr.CRC_SIZE].view("<u8").reshape(-1, 2)

    def decode_into(self, frame: int, out: np.ndarray) -> None:
        """Verify a frame's checksum and decode it into `out`, a contiguous uint8 (H, W, 3)."""
        offset, size = self._index[frame].tolist()
        chunk = np.empty(size - zarr.CRC_SIZE, np.uint8) if self._is_jpeg else out
        checksum = bytearray(zarr.CRC_SIZE)
        if self._read(offset, chunk, checksum) != size or zarr.crc_of(chunk) != checksum:
            raise self._damaged(f"frame {frame} fails its checksum")
        if self._is_jpeg:
            try:
                simplejpeg.decode_jpeg(chunk[zarr.VLEN_HEADER.size :], "RGB", buffer=out)
            except ValueError as error:
                raise self._damaged(f"frame {frame} does not decode: {error}") from error

    def _read(self, offset: int, *buffers: np.ndarray | bytearray) -> int:
        """Fill the buffers from `offset` on, and return the number of bytes read."""
        try:
            descriptor = os.open(self._path, os.O_RDONLY)
            try:
                return os.preadv(descriptor, buffers, offset)  # type: ignore[arg-type]
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise self._damaged("the file is missing") from None
        except OSError as error:
            raise InputError(
                f"Cannot read {self._path} ({self._whose}): {error.strerror}. Check its disk and permissions."
            ) from error

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} ({self._whose}) is damaged: {cause}. {REPAIR}")
