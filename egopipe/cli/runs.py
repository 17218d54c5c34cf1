"""The commands on runs."""

from typing import Annotated

import typer

from egopipe.cli.options import Assignments, ConfigFiles, Results, Run, Threads, load_for_run
from egopipe.errors import InputError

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
    from egopipe.stages.train import train as train_run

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
    from egopipe.stages.profile import profile as profile_run

    profile_run(loaded, run, threads=threads, again=again)
