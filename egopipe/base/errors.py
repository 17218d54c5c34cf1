"""Errors that are shown to the user as a message, without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable

_NAMES_LISTED = 12
# The login in an address, and the query of a signed one. A message may quote what the user typed.
_CREDENTIALS = re.compile(
    r"(?<=:/)[^\s/@:]+:[^\s@]+(?=@)|(?<=://)[^\s/@:]+:[^\s@]+(?=@)|(?<=\?)\S*Signature=\S+"
)
_BAD_PATH = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EEXIST,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
)


class EgopipeError(Exception):
    """A failure that egopipe can explain. The message names the file, the cause and the remedy."""

    exit_status = 1

    def __str__(self) -> str:
        return _CREDENTIALS.sub("...", abridged(super().__str__()))


class InputError(EgopipeError, ValueError):
    """A mistake in the user's recordings, config or arguments."""

    exit_status = 2


class Diverged(EgopipeError):
    """A training produced NaN or infinity. Sweeps and A/B tests count that as an outcome."""

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message)
        self.step = step


class NotFinite(EgopipeError):
    """A policy's actions are not finite. This counts as a training that diverged."""


def abridged(message: str) -> str:
    """Cut the middle out of any word that is far longer than a real path or name."""
    return re.sub(r"(?<!\S)(\S{100})\S{800,}(\S{100})", r"\1...\2", message)


def suggest(name: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the valid name nearest to `name`, or else lists the valid ones."""
    choices = sorted(valid)
    if not choices:
        return "There are none to choose from."
    if nearest := difflib.get_close_matches(name, choices, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    more = ", ..." if len(choices) > _NAMES_LISTED else ""
    return f"Choose from: {', '.join(choices[:_NAMES_LISTED])}{more}."


def check_format_version(found: object, supported: int, what: object) -> None:
    """Raise if a stored format version is invalid or newer than `supported`. `what` names the file."""
    if type(found) is not int or found < 1:
        raise InputError(f"{what} has no valid format_version, so egopipe did not write it. Check the path.")
    if found > supported:
        raise InputError(
            f"{what} has format version {found}, and this egopipe reads up to {supported}. Upgrade egopipe."
        )


def explained(error: Exception) -> EgopipeError:
    """Convert any exception to an error with a message for the user."""
    if isinstance(error, EgopipeError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return EgopipeError(
            f"The disk is full{f' at {error.filename}' if error.filename else ''}. Free some space "
            "(`egopipe clean` lists what is unused) and repeat the command: finished work is kept."
        )
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return EgopipeError(
            f"{error.filename or 'A file'} would be larger than `ulimit -f` or the file system allows. "
            "Raise the limit or use another disk, and repeat the command: finished work is kept."
        )
    if isinstance(error, OSError) and error.filename:
        kind = InputError if error.errno in _BAD_PATH else EgopipeError
        return kind(f"{error.filename}: {error.strerror}. Check the path and its permissions.")
    if isinstance(error, RuntimeError) and "home directory" in str(error):  # from Path.expanduser
        return InputError("A path starts with ~NAME, and there is no such user. Your own home is ~/.")
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):  # from Path.resolve
        return InputError(f"{error}. Check the path.")
    return EgopipeError(f"{type(error).__name__}: {error}\nSet EGOPIPE_DEBUG=1 to see where it happened.")
