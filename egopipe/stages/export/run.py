"""`egopipe export`: checking that a model fits a format, and writing its folder."""

from dataclasses import dataclass
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import sha256_of
from egopipe.config.loading import LoadedConfig
from egopipe.config.models import EXPORT_FORMATS, ModelSettings
from egopipe.layout import MODEL
from egopipe.stages.dag import Dag
from egopipe.stages.export.destination import earlier_export, publish
from egopipe.stages.train.step import train


@dataclass(frozen=True)
class Request:
    target: str
    out: Path
    robot: str | None
    ema: bool | None
    nonstandard: bool


def export_run(dag: Dag, run: str, request: Request) -> None:
    _refuse_before_training(dag.loaded, run, request)
    train(dag, run)
    export_file(dag.step("train", run).output(MODEL), request)


def export_file(file: Path, request: Request) -> None:
    earlier_export(request.out)
    from egopipe.policy.model_file import open_model

    trained = open_model(file, dataset=request.robot, ema=request.ema)
    settings = trained.content.settings.model
    _require_format(file, settings, request.target)
    export = settings.exporter(request.target, trained.model(), trained.robot)
    nonstandard = export.nonstandard()
    _refuse(file, request, export.unsupported(), nonstandard)
    console.notice(trained.describe())

    origin = {
        "format": request.target,
        "checkpoint_sha256": sha256_of(trained.file),
        "dataset": trained.robot.name,
        "generated_data": trained.robot.generated,
        "ema": trained.ema,
        "nonstandard": nonstandard,
    }
    for note in publish(request.out, origin, export.write):
        console.notice(note)
    name = EXPORT_FORMATS[request.target]
    if nonstandard:
        console.warn(f"Stock {name} cannot run this export, since {' and '.join(nonstandard)}.")
    print(f"{request.out} is ready, in {name}'s format.")


def _refuse_before_training(loaded: LoadedConfig, run: str, request: Request) -> None:
    """Whatever the config already rules out must not cost a training run to find."""
    settings, what = loaded.config.run(run), f"run {run}"
    _require_format(what, settings.model, request.target)
    datasets = list(settings.shares)
    if request.robot is None and len(datasets) > 1:
        raise InputError(f"Run {run} has several datasets: {', '.join(datasets)}. Choose one with --robot.")
    if request.robot is not None and request.robot not in datasets:
        raise InputError(f"Run {run} has no dataset {request.robot!r}. {suggest(request.robot, datasets)}")
    if request.ema and not settings.train.ema:
        raise InputError(f"Run {run} keeps no moving average, since train.ema is null. Leave out --ema.")
    name = request.robot or datasets[0]
    dataset = loaded.config.dataset(name)
    per_step = dataset.stats.per_step and settings.statistics_file(name) is None
    _refuse(what, request, *settings.model.export_limits(request.target, dataset.actions, per_step))
    earlier_export(request.out)


def _require_format(what: object, model: ModelSettings, target: str) -> None:
    if target not in model.EXPORTS:
        other = f"Export it with --format {model.EXPORTS[0]}, or run" if model.EXPORTS else "Run"
        raise InputError(
            f"Cannot export {what}: {EXPORT_FORMATS[target]} has no {model.name} model. {other} it with "
            "`egopipe serve`, which openpi's client can call."
        )


def _refuse(what: object, request: Request, unsupported: list[str], nonstandard: list[str]) -> None:
    """Raise an error that lists every reason against the export, if there is any."""
    reasons, name = list(unsupported), EXPORT_FORMATS[request.target]
    if nonstandard and not request.nonstandard:
        reasons.append(
            f"Stock {name} builds only the published model, and here {' and '.join(nonstandard)}. "
            "--nonstandard writes the folder all the same, for egopipe's model.weights or a patched loader."
        )
    if reasons:
        listed = "".join(f"\n- {reason}" for reason in reasons)
        raise InputError(
            f"Cannot export {what} for {name}:{listed}\n`egopipe serve` runs any model as it is."
        )
