"""Reads zarr arrays from a folder or a zip file. It allows only known codecs, and refuses missing chunks."""

import itertools
import json
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync
from zarr.storage import LocalStore, StorePath, ZipStore

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.data.sources import limits
from egopipe.data.sources.io.arrays import ArrayInfo
from egopipe.data.sources.io.recent import RecentCache
from egopipe.data.sources.io.zarr_codecs import with_bounded_codecs
from egopipe.data.sources.listing import ZARR_METADATA

_MAX_CHUNKS = 2_000_000  # of one array in one episode
_EPISODES_IN_A_LARGE_CHUNK = 2
_NUMBER_TYPE = re.compile(r"[<>|][biuf][1248]|bool|(u?int|float)(8|16|32|64)")
_IMAGE_CODECS = ("imagecodecs_jpeg2k", "imagecodecs_jpegxl", "imagecodecs_jpeg")
# An allow-list, since metadata can name any installed codec, and one of those unpickles.
_CODECS = {
    *("blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma", "shuffle", "delta", "crc32", "crc32c"),
    *("bytes", "transpose", "sharding_indexed", "vlen-bytes", "vlen-utf8", *_IMAGE_CODECS),
}
# What zarr and the codecs under it raise for bad metadata and bad chunks.
_FAULTS = (
    *(OSError, EOFError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError),
    *(SystemError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


def _explaining(what: object) -> AbstractContextManager[None]:
    return limits.reading(what, *_FAULTS)


class Folder:
    """The files of a zarr group, by their paths from it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def store(self, name: str) -> StorePath:
        return StorePath(LocalStore(self.path / name, read_only=True))

    def children(self, group: str) -> list[str]:
        return sorted(child.name for child in (self.path / group).glob("*") if child.is_dir())

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def read(self, name: str) -> bytes:
        limits.check_metadata_file(self.path / name)
        return (self.path / name).read_bytes()

    def file_of(self, name: str) -> Path:
        return self.path / name


class Archive:
    """The files of a zarr group in a zip file. The group is the folder that holds `landmark`."""

    def __init__(self, path: Path, landmark: str) -> None:
        self.path = path
        limits.check_file(path)
        with _explaining(path):
            self._zip = zipfile.ZipFile(path)
            self._store = sync(ZipStore.open(path, mode="r"))
        for member in self._zip.infolist():
            limits.check_unpacked(member.file_size, f"{member.filename} in {path}")
        names = self._zip.namelist()
        marks = [f"/{landmark}/{metadata}" for metadata in ZARR_METADATA]
        self.roots = sorted(
            {f"/{n}".removesuffix(m)[1:] for m in marks for n in names if f"/{n}".endswith(m)}
        )
        self._prefix = f"{self.roots[0]}/".lstrip("/") if self.roots else ""
        self._names = {name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)}

    def store(self, name: str) -> StorePath:
        return StorePath(self._store, self._prefix + name)

    def children(self, group: str) -> list[str]:
        parts = (name.split("/") for name in self._names)
        return sorted({part[1] for part in parts if len(part) > 2 and part[0] == group})

    def has(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str) -> bytes:
        limits.check_metadata_size(self._zip.getinfo(self._prefix + name).file_size, f"{name} in {self.path}")
        return self._zip.read(self._prefix + name)

    def file_of(self, name: str) -> Path:
        return self.path


def read_metadata(files: Folder | Archive, name: str) -> dict[str, Any]:
    with _explaining(f"{name!r} in {files.path}"):
        return dict(json.loads(files.read(name)))


def arrays_in(files: Folder | Archive, group: str = "") -> dict[str, "ZarrArray"]:
    """Returns the arrays with rows that lie directly in `group`, by name."""
    arrays = {}
    for name in files.children(group):
        key = f"{group}/{name}".lstrip("/")
        paths = [path for metadata in ZARR_METADATA if files.has(path := f"{key}/{metadata}")]
        if not paths and not name.startswith(".") and not files.has(f"{key}/.zgroup"):
            raise InputError(
                f"{key!r} in {files.path} has no zarr.json or .zarray. Copy the recording again."
            )
        if paths and (metadata := read_metadata(files, paths[0])).get("shape"):
            arrays[name] = ZarrArray(files, key, metadata)
    return arrays


class ZarrArray:
    """A zarr array as a `StoredArray`."""

    may_be_zeros = False  # set by a format in which missing chunks are expected

    def __init__(self, files: Folder | Archive, key: str, metadata: dict[str, Any]) -> None:
        self._files, self._key, self._metadata = files, key, metadata
        self._large_chunks: RecentCache[np.ndarray] = RecentCache(lambda rows: rows.nbytes)
        with _explaining(f"The metadata of {key!r} in {files.path}"):
            self._codecs = list(_codec_names(metadata))
            compressor = (metadata.get("compressor") or {}).get("id")
            image_codec = compressor if compressor in _IMAGE_CODECS else None
            first, *others = _chunk_shape(metadata)
            self.info = ArrayInfo(
                files.path,
                key,
                tuple(map(int, metadata["shape"])),
                _dtype(metadata),
                chunks=(int(first), *map(int, others)),
                codec=(image_codec or "raw").removeprefix("imagecodecs_"),
                lossless=image_codec is None,
            )

    def read(self, rows: range) -> Iterator[np.ndarray]:
        # Zarr may omit an all-zero chunk. That is plausible only for one number a row, such as a gripper.
        if (self.info.width > 1 and not self.may_be_zeros) or not self.info.is_numeric:
            self._check_chunks(rows)
        step = self.info.chunk_rows
        # An array whose rows are read from its start may be one episode's own, of which there are thousands.
        if not rows.start or step <= _EPISODES_IN_A_LARGE_CHUNK * len(rows):
            yield from map(self._rows, self.info.blocks(rows))
            return
        # Keep a large chunk, which would otherwise be unpacked again for each of its episodes.
        for block in self.info.blocks(rows):
            for start in range(block.start - block.start % step, block.stop, step):
                chunk = self._large_chunks.get(start, partial(self._rows, slice(start, start + step)))
                yield chunk[max(block.start - start, 0) : block.stop - start].copy()

    def _rows(self, block: slice) -> np.ndarray:
        array, last = self._array, min(block.stop, self.info.shape[0]) - 1
        with _explaining(f"{self.info}, in rows {block.start} to {last},"):
            return np.asarray(array[block])

    def packed(self, rows: range) -> Iterator[bytes] | None:
        if self.info.lossless or self.info.chunk_rows > 1:
            return None
        self._check_chunks(rows)
        return map(self._read_chunk, self._chunk_names(rows))

    def cached(self, rows: range, digests: FileDigests, compute: Callable[[], str]) -> str:
        self._check_chunks(rows)
        status = {file: file.stat() for file in set(self.files(rows))}
        newest = max(status, key=lambda file: (status[file].st_ctime_ns, file))
        others = sorted((each.st_ino, each.st_size, each.st_ctime_ns) for each in status.values())
        part = fingerprint([self._key, str(rows), repr(self._metadata), others])
        return digests.of_part(newest, part, compute)

    def files(self, rows: range) -> list[Path]:
        return [self._files.file_of(name) for name in self._chunk_names(rows)]

    def warnings(self, rows: range) -> list[str]:
        """Returns a warning about a missing chunk, which `read` accepts in a column of one number a row."""
        absent = self._absent_chunks(rows)
        return [f"{self.info} has no chunk {name}, which zarr reads as zeros." for name in absent[:1]]

    def _absent_chunks(self, rows: range) -> list[str]:
        return [name for name in self._chunk_names(rows) if not self._files.has(name)]

    def _check_chunks(self, rows: range) -> None:
        if absent := self._absent_chunks(rows):
            raise InputError(
                f"{self.info} lacks {len(absent)} of the episode's {len(self._chunk_names(rows))} chunks, "
                f"such as {absent[0]}. Copy the recording again, or if they are truly all zeros, "
                "save it with write_empty_chunks=True."
            )

    def _read_chunk(self, name: str) -> bytes:
        with _explaining(f"{name} in {self._files.path}"):
            return self._files.read(name)

    def _chunk_names(self, rows: range) -> list[str]:
        """Returns the names of the chunks that hold these rows, or of the shards if there are any."""
        array = self._array
        with _explaining(f"The metadata of {self.info}"):
            first, *rest = array.shards or array.chunks
            across = [range(-(-size // step)) for size, step in zip(array.shape[1:], rest, strict=True)]
            down = range(rows.start // first, -(-rows.stop // first))
            count = math.prod(map(len, (down, *across)))
        if count > _MAX_CHUNKS:
            raise InputError(
                f"{self.info} has {count:,} chunks in one episode, and the limit is {_MAX_CHUNKS:,}. "
                "Save it in larger chunks."
            )
        positions = itertools.product(down, *across) if count else ()
        return [f"{self._key}/{array.metadata.encode_chunk_key(position)}" for position in positions]

    @cached_property
    def _array(self) -> zarr.Array:
        if unknown := [name for name in self._codecs if name not in _CODECS]:
            raise InputError(
                f"{self.info} needs the codec {unknown[0]!r}, which egopipe does not run: a codec such as "
                "pickle can execute code. Save the array with Blosc or Zstandard."
            )
        if not set(self._codecs).isdisjoint(_IMAGE_CODECS) and not find_spec("imagecodecs"):
            raise limits.NotInstalled(
                f"{self.info} holds {self.info.codec} images, which need the package imagecodecs. "
                "Install it with `pip install 'egopipe[umi]'`."
            )
        with _explaining(f"The metadata of {self.info}"):
            metadata = with_bounded_codecs(self._metadata, self.info)
            return zarr.Array.from_dict(self._files.store(self._key), metadata)


def _codec_names(metadata: dict[str, Any]) -> Iterator[str]:
    """Yields the name of every codec, in either zarr format and also inside shards."""
    for field in ("compressor", "filters", "codecs", "index_codecs"):
        value = metadata.get(field) or []
        for codec in value if isinstance(value, list) else [value]:
            for name in ("id", "name"):
                if name in codec:
                    yield str(codec[name]).removeprefix("numcodecs.")
            yield from _codec_names(codec.get("configuration") or {})


def _chunk_shape(metadata: dict[str, Any]) -> list[int]:
    """Returns the shape of what is unpacked in one piece, which in a shard is the inner chunk."""
    if "chunks" in metadata:
        return metadata["chunks"]
    for codec in metadata["codecs"]:
        if codec["name"] == "sharding_indexed":
            return codec["configuration"]["chunk_shape"]
    return metadata["chunk_grid"]["configuration"]["chunk_shape"]


def _dtype(metadata: dict[str, Any]) -> np.dtype:
    """Returns a number type, or `object` for text, bytes and all else."""
    name = metadata.get("dtype", metadata.get("data_type"))
    is_number = isinstance(name, str) and _NUMBER_TYPE.fullmatch(name)
    return np.dtype(name if is_number else object)
