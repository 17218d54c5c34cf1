"""Lists, downloads and writes the objects of S3 and Google Cloud Storage, through fsspec.

The libraries find the credentials themselves, so egopipe never holds any.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from egopipe.base import console
from egopipe.base.addresses import BucketAddress
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import read_json, size_text, sync, write_json, writing
from egopipe.base.hashes import fingerprint
from egopipe.base.threads import streamed

OFFLINE_VARIABLE = "EGOPIPE_OFFLINE"  # if set, the last listing of an address stands for a new one
TRANSFERS_AT_ONCE = 10  # botocore keeps as many connections
_PIECE = 4 * 2**20  # bytes in one request
_TRIES = 3
_LOGINS = {
    "s3": "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a public bucket, set "
    "FSSPEC_S3_ANON=true",
    "gs": "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS",
}
_LOGIN_ERRORS = ("Credential", "ProfileNotFound", "Token", "RefreshError")  # in the names of their classes

_offline = ContextVar("offline", default=False)


class Stored(NamedTuple):
    """What a listing says of an object."""

    size: int
    checksum: str  # changes with the content, and as a rule not when the same bytes are uploaded again
    version: str  # a request that names it gets these bytes, or fails


Listing = dict[str, Stored]  # by key


class Unreachable(EgopipeError):
    """The service did not answer, or the connection broke."""


class _Replaced(Exception):
    """The object is no longer the one that was listed."""


def _connect(address: BucketAddress) -> Any:
    """Return the service's file system. fsspec keeps one for each process."""
    try:
        if address.scheme == "gs":
            from gcsfs.core import GCSFileSystem

            logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # it logs a traceback for each error
            return GCSFileSystem(use_listings_cache=False)
        from fsspec.config import conf
        from s3fs import S3FileSystem
    except ImportError as error:
        raise InputError(
            f"{address} is in object storage, which needs an extra. Run `pip install 'egopipe[storage]'`."
        ) from error
    # With botocore's own retries, a wrong endpoint would take a quarter of a minute to report.
    options = {"retries": {"mode": "standard", "max_attempts": 1}} | conf.get("s3", {}).get(
        "config_kwargs", {}
    )
    return S3FileSystem(use_listings_cache=False, config_kwargs=options)


@contextmanager
def _asking(address: BucketAddress, verb: str = "read") -> Iterator[Any]:
    """Yield the file system, and turn its errors into ones that name the cause and the remedy.

    The libraries' errors are dropped, since a service may quote the credentials in its answer.
    """
    try:
        yield _connect(address)
    except EgopipeError:
        raise
    except Exception as error:
        raise _explained(error, address, verb) from None


def _explained(error: Exception, address: BucketAddress, verb: str) -> EgopipeError:
    kind, login = type(error).__name__, _LOGINS[address.scheme]
    answer = getattr(error.__cause__, "response", None)
    answer = answer if isinstance(answer, dict) else {}  # botocore's
    status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode") or getattr(error, "code", None)
    code = answer.get("Error", {}).get("Code") or kind
    if verb == "read" and (isinstance(error, _Replaced | FileExistsError) or status in (412, 416)):
        return InputError(f"{address} changed while it was read. Run the command again.")
    if isinstance(error, FileExistsError) or status == 412:
        return InputError(f"{address} exists, and egopipe never writes over an object. Name another place.")
    if isinstance(error, FileNotFoundError):
        return InputError(f"{address} does not exist, or its bucket does not. Check the address.")
    if any(word in kind for word in _LOGIN_ERRORS):
        return InputError(f"There are no usable credentials for {address} ({kind}). {login}.")
    if isinstance(error, PermissionError) or status in (401, 403) or str(error).startswith("Forbidden"):
        return InputError(f"You may not {verb} {address} ({code}). Check your credentials' rights. {login}.")
    endpoint = "AWS_ENDPOINT_URL" if address.scheme == "s3" else "the address"
    if isinstance(error, ValueError) or (isinstance(status, int) and 300 <= status < 500 and status != 429):
        return InputError(f"Cannot {verb} {address} ({code}). Check {endpoint} and the credentials.")
    return Unreachable(
        f"Cannot {verb} {address} ({code}). Check the network and {endpoint}, and run the command again: "
        "transfers resume."
    )


def _stored(info: Mapping[str, Any]) -> Stored:
    if tag := info.get("ETag"):
        return Stored(info["size"], tag.strip('"'), tag)
    return Stored(info["size"], f"{info.get('crc32c')} {info.get('md5Hash')}", str(info["generation"]))


def list_folder(address: BucketAddress, beginning: str = "") -> Listing:
    """List the objects at any depth in a folder whose names there have this beginning.

    Folders' markers are left out, and so are keys that no file could have, such as `a//b` and `../a`.
    """
    with _asking(address) as storage:
        found = storage.find(address.path, detail=True, prefix=beginning)
        keys = {name.partition("/")[2]: info for name, info in found.items() if info["type"] == "file"}
        start = (address / beginning).key
        listing = {
            key: _stored(info) for key, info in keys.items() if key.startswith(start) and _is_plain(key)
        }
    folders = {key[:end] for key in listing for end, letter in enumerate(key) if letter == "/"}
    return {key: stored for key, stored in listing.items() if key not in folders}


def _is_plain(key: str) -> bool:
    return "\0" not in key and {"", ".", ".."}.isdisjoint(key.replace("\\", "/").split("/"))


