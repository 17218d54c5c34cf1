"""Finished work: kept under its fingerprint in `history/`, and published by hard links."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from egopipe.base import console
from egopipe.base.errors import check_format_version
from egopipe.base.files import copy, exclusive, link_or_copy, write_json
from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.layout import HISTORY

RECEIPT_FORMAT_VERSION = 1


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Dotted keys without the null ones, so that a new optional setting makes nothing stale."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


@dataclass(frozen=True)
class Recipe:
    """All that an artifact depends on."""

    stage: str
    version: int
    settings: Mapping[str, Any]
    inputs: Mapping[str, str]  # what is read, in words, and the fingerprint of its content

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.stage, self.version, flatten(self.settings), self.inputs])


@dataclass(frozen=True)
class Receipt:
    """Written last, so that its presence means finished."""

    recipe: Recipe
    outputs: Mapping[str, str]  # file name to SHA-256
    facts: Mapping[str, Any] = field(default_factory=dict)  # what later stages need to plan their work


@dataclass(frozen=True)
class Artifact:
    """The outputs of one stage for one dataset or run."""

    stage: str
    folder: Path
    outputs: tuple[str, ...]
    digests: FileDigests

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.outputs]

    def work_folder(self, recipe: Recipe) -> Path:
        return self.folder / HISTORY / recipe.fingerprint

    def published(self) -> Receipt | None:
        """The receipt of what was published last, whether or not its files are still there."""
        return _read_receipt(self._published_receipt)

    def finished(self, recipe: Recipe) -> Receipt | None:
        """The receipt of this recipe's outputs, if they lie intact in the history."""
        work = self.work_folder(recipe)
        receipt = _read_receipt(work / "receipt.json")
        return receipt if receipt and not self.damaged(receipt, work) else None

    def current(self, recipe: Recipe) -> Receipt | None:
        """The receipt of the published outputs, if they are intact and follow this recipe."""
        receipt = self.published()
        if receipt and receipt.recipe.fingerprint == recipe.fingerprint:
            return None if self.damaged(receipt, self.folder) else receipt
        return None

    def damaged(self, receipt: Receipt, folder: Path) -> list[Path]:
        """The outputs in `folder` that are missing or differ from what was written."""
        return [
            folder / name
            for name, digest in receipt.outputs.items()
            if not (folder / name).is_file() or self.digests.of_file(folder / name) != digest
        ]

    def ensure(
        self,
        recipe: Recipe,
        build: Callable[[Path], Mapping[str, Any] | None],
        *,
        rebuild: bool = False,
        when_busy: Callable[[], None] | None = None,
    ) -> Receipt:
        """Publish this recipe's outputs, calling `build` only if they were never finished.

        `build` writes the outputs into the work folder, where it finds whatever an interrupted call left,
        and returns the receipt's facts. It runs under the artifact's lock.
        """
        if not rebuild and (receipt := self.current(recipe)):
            return receipt
        with exclusive(self.lock_file, when_busy or self._announce_wait):
            work = self.work_folder(recipe)
            receipt = None if rebuild else self.finished(recipe)
            if receipt is None:
                self._keep_altered_in(work, _read_receipt(work / "receipt.json"))
                (work / "receipt.json").unlink(missing_ok=True)
                work.mkdir(parents=True, exist_ok=True)
                facts = build(work) or {}
                outputs = {name: self.digests.of_file(work / name) for name in self.outputs}
                receipt = Receipt(recipe, outputs, facts)
                write_json(
                    work / "receipt.json", {"format_version": RECEIPT_FORMAT_VERSION, **asdict(receipt)}
                )
            self._publish(work, receipt)
        return receipt

    @property
    def lock_file(self) -> Path:
        return self.folder / f".{self.stage}.lock"

    @property
    def _published_receipt(self) -> Path:
        return self.folder / f".{self.stage}.json"

    def keep_altered(self) -> None:
        """Give a second name to each published output that someone edited, before it is replaced."""
        self._keep_altered_in(self.folder, self.published())

    def _publish(self, work: Path, receipt: Receipt) -> None:
        self._keep_altered_in(self.folder, self.published(), also_known=receipt)
        main, *others = self.outputs
        link_or_copy(work / main, self.folder / main)
        # Copies, or saving metrics.csv from a spreadsheet would spoil the history and cost a whole training.
        for name in others:
            copy(work / name, self.folder / name)
        link_or_copy(work / "receipt.json", self._published_receipt)

    def _keep_altered_in(
        self, folder: Path, receipt: Receipt | None, also_known: Receipt | None = None
    ) -> None:
        for path in filter(Path.is_file, self.damaged(receipt, folder) if receipt else []):
            digest = self.digests.of_file(path)
            kept = self.folder / f"{path.stem}.altered-{digest[:8]}{path.suffix}"
            if not kept.exists() and (also_known is None or also_known.outputs.get(path.name) != digest):
                copy(path, kept)
                console.warn(f"{path} was changed after egopipe wrote it. That version is kept as {kept}.")

    def _announce_wait(self) -> None:
        console.notice(f"Waiting for another process that is running {self.stage} in {self.folder}.")


def published_fingerprints(folder: Path) -> set[str]:
    """Of what each stage published last in `folder`."""
    receipts = map(_read_receipt, folder.glob(".*.json"))
    return {receipt.recipe.fingerprint for receipt in receipts if receipt}


def _read_receipt(path: Path) -> Receipt | None:
    try:
        stored = json.loads(path.read_bytes())
        version = stored["format_version"]
        receipt = Receipt(Recipe(**stored["recipe"]), stored["outputs"], stored["facts"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    check_format_version(version, RECEIPT_FORMAT_VERSION, path)
    return receipt
