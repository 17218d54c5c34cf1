"""`egopipe evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from egopipe.base.errors import InputError
from egopipe.layout import MODEL
from egopipe.stages.options import (
    Ema,
    Force,
    Robot,
    Snapshots,
    StageOptions,
    TrainedRun,
)


def evaluate(
    options: StageOptions,
    run: TrainedRun = None,
    dataset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What a checkpoint or the snapshots are evaluated on. A run is trained on it first.",
        ),
    ] = None,
    force: Force = False,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A model.ckpt or its hf://, s3:// or gs:// address, taken as it is."
        ),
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
    from egopipe.config.people import body_names
    from egopipe.models.downloads import model_path
    from egopipe.plan.steps import Step, ensure_and_print
    from egopipe.stages.evaluate.report import print_evaluation
    from egopipe.stages.evaluate.step import of_checkpoint
    from egopipe.stages.train.step import warn_of_a_new_training

    if checkpoint is not None:
        from egopipe.config.runs import EvaluateSettings

        if dataset is None or snapshots:
            raise InputError(
                "--checkpoint needs --dataset NAME, and evaluates that one file. --snapshots needs --run."
            )
        own = EvaluateSettings(samples=samples) if samples else EvaluateSettings()
        with options.open_dag(options.load()) as dag:
            dag.config.dataset(dataset)
            file, folder = model_path(options.path(checkpoint)), out and options.path(out)
            planned = of_checkpoint(dag, file, {dataset: robot}, own, folder, ema, device or "auto")
            planned.forced = force
            ensure_and_print(planned, print_evaluation)
        return
    assert run is not None
    if out or device or ema is not None or (robot and not (snapshots and dataset)):
        raise InputError(
            "--out, --robot, --ema and --device apply to --checkpoint. A run has --results and train.device."
        )
    loaded = options.load_for_run(
        run, None if snapshots else dataset, {("runs", run, "evaluate", "samples"): samples}
    )
    with options.open_dag(loaded, f"evaluate {run}" if force else None) as dag:
        if snapshots:
            from egopipe.stages.learning_curve.step import learning_curve

            entry = dag.run(run)
            robots = (
                {dataset: robot}
                if dataset
                else {name: name for name in body_names(entry, dag.config.datasets)}
            )

            def step_of(file: Path, folder: Path) -> Step:
                return of_checkpoint(dag, file, robots, entry.evaluate, folder, device=entry.train.device)

            learning_curve(dag, run, "evaluate", step_of, force)
        else:
            model = dag.layout.run(run) / MODEL
            instead = (
                f"To evaluate that model as it is, stop and use `--checkpoint {model} --dataset {dataset}`."
            )
            if dataset is not None:
                warn_of_a_new_training(dag, run, instead)
            ensure_and_print(dag.step("evaluate", run), print_evaluation)
