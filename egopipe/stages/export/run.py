"""`egopipe export`: a trained pi0.5 as a folder for openpi or LeRobot."""

from dataclasses import dataclass
from pathlib import Path

from egopipe.base import console
from egopipe.base.errors import InputError, suggest
from egopipe.base.hashes import sha256_of
from egopipe.config.loading import LoadedConfig
from egopipe.layout import MODEL
from egopipe.stages.export import limits
from egopipe.stages.export.destination import earlier_export, publish


@dataclass(frozen=True)
class Request:
    target: str
    out: Path
    robot: str | None
    ema: bool | None
    nonstandard: bool


def export_run(loaded: LoadedConfig, run: str, request: Request, threads: int | None) -> None:
    _refuse_before_training(loaded, run, request)
    from egopipe.stages.train.step import train

    train(loaded, run, threads=threads)
    export_file(loaded.layout.run(run) / MODEL, request)


def export_file(file: Path, request: Request) -> None:
    earlier_export(request.out)
    from egopipe.policy.model_file import read_checkpoint
    from egopipe.stages.export import lerobot, openpi
    from egopipe.stages.export.exported_model import Subject

    target = {"openpi": openpi, "lerobot": lerobot}[request.target]
    checkpoint = read_checkpoint(file, dataset=request.robot, ema=request.ema)
    subject = Subject.of(checkpoint)
    nonstandard = subject.nonstandard()
    unsupported = subject.unsupported(request.target) + target.unsupported(subject)
    limits.refuse(file, request.target, unsupported, [] if request.nonstandard else nonstandard)
    console.notice(checkpoint.describe())

    def write(folder: Path) -> list[str]:
        subject.write_tokenizer(folder)
        return target.write(subject, folder)

    origin = {
        "format": request.target,
        "checkpoint_sha256": sha256_of(checkpoint.file),
        "dataset": checkpoint.robot.name,
        "generated_data": checkpoint.robot.generated,
        "ema": checkpoint.ema,
        "nonstandard": nonstandard,
    }
    for note in publish(request.out, origin, write):
        console.notice(note)
    name = limits.NAMES[request.target]
    if nonstandard:
        console.warn(f"Stock {name} cannot run this export, since {' and '.join(nonstandard)}.")
    print(f"{request.out} is ready, in {name}'s format.")


def _refuse_before_training(loaded: LoadedConfig, run: str, request: Request) -> None:
    """Whatever the config already rules out must not cost a training run to find."""
    settings, what = loaded.config.run(run), f"run {run}"
    model = limits.pi05_settings(settings.model, what)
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
    unsupported = limits.unsupported_settings(request.target, model, dataset.actions, per_step)
    nonstandard = [] if request.nonstandard else limits.nonstandard_settings(model)
    limits.refuse(what, request.target, unsupported, nonstandard)
    earlier_export(request.out)
