"""Building and opening the datasets that a run reads."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from egopipe.base import console
from egopipe.base.errors import EgopipeError, InputError
from egopipe.base.machine import launched_rank, usable_cores
from egopipe.config.loading import LoadedConfig
from egopipe.layout import CHECKPOINTS, MODEL, NORM_STATS
from egopipe.plan.steps import Step
from egopipe.stages.convert.run import converted_store, ensure_store
from egopipe.stages.project import Plan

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
    for name in settings.shares:
        named = settings.statistics_file(name)
        statistics = Path(named).expanduser() if named else plan.statistics(name).output(NORM_STATS)
        store = converted_store(plan, name)
        sets.append(training_set(name, plan.config.dataset(name), store, statistics, settings))
    return sets


def train(loaded: LoadedConfig, run: str, *, threads: int | None = None, devices: int = 1) -> None:
    rank, _ = launched_rank()
    with Plan(loaded.config, loaded.layout) as plan, console.silenced(rank > 0):
        ensure_inputs(loaded, plan, run, threads)
        step = plan.training(run)
        finished = step.is_current() or step.artifact.finished(step.recipe) is not None
        plan.digests.save()
        if not finished and devices > 1 and "LOCAL_RANK" not in os.environ:
            _launch(loaded, run, threads, devices)
        elif rank == 0:
            _train_and_publish(plan, run, step, threads)
        elif not finished:
            _train_in(plan, run, threads, step.artifact.work_folder(step.recipe))


def _train_and_publish(plan: Plan, run: str, step: Step, threads: int | None) -> None:
    def refuse() -> None:
        raise EgopipeError(
            f"Another process is training {run} in {step.artifact.folder}. Wait for it or stop it, or give "
            "this one its own run name or --results."
        )

    receipt = step.ensure(partial(_train_in, plan, run, threads), when_busy=refuse)
    shutil.rmtree(step.artifact.work_folder(step.recipe) / CHECKPOINTS, ignore_errors=True)
    print(f"{step.artifact.folder / MODEL} is ready: {receipt.facts['summary']}")


def _train_in(plan: Plan, run: str, threads: int | None, work: Path) -> dict[str, str]:
    from egopipe.stages.train.run import run_training

    return run_training(plan, run, threads, work)


def _launch(loaded: LoadedConfig, run: str, threads: int | None, devices: int) -> None:
    from egopipe.stages.train.launch import launch_ranks
    from egopipe.training.feed import check_batch_divides

    settings = loaded.config.run(run)
    check_batch_divides(settings.shares, settings.train, devices)
    threads_each = max(1, min(threads or usable_cores(), usable_cores()) // devices)
    launch_ranks(
        devices, threads_each, ["train", run, f"--config={loaded.snapshot()}", f"--threads={threads_each}"]
    )
