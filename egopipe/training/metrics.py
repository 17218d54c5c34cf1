"""`metrics.csv`: a row for each step, and row 0 for the held-out loss before training."""

import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path

from egopipe.base.files import sync, write_text

COLUMNS = ("step", "loss", "heldout_loss", "grad_norm", "lr", "step_s", "data_s")

Row = Mapping[str, float | None]


def read_metrics(path: Path) -> dict[str, dict[int, float]]:
    """For each column, its values by step. Empty cells are left out."""
    columns: dict[str, dict[int, float]] = {name: {} for name in COLUMNS[1:]}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            for name, values in columns.items():
                if row[name]:
                    values[int(row["step"])] = float(row[name])
    return columns


class MetricsFile:
    def __init__(self, path: Path, resumed_step: int | None) -> None:
        """Rows after `resumed_step` are dropped, as those steps will be taken again."""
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
        with self._path.open("a", encoding="utf-8") as file:
            file.write(text.getvalue())

    def sync(self) -> None:
        """Call before a checkpoint, which must never be ahead of its rows."""
        sync(self._path)
