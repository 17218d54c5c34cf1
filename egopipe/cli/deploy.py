"""The commands that take a model to a robot, and the one that checks an installation."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.cli.options import (
    Assignments,
    ConfigFiles,
    OtherDataset,
    Results,
    Settings,
    Threads,
    open_dag,
    warn_of_training,
)

Ema = Annotated[
    bool | None,
    typer.Option(
        "--ema/--no-ema",
        help="The moving average of the weights, or the last step's. Default: the average, if there is one.",
    ),
]
Robot = Annotated[
    str | None, typer.Option(metavar="NAME", help="The dataset that a co-trained model acts as.")
]


class ExportTarget(StrEnum):
    egopipe = "egopipe"
    openpi = "openpi"
    lerobot = "lerobot"
    lerobot_plugin = "lerobot-plugin"


def serve(
    checkpoint: Annotated[Path, typer.Option(metavar="FILE", help="A model.ckpt, or hf://owner/name.")],
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs an API key or --allow-anyone.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="EGOPIPE_API_KEY", help="The key that clients must send."),
    ] = None,
    allow_anyone: Annotated[
        bool, typer.Option("--allow-anyone", help="Serve other machines without a key.")
    ] = False,
    default_prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For requests without one. Default: the only task.")
    ] = None,
    robot: Robot = None,
    ema: Ema = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as cpu or cuda:1. Default: a GPU, if any.")
    ] = None,
    threads: Threads = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Decides the sampling noise.")] = 0,
    max_message_mb: Annotated[int, typer.Option(min=1, metavar="N", help="Refuse larger requests.")] = 64,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Take a client's key or camera as NEW. OLD= drops it."),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse a request that gets a warning.")] = False,
) -> None:
    """Serve a model to egopipe's client, or to openpi's."""
    from egopipe.commands.serve import run as stage

    stage.serve(
        checkpoint,
        stage.Listening(host, port, api_key, allow_anyone, max_message_mb, rename or (), strict),
        stage.Sampling(robot, ema, default_prompt, device, threads, seed),
    )


def export(
    target: Annotated[
        ExportTarget, typer.Option("--format", case_sensitive=False, help="The stack to load it.")
    ] = ExportTarget.egopipe,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new or empty folder, or hf://owner/name.")
    ] = None,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="A run in the config; trained first if stale.")
    ] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A model.ckpt or hf://owner/name, in place of --run.")
    ] = None,
    ema: Ema = None,
    robot: Robot = None,
    nonstandard: Annotated[
        bool,
        typer.Option(
            "--nonstandard", help="Allow a size or tokenizer that stock openpi and LeRobot cannot load."
        ),
    ] = False,
    dataset: OtherDataset = None,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
    public: Annotated[
        bool, typer.Option("--public", help="Upload to a repository that anyone may read.")
    ] = False,
) -> None:
    """Write a model with its card, to a folder or the hub, for egopipe, openpi or LeRobot."""
    from egopipe.commands.export import run as stage

    if out is None:
        raise InputError("Say where the export goes, with --out DIR or --out hf://owner/name.")
    request = stage.Request(target.value, out.expanduser(), robot, ema, nonstandard, public)
    if run is not None and checkpoint is None:
        settings = Settings(config, assignments, results)
        with open_dag(settings.load_for_run(run, dataset), threads) as dag:
            warn_of_training(dag, run, dataset, "To export the model as it is, leave out --dataset.")
            stage.export_run(dag, run, replace(request, out=settings.path(out)))
    elif checkpoint is None or run is not None:
        raise InputError("Name the model with either --run NAME or --checkpoint FILE.")
    elif dataset or config or assignments or results:
        raise InputError(
            "--dataset, --config, --set and --results apply to --run, and a checkpoint is exported as it is. "
            "To choose among a co-trained model's datasets, use --robot."
        )
    else:
        stage.export_file(checkpoint, request)


def doctor(
    gpu: Annotated[
        bool,
        typer.Option("--gpu", help="Instead, compare small models on the GPU with float32 on the CPU."),
    ] = False,
) -> None:
    """Check this installation: versions, devices, codecs, the compiler and CUDA wheels."""
    from egopipe.commands.doctor.installation import diagnose

    diagnose(gpu)
