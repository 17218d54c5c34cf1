"""Size limits for sources, and the error messages for files that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from egopipe.base.errors import InputError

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


def check_unpacked(size: int, where: object, limit: int = MAX_READ_BYTES) -> None:
    """Refuses data that decompresses to more than `limit` bytes."""
    if size > limit:
        raise InputError(
            f"{where} unpacks to {size / 2**20:,.0f} MiB or more, and the limit is {limit // 2**20:,} MiB. "
            "Save it in smaller parts, or choose other columns."
        )


@contextmanager
def reading(where: object, *damage: type[Exception]) -> Iterator[None]:
    """Turns a failed read of `where` into an InputError.

    `damage` lists the exceptions that mean a corrupt file.
    """
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"Reading {where} needs more memory than the limit of this process or machine. "
            "Check that it is the right file, and split it or allow more memory."
        ) from error
    except damage as error:
        raise InputError(f"{where} is truncated or damaged: {error}. Copy or download it again.") from error
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or where}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error
