"""`egopipe train`: decides whether there is anything to train, and in which processes.

torch is imported only once there is, so that a finished run returns at once.
"""

import os
import shutil
from functools import partial
from pathlib import Path

from egopipe import console
from egopipe.config.loading import LoadedConfig
from egopipe.errors import EgopipeError
from egopipe.layout import CHECKPOINTS, MODEL
from egopipe.machine import launched_rank, usable_cores
from egopipe.plan import Plan
from egopipe.plan.steps import Step
from egopipe.stages.inputs import ensure_inputs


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
    from egopipe.stages.train_job import run_training

    return run_training(plan, run, threads, work)


def _launch(loaded: LoadedConfig, run: str, threads: int | None, devices: int) -> None:
    from egopipe.training.feed import check_batch_divides
    from egopipe.training.launch import launch_ranks

    settings = loaded.config.run(run)
    check_batch_divides(settings.shares, settings.train, devices)
    threads_each = max(1, min(threads or usable_cores(), usable_cores()) // devices)
    launch_ranks(
        devices, threads_each, ["train", run, f"--config={loaded.snapshot()}", f"--threads={threads_each}"]
    )
