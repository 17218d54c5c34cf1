"""The commands that list trainings, snapshot one, and describe or compare model files."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.stages.options import (
    ConfigOptions,
    Force,
    OtherDataset,
    Robot,
    Run,
    StageOptions,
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
        Path,
        typer.Argument(metavar="FILE", help="A model.ckpt, a snapshot, or an hf://, s3:// or gs:// address."),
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


def compare(
    options: StageOptions,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Model files or hf://owner/name. The first is the baseline."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for compare.json and its page.")],
    env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Play them in a preset such as pusht, or a Gymnasium id."),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Episodes of each task. Default: as in their run, or 100.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The first episode's seed. Default: 900000.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Score them on a dataset's unseen episodes.")
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Score them on recordings, read as the baseline's were."),
    ] = None,
    trials: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="Count real trials, in the client's folder or a CSV file. Repeatable."
        ),
    ] = None,
    robot: Robot = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Such as cpu. Auto is a GPU, if any.")] = "auto",
    force: Force = False,
) -> None:
    """Say which of several model files is better. It never trains.

    By default they play the simulator that they were trained for, or else are scored on the baseline's
    recordings that none of them has seen. In a simulator, --set takes the keys of a run's rollout section.
    """
    from egopipe.commands.compare.run import compare_files
    from egopipe.models.downloads import model_path

    compare_files(
        options,
        [model_path(options.path(file)) for file in files],
        options.path(out),
        {"env": env, "episodes": episodes, "seed": seed, "robot": robot},
        dataset,
        source and options.source_path(source),
        [options.path(path) for path in trials or ()],
        device,
        force,
    )
