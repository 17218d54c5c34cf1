"""Reading frames straight from a shard, through its index."""

import os
import weakref
from pathlib import Path

import numpy as np
import simplejpeg

from egopipe.errors import InputError
from egopipe.store import zarr_layout as zarr
from egopipe.store.manifest import REPAIR, EpisodeRecord


class Shard:
    """One camera of one episode. Any thread may read; the file closes with the last reference to this."""

    def __init__(self, store_folder: Path, episode: EpisodeRecord, camera: str) -> None:
        record = episode.cameras[camera]
        self._path = store_folder / episode.path / record.shard
        self._whose = f"episode {episode.id}, camera {camera}"
        self._is_jpeg = record.codec == "jpeg"
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._damaged("the file is missing") from None
        weakref.finalize(self, os.close, self._descriptor)

        size, expected_size = os.fstat(self._descriptor).st_size, episode.files[record.shard].size
        if size != expected_size:
            raise self._damaged(f"it has {size} bytes where {expected_size} were written")
        tail_size = zarr.tail_size(episode.length)
        tail = os.pread(self._descriptor, tail_size, size - tail_size)
        if zarr.seal_of(tail) != record.seal:
            raise self._damaged("its index is not the one that was written")
        self._index = np.frombuffer(tail[zarr.CRC_SIZE : -zarr.CRC_SIZE], "<u8").reshape(-1, 2)

    def decode_into(self, frame: int, out: np.ndarray) -> None:
        """Fill `out`, a contiguous uint8 (H, W, 3), with a frame whose checksum holds."""
        offset, size = self._index[frame].tolist()
        stored = os.pread(self._descriptor, size, offset)
        chunk = stored[: -zarr.CRC_SIZE]
        if len(stored) != size or zarr.crc_of(chunk) != stored[-zarr.CRC_SIZE :]:
            raise self._damaged(f"frame {frame} fails its checksum")
        if not self._is_jpeg:
            out.reshape(-1)[:] = np.frombuffer(chunk, np.uint8)
            return
        try:
            simplejpeg.decode_jpeg(memoryview(chunk)[zarr.VLEN_HEADER.size :], "RGB", buffer=out)
        except ValueError as error:
            raise self._damaged(f"frame {frame} does not decode: {error}") from error

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self._path} ({self._whose}) is damaged: {cause}. {REPAIR}")
