"""The commands that find trainings again, and say how a model was made."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.cli.options import Assignments, ConfigFiles, OtherDataset, Results, Run, Settings, open_dag

Json = Annotated[bool, typer.Option("--json", help="Print JSON, with nothing left out.")]


def runs(
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this run, or a folder such as sweeps/NAME.")
    ] = None,
    as_json: Json = False,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """List every training: published, in the history, running or stopped."""
    from egopipe.commands.runs import print_runs

    print_runs(Settings(config, assignments, results).load().layout.root, run, as_json)


def snapshot(
    run: Run,
    dataset: OtherDataset = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
) -> None:
    """Make a model file from the last checkpoint of a stopped or running training."""
    loaded = Settings(config, assignments, results).load_for_run(run, dataset)
    from egopipe.commands import snapshot as unfinished

    with open_dag(loaded) as dag:
        print(f"{unfinished.snapshot(dag, run)} is ready.")


def describe(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A model.ckpt, a snapshot, or hf://owner/name.")
    ],
    as_config: Annotated[
        bool, typer.Option("--as-config", help="Print a config that trains it again.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say how a model was made: when, from which recordings and commit, and with which settings."""
    if as_config and as_json:
        raise InputError("Choose either --as-config or --json.")
    from egopipe.commands import describe as stage
    from egopipe.models.downloads import model_path
    from egopipe.policy.model_file import read_model_file

    show = stage.print_as_config if as_config else stage.print_as_json if as_json else stage.print_description
    show(read_model_file(model_path(file)))
