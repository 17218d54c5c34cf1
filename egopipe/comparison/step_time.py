"""Step times of two arms, which take turns so that a machine's drift falls on both alike."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import torch

from egopipe import console
from egopipe.comparison.paired import ratio_interval
from egopipe.training.feed import StepInput
from egopipe.training.trainer import Trainer

ROUNDS = 6
_STEPS_IN_A_TURN = 5
# Untimed before each turn: they warm the caches, and use up what the loader read ahead in the meantime.
_LEAD_IN = 3


def compare_step_times(trainers: Mapping[str, Callable[[], Trainer]]) -> dict[str, Any]:
    """Takes a function for each arm that builds its trainer."""
    seconds = _if_both_fit(trainers)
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


def _if_both_fit(trainers: Mapping[str, Callable[[], Trainer]]) -> dict[str, list[float]] | None:
    try:
        return _take_turns(trainers)
    except torch.OutOfMemoryError:
        return None


def _take_turns(builders: Mapping[str, Callable[[], Trainer]]) -> dict[str, list[float]]:
    """The seconds of a step in each round, in the order a b, b a, a b and so on."""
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
                _seconds_of(trainers[arm], inputs[arm], steps[:_LEAD_IN])
                seconds[arm].append(
                    _seconds_of(trainers[arm], inputs[arm], steps[_LEAD_IN:]) / _STEPS_IN_A_TURN
                )
            advance()
    return seconds


def _seconds_of(trainer: Trainer, inputs: Iterator[StepInput], steps: range) -> float:
    started = time.perf_counter()
    for step in steps:
        trainer.step(step, next(inputs))
    if trainer.world.device.type == "cuda":
        torch.cuda.synchronize(trainer.world.device)
    return time.perf_counter() - started
