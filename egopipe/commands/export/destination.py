"""Write an export's folder atomically, and never over anything else."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError, check_format_version
from egopipe.base.files import partial_name, read_json, sync, write_json
from egopipe.base.hashes import sha256_of
from egopipe.base.uploads import EXPORT_RECORD as RECORD

RECORD_FORMAT_VERSION = 1
_REMEDY = "Name a new or empty folder with --out, or remove that one yourself."


def earlier_export(out: Path) -> dict[str, Any] | None:
    """Return the record of the export in `out`, or None if `out` is free. Raise if it holds anything else."""
    if not out.exists():
        if blocker := next((parent for parent in out.parents if parent.is_file()), None):
            raise InputError(f"{blocker} is a file, so {out} cannot be made. Name another with --out.")
        return None
    if not out.is_dir():
        raise InputError(f"{out} is a file. Name a new or empty folder with --out.")
    if (out / RECORD).is_file():
        record = read_json(out / RECORD, _REMEDY)
        version = record.get("format_version") if isinstance(record, dict) else None
        check_format_version(version, RECORD_FORMAT_VERSION, out / RECORD)
        return record
    if other := next(out.iterdir(), None):
        raise InputError(f"{out} already holds other things, such as {other.name}. {_REMEDY}")
    if out.samefile(Path.cwd()) or os.path.ismount(out):
        raise InputError(f"{out} is in use, and cannot be swapped for the export. Name a folder inside it.")
    return None


def publish(out: Path, origin: Mapping[str, Any], write: Callable[[Path], list[str]]) -> list[str]:
    """Have `write` fill `out`, unless it already holds the export of `origin`. Returns `write`'s notes."""
    if record := earlier_export(out):
        _check_same(out, record, origin)
        return record.get("notes", [])
    final = out.resolve()  # a link keeps pointing at it
    scratch = partial_name(final)
    scratch.mkdir(parents=True)
    try:
        notes = write(scratch)
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        for path in files:
            sync(path)
        digests = {path.relative_to(scratch).as_posix(): sha256_of(path) for path in files}
        record = {"format_version": RECORD_FORMAT_VERSION, **origin, "notes": notes, "files": digests}
        write_json(scratch / RECORD, record)
        _move_into_place(scratch, final)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return notes


def _move_into_place(scratch: Path, final: Path) -> None:
    try:
        scratch.rename(final)  # replaces an empty folder, and fails for any other
    except OSError as error:
        raise InputError(f"Cannot put the export at {final}: {error.strerror}. {_REMEDY}") from error


def _check_same(out: Path, record: Mapping[str, Any], origin: Mapping[str, Any]) -> None:
    """Raise unless `out` holds the export of `origin`, with every file unchanged."""
    if differing := [key for key, value in origin.items() if record.get(key) != value]:
        raise InputError(f"{out} holds another export, which differs in {', '.join(differing)}. {_REMEDY}")
    files = record.get("files")
    if not (isinstance(files, dict) and files):
        raise InputError(f"{out / RECORD} lists no files. {_REMEDY}")
    for name, digest in files.items():
        if not (out / name).is_file() or sha256_of(out / name) != digest:
            raise InputError(f"{out / name} was changed or removed after the export. {_REMEDY}")
