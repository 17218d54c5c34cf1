"""The measurements of an A/B test that need no trained model: numerics, step time and augmentation."""

import gc
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from egopipe import console
from egopipe.augment import Augmenter
from egopipe.comparison.augmentation import compare_augmentation, stored_frames
from egopipe.comparison.numerics import compare_steps, first_step, repeatable
from egopipe.comparison.step_time import compare_step_times
from egopipe.files import write_json
from egopipe.machine import provenance
from egopipe.plan.abtest import MEASUREMENTS, AbTestPlan
from egopipe.plan.arms import ARMS, Arms
from egopipe.stages.inputs import training_sets
from egopipe.stages.train_job import use_threads
from egopipe.training.datasets import TrainingSet
from egopipe.training.feed import check_batch_divides
from egopipe.training.initial_model import fetch_assets, random_model
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device

MEASUREMENTS_FORMAT_VERSION = 1
_SMALL_FRAME = 64  # what the built-in operations do is the same at any size, and this is quick


def measure(test: AbTestPlan, threads: int | None, work: Path) -> None:
    use_threads(threads)
    arms = test.arms
    for run in arms.runs.values():
        check_batch_divides(run.shares, run.train, ranks=1)
    sets = {arm: training_sets(test.plan, test.run_name(arm)) for arm in ARMS}
    worlds = {arm: World(choose_device(run.train.device)) for arm, run in arms.runs.items()}
    trainers = {arm: partial(Trainer, run, sets[arm], worlds[arm]) for arm, run in arms.runs.items()}
    measurements = {
        "format_version": MEASUREMENTS_FORMAT_VERSION,
        "step_time": compare_step_times(trainers),
        "numerics": _numerics(arms, sets, worlds) if arms.should_compute_the_same else None,
        "augmentation": _augmentation(arms, sets["a"], worlds["a"]),
        "generated_data": any(dataset.robot.generated for arm in ARMS for dataset in sets[arm]),
        "provenance": provenance(["torch", "numpy", "scipy"])
        | {"device": {arm: world.device_name for arm, world in worlds.items()}},
    }
    write_json(work / MEASUREMENTS, measurements)


def _numerics(
    arms: Arms, sets: Mapping[str, Sequence[TrainingSet]], worlds: Mapping[str, World]
) -> dict[str, Any]:
    console.notice("Comparing one float32 step of each arm.")
    steps, start = [], None
    for arm, run in arms.runs.items():
        gc.collect()
        trainer = Trainer(repeatable(run), sets[arm], worlds[arm])
        if start is None:
            start = {name: tensor.to("cpu", copy=True) for name, tensor in trainer.model.state_dict().items()}
        # The same seed gives other initial weights on another kind of device.
        trainer.model.load_state_dict(start)
        steps.append(first_step(trainer))
        del trainer
    return compare_steps(*steps)


def _augmentation(arms: Arms, sets: Sequence[TrainingSet], world: World) -> dict[str, Any] | None:
    if not arms.augmentation_differences:
        return None
    a, b = (run.augment for run in arms.runs.values())
    # An extra transform may count in pixels, so it gets frames of the size that it meets in training.
    size = _training_size(arms, sets) if a.extra or b.extra else _SMALL_FRAME
    if not (frames := stored_frames(sets, size, world.device)):
        return None
    console.notice("Comparing the arms' augmentation on stored frames.")
    should_match = arms.augmentation_differences == ["augment.batched"]
    return {"should_match": should_match, **compare_augmentation(Augmenter(a), Augmenter(b), frames)}


def _training_size(arms: Arms, sets: Sequence[TrainingSet]) -> int | None:
    run, robots = arms.runs["a"], [dataset.robot for dataset in sets]
    return random_model(run, robots, fetch_assets(run, robots), torch.device("meta")).image_size
