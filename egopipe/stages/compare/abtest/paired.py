"""The verdict on arm b against arm a, from one metric for each shared seed. Lower is better."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
FEWEST_SEEDS = 3
_POWER = 0.8  # the chance of a verdict with the estimated number of seeds

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]


@dataclass(frozen=True)
class Interval:
    mean: float
    low: float | None  # a single value has no interval
    high: float | None


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    difference: Interval | None = None  # b - a
    ratio: Interval | None = None  # b / a, on which the verdict rests
    seeds_needed: int | None = None  # in all, if the verdict is inconclusive


def mean_interval(values: np.ndarray, confidence: float = CONFIDENCE) -> Interval:
    """Return the mean with Student's t interval."""
    mean = float(values.mean())
    if len(values) < 2:
        return Interval(mean, None, None)
    half_width = float(
        stats.t.ppf((1 + confidence) / 2, len(values) - 1) * values.std(ddof=1) / math.sqrt(len(values))
    )
    return Interval(mean, mean - half_width, mean + half_width)


def ratio_interval(a: Sequence[float], b: Sequence[float], confidence: float = CONFIDENCE) -> Interval:
    """Return the geometric mean of b / a, in which one far worse seed does not outweigh the others."""
    logs = mean_interval(_log_ratios(a, b), confidence)
    if logs.low is None or logs.high is None:
        return Interval(math.exp(logs.mean), None, None)
    # With two very different seeds, the interval could overflow a float.
    return Interval(*np.exp(np.clip([logs.mean, logs.low, logs.high], -700, 700)).tolist())


def compare_seeds(
    a: Sequence[float | None], b: Sequence[float | None], margin: float, confidence: float = CONFIDENCE
) -> Comparison:
    """Compare the arms' metric seed by seed. A None stands for a training that diverged."""
    pairs = [(x, y) for x, y in zip(a, b, strict=True) if x is not None and y is not None]
    if len(pairs) < len(a):
        return compare_divergence(a.count(None), b.count(None), len(a))
    of_a, of_b = zip(*pairs, strict=True)
    difference = mean_interval(np.subtract(of_b, of_a), confidence)
    ratio = ratio_interval(of_a, of_b, confidence)
    verdict = verdict_on(ratio, 1, margin) if len(pairs) >= FEWEST_SEEDS else "inconclusive"
    needed = (
        _seeds_for_ratio(_log_ratios(of_a, of_b), margin, confidence) if verdict == "inconclusive" else None
    )
    return Comparison(verdict, difference, ratio, needed)


def verdict_on(interval: Interval, same: float, margin: float) -> Verdict:
    """Return the verdict on an interval, where `same` is the value that equal arms give.

    An interval within the margin is "equivalent", even if it excludes `same`.
    """
    assert interval.low is not None and interval.high is not None
    if interval.low >= same - margin and interval.high <= same + margin:
        return "equivalent"
    if interval.low > same:
        return "worse"
    return "better" if interval.high < same else "inconclusive"


def compare_divergence(in_a: int, in_b: int, seeds: int) -> Comparison:
    """Return the verdict from how often each arm diverged. The other seeds are a biased sample."""
    if seeds < FEWEST_SEEDS:
        return Comparison("inconclusive", seeds_needed=FEWEST_SEEDS)
    if min(in_a, in_b) == 0 and max(in_a, in_b) > seeds / 2:
        return Comparison("worse" if in_b else "better")
    return Comparison("inconclusive")


def _seeds_for_ratio(logs: np.ndarray, margin: float, confidence: float) -> int:
    """Estimate the seeds that a verdict would take, if the mean and the spread stay as they are."""
    if len(logs) < 2:
        return FEWEST_SEEDS
    mean = float(logs.mean())
    room = max(abs(mean), min(math.log1p(margin) - mean, mean - math.log1p(-margin)))
    return seeds_needed(float(logs.std(ddof=1)), room, len(logs), confidence)


def seeds_needed(spread: float, room: float, so_far: int, confidence: float = CONFIDENCE) -> int:
    """Count the seeds after which an interval will most likely stay within `room` of the true mean."""
    levels = [(1 + confidence) / 2, _POWER]
    # The normal approximation is a little too low, and a place to start from.
    seeds = max(so_far + 1, int((stats.norm.ppf(levels).sum() * spread / room) ** 2))
    while stats.t.ppf(levels, seeds - 1).sum() * spread / math.sqrt(seeds) > room:
        seeds += 1 + seeds // 1000
    return seeds


def _log_ratios(a: Sequence[float], b: Sequence[float]) -> np.ndarray:
    of_a, of_b = np.log(np.maximum([a, b], np.finfo(np.float32).tiny))
    return of_b - of_a
