"""The learning rate at each step, and how far two trainings share it."""

import math
from itertools import pairwise

from egopipe.config.training import TrainSettings

# The settings that act on a training through its rates alone.
SCHEDULE_KEYS = (
    "steps",
    "schedule",
    "decay_share",
    "decay_steps",
    "extends",
    "final_lr_share",
    "warmup_steps",
)
_LONGEST_DEFAULT_WARMUP = 1000
_POINTS_COMPARED = 64


def learning_rate(settings: TrainSettings, steps_done: int) -> float:
    if settings.schedule == "wsd":
        return _warmup_stable_decay(settings, steps_done)
    if settings.decay_steps is not None:
        return _cosine(settings, settings.decay_steps, min(steps_done, settings.decay_steps))
    shorter = [each for each in settings.extends if each <= steps_done]
    length = (*settings.extends, settings.steps)[len(shorter)]
    rate = _cosine(settings, length, steps_done)
    if not shorter:
        return rate
    # A sudden jump from the end of one cosine to the middle of the next would shake the model.
    start = shorter[-1]
    climbed = (steps_done - start + 1) / _climb(settings, start, length)
    last = _cosine(settings, start, start - 1)
    return rate if climbed >= 1 else last + (rate - last) * climbed


def branch_step(settings: TrainSettings) -> int:
    """The step from which a longer training goes on."""
    decay = round(settings.decay_share * settings.steps) if settings.schedule == "wsd" else 0
    return settings.steps - decay


def share_rates(one: TrainSettings, other: TrainSettings, steps: int) -> bool:
    """Whether both trainings take their first `steps` steps at the very same rates."""
    if steps > min(one.steps, other.steps):
        return False
    # Between two bends each rate is one line or one arc of a cosine, and two such curves that agree at this
    # many spread points are the same curve.
    bends = sorted({0, steps, *(bend for bend in (*_bends(one), *_bends(other)) if bend < steps)})
    return all(
        learning_rate(one, done) == learning_rate(other, done)
        for start, end in pairwise(bends)
        for done in (end - 1, *range(start, end, max(1, (end - start) // _POINTS_COMPARED)))
    )


def rate_after_extension(settings: TrainSettings) -> str:
    """Say what a cosine with `extends` does."""
    start = settings.extends[-1]
    joined = start + _climb(settings, start, settings.steps)
    return (
        f"The rate, which had fallen to {learning_rate(settings, start - 1):.2g} by step {start:,}, climbs "
        f"to {learning_rate(settings, joined - 1):.2g} by step {joined:,} and then follows the cosine of "
        f"{settings.steps:,} steps. So the model differs from that of a direct training, which "
        "`schedule: wsd` avoids."
    )


def _bends(settings: TrainSettings) -> list[int]:
    """The steps at which the rate may pass from one formula to another."""
    lengths = (*settings.extends, settings.decay_steps or settings.steps)
    joins = [start + _climb(settings, start, length) - 1 for start, length in pairwise(lengths)]
    return [branch_step(settings), *lengths, *joins, *(_warmup(settings, length) for length in lengths)]


def _warmup(settings: TrainSettings, length: int) -> int:
    if settings.warmup_steps is None:
        return min(_LONGEST_DEFAULT_WARMUP, length // 10)
    return settings.warmup_steps


def _climb(settings: TrainSettings, start: int, length: int) -> int:
    return max(1, min(_warmup(settings, length), (length - start) // 4))


def _cosine(settings: TrainSettings, length: int, steps_done: int) -> float:
    """Follow openpi's schedule: linear from lr / (warm-up + 1), then half a cosine."""
    warmup = _warmup(settings, length)
    if steps_done < warmup:
        return settings.lr * (steps_done + 1) / (warmup + 1)
    remaining = (1 + math.cos(math.pi * (steps_done - warmup) / max(1, length - warmup))) / 2
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * remaining)


def _warmup_stable_decay(settings: TrainSettings, steps_done: int) -> float:
    stable = branch_step(settings)
    rate = settings.lr * min(1, (steps_done + 1) / (_warmup(settings, settings.steps) + 1))
    if steps_done < stable:
        return rate
    remaining = (settings.steps - steps_done) / (settings.steps - stable + 1)
    return rate * (settings.final_lr_share + (1 - settings.final_lr_share) * remaining)
