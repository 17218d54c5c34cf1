"""The commands on runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.cli.options import Assignments, ConfigFiles, Results, Run, Threads, load, load_for_run

OtherDataset = Annotated[
    str | None, typer.Option("--dataset", metavar="NAME", help="Use this dataset in place of the run's own.")
]


def train(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="The same as --run, which torchrun takes for its own."),
    ] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="A run in the config.")] = None,
    dataset: OtherDataset = None,
    devices: Annotated[
        int, typer.Option(min=1, metavar="N", help="Train with N ranks, through torchrun.")
    ] = 1,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Train a run's model, or go on from its last checkpoint."""
    if (run is None) == (name is None):
        raise InputError("Name one run, as in `egopipe train --run pi05`.")
    run = run or name or ""
    loaded = load_for_run(config, assignments, results, run, dataset)
    from egopipe.stages.train.step import train as train_run

    train_run(loaded, run, threads=threads, devices=devices)


def profile(
    run: Run,
    dataset: OtherDataset = None,
    again: Annotated[bool, typer.Option("--again", help="Measure anew, as on other hardware.")] = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Show where a run's training step spends its time."""
    loaded = load_for_run(config, assignments, results, run, dataset)
    from egopipe.stages.profile.step import profile as profile_run

    profile_run(loaded, run, threads=threads, again=again)


def evaluate(
    run: Run,
    dataset: OtherDataset = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Measure a run's action error on held-out episodes, beside two baselines."""
    loaded = load_for_run(config, assignments, results, run, dataset)
    from egopipe.stages.evaluate.step import evaluate as evaluate_run

    evaluate_run(loaded, run, threads=threads)


if TYPE_CHECKING:
    from egopipe.config.loading import LoadedConfig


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
    loaded = _load(config, assignments, results, name, dataset, rollouts)
    from egopipe.stages.abtest import step as stage

    if arm is not None and seed is not None:
        stage.abtest_trial(loaded, name, arm, seed, threads)
    elif arm is not None or seed is not None:
        raise InputError(f"To choose the seeds, set abtests.{name}.seeds and the run's train.seed.")
    elif measure:
        stage.abtest_measure(loaded, name, threads)
    else:
        stage.abtest(loaded, name, check=check, threads=threads)


def _load(
    files: list[Path] | None,
    assignments: list[str] | None,
    results: Path | None,
    name: str,
    dataset: str | None,
    rollouts: Path | None,
) -> "LoadedConfig":
    from egopipe.stages.abtest.arms import abtest_entry, resolve_arms

    abtest_entry(load(files, assignments, results).config, name)
    flags = {
        ("abtests", name, "both", "datasets"): dataset,
        ("abtests", name, "rollouts"): rollouts and str(rollouts),
    }
    loaded = load(files, assignments, results, flags)
    if dataset is not None:
        loaded.config.dataset(dataset)
        if not any(dataset in run.datasets for run in resolve_arms(loaded, name).runs.values()):
            raise InputError(f"Both arms of {name} name their own datasets, so leave out --dataset.")
    return loaded
