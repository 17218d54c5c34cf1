"""List the trainings under a results folder, finished or not, without hashing any file."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from egopipe.base.errors import check_format_version
from egopipe.base.files import is_locked, write_json
from egopipe.layout import CHECKPOINTS, HISTORY, METRICS, MODEL, SWEEPS
from egopipe.plan.artifacts import RECEIPT, Receipt, Recipe, read_receipt
from egopipe.training.saved_steps import saved_steps

RECORD, RUNNING = "training.json", ".running.lock"
RECORD_FORMAT_VERSION = 1
_RUN_FOLDERS = ("*", "*/round-*", "abtests/*/*/seed-*", f"{SWEEPS}/*/*/seed-*")


@dataclass(frozen=True)
class Training:
    """One training on disk, as its receipt and its `training.json` describe it."""

    folder: Path  # the run's
    work: Path  # in the history; or the run's folder, for a result that came without its history
    receipt: Receipt | None
    record: Mapping[str, Any]  # empty if there is no training.json

    @cached_property
    def recipe(self) -> Recipe | None:
        return (
            self.receipt.recipe if self.receipt else Recipe(**self.record["recipe"]) if self.record else None
        )

    @property
    def id(self) -> str:
        return self.recipe.fingerprint if self.recipe and self.work == self.folder else self.work.name

    @property
    def processes(self) -> list[dict[str, Any]]:
        """Each process that took steps: when, from which step, and on what."""
        return self.record.get("attempts", [])

    @property
    def state(self) -> str:
        if self.receipt:
            return "published" if _published(self.folder) == self.receipt else "history"
        if is_locked(self.work / RUNNING):
            return "running"
        return "diverged" if "diverged_at" in self.record else "stopped"

    @property
    def date(self) -> str:
        """When it finished, or else when it last took a step."""
        if self.receipt and "date" in self.receipt.facts:
            return self.receipt.facts["date"]
        dated = next(path for path in (self.work / METRICS, self.work / RECORD, self.work) if path.exists())
        return timestamp(dated.stat().st_mtime)

    @property
    def steps(self) -> int | None:
        return self.recipe.settings["train"]["steps"] if self.recipe else None

    @property
    def step(self) -> int:
        """The step that it finished at, or diverged at, or would resume from."""
        if self.receipt:
            return self.steps or 0
        return self.record.get("diverged_at") or max(saved_steps(self.work / CHECKPOINTS), default=0)

    @property
    def size(self) -> int:
        """The bytes under its folder. A file that has two names counts once."""
        sizes = {}
        for parent, _, names in os.walk(self.work):
            for name in names:
                with suppress(OSError):  # a running training deletes its old checkpoints
                    status = Path(parent, name).lstat()
                    sizes[status.st_ino] = status.st_size
        return sum(sizes.values())


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="seconds")


def run_folders(root: Path) -> list[Path]:
    return [folder for pattern in _RUN_FOLDERS for folder in sorted(root.glob(pattern)) if folder.is_dir()]


def trainings_of(folder: Path) -> Iterator[Training]:
    receipts = []
    for work in sorted(folder.glob(f"{HISTORY}/*")):
        if training := training_at(work):
            receipts.append(training.receipt)
            yield training
    if (published := _published(folder)) and published not in receipts:
        yield Training(folder, folder, published, {})


def training_at(work: Path) -> Training | None:
    """Return the training in a folder of the history, or None if the folder is another stage's."""
    receipt, record = read_receipt(work / RECEIPT), _read_record(work / RECORD)
    is_training = receipt.recipe.stage == "train" if receipt else record or (work / CHECKPOINTS).is_dir()
    return Training(work.parent.parent, work, receipt, record) if is_training else None


def write_record(work: Path, recipe: Recipe, **facts: Any) -> None:
    """Write `training.json`, so that an unfinished training can be listed with its settings and processes."""
    write_json(work / RECORD, {"format_version": RECORD_FORMAT_VERSION, "recipe": asdict(recipe), **facts})


def _read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
        version, _ = record["format_version"], Recipe(**record["recipe"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    check_format_version(version, RECORD_FORMAT_VERSION, path)
    return record


def _published(folder: Path) -> Receipt | None:
    return read_receipt(folder / ".train.json") if (folder / MODEL).exists() else None
