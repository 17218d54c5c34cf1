"""Building and opening the datasets that a run reads."""

import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from egopipe.config.loading import LoadedConfig
from egopipe.errors import EgopipeError, InputError
from egopipe.layout import NORM_STATS
from egopipe.plan import Plan
from egopipe.stages.convert import converted_store, ensure_store

if TYPE_CHECKING:
    from egopipe.training.datasets import TrainingSet


def ensure_inputs(loaded: LoadedConfig, plan: Plan, run: str, threads: int | None) -> None:
    """Build whichever of the run's stores and statistics are missing or stale."""
    settings = plan.config.run(run)
    for dataset in settings.shares:
        if ensure_store(plan, dataset, threads=threads).action_dim is None:
            raise InputError(
                f"Dataset {dataset} ({plan.layout.dataset(dataset)}) has no actions, so a policy has "
                "nothing to learn from it. It can feed egopipe.ClipLoader. To train, put a table of states "
                f"and actions beside each video, or name the action column in datasets.{dataset}.action."
            )
        if settings.statistics_file(dataset) is None and not plan.statistics(dataset).is_current():
            plan.digests.save()
            _normstats_in_a_child(loaded, dataset)


def _normstats_in_a_child(loaded: LoadedConfig, dataset: str) -> None:
    """JAX must not load into a process that trains: it brings its own threads, allocator and cuDNN."""
    command = [
        sys.executable,
        "-m",
        "egopipe",
        "normstats",
        f"--dataset={dataset}",
        f"--config={loaded.snapshot()}",
    ]
    status = subprocess.run(command, env=os.environ | {"EGOPIPE_PLAIN_PROGRESS": "1"}, check=False).returncode
    if status:
        kind = InputError if status == InputError.exit_status else EgopipeError
        raise kind(f"The statistics of {dataset} could not be computed, for the reason above.")


def training_sets(plan: Plan, run: str) -> list["TrainingSet"]:
    """The run's datasets, once `ensure_inputs` has built them."""
    from egopipe.training.datasets import training_set

    settings = plan.config.run(run)
    sets = []
    for name, share in settings.shares.items():
        named = settings.statistics_file(name)
        statistics = Path(named).expanduser() if named else plan.statistics(name).output(NORM_STATS)
        store = converted_store(plan, name)
        sets.append(
            training_set(name, plan.config.dataset(name), store, statistics, settings.normalization, share)
        )
    return sets
