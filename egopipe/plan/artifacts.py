"""Artifacts: a step's output files, with the recipe that they follow and the receipt that records them.

Each result is kept in `history/FINGERPRINT/`. The current one is also published, as a copy beside `history/`.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import InputError, check_format_version
from egopipe.base.files import copy, exclusive, write_json
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.layout import HISTORY

RECEIPT = "receipt.json"
RECEIPT_FORMAT_VERSION = 1


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten settings to dotted keys. Nulls are dropped, so a new optional key makes nothing stale."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


@dataclass(frozen=True)
class Recipe:
    """All that an artifact depends on. The keys of `inputs` are hashed too, so they are never reworded."""

    stage: str
    version: int
    settings: Mapping[str, Any]
    inputs: Mapping[str, str]  # what is read, in words, and the fingerprint of its content

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.stage, self.version, flatten(self.settings), self.inputs])


@dataclass(frozen=True)
class Receipt:
    """The record of a build. It is written last, so its presence means that the work is finished."""

    recipe: Recipe
    outputs: Mapping[str, str]  # file name to SHA-256
    facts: Mapping[str, Any] = field(default_factory=dict)  # what later stages need to plan their work


@dataclass(frozen=True)
class Artifact:
    """The outputs of one stage for one dataset or run. The first is the main one."""

    stage: str
    folder: Path
    outputs: tuple[str, ...]
    digests: FileDigests

    @property
    def paths(self) -> list[Path]:
        """The paths of the published outputs. Builds never read them, as another process may replace them."""
        return [self.folder / name for name in self.outputs]

    @property
    def log(self) -> Path:
        return self.folder / f"{self.stage}.log"

    @property
    def lock_file(self) -> Path:
        return self.folder / f".{self.stage}.lock"

    def locked(self, when_busy: Callable[[], None] | None = None) -> AbstractContextManager[None]:
        """Hold the lock under which this artifact is built and published."""
        waiting = f"Waiting for another process that is running {self.stage} in {self.folder}."
        return exclusive(self.lock_file, when_busy or (lambda: console.notice(waiting)))

    def history(self, recipe: Recipe) -> Path:
        return self.folder / HISTORY / recipe.fingerprint

    def has_begun(self) -> bool:
        """Return whether any result may exist. If none does, the inputs need not be hashed to look for it."""
        return self._published_receipt.exists() or (self.folder / HISTORY).exists()

    def published(self) -> Receipt | None:
        """Return the receipt of what was published last, whether or not its files are still there."""
        return read_receipt(self._published_receipt)

    def finished(self, recipe: Recipe) -> Receipt | None:
        """Return the receipt of this recipe's outputs, if they are intact in the history."""
        kept = self.history(recipe)
        receipt = read_receipt(kept / RECEIPT)
        return receipt if receipt and not self.damaged(receipt, kept) else None

    def current(self, recipe: Recipe) -> Receipt | None:
        """Return the receipt of the published outputs, if they are intact and follow this recipe."""
        receipt = self.published()
        if receipt and receipt.recipe.fingerprint == recipe.fingerprint and not self._is_replaced(receipt):
            return None if self.damaged(receipt, self.folder) else receipt
        return None

    def damaged(self, receipt: Receipt, folder: Path) -> list[Path]:
        """Return the outputs in `folder` that are missing or differ from what was written."""
        return [folder / name for name, sha in receipt.outputs.items() if not self._holds(folder / name, sha)]

    def work_folder(self, recipe: Recipe) -> Path:
        """Return the folder to build in. A finished result stays in place until its successor is complete."""
        kept = self.history(recipe)
        return self._numbered(kept, "again") if (kept / RECEIPT).exists() else kept

    def commit(self, recipe: Recipe, work: Path, facts: Mapping[str, Any]) -> Receipt:
        """Write the receipt of the outputs in `work`, and make them the history's result for the recipe."""
        receipt = Receipt(recipe, {name: self.digests.of_file(work / name) for name in self.outputs}, facts)
        write_json(work / RECEIPT, {"format_version": RECEIPT_FORMAT_VERSION, **asdict(receipt)})
        if work != (kept := self.history(recipe)):
            if kept.exists():
                earlier = kept.rename(self._numbered(kept, "earlier"))
                console.notice(f"The earlier result is kept in {earlier}.")
            work.rename(kept)
        return receipt

    def publish(self, receipt: Receipt) -> None:
        """Copy a finished result out of the history. Links would let `cp` onto an output destroy both."""
        kept = self.history(receipt.recipe)
        self.set_aside_unkept()
        for name in self.outputs:
            copy(kept / name, self.folder / name)
        copy(kept / RECEIPT, self._published_receipt)

    def withdraw(self, cause: str) -> None:
        """Remove the published copies. Their receipt stays, so that `status` can say what has changed."""
        if present := [path for path in self.paths if path.is_file()]:
            self.set_aside_unkept()
            for path in present:
                path.unlink(missing_ok=True)
            names = " and ".join(map(str, present))
            console.notice(f"{names} {cause}, so they are withdrawn. The history keeps them.")

    def refuse_files_of_others(self) -> None:
        """Raise if a folder that was named with --out holds files that publishing would overwrite."""
        remedy = "Name another folder with --out, or move it away."
        if blocker := next((path for path in (self.folder, *self.folder.parents) if path.is_file()), None):
            raise InputError(f"{blocker} is a file, where a folder should be. {remedy}")
        published = self.published()
        foreign = self.damaged(published, self.folder) if published else self.paths
        if not self.lock_file.exists():
            foreign.append(self.log)
        for path in foreign:
            if path.exists() or path.is_symlink():
                raise InputError(
                    f"{path} is not as `egopipe {self.stage}` wrote it, so it is left alone. {remedy}"
                )

    def secure(self, receipt: Receipt) -> None:
        """Copy the published outputs into the history, unless it has them already."""
        if self.finished(receipt.recipe) != receipt:
            with self.locked():
                if self.finished(receipt.recipe) != receipt:
                    self._copy_to_history(receipt)

    def set_aside_unkept(self) -> None:
        """Keep a copy of each published output that the history lacks, since it is about to be replaced."""
        published = self.published()
        for path in self.paths:
            if path.is_dir():
                raise InputError(f"{path} is a folder, and {self.stage} writes a file there. Move it away.")
            if not path.exists() or self._is_in_history(path.name, digest := self.digests.of_file(path)):
                continue
            if published and published.outputs.get(path.name) != digest:
                self.set_aside(path, "altered", "was changed after egopipe wrote it")
            else:
                self.set_aside(path, "kept", f"has no copy in {self.folder / HISTORY}")

    def set_aside(self, path: Path, label: str, cause: str) -> None:
        """Copy a file to a name of its own beside the outputs, which nothing ever replaces or cleans."""
        digest = self.digests.of_file(path)
        for number in count():
            counter = f"-{number}" if number else ""
            aside = self.folder / f"{path.stem}.{label}-{digest[:8]}{counter}{path.suffix}"
            if self._holds(aside, digest):
                return
            if not os.path.lexists(aside):
                copy(path, aside)
                console.warn(f"{path} {cause}. That version is kept as {aside}.")
                return

    @property
    def _published_receipt(self) -> Path:
        return self.folder / receipt_name(self.stage)

    def _holds(self, path: Path, digest: str) -> bool:
        return path.is_file() and self.digests.of_file(path) == digest

    def _is_replaced(self, receipt: Receipt) -> bool:
        """Return whether a forced build finished a newer result, but was stopped before publishing it."""
        kept = self.history(receipt.recipe)
        if read_receipt(kept / RECEIPT) in (None, receipt):
            return False
        earlier = map(read_receipt, kept.parent.glob(f"{kept.name}.earlier-*/{RECEIPT}"))
        return receipt in earlier and self.finished(receipt.recipe) is not None

    def _is_in_history(self, name: str, digest: str) -> bool:
        receipts = {path.parent: read_receipt(path) for path in (self.folder / HISTORY).glob(f"*/{RECEIPT}")}
        return any(
            receipt and receipt.outputs.get(name) == digest and self._holds(kept / name, digest)
            for kept, receipt in receipts.items()
        )

    def _copy_to_history(self, receipt: Receipt) -> None:
        """Add published outputs to the history. They may have been copied from another machine without it."""
        work = self.history(receipt.recipe).with_suffix(".copied")
        for name in self.outputs:
            copy(self.folder / name, work / name)
        if changed := self.damaged(receipt, work):
            raise InputError(f"{self.folder / changed[0].name} changed just now. Run the command again.")
        self.commit(receipt.recipe, work, receipt.facts)

    def _numbered(self, kept: Path, label: str) -> Path:
        """Return `FINGERPRINT.label-N`, where N is the first number that no earlier result has taken."""
        number = next(n for n in count(1) if not kept.with_suffix(f".earlier-{n}").exists())
        return kept.with_suffix(f".{label}-{number}")


def receipt_name(stage: str) -> str:
    """Return the name of the receipt that lies beside a stage's published outputs."""
    return f".{stage}.json"


def read_receipt(path: Path) -> Receipt | None:
    """Read a receipt. Return None if the file is absent or is not a receipt."""
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
        receipt = Receipt(Recipe(**stored["recipe"]), stored["outputs"], stored["facts"])
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
        return None
    check_format_version(version, RECEIPT_FORMAT_VERSION, path)
    return receipt
