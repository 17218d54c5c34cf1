"""The command that compares a policy's actions with recorded ones."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.cli.deploy import Ema, Robot
from egopipe.cli.options import (
    Assignments,
    ConfigFiles,
    Force,
    Results,
    Settings,
    Snapshots,
    Threads,
    open_dag,
    warn_of_training,
)
from egopipe.layout import MODEL
from egopipe.models.downloads import model_path


def evaluate(
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="A run in the config; trained first if stale.")
    ] = None,
    dataset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What a checkpoint or the snapshots are judged on. A run is trained on it first.",
        ),
    ] = None,
    force: Force = False,
    threads: Threads = None,
    config: ConfigFiles = None,
    assignments: Assignments = None,
    results: Results = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A model.ckpt or hf://owner/name, which is judged as it is."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For a checkpoint's result. Default: under the dataset's folder."),
    ] = None,
    snapshots: Snapshots = False,
    samples: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Chunks to sample. Default: 256.")
    ] = None,
    robot: Robot = None,
    ema: Ema = None,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="For a checkpoint, such as cpu. Default: a GPU, if any."),
    ] = None,
) -> None:
    """Measure a policy's action error on episodes that it has not seen, beside two baselines."""
    if (run is None) == (checkpoint is None):
        raise InputError("Name the model with either --run NAME or --checkpoint FILE.")
    settings = Settings(config, assignments, results)
    from egopipe.stages.evaluate import step

    if checkpoint is not None:
        from egopipe.config.runs import EvaluateSettings

        if dataset is None or snapshots:
            raise InputError(
                "--checkpoint needs --dataset NAME, and judges that one file. --snapshots needs --run."
            )
        own = EvaluateSettings(samples=samples) if samples else EvaluateSettings()
        with open_dag(settings.load(), threads) as dag:
            dag.config.dataset(dataset)
            file, folder = model_path(settings.path(checkpoint)), out and settings.path(out)
            planned = step.of_checkpoint(dag, file, {dataset: robot}, own, folder, ema, device or "auto")
            planned.forced = force
            step.evaluate(planned)
        return
    assert run is not None
    if out or device or ema is not None or (robot and not (snapshots and dataset)):
        raise InputError(
            "--out, --robot, --ema and --device apply to --checkpoint. A run has --results and train.device."
        )
    loaded = settings.load_for_run(
        run, None if snapshots else dataset, {("runs", run, "evaluate", "samples"): samples}
    )
    with open_dag(loaded, threads, f"evaluate {run}" if force else None) as dag:
        if snapshots:
            from egopipe.stages.by_step.step import evaluate_snapshots

            evaluate_snapshots(dag, run, {dataset: robot} if dataset else {}, force)
        else:
            model = dag.layout.run(run) / MODEL
            instead = (
                f"To judge that model as it is, stop and use `--checkpoint {model} --dataset {dataset}`."
            )
            warn_of_training(dag, run, dataset, instead)
            step.evaluate(dag.step("evaluate", run))
