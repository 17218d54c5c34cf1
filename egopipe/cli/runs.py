"""The commands on runs."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.cli.options import (
    Assignments,
    ConfigFiles,
    Force,
    OtherDataset,
    Results,
    Run,
    Settings,
    Threads,
    open_dag,
)


def train(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="The same as --run, which torchrun takes for its own."),
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="A run in the config.")] = None,
    dataset: OtherDataset = None,
    devices: Annotated[
        int, typer.Option(min=1, max=4096, metavar="N", help="Train with N ranks, through torchrun.")
    ] = 1,
    force: Force = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Train a run's model, or go on from its last checkpoint."""
    if (run is None) == (name is None):
        raise InputError("Name one run, as in `egopipe train --run pi05`.")
    run = run or name or ""
    loaded = Settings(config, assignments, results).load_for_run(run, dataset)
    from egopipe.stages.train import step

    with open_dag(loaded, threads, f"train {run}" if force else None) as dag:
        step.train(dag, run, devices)


def profile(
    run: Run,
    dataset: OtherDataset = None,
    force: Annotated[
        bool, typer.Option("--force", help="Measure anew, as on other hardware, and keep both.")
    ] = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Show where a run's training step spends its time."""
    loaded = Settings(config, assignments, results).load_for_run(run, dataset)
    from egopipe.stages.profile import step

    with open_dag(loaded, threads, f"profile {run}" if force else None) as dag:
        step.profile(dag, run)


def sweep(
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="A sweep under `sweeps` in the config.")
    ],
    force: Force = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
    # With these, Snakemake and the command itself run one point as a job of its own.
    point: Annotated[str | None, typer.Option(hidden=True)] = None,
    seed: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train a grid of variants of a run, and compare them."""
    from egopipe.plan.steps import ensure
    from egopipe.stages.compare.sweep import step

    with open_dag(Settings(config, assignments, results).load(), threads) as dag:
        if point is not None and seed is not None:
            ensure(step.Sweep.of(dag, name).trial(point, seed))
        elif point is not None or seed is not None:
            raise InputError(f"To choose the points and the seeds, set sweeps.{name}.grid and its `seeds`.")
        else:
            step.sweep(dag, name, force=force)


def abtest(
    name: Annotated[
        str, typer.Option("--name", metavar="NAME", help="A test under `abtests` in the config.")
    ],
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if there is a regression.")] = False,
    dataset: OtherDataset = None,
    rollouts: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A CSV of real rollouts, with columns arm and success."),
    ] = None,
    force: Force = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
    # With these, Snakemake and the command itself run one part of a test as a job of its own.
    arm: Annotated[str | None, typer.Option(hidden=True)] = None,
    seed: Annotated[int | None, typer.Option(hidden=True)] = None,
    measure: Annotated[bool, typer.Option("--measure", hidden=True)] = False,
) -> None:
    """Train two variants of a run with several seeds, and say whether the second is worse."""
    from egopipe.plan.steps import ensure
    from egopipe.stages.compare.abtest import step
    from egopipe.stages.compare.abtest.arms import abtest_entry

    settings = Settings(config, assignments, results)
    abtest_entry(settings.load().config, name)
    flags = {("both", "datasets"): dataset, ("rollouts",): rollouts and str(rollouts)}
    loaded = settings.load({("abtests", name, *keys): value for keys, value in flags.items()})
    if dataset is not None:
        loaded.config.dataset(dataset)
    with open_dag(loaded, threads) as dag:
        test = step.AbTest.of(dag, name)
        if dataset is not None and not any(dataset in run.datasets for run in test.arms.runs.values()):
            raise InputError(f"Both arms of {name} name their own datasets, so leave out --dataset.")
        if arm is not None and seed is not None:
            ensure(test.trial(arm, seed))
        elif arm is not None or seed is not None:
            raise InputError(f"To choose the seeds, set abtests.{name}.seeds and the run's train.seed.")
        elif measure:
            ensure(dag.step("measure", name))
        else:
            step.abtest(dag, name, check=check, force=force)
