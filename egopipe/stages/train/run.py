"""What each rank of a training does: run the loop, then write the model and its report."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from egopipe.base import console
from egopipe.base.errors import EgopipeError
from egopipe.base.machine import launched_rank, provenance, usable_cores
from egopipe.config.runs import RunConfig
from egopipe.layout import METRICS, MODEL, NORM_STATS, REPORT
from egopipe.plan.steps import Build
from egopipe.policy.model_file import ModelFile, write_model_file
from egopipe.stages.convert.run import converted_store
from egopipe.stages.train.report import headline, write_training_report
from egopipe.stages.train.step import input_path
from egopipe.training.datasets import TrainingSet, training_set
from egopipe.training.feed import check_batch_divides
from egopipe.training.loop import TrainingLoop
from egopipe.training.metrics import read_metrics, require_loggers
from egopipe.training.parallel import gathered
from egopipe.training.trainer import Trainer
from egopipe.training.world import join_world

if TYPE_CHECKING:
    from egopipe.stages.dag import Dag


def use_threads(threads: int | None) -> None:
    """Set torch's threads. torchrun's one a rank would starve the loader, and more than the cores spin."""
    cores = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    alone = launched_rank()[1] == 1
    torch.set_num_threads(min(threads or (torch.get_num_threads() if alone else cores), cores))


def training_sets(dag: "Dag", run: str) -> list[TrainingSet]:
    """Open a run's datasets, once the needs of its training are built."""
    settings, sets = dag.run(run), []
    for name in settings.shares:
        named = settings.statistics_file(name)
        statistics = input_path(dag, named) if named else dag.step("normstats", name).output(NORM_STATS)
        store = converted_store(dag, name)
        sets.append(training_set(name, dag.config.dataset(name), store, statistics, settings))
    return sets


def settings_to_train(dag: "Dag", run: str) -> RunConfig:
    """A run's settings, with `init_from` at the path that a build may read."""
    settings = dag.run(run)
    if not settings.init_from or not dag.producer(settings.init_from):
        return settings
    return settings.model_copy(update={"init_from": str(input_path(dag, settings.init_from))})


def run_training(dag: "Dag", run: str, build: Build) -> dict[str, str]:
    """Train, write the outputs, and return the receipt's facts."""
    settings, work = settings_to_train(dag, run), build.work
    require_loggers(settings.train.loggers)
    check_batch_divides(settings.shares, settings.train, launched_rank()[1])
    use_threads(dag.threads_of(run))
    sets = training_sets(dag, run)
    for dataset in sets:
        name = dataset.robot.name
        console.notice(
            f"{name}{' (generated data)' if dataset.robot.generated else ''}: {len(dataset.training_ids)} "
            f"episodes to train on, {len(dataset.held_out_ids)} held out."
        )
        if not dataset.held_out_ids:
            console.warn(f"No episode of {name} is held out, so there is no held-out loss for it.")

    with join_world(settings.train.device, settings.train.timeout_minutes) as world:
        loop = TrainingLoop(f"train {run}", settings, sets, world, work)
        build.inputs_read()
        try:
            loop.run()
        except torch.OutOfMemoryError as error:
            raise EgopipeError(
                f"{world.device} ran out of memory. Raise train.accumulate, which keeps the batch size, or "
                f"use several devices with train.strategy: fsdp. {settings.model.MEMORY_ADVICE}".strip()
            ) from error
        model = _model_file(loop.trainer, build.fingerprint)
    if not world.is_main:
        return {}
    write_model_file(work / MODEL, model)
    metrics = read_metrics(work / METRICS)
    generated = any(robot.generated for robot in model.robots)
    write_training_report(work / REPORT, run, metrics, settings, model.provenance, generated)
    return {"summary": headline(metrics) + (" The data is generated." if generated else "")}


def _model_file(trainer: Trainer, fingerprint: str) -> ModelFile:
    weights = gathered(trainer.model.state_dict(), trainer.world)
    if broken := [name for name, tensor in weights.items() if not tensor.isfinite().all()]:
        raise EgopipeError(
            f"The last step left {broken[0]} not finite, so no model is written. Lower train.lr."
        )
    return ModelFile(
        settings=trainer.run,
        robots=[dataset.robot for dataset in trainer.sets],
        state_dict=weights,
        ema=gathered(trainer.optimizer.average, trainer.world),
        assets=trainer.model.assets(),
        provenance=_provenance(trainer, fingerprint),
    )


def _provenance(trainer: Trainer, fingerprint: str) -> Mapping[str, Any]:
    return provenance(["torch", "numpy"]) | {
        "fingerprint": fingerprint,
        "seed": trainer.run.train.seed,
        "device": trainer.world.device_name,
        "ranks": trainer.world.size,
        "threads": torch.get_num_threads(),
        "precision": "bfloat16" if trainer.bfloat16 else "float32",
        "compilation": trainer.compilation.summary(),
        "held_out_episodes": {dataset.robot.name: sorted(dataset.held_out_ids) for dataset in trainer.sets},
    }
