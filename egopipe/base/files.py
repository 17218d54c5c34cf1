"""Atomic file operations, which leave either the old content or the new, and file locks."""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError

PARTIAL_SUFFIX = ".partial"
PARTIAL_NAME = re.compile(r"\..*\.[0-9a-f]{12}\.partial", re.DOTALL)
_FICLONE = 0x40049409  # the fcntl module names it from Python 3.12 on


def partial_name(path: Path) -> Path:
    """Return a unique hidden path beside `path`, for work in progress."""
    return path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")


def sync(path: Path) -> None:
    """Flush a file to the disk, so that a power cut cannot keep its name and lose its content."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add `path` to the block's OS errors, since the system names no file when a write fails."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which atomically replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = partial_name(path)
    try:
        with writing(path):
            yield scratch
            sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace a file's content atomically, as UTF-8."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write JSON atomically. NaN and infinity are refused."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path, remedy: str) -> Any:
    """Parse a JSON file in any Unicode encoding. If that fails, raise an error that ends with `remedy`."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {remedy}") from error


def copy(source: Path, target: Path) -> None:
    """Copy a file atomically, as a copy-on-write clone where the file system supports that."""
    with replacing(target) as scratch:
        try:
            with source.open("rb") as original, scratch.open("wb") as clone:
                fcntl.ioctl(clone, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfile(source, scratch)


@contextmanager
def exclusive(lock_file: Path, when_held: Callable[[], None]) -> Iterator[None]:
    """Hold a file lock, which is released if the process dies.

    If another process has it, call `when_held`, which may raise, and then wait.
    """
    from filelock import FileLock, Timeout  # imports asyncio, which would slow down `--help`

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        when_held()
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def size_text(size: float) -> str:
    """Format a number of bytes, such as "1.5 GB"."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size / 1e3:.0f} kB"


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that puts `episode_2` before `episode_10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it if that fails. Use it only for files that are never written again."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        copy(source, target)


def is_locked(lock_file: Path) -> bool:
    """Return whether a process holds a lock.

    This takes the lock for a moment, so the lock's users must be willing to wait.
    """
    try:
        with lock_file.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
