"""Helpers for the loaders' benchmarks: converted inputs, a peer's DataLoader, and steady-state rates."""

import argparse
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from benchmarks.timing import alternating_medians
from egopipe.base.machine import usable_cores
from egopipe.config.loading import load_config
from egopipe.data.store import Store
from egopipe.stages.convert.step import ensure_store
from egopipe.stages.table import open_dag

Loop = Callable[[int], Iterable[Any]]
"""Starts a loop over that many batches."""


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--results", type=Path, default=Path("results/.benchmarks"), help="keeps the stores")
    parser.add_argument("--repeats", type=int, default=3)
    return parser


def converted(source: Path, results: Path, name: str, *image_settings: str) -> Store:
    settings = [f"datasets.{name}.images.{setting}" for setting in image_settings]
    loaded = load_config([], [f"results={results}", f"datasets.{name}.source={source}", *settings])
    return ensure_store(open_dag(loaded), name)


def files_of(data: Store | Path) -> list[Path]:
    if isinstance(data, Store):
        return [data.path / each.path / name for each in data.manifest.episodes for name in each.files]
    return [path for path in (data, *data.rglob("*")) if path.is_file()]


def megabytes(data: Store | Path) -> str:
    return f"{sum(file.stat().st_size for file in files_of(data)) / 1e6:,.0f} MB"


def warm(data: Store | Path) -> None:
    """Read the files into the page cache, from which a busy machine drops them between turns."""
    for path in files_of(data):
        with path.open("rb") as file:
            while file.read(2**20):
                pass


def built_once(folder: Path, build: Callable[[Path], object]) -> Path:
    if not folder.exists():
        scratch = folder.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.parent.mkdir(parents=True, exist_ok=True)
        build(scratch)
        scratch.rename(folder)
    return folder


class WorkerLoop:
    """A shuffling DataLoader with a worker on each core. The workers, and what they cache, outlive a loop."""

    def __init__(self, dataset: Dataset[Any], batch_size: int, context: Any = "fork") -> None:
        self._batches: list[list[int]] = []
        self._draw = partial(np.random.default_rng(0).integers, len(dataset), size=batch_size)
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._batches,
            num_workers=usable_cores(),
            prefetch_factor=4,
            persistent_workers=True,
            multiprocessing_context=context,
        )

    def __call__(self, batches: int) -> Iterator[Any]:
        self._batches[:] = [self._draw().tolist() for _ in range(batches)]
        return iter(self._loader)


def batches_per_second(loop: Loop, data: Store | Path, batches: int) -> float:
    """Measure a loop's rate, leaving out the start-up, which lasts until each worker has delivered once."""
    warm(data)
    start_up = usable_cores()
    arrivals = [time.perf_counter() for _ in loop(start_up + batches)]
    return batches / (arrivals[-1] - arrivals[start_up - 1])


def steady_rates(
    loops: Mapping[Any, tuple[Loop, Store | Path]], seconds: float, repeats: int
) -> dict[Any, float]:
    """Return each loop's batches a second, as the median of turns of about `seconds`, after a warm-up.

    Each loop comes with the data that it reads.
    """
    workers = usable_cores()
    contenders = {}
    for name, (loop, data) in loops.items():
        # Whole rounds of the workers, who deliver in bursts.
        rounds = max(3, round(batches_per_second(loop, data, 3 * workers) * seconds / workers))
        contenders[name] = partial(batches_per_second, loop, data, rounds * workers)
    return alternating_medians(contenders, repeats)
