"""Lets a command's `--out` be in object storage: the command writes on this disk, and that is uploaded."""

import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from egopipe.base import buckets, console
from egopipe.base.addresses import BucketAddress
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.files import exclusive
from egopipe.base.hashes import fingerprint, is_visible, visible_files
from egopipe.base.threads import in_parallel

EXPORT_RECORD = "egopipe_export.json"
_REMEDY = "Name a new or empty place with --out."

_addresses: dict[Path, BucketAddress] = {}  # of the paths that `uploaded` has yielded


def address_of(local: Path) -> BucketAddress | None:
    """Return the address that a path stands in for, or None if it is a destination itself."""
    return _addresses.get(local)


@contextmanager
def uploaded(address: BucketAddress, is_file: bool, left_out: Collection[str]) -> Iterator[Path]:
    """Yield a local path to write a folder or a file to, and upload that if the block succeeds.

    The destination and the right to write there are checked first. No object is ever replaced. After a broken
    upload the local copy stays, so that no work is lost and the same command sends only the rest. Folders
    with the names in `left_out` are not sent.
    """
    if is_file and not address.key:
        raise InputError(f"{address} is a bucket. Name a file in it with --out.")
    home = Path.cwd() / f".egopipe-upload-{fingerprint(str(address))}"
    # The local copy lies under its key, so that each file's path from `root` is its own key.
    root = home / "files"
    local = root / address.key
    _addresses[local] = address

    def refuse() -> None:
        raise InputError(f"Another process is writing to {address}. {_REMEDY}")

    present = _present(address, is_file)
    with exclusive(home / "lock", refuse):
        is_resumed = bool(present) and all((root / key).is_file() for key in present)
        try:
            if not is_resumed:
                shutil.rmtree(root, ignore_errors=True)
                _prepare(address, present, home, is_file)
            yield local
        except BaseException as error:
            if not is_resumed:
                shutil.rmtree(home, ignore_errors=True)
            if isinstance(error, InputError):
                raise InputError(str(error).replace(str(local), str(address))) from error
            raise
        try:
            _upload(address, root, _results(local, left_out), present if is_resumed else {}, set(present))
        except EgopipeError as error:
            raise type(error)(f"{error} The result is kept in {local}.") from error
        shutil.rmtree(home, ignore_errors=True)


def _present(address: BucketAddress, is_file: bool) -> buckets.Listing:
    """List what the destination holds, and refuse an object or a folder where the other should be."""
    inside = buckets.list_folder(address)
    if buckets.list_object(address) and not inside:
        raise InputError(f"{address} exists, and egopipe never writes over an object. {_REMEDY}")
    present = {key: stored for key, stored in inside.items() if is_visible(key.rpartition("/")[2])}
    if is_file and present:
        raise InputError(f"{address} is a folder. Name a file in it with --out.")
    return present


def _prepare(address: BucketAddress, present: buckets.Listing, home: Path, is_file: bool) -> None:
    """Check that an empty destination is writable. Fetch an earlier export, which `export` then checks."""
    if not present:
        folder = address.at(address.key.rpartition("/")[0]) if is_file else address
        (empty := home / "empty").touch()
        buckets.create(probe := folder / f".egopipe-{uuid.uuid4().hex[:8]}", empty)
        buckets.delete(probe)
    elif (address / EXPORT_RECORD).key in present:
        buckets.download(address, present, (home / "files").joinpath, home / "parts")
    else:
        raise InputError(
            f"{address} already holds other things, such as {address.at(min(present))}. {_REMEDY}"
        )


def _results(local: Path, left_out: Collection[str]) -> list[Path]:
    """Return the files that a command wrote, without hidden ones, logs, and the folders `left_out`."""
    if local.is_file():
        return [local]
    files = visible_files(local, lambda folder: folder.name in left_out and folder != local.resolve())
    return [file for file in files if file.suffix != ".log"]


def _upload(
    address: BucketAddress, root: Path, files: list[Path], sent: buckets.Listing, present: set[str]
) -> None:
    """Upload the files that are not `present`. Those that an earlier attempt `sent` are compared first."""
    for key, stored in sent.items():
        if not buckets.holds(address.at(key), stored, root / key):
            raise InputError(
                f"{address.at(key)} is not what this command wrote, so it is left alone. {_REMEDY}"
            )
    keys = [key for file in files if (key := file.relative_to(root).as_posix()) not in present]
    if keys and (address / EXPORT_RECORD).key in present:
        raise InputError(f"{address} already holds an export. {_REMEDY}")
    created = []

    def create(key: str) -> None:
        buckets.create(address.at(key), root / key)
        created.append(key)
        advance()

    try:
        with console.progress(f"Uploading to {address}", len(keys), "files") as advance:
            for turn in range(3):
                in_parallel(create, [key for key in keys if _turn(key) == turn], threads=4)
    except EgopipeError as error:
        if not isinstance(error, buckets.Unreachable):  # trying again would not complete it
            for key in created:
                buckets.delete(address.at(key))
        raise


def _turn(key: str) -> int:
    """Return when a file is uploaded. Those that describe the others go last, so no reader trusts a part."""
    return 2 if key.endswith(EXPORT_RECORD) else int(key.endswith(".json"))
