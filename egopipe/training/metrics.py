"""Log each step's metrics to `metrics.csv`, and optionally to TensorBoard or Weights & Biases."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from egopipe.base.errors import InputError
from egopipe.base.files import sync, write_text, writing

COLUMNS = ("step", "loss", "heldout_loss", "grad_norm", "lr", "step_s", "data_s")

Row = Mapping[str, float | None]
Logger = Callable[[int, Mapping[str, float]], None]


def read_metrics(path: Path) -> dict[str, dict[int, float]]:
    """Read each column's values by step. Empty cells are left out."""
    columns: dict[str, dict[int, float]] = {name: {} for name in COLUMNS[1:]}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for name, values in columns.items():
                if row[name]:
                    values[int(row["step"])] = float(row[name])
    return columns


class MetricsFile:
    """`metrics.csv` has a row for each step, and row 0 for the held-out loss before training."""

    def __init__(self, path: Path, resumed_step: int | None) -> None:
        """Start the file, keeping only the rows up to `resumed_step`, since later steps will be repeated."""
        self._path = path
        kept = []
        if resumed_step is not None and path.exists():
            for line in path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True):
                step = line.partition(",")[0]
                if line.endswith("\n") and step.isdecimal() and int(step) <= resumed_step:
                    kept.append(line)
        write_text(path, "".join([",".join(COLUMNS) + "\n", *kept]))

    def write(self, rows: Iterable[Row]) -> None:
        text = io.StringIO()
        csv.DictWriter(text, COLUMNS, lineterminator="\n").writerows(rows)
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.write(text.getvalue())

    def sync(self) -> None:
        """Flush the rows to disk before a checkpoint, which must never be ahead of them."""
        sync(self._path)


def require_loggers(names: Sequence[str]) -> None:
    """Raise if the package of a chosen logger is not installed."""
    for name in names:
        if find_spec(name) is None:
            raise InputError(f"train.loggers has {name}, which is not installed. Run `pip install {name}`.")


@contextmanager
def open_loggers(
    names: Sequence[str], work: Path, settings: Mapping[str, Any], first_step: int
) -> Iterator[list[Logger]]:
    """Yield a logging function for each chosen service, and close them after the block."""
    with ExitStack() as stack:
        loggers = []
        if "tensorboard" in names:
            loggers.append(stack.enter_context(_tensorboard(work, first_step)))
        if "wandb" in names:
            loggers.append(stack.enter_context(_wandb(work, settings)))
        yield loggers


@contextmanager
def _tensorboard(work: Path, first_step: int) -> Iterator[Logger]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(work / "tensorboard"), purge_step=first_step) as writer:

        def log(step: int, values: Mapping[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log


@contextmanager
def _wandb(work: Path, settings: Mapping[str, Any]) -> Iterator[Logger]:
    import wandb

    # The work folder is R/history/<fingerprint>, so a resumed run continues the same W&B run.
    name, fingerprint = work.parent.parent.name, work.name
    with wandb.init(dir=work, name=name, id=fingerprint, resume="allow", config=dict(settings)) as run:
        yield lambda step, values: run.log(dict(values), step=step)
