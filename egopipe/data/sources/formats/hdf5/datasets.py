"""Reads HDF5 datasets safely. Links to other files are never followed."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import h5py
import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests, signature_of
from egopipe.base.text import decode, truth_of
from egopipe.data.sources import limits
from egopipe.data.sources.formats.array_episode import Inventory, is_color_camera
from egopipe.data.sources.formats.hdf5 import SUFFIXES
from egopipe.data.sources.formats.hdf5.chunks import check_chunks
from egopipe.data.sources.io.arrays import ArrayInfo
from egopipe.data.sources.io.images import is_encoded_image
from egopipe.data.sources.listing import FileTree

_DEEPEST_GROUP = 4  # groups can contain themselves


def find(tree: FileTree) -> dict[str, Path]:
    return {episode: tree.file(name) for episode, name in tree.by_id(SUFFIXES).items()}


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    """Opens an HDF5 file, and turns h5py's errors into an InputError."""
    limits.check_file(path)
    try:
        with h5py.File(path, "r") as file:
            yield file
    except InputError:
        raise
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, SystemError) as error:
        limits.raise_if_machine_fault(error, path)
        raise InputError(
            f"{path} ({path.stat().st_size:,} bytes) is truncated, damaged or not HDF5: {error}. "
            "Copy or record it again."
        ) from error


def member(group: h5py.Group, name: str) -> h5py.Group | h5py.Dataset | None:
    """Returns a direct member of `group`, unless its data lies in another file."""
    link = group.get(name, getlink=True)
    outside = isinstance(link, h5py.ExternalLink)
    if isinstance(link, h5py.SoftLink):  # which could lead through an external link
        path = Path(group.file.filename)
        outside = _has_external_links(path, *signature_of(path.stat()))
    found = None if outside else group.get(name)
    if outside or (isinstance(found, h5py.Dataset) and (found.is_virtual or found.external)):
        raise InputError(
            f"{name!r} in {group.file.filename} links to another file, and egopipe follows no such link. "
            "Copy the data into the file itself."
        )
    return found


@lru_cache(maxsize=8)
def _has_external_links(path: Path, *signature: int) -> bool:
    """Returns whether a file has any external link. `signature` is part of the cache key."""
    with opened(path) as file:
        return bool(file.visititems_links(lambda _, to: isinstance(to, h5py.ExternalLink) or None))


def marked_success(group: h5py.Group) -> bool | None:
    """Returns the `success` attribute of an episode's group, if it has one that is true or false."""
    mark = np.asarray(group.attrs.get("success")).ravel().tolist()
    text = (decode(mark[0]) if isinstance(mark[0], bytes) else str(mark[0])) if mark else ""
    return truth_of(text)


def arrays_in(group: h5py.Group, file: Path, skip: tuple[str, ...] = ()) -> dict[str, "Hdf5Array"]:
    """Returns every dataset with rows, by its path from `group`."""
    arrays = {}
    for key, dataset in _datasets(group, skip):
        chunks = dataset.chunks or (1, *dataset.shape[1:])
        path = f"{group.name}/{key}".lstrip("/")
        arrays[key] = Hdf5Array(ArrayInfo(file, path, dataset.shape, dataset.dtype, chunks))
    return arrays


def color_cameras(inventory: Inventory) -> list[str]:
    """Returns the keys of the colour cameras.

    An array of bytes counts if its first row is an encoded image.
    """

    def holds_images(info: ArrayInfo) -> bool:
        with suppress(InputError, TypeError):
            if info.holds_bytes and info.shape[0]:
                return is_encoded_image(bytes(next(Hdf5Array(info).read(range(1)))[0]))
        return not info.holds_bytes or bool(re.search("(?i)image|rgb|cam", info.key))

    return [
        key for key, info in inventory.arrays.items() if is_color_camera(info, True) and holds_images(info)
    ]


def _datasets(
    group: h5py.Group, skip: tuple[str, ...], prefix: str = ""
) -> Iterator[tuple[str, h5py.Dataset]]:
    for name in group:
        found = None if name in skip else member(group, name)
        if isinstance(found, h5py.Dataset) and found.shape:
            yield f"{prefix}{name}", found
        elif isinstance(found, h5py.Group) and prefix.count("/") < _DEEPEST_GROUP:
            yield from _datasets(found, skip, f"{prefix}{name}/")


@dataclass(frozen=True)
class Hdf5Array:
    """A dataset that opens its file for each read, so that thousands of episodes hold no file handles."""

    info: ArrayInfo

    def read(self, rows: range) -> Iterator[np.ndarray]:
        with opened(self.info.file) as file:
            dataset = file[self.info.key]
            self._check_readable(dataset)
            for block in self.info.blocks(rows):
                yield dataset[block]

    def warnings(self, rows: range) -> list[str]:
        return []

    def files(self, rows: range) -> list[Path]:
        return [self.info.file]

    def packed(self, rows: range) -> None:
        return None

    def cached(self, rows: range, digests: FileDigests, compute: Callable[[], str]) -> str:
        return digests.of_part(self.info.file, f"{self.info.key} {rows}", compute)

    def _check_readable(self, dataset: h5py.Dataset) -> None:
        """Refuses a dataset with unwritten chunks or ones that cannot be unpacked."""
        # HDF5 reads what a recorder never got to write as zeros.
        if dataset.chunks:
            expected = math.prod(
                -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True)
            )
            written = dataset.id.get_num_chunks()
        else:
            expected, written = 1, int(dataset.id.get_storage_size() > 0)
        if written < expected:
            raise InputError(
                f"{self.info} was not fully written: it has {written} of its {expected} chunks. "
                "Record the episode again, or leave it out."
            )
        _check_chunks_once(self.info.file, self.info.key, *signature_of(self.info.file.stat()))


@lru_cache(maxsize=256)
def _check_chunks_once(path: Path, key: str, *signature: int) -> None:
    """Checks a dataset's chunks. `signature` is part of the cache key."""
    with opened(path) as file:
        check_chunks(file[key])
