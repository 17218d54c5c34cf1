"""The measurements of an A/B test that need no trained model: numerics, step time and augmentation."""

import gc
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from egopipe.base import console
from egopipe.base.files import write_json
from egopipe.base.machine import provenance
from egopipe.config.runs import RunConfig
from egopipe.plan.steps import Build
from egopipe.stages.compare.abtest.arms import ARMS, ArmConfigs
from egopipe.stages.compare.abtest.augmentation import compare_augmentation, stored_frames
from egopipe.stages.compare.abtest.paired import ratio_interval
from egopipe.stages.compare.abtest.trials import AbTest
from egopipe.stages.train.run import settings_to_train, training_sets, use_threads
from egopipe.training.augment import Augmenter
from egopipe.training.datasets import TrainingSet, bodies
from egopipe.training.feed import check_batch_divides
from egopipe.training.initial_model import fetch_assets, random_model, randomize_zero_layers
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device

MEASUREMENTS_FORMAT_VERSION = 1
_SMALL_FRAME = 64  # pixels. The built-in augmentations act alike at any size, and this one is quick.


def measure(test: AbTest, build: Build) -> None:
    """Take the measurements that apply to the arms, and write `measurements.json`."""
    use_threads(test.dag.threads)
    runs = {arm: settings_to_train(test.dag, test.run_name(arm)) for arm in ARMS}
    arms = ArmConfigs(runs, test.dag.config)
    for run in arms.runs.values():
        check_batch_divides(run.shares, run.train, ranks=1)
    sets = {arm: training_sets(test.dag, test.run_name(arm)) for arm in ARMS}
    worlds = {arm: World(choose_device(run.train.device)) for arm, run in arms.runs.items()}
    trainers = {arm: partial(Trainer, run, sets[arm], worlds[arm]) for arm, run in arms.runs.items()}
    measurements = {
        "format_version": MEASUREMENTS_FORMAT_VERSION,
        "step_time": compare_step_times(trainers),
        "numerics": _numerics(arms, sets, worlds)
        if arms.should_compute_the_same or arms.differ_only_in_precision
        else None,
        "augmentation": _augmentation(arms, sets["a"], worlds["a"]),
        "generated_data": any(dataset.robot.generated for arm in ARMS for dataset in sets[arm]),
        "provenance": provenance(["torch", "numpy", "scipy"])
        | {"device": {arm: world.device_name for arm, world in worlds.items()}},
    }
    write_json(build.outputs[0], measurements)


def _numerics(
    arms: ArmConfigs, sets: Mapping[str, Sequence[TrainingSet]], worlds: Mapping[str, World]
) -> dict[str, Any]:
    console.notice("Comparing one step of each arm.")
    steps, start, precisions = [], None, []
    for arm, run in arms.runs.items():
        gc.collect()
        trainer = Trainer(repeatable(run, arms.differ_only_in_precision), sets[arm], worlds[arm])
        precisions.append(trainer.named_precision)
        if start is None:
            randomize_zero_layers(trainer.model)
            start = {name: tensor.to("cpu", copy=True) for name, tensor in trainer.model.state_dict().items()}
        # The same seed gives other initial weights on another kind of device.
        trainer.model.load_state_dict(start)
        steps.append(first_step(trainer))
        del trainer
    limits = SAME_STEP if set(precisions) == {"float32"} else ROUNDED_STEP
    return compare_steps(*steps, limits=limits) | {"precisions": precisions}


def _augmentation(arms: ArmConfigs, sets: Sequence[TrainingSet], world: World) -> dict[str, Any] | None:
    if not arms.augmentation_differences:
        return None
    a, b = (run.augment for run in arms.runs.values())
    # An extra transform may count in pixels, so it gets frames of the size that it meets in training.
    size = _training_size(arms, sets) if a.extra or b.extra else _SMALL_FRAME
    if not (frames := stored_frames(sets, size, world.device)):
        return None
    console.notice("Comparing the arms' augmentation on stored frames.")
    should_match = arms.augmentation_differences == ["augment.batched"]
    roles = {camera: each.robot.role(camera) for each in sets for camera in each.robot.cameras}
    of_a, of_b = (partial(Augmenter(settings), role_of=roles.__getitem__) for settings in (a, b))
    return {"should_match": should_match, **compare_augmentation(of_a, of_b, frames)}


def _training_size(arms: ArmConfigs, sets: Sequence[TrainingSet]) -> int | None:
    run, robots = arms.runs["a"], bodies(sets)
    return random_model(run, robots, fetch_assets(run, sets), torch.device("meta")).image_size


@dataclass(frozen=True)
class Limits:
    relative_loss_difference: float
    gradient_cosine: float
    gradient_norm_ratio: float  # its distance from 1


# Sums in another order move the loss by about 1e-7 and the gradient by about 1e-5.
SAME_STEP = Limits(1e-4, 0.9999, 1e-2)
# bfloat16 moves the small models' losses by up to 0.3%, and leaves their cosines above 0.9999.
ROUNDED_STEP = Limits(0.02, 0.98, 0.05)


