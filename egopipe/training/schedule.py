"""The learning rate schedules, and whether two trainings have the same rates."""

import math
from itertools import pairwise

from egopipe.config.training import TrainSettings

# The settings that affect a training only through its learning rates.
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
    """Return the learning rate of the step that follows `steps_done` finished ones."""
    if settings.schedule == "wsd":
        return _warmup_stable_decay(settings, steps_done)
    if settings.decay_steps is not None:
        return _cosine(settings, settings.decay_steps, min(steps_done, settings.decay_steps))
    shorter = [each for each in settings.extends if each <= steps_done]
    length = (*settings.extends, settings.steps)[len(shorter)]
    rate = _cosine(settings, length, steps_done)
    if not shorter:
        return rate
    # An extension ramps from the end of one cosine to the next, since a jump would destabilize the model.
    start = shorter[-1]
    progress = (steps_done - start + 1) / _ramp_steps(settings, start, length)
    last = _cosine(settings, start, start - 1)
    return rate if progress >= 1 else last + (rate - last) * progress


def branch_step(settings: TrainSettings) -> int:
    """Return the step from which a longer training resumes: where wsd's decay starts, or the last."""
    decay = round(settings.decay_share * settings.steps) if settings.schedule == "wsd" else 0
    return settings.steps - decay


def have_same_rates(one: TrainSettings, other: TrainSettings, steps: int) -> bool:
    """Return whether both trainings have exactly the same learning rates in their first `steps` steps."""
    if steps > min(one.steps, other.steps):
        return False
    # Between two breakpoints each schedule is one line or one arc of a cosine. Two such curves that agree at
    # this many points are the same curve.
    breakpoints = sorted(
        {0, steps, *(point for point in (*_breakpoints(one), *_breakpoints(other)) if point < steps)}
    )
    return all(
        learning_rate(one, done) == learning_rate(other, done)
        for start, end in pairwise(breakpoints)
        for done in (end - 1, *range(start, end, max(1, (end - start) // _POINTS_COMPARED)))
    )


def rate_after_extension(settings: TrainSettings) -> str:
    """Describe, for a message, how the rate behaves after a cosine schedule is extended."""
    start = settings.extends[-1]
    joined = start + _ramp_steps(settings, start, settings.steps)
    return (
        f"The rate, which had fallen to {learning_rate(settings, start - 1):.2g} by step {start:,}, climbs "
        f"to {learning_rate(settings, joined - 1):.2g} by step {joined:,} and then follows the cosine of "
        f"{settings.steps:,} steps. So the model differs from that of a direct training, which "
        "`schedule: wsd` avoids."
    )


def _breakpoints(settings: TrainSettings) -> list[int]:
    """Return the steps at which the rate may switch from one formula to another."""
    lengths = (*settings.extends, settings.decay_steps or settings.steps)
    joins = [start + _ramp_steps(settings, start, length) - 1 for start, length in pairwise(lengths)]
    return [branch_step(settings), *lengths, *joins, *(_warmup(settings, length) for length in lengths)]


def _warmup(settings: TrainSettings, length: int) -> int:
    if settings.warmup_steps is None:
        return min(_LONGEST_DEFAULT_WARMUP, length // 10)
    return settings.warmup_steps


def _ramp_steps(settings: TrainSettings, start: int, length: int) -> int:
    """Return how many steps an extension takes to ramp up to its cosine."""
    return max(1, min(_warmup(settings, length), (length - start) // 4))


def _cosine(settings: TrainSettings, length: int, steps_done: int) -> float:
    """Return the rate of openpi's schedule: linear from lr / (warm-up + 1), then half a cosine."""
    warmup = _warmup(settings, length)
    if steps_done < warmup:
        return settings.lr * (steps_done + 1) / (warmup + 1)
    remaining = (1 + math.cos(math.pi * (steps_done - warmup) / max(1, length - warmup))) / 2
    return settings.lr * (settings.final_lr_share + (1 - settings.final_lr_share) * remaining)


def _warmup_stable_decay(settings: TrainSettings, steps_done: int) -> float:
    """Return the rate of the wsd schedule: a linear warm-up, a constant rate, then a linear decay."""
    stable = branch_step(settings)
    rate = settings.lr * min(1, (steps_done + 1) / (_warmup(settings, settings.steps) + 1))
    if steps_done < stable:
        return rate
    remaining = (settings.steps - steps_done) / (settings.steps - stable + 1)
    return rate * (settings.final_lr_share + (1 - settings.final_lr_share) * remaining)
