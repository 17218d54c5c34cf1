"""The commands that take a model to a robot, and the one that checks an installation."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.stages.options import (
    Checkpoint,
    Ema,
    Robot,
    Source,
    StageOptions,
    Threads,
    TrainedRun,
)
from egopipe.stages.table import open_dag


class ExportTarget(StrEnum):
    egopipe = "egopipe"
    openpi = "openpi"
    lerobot = "lerobot"
    lerobot_plugin = "lerobot-plugin"
    onnx = "onnx"


def serve(
    checkpoint: Annotated[
        Path, typer.Option(metavar="FILE", help="A model.ckpt, or its hf://, s3:// or gs:// address.")
    ],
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
    float8: Annotated[
        bool, typer.Option("--float8", help="Multiply pi0.5's largest matrices in float8, on a recent GPU.")
    ] = False,
    max_message_mb: Annotated[int, typer.Option(min=1, metavar="N", help="Refuse larger requests.")] = 64,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Take a client's key or camera as NEW. OLD= drops it."),
    ] = None,
    strict: Annotated[
        bool | None,
        typer.Option(
            "--strict/--no-strict",
            help="Refuse all requests with a warning, or none. Default: all but those that ask to log it.",
        ),
    ] = None,
) -> None:
    """Serve a model to egopipe's client, or to openpi's."""
    from egopipe.commands.serve import run as server

    server.serve(
        checkpoint,
        server.Listening(host, port, api_key, allow_anyone, max_message_mb, rename or (), strict),
        server.Sampling(robot, ema, default_prompt, device, threads, seed, float8),
    )


def export(
    options: StageOptions,
    target: Annotated[
        ExportTarget, typer.Option("--format", case_sensitive=False, help="The library that will load it.")
    ] = ExportTarget.egopipe,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new or empty folder, here or at s3:// or gs://, or hf://owner/name."
        ),
    ] = None,
    run: TrainedRun = None,
    checkpoint: Checkpoint = None,
    ema: Ema = None,
    robot: Robot = None,
    nonstandard: Annotated[
        bool,
        typer.Option(
            "--nonstandard", help="Allow a size or tokenizer that stock openpi and LeRobot cannot load."
        ),
    ] = False,
    dataset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The dataset to export. With --run: use it in place of the run's."),
    ] = None,
    source: Source = None,
    public: Annotated[
        bool, typer.Option("--public", help="Upload to a repository that anyone may read.")
    ] = False,
) -> None:
    """Write a model for egopipe, openpi, LeRobot or ONNX, or a dataset for LeRobot."""
    from egopipe.commands.export import run as exporting
    from egopipe.stages.train.step import warn_of_a_new_training

    if out is None:
        raise InputError("Say where the export goes, with --out DIR or --out hf://owner/name.")
    if dataset is not None and run is None and checkpoint is None:
        if target != ExportTarget.lerobot or robot or ema is not None or nonstandard:
            raise InputError(
                "A dataset is exported with --format lerobot, and without --robot, --ema or --nonstandard. "
                "For a model, add --run NAME."
            )
        _export_dataset(options, dataset, source, out, public)
        return
    if source is not None:
        raise InputError("--source applies to a dataset's export: --dataset NAME without a model.")
    request = exporting.Request(target.value, out.expanduser(), robot, ema, nonstandard, public)
    if run is not None and checkpoint is None:
        with options.open_dag(options.load_for_run(run, dataset)) as dag:
            if dataset is not None:
                warn_of_a_new_training(dag, run, "To export the model as it is, leave out --dataset.")
            exporting.export_run(dag, run, replace(request, out=options.path(out)))
    elif checkpoint is None or run is not None:
        raise InputError("Name the model with either --run NAME or --checkpoint FILE, or else a --dataset.")
    elif dataset or options.config or options.assignments or options.results:
        raise InputError(
            "--dataset, --config, --set and --results apply to --run, and a checkpoint is exported as it is. "
            "To choose among a co-trained model's datasets, use --robot."
        )
    else:
        exporting.export_file(checkpoint, request)


def _export_dataset(options: StageOptions, dataset: str, source: str | None, out: Path, public: bool) -> None:
    from egopipe.commands.export.dataset import export_dataset

    with open_dag(options.load({("datasets", dataset, "source"): source}), options.threads) as dag:
        export_dataset(dag, dataset, options.path(out), public)


def doctor(
    gpu: Annotated[
        bool,
        typer.Option("--gpu", help="Instead, compare small models on the GPU with float32 on the CPU."),
    ] = False,
) -> None:
    """Check this installation: versions, devices, codecs, the compiler and CUDA wheels."""
    from egopipe.commands.doctor.installation import diagnose

    diagnose(gpu)
