"""Content hashes of settings and of files."""

import copy
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.files import write_json

# A file can change again within one tick of its file system's clock, which may be this coarse.
_SETTLED_AFTER_NS = 2_000_000_000
_JUNK_NAMES = {"Thumbs.db", "desktop.ini", "__MACOSX", "__pycache__"}


def fingerprint(value: Any) -> str:
    """Return a short hash of JSON-like data that does not depend on the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signature_of(status: os.stat_result) -> list[int]:
    """Return the parts of a file's status that change when it is written or replaced."""
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def visible_files(folder: Path, skip: Callable[[Path], bool] | None = None) -> Iterator[Path]:
    """Yield the files under `folder` that are not hidden, following each linked folder once.

    `skip` gets the real path of each folder, and returns whether to leave it out.
    """
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=_unlistable, followlinks=True):
        if (real := Path(parent).resolve()) in seen or (skip and skip(real)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(is_visible, folders))
        yield from (Path(parent, name) for name in sorted(filter(is_visible, names)))


def _unlistable(error: OSError) -> None:
    if isinstance(error, PermissionError):
        _warn_unreadable(error.filename)


@cache
def _warn_unreadable(folder: str) -> None:
    console.warn(f"You may not read {folder}, so whatever it holds is left out. Check its permissions.")


def is_visible(name: str) -> bool:
    """Return whether a name counts as data.

    Hidden files and desktop junk do not, but zarr v2 metadata does.
    """
    is_zarr_metadata = name in (".zarray", ".zattrs", ".zgroup")
    return is_zarr_metadata or not (name.startswith(".") or name in _JUNK_NAMES)


class FileDigests:
    """A thread-safe cache of file hashes, each valid until its file's size, times or inode change.

    Leaving a `with` block saves new hashes to `cache_file`. Without one, nothing is kept on disk.
    """

    def __init__(self, cache_file: Path | None = None) -> None:
        self._cache_file = cache_file
        self._known: dict[str, list[Any]] = {}
        self._unsaved: set[str] = set()
        self.seen: dict[Path, list[int]] | None = None
        if cache_file:
            with suppress(OSError, ValueError, TypeError):  # a lost cache costs only time
                self._known = dict(json.loads(cache_file.read_bytes()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()

    def save(self) -> None:
        if self._cache_file and self._unsaved:
            with suppress(OSError):
                write_json(self._cache_file, dict(self._known), indent=None)
            self._unsaved.clear()

    def watching(self) -> Self:
        """Return a view of this cache that records in `seen` the signature of each file that is hashed.

        A caller can then tell whether a file has changed since it was first read.
        """
        view = copy.copy(self)
        view.seen = {}
        return view

    def of_file(self, path: Path) -> str:
        """Return the SHA-256 of a file's content."""
        return self.of_part(path, "", lambda: sha256_of(path))

    def of_part(self, path: Path, part: str, compute: Callable[[], str]) -> str:
        """Return the cached result of `compute`. It must depend only on `part` and the content of `path`."""
        status = path.stat()
        signature = signature_of(status)
        if self.seen is not None:
            self.seen.setdefault(path, signature)
        key = f"{path.absolute()}\n{part}"
        if (known := self._known.get(key)) and known[0] == signature:
            return known[1]
        settled = time.time_ns() - status.st_ctime_ns > _SETTLED_AFTER_NS
        digest = compute()
        if settled:
            self._known[key] = [signature, digest]
            self._unsaved.add(key)
        return digest

    def of_tree(self, path: Path, skip: Path | None = None) -> str:
        """Return a hash of the names and content of a folder's files, or of the content of one file."""
        try:
            if not path.is_dir():
                return self.of_file(path)
            skipped = skip and skip.resolve()
            files = [file for file in visible_files(path, lambda folder: folder == skipped) if file.is_file()]
            return fingerprint({file.relative_to(path).as_posix(): self.of_file(file) for file in files})
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename or path}: {error.strerror}. Check the path and its permissions."
            ) from error
