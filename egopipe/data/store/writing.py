"""Write one episode into a scratch folder, and commit it with a rename."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from egopipe.base.errors import EgopipeError
from egopipe.base.files import link, partial_name
from egopipe.base.hashes import fingerprint
from egopipe.data.marks import MARK_TYPES, Marks
from egopipe.data.store import zarr_layout as zarr
from egopipe.data.store.manifest import (
    STORE_FORMAT_VERSION,
    CameraRecord,
    Codec,
    EpisodeRecord,
    FileRecord,
    column_file,
)
from egopipe.layout import EPISODES

_MISSING_CHUNK = (2**64 - 1, 2**64 - 1)  # as zarr marks it in a shard's index


def safe_name(text: str) -> str:
    """Return the text if it is a safe file name, and otherwise a safe name that a hash makes unique."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", text)[:60].lstrip("_-")
    return text if plain == text and text else f"{plain or 'x'}-{fingerprint(text)[:8]}"


def episode_path(episode_id: str, content_fingerprint: str) -> str:
    """Return an episode's folder, relative to the store."""
    return f"{EPISODES}/{safe_name(episode_id)}-{content_fingerprint}.zarr"


def committed_record(store_folder: Path, path: str) -> EpisodeRecord | None:
    """Return the record in a committed episode's attributes, or None if it cannot be read."""
    try:
        return EpisodeRecord(**json.loads((store_folder / path / zarr.METADATA).read_bytes())["attributes"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


class EpisodeWriter:
    """A context manager that writes one episode atomically.

    Several threads may each add a camera. Leaving the `with` block without `commit` leaves no files.
    """

    def __init__(self, store_folder: Path, path: str, length: int) -> None:
        self._path, self._length = path, length
        self._target = store_folder / path
        self._scratch = partial_name(self._target)
        self._files: dict[str, FileRecord] = {}
        self._cameras: dict[str, CameraRecord] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def add_camera(
        self, name: str, frames: Iterable[bytes | None], height: int, width: int, codec: Codec
    ) -> None:
        """Stream `frames`, each a JPEG file or raw RGB bytes, into the camera's shard. None skips one."""
        array = f"images/{safe_name(name)}"
        shard = f"{array}/{zarr.shard_key(codec)}"
        tail = self._write(shard, self._shard_pieces(name, frames, codec))
        self._write_metadata(array, zarr.camera_metadata(self._length, height, width, codec))
        seal = zarr.seal_of(tail)
        self._cameras[name] = CameraRecord(height=height, width=width, codec=codec, shard=shard, seal=seal)

    def link_camera(self, name: str, shard: Path, camera: CameraRecord, written: FileRecord) -> None:
        """Reuse another episode's shard through a hard link, without encoding it again."""
        array = f"images/{safe_name(name)}"
        own = f"{array}/{zarr.shard_key(camera.codec)}"
        link(shard, self._scratch / own)
        self._files[own], self._cameras[name] = written, replace(camera, shard=own)
        self._write_metadata(
            array, zarr.camera_metadata(self._length, camera.height, camera.width, camera.codec)
        )

    def commit(
        self,
        episode_id: str,
        fps: float,
        state: np.ndarray | None,
        action: np.ndarray | None,
        tasks: Sequence[str] = (),
        task_index: np.ndarray | None = None,
        label: str | None = None,
        findings: dict[str, Any] | None = None,
        marks: Marks | None = None,
    ) -> EpisodeRecord:
        """Write the numeric columns and move the episode into place, replacing any of the same name."""
        columns = {"state": state, "action": action, "task_index": task_index if len(tasks) > 1 else None}
        for name, values in columns.items():
            if values is not None:
                self._add_column(name, values.astype("<i4" if name == "task_index" else "<f4"))
        for name, values in (marks or {}).items():
            self._add_column(name, values.astype(MARK_TYPES[name]))
        if self._cameras:
            self._write_metadata("images", zarr.group_metadata({}))
        record = EpisodeRecord(
            id=episode_id,
            path=self._path,
            length=self._length,
            fps=fps,
            tasks=tuple(tasks),
            label=label,
            state_dim=None if state is None else state.shape[1],
            action_dim=None if action is None else action.shape[1],
            cameras=dict(sorted(self._cameras.items())),
            files=dict(sorted(self._files.items())),
            findings=findings or {},
        )
        attributes = {"format_version": STORE_FORMAT_VERSION, **record.model_dump(mode="json")}
        self._write_metadata(".", zarr.group_metadata(attributes))
        shutil.rmtree(self._target, ignore_errors=True)
        self._scratch.rename(self._target)
        return record

    def _shard_pieces(self, camera: str, frames: Iterable[bytes | None], codec: Codec) -> Iterator[bytes]:
        """Yield the shard's bytes in order. The last piece is its tail."""
        index, offset, last_crc = [], 0, b""
        for frame in frames:
            if frame is None:
                index.append(_MISSING_CHUNK)
                continue
            chunk = zarr.VLEN_HEADER.pack(1, len(frame)) + frame if codec == "jpeg" else frame
            # Each checksum is held back by one frame, so that the last one is part of the tail.
            yield last_crc
            yield chunk
            last_crc = zarr.crc_of(chunk)
            index.append((offset, len(chunk) + zarr.CRC_SIZE))
            offset += len(chunk) + zarr.CRC_SIZE
        self._check_rows(f"camera {camera!r}", len(index))
        index_bytes = np.array(index, "<u8").tobytes()
        yield last_crc + index_bytes + zarr.crc_of(index_bytes)

    def _add_column(self, name: str, values: np.ndarray) -> None:
        self._check_rows(name, len(values))
        data = values.tobytes()
        self._write(column_file(name), [data, zarr.crc_of(data)])
        self._write_metadata(name, zarr.column_metadata(values.shape, values.dtype.name))

    def _check_rows(self, what: str, rows: int) -> None:
        if rows != self._length:
            raise EgopipeError(f"{self._target}: {what} has {rows} rows, and the episode has {self._length}.")

    def _write_metadata(self, node: str, metadata: dict[str, Any]) -> None:
        self._write(f"{node}/{zarr.METADATA}", [json.dumps(metadata).encode()])

    def _write(self, relative: str, pieces: Iterable[bytes]) -> bytes:
        """Write a file, record its size and checksum, and return its last piece."""
        path = self._scratch / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        digest, piece = hashlib.sha256(), b""
        with path.open("wb", buffering=1 << 20) as file:
            for piece in pieces:
                file.write(piece)
                digest.update(piece)
            file.flush()
            os.fsync(file.fileno())
            self._files[relative] = FileRecord(size=file.tell(), sha256=digest.hexdigest())
        return piece