def list_object(address: BucketAddress) -> Listing:
    """List one object, which needs no right to list its bucket. The result is empty if there is none."""
    with _asking(address) as storage, suppress(FileNotFoundError):
        if address.key and (info := storage.info(address.path))["type"] == "file":
            return {address.key: _stored(info)}
    return {}


@contextmanager
def offline() -> Iterator[None]:
    """Let the last listing of an address stand for a new one, in this block."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def is_offline() -> bool:
    """Return whether this is inside `offline`."""
    return _offline.get()


def remembered(
    record: Path, ask: Callable[[], Listing], despite: type[EgopipeError] = Unreachable
) -> Listing:
    """Return `ask()`, and keep it in a file. That stands in when offline, or if `ask` raises `despite`."""
    last = read_listing(record)
    if last and (is_offline() or os.environ.get(OFFLINE_VARIABLE) == "1"):
        return last
    try:
        listing = ask()
    except despite as error:
        if not last:
            raise
        console.warn(f"{error} For now it is taken as it was last listed.")
        return last
    if listing != last:
        with suppress(OSError):  # the results may be someone else's, and read-only
            write_json(record, listing, indent=None)
    return listing


def read_listing(record: Path) -> Listing:
    """Read a listing from a file. It is empty if the file is missing or damaged."""
    with suppress(InputError, AttributeError, TypeError):
        return {key: Stored(*facts) for key, facts in read_json(record, "").items() if _is_plain(key)}
    return {}


def _read_piece(address: BucketAddress, stored: Stored, start: int) -> bytes:
    """Read a piece of exactly this version of an object."""
    from fsspec.asyn import sync as awaited

    if (end := min(start + _PIECE, stored.size)) == start:
        return b""
    with _asking(address) as storage:
        if address.scheme == "gs":
            content = storage.cat_file(address.path, start, end, generation=stored.version)
        else:  # s3fs's `cat_file` and `get` ask for no version, and would join the pieces of two
            wanted = {"Range": f"bytes={start}-{end - 1}", "IfMatch": stored.version, **storage.req_kw}
            answer = storage.call_s3("get_object", Bucket=address.bucket, Key=address.key, **wanted)
            content = awaited(storage.loop, answer["Body"].read)
            if answer["ETag"].strip('"') != stored.checksum:  # not every server honours the condition
                raise _Replaced
        if len(content) != end - start:
            raise _Replaced
    return content


def _read_with_retries(address: BucketAddress, stored: Stored, start: int) -> bytes:
    for _ in range(_TRIES - 1):
        with suppress(Unreachable):
            return _read_piece(address, stored, start)
    return _read_piece(address, stored, start)


def holds(address: BucketAddress, stored: Stored, file: Path) -> bool:
    """Return whether an object has the same content as a file."""
    with file.open("rb") as local:
        return file.stat().st_size == stored.size and all(
            local.read(_PIECE) == _read_with_retries(address, stored, start)
            for start in range(0, stored.size, _PIECE)
        )


def part_name(key: str, stored: Stored) -> str:
    """Return the name of the file in which one version of an object grows."""
    return fingerprint([key, stored])


def download(source: BucketAddress, wanted: Listing, place_of: Callable[[str], Path], parts: Path) -> None:
    """Download these keys of the source's bucket, each to `place_of(key)`, where it appears whole.

    What a broken transfer has fetched stays in the folder `parts`, and is continued if its object is the
    same. The caller holds a lock.
    """
    parts.mkdir(parents=True, exist_ok=True)
    part_of = {key: parts / part_name(key, stored) for key, stored in wanted.items()}
    begun = {key: part.stat().st_size if part.exists() else 0 for key, part in part_of.items()}
    needed, free = sum(wanted[key].size - begun[key] for key in wanted), shutil.disk_usage(parts).free
    if needed > free:
        raise InputError(
            f"{source} needs {size_text(needed)} more in {parts.parent}, and {size_text(free)} are free. "
            "Make room, or choose fewer `cameras` or `episodes`."
        )
    pieces = [
        (key, start)
        for key in wanted
        for start in range(begun[key], wanted[key].size, _PIECE) or [begun[key]]
    ]

    def read(piece: tuple[str, int]) -> tuple[str, bytes]:
        key, start = piece
        return key, _read_with_retries(source.at(key), wanted[key], start)

    with console.progress(f"Downloading {source}", len(pieces), "pieces") as advance:
        for key, own in groupby(streamed(read, pieces, TRANSFERS_AT_ONCE), lambda piece: piece[0]):
            with writing(place_of(key)), part_of[key].open("ab") as part:
                for _, content in own:
                    part.write(content)
                    advance()
            if wanted[key].size > _PIECE:  # a small file that a power cut empties shows by its size
                sync(part_of[key])
            place_of(key).parent.mkdir(parents=True, exist_ok=True)
            part_of[key].replace(place_of(key))


def create(address: BucketAddress, file: Path) -> None:
    """Upload a file as a new object, which appears whole. The service refuses if the key is taken."""
    with _asking(address, "write") as storage:
        storage.put_file(str(file), address.path, mode="create")


def delete(address: BucketAddress) -> None:
    """Delete an object that this process has created, if the service allows it."""
    with suppress(EgopipeError), _asking(address, "write") as storage:
        storage.rm_file(address.path)
