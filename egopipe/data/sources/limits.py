"""Size limits for sources, and the error messages for files that cannot be read."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from egopipe.base.errors import EgopipeError, InputError

MAX_FRAME_SIDE = 8192
MAX_DIMENSIONS = 4096
MAX_METADATA_BYTES = 64 * 2**20
MAX_EPISODES = 1_000_000
MAX_ROWS = 10_000_000  # of an episode, a video or a table
MAX_NUMBERS = 100_000_000  # in the state or the action of an episode
MAX_READ_BYTES = 2**30  # of what is unpacked in one piece

_POINTERS = {
    b"version https://git-lfs": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
_MACHINE_ERRNOS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN),
    *(errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.ENOLCK),
}


class MachineFault(EgopipeError):
    """The machine could not read a recording. It is no InputError, so that no episode is skipped for it."""


class NotInstalled(MachineFault):
    """A recording needs a package or a plug-in that this machine lacks."""

    exit_status = 2


def machine_fault(where: object, cause: object) -> MachineFault:
    return MachineFault(
        f"This machine failed to read {where}: {cause}. Check its memory, disks and `ulimit`, or lower "
        "--threads, and repeat the command: finished work is kept."
    )


def raise_if_machine_fault(error: BaseException, where: object) -> None:
    """Raises MachineFault if a read failed for a cause outside the file. Call it before blaming the file."""
    if isinstance(error, MemoryError):
        raise machine_fault(where, "it needs more memory than is free or allowed") from error
    # FFmpeg reports damaged data as an input/output error too, so only the system's own counts.
    is_bad_disk = type(error) is OSError and error.errno == errno.EIO
    if is_bad_disk or getattr(error, "errno", None) in _MACHINE_ERRNOS or "start new thread" in str(error):
        raise machine_fault(where, getattr(error, "strerror", None) or error) from error


def check_file(path: Path) -> None:
    """Refuses a file that is missing, unreadable, empty, or only a pointer to the real one."""
    with reading(path):
        if not path.is_file():
            raise InputError(f"{path} is missing. Copy or download it again.")
        with path.open("rb") as file:
            start = file.read(32)
    if not start:
        raise InputError(f"{path} is empty (0 bytes). Copy or download it again.")
    for signature, (tool, command) in _POINTERS.items():
        if start.startswith(signature):
            raise InputError(f"{path} is a {tool} pointer, not the data. Run `{command}` in its repository.")


def check_metadata_file(path: Path) -> None:
    check_file(path)
    check_metadata_size(path.stat().st_size, path)


def check_metadata_size(size: int, where: object) -> None:
    if size > MAX_METADATA_BYTES:
        raise InputError(
            f"{where} holds {size / 2**20:,.0f} MiB of metadata, and the limit is "
            f"{MAX_METADATA_BYTES // 2**20} MiB. Check that it is the right file, or split the dataset."
        )


def check_frame_size(height: int, width: int, where: object) -> None:
    if max(height, width) > MAX_FRAME_SIDE:
        raise InputError(
            f"{where} has frames of {height}x{width} pixels, and the limit is {MAX_FRAME_SIDE} a side. "
            "Scale them down first, or leave the camera out with `cameras`."
        )


def check_dimensions(count: int, what: str, where: object) -> None:
    """Refuses too many dimensions. `what` is the setting that chooses them, "state" or "action"."""
    if count > MAX_DIMENSIONS:
        raise InputError(
            f"{where}: the {what} has {count:,} dimensions, and the limit is {MAX_DIMENSIONS:,}. "
            f"Choose other columns with `{what}`."
        )


def check_rows(count: int, where: object, unit: str = "frames") -> None:
    if count > MAX_ROWS:
        raise InputError(f"{where} has {count:,} {unit}, and the limit is {MAX_ROWS:,}. Split it.")


def check_episodes(count: int, where: object) -> None:
    if count > MAX_EPISODES:
        raise InputError(
            f"{where} has {count:,} entries, and the limit is {MAX_EPISODES:,}. Split the dataset."
        )


def check_numbers(count: int, where: object) -> None:
    if count > MAX_NUMBERS:
        raise InputError(
            f"{where} has {count:,} numbers in the chosen columns, and the limit is {MAX_NUMBERS:,}. "
            "Choose other columns, or split the episode."
        )


def check_unpacked(size: int, where: object, limit: int | None = None) -> None:
    """Refuses data that decompresses to more than `limit` bytes, by default MAX_READ_BYTES."""
    limit = MAX_READ_BYTES if limit is None else limit
    if size > limit:
        raise InputError(
            f"{where} unpacks to {size / 2**20:,.0f} MiB or more, and the limit is {limit // 2**20:,} MiB. "
            "Save it in smaller parts, or choose other columns."
        )


@contextmanager
def reading(where: object, *damage: type[Exception]) -> Iterator[None]:
    """Turns a failed read of `where` into an InputError, or into a MachineFault.

    `damage` lists the exceptions that mean a corrupt file.
    """
    try:
        yield
    except EgopipeError:
        raise
    except Exception as error:
        raise_if_machine_fault(error, where)
        if isinstance(error, damage):
            raise InputError(
                f"{where} is truncated or damaged: {error}. Copy or download it again."
            ) from error
        if isinstance(error, OSError):
            raise InputError(
                f"Cannot read {error.filename or where}: {error.strerror or error}. "
                "Check the path and its permissions."
            ) from error
        raise
