"""The commands that list trainings, snapshot one, and describe a model file."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.stages.options import (
    ConfigOptions,
    OtherDataset,
    Run,
)
from egopipe.stages.table import open_dag

Json = Annotated[bool, typer.Option("--json", help="Print JSON, with nothing left out.")]


def runs(
    options: ConfigOptions,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this run, or a folder such as sweeps/NAME.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List every training: published, in the history, running or stopped."""
    from egopipe.commands.runs import print_runs

    print_runs(options.load().layout.root, run, as_json)


def snapshot(
    options: ConfigOptions,
    run: Run,
    dataset: OtherDataset = None,
) -> None:
    """Make a model file from the last checkpoint of a stopped or running training."""
    loaded = options.load_for_run(run, dataset)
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
    from egopipe.commands import describe as description
    from egopipe.models.downloads import model_path
    from egopipe.policy.model_file import read_model_file

    model = read_model_file(model_path(file))
    if as_config:
        description.print_as_config(model)
    elif as_json:
        description.print_as_json(model)
    else:
        description.print_description(model)
