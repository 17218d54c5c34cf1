"""The commands on runs."""

from typing import Annotated

import typer

from egopipe.cli.options import Assignments, ConfigFiles, Results, Run, Threads, load

OtherDataset = Annotated[
    str | None, typer.Option("--dataset", metavar="NAME", help="Use this dataset in place of the run's own.")
]


def train(
    run: Run,
    dataset: OtherDataset = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Train a run's model, or go on from its last checkpoint."""
    load(config, assignments, results).config.run_entry(run)
    loaded = load(config, assignments, results, {("runs", run, "datasets"): dataset})
    from egopipe.stages.train import train as train_run

    train_run(loaded, run, threads=threads)