@dataclass(frozen=True)
class FirstStep:
    loss: float
    gradients: dict[str, Tensor]  # on the CPU, since a device may hold only one arm at a time


def repeatable(run: RunConfig, keep_precision: bool = False) -> RunConfig:
    """Switch to float32 and turn off dropout, for which compiled code draws other random numbers."""
    train = run.train if keep_precision else run.train.model_copy(update={"precision": "float32"})
    return run.model_copy(update={"model": run.model.without_dropout(), "train": train})


def first_step(trainer: Trainer) -> FirstStep:
    # cuDNN's default for float32 convolutions, TF32, keeps only three digits.
    with closing(trainer.inputs(0, 1)) as inputs, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        batch = next(inputs)
        if trainer.captured:  # run once first, so that the second pass replays the CUDA graph
            trainer.backward(0, batch)
        loss, gradients = trainer.loss_and_gradients(0, batch)
    return FirstStep(loss.item(), gradients)


def compare_steps(a: FirstStep, b: FirstStep, *, limits: Limits = SAME_STEP) -> dict[str, Any]:
    """Compare the losses, and the gradients' directions and norms. A value that is not finite fails."""
    norm_a, norm_b = (_dot(step, step).sqrt() for step in (a, b))
    loss_difference = abs(b.loss - a.loss) / abs(a.loss) if a.loss else abs(b.loss)
    cosine, norm_ratio = (_dot(a, b) / (norm_a * norm_b)).item(), (norm_b / norm_a).item()
    values = {
        "loss_a": a.loss,
        "loss_b": b.loss,
        "relative_loss_difference": loss_difference,
        "gradient_cosine": cosine,
        "gradient_norm_ratio": norm_ratio,
    }
    return {
        "agrees": loss_difference <= limits.relative_loss_difference
        and cosine >= limits.gradient_cosine
        and abs(norm_ratio - 1) <= limits.gradient_norm_ratio,
        **{name: value if math.isfinite(value) else None for name, value in values.items()},
        "limits": asdict(limits),
    }


def _dot(a: FirstStep, b: FirstStep) -> Tensor:
    """Return the dot product of two steps' gradients. A gradient that one step lacks counts as zero."""
    products = (
        (gradient.double() * b.gradients[name].double()).sum()
        for name, gradient in a.gradients.items()
        if name in b.gradients
    )
    return sum(products, torch.zeros((), dtype=torch.float64))


ROUNDS = 6
_STEPS_IN_A_TURN = 5
# Untimed before each turn: they warm the caches, and use up what the loader read ahead in the meantime.
_LEAD_IN = 3


def compare_step_times(trainers: Mapping[str, Callable[[], Trainer]]) -> dict[str, Any]:
    """Time both arms' steps. `trainers` has a function for each arm that builds its trainer."""
    seconds = _take_turns_if_both_fit(trainers)
    alternated = seconds is not None
    if seconds is None:
        console.warn("The device cannot hold both arms at once, so they are timed one after the other.")
        seconds = {}
        for arm, build in trainers.items():
            gc.collect()
            seconds |= _take_turns({arm: build})
    return {
        "ratio": asdict(ratio_interval(seconds["a"], seconds["b"])),
        "step_ms": {arm: 1000 * statistics.median(turns) for arm, turns in seconds.items()},
        "rounds_ms": {arm: [1000 * turn for turn in turns] for arm, turns in seconds.items()},
        "alternated": alternated,
        "threads": torch.get_num_threads(),
    }


def _take_turns_if_both_fit(trainers: Mapping[str, Callable[[], Trainer]]) -> dict[str, list[float]] | None:
    try:
        return _take_turns(trainers)
    except torch.OutOfMemoryError:
        return None


def _take_turns(builders: Mapping[str, Callable[[], Trainer]]) -> dict[str, list[float]]:
    """Measure the seconds of a step in each round, in the order a b, b a, a b and so on."""
    trainers = {arm: build() for arm, build in builders.items()}
    turn = _LEAD_IN + _STEPS_IN_A_TURN
    seconds: dict[str, list[float]] = {arm: [] for arm in trainers}
    with ExitStack() as stack, console.progress("timing", ROUNDS, "rounds") as advance:
        # One turn more than is taken, or the loaders would have nothing to do in the last.
        inputs = {
            arm: stack.enter_context(closing(trainer.inputs(0, (ROUNDS + 1) * turn)))
            for arm, trainer in trainers.items()
        }
        for number in range(ROUNDS):
            steps = range(number * turn, (number + 1) * turn)
            for arm in sorted(trainers, reverse=number % 2 == 1):
                trainers[arm].timed(steps[:_LEAD_IN], inputs[arm])
                rows = trainers[arm].timed(steps[_LEAD_IN:], inputs[arm])
                seconds[arm].append(statistics.fmean(row["step_s"] for row in rows))
            advance()
    return seconds
