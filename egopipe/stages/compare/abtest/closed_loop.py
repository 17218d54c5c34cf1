"""The verdict on arm b against arm a, from their episodes in a simulator. Higher is better.

One model's episodes are not independent, so the sampling unit is the training seed. Each seed has starts of
its own, which both arms play. The seeds are then independent, and their spread covers training and episodes.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from egopipe.stages.compare.abtest.paired import (
    CONFIDENCE,
    FEWEST_SEEDS,
    Comparison,
    Interval,
    compare_divergence,
    mean_interval,
    seeds_needed,
    verdict_on,
)

Episodes = Sequence[Sequence[float] | None]  # each seed's value in each episode; None if it diverged


def compare_episodes(a: Episodes, b: Episodes, margin: float, is_rate: bool) -> Comparison:
    """Compare the arms seed by seed. `margin` is a difference of rates, or a fraction of a's mean score."""
    if None in a or None in b:
        return compare_divergence(a.count(None), b.count(None), len(a))
    of_a, of_b = np.array(a, float), np.array(b, float)
    seeds, by_seed = len(a), (of_b - of_a).mean(axis=1)
    difference = mean_interval(by_seed)
    if difference.high is None:
        return Comparison("inconclusive", difference, seeds_needed=FEWEST_SEEDS)

    # A few seeds may agree by chance, so the interval is never narrower than the episodes' noise allows.
    least_spread = spread_of_episodes(of_a, of_b)
    least_half_width = float(stats.norm.ppf((1 + CONFIDENCE) / 2)) * least_spread / math.sqrt(seeds)
    mean, half_width = difference.mean, max(difference.high - difference.mean, least_half_width)
    difference = Interval(mean, mean - half_width, mean + half_width)

    allowed = margin if is_rate else margin * abs(of_a.mean())
    room = max(abs(mean), allowed - abs(mean))
    if not room or not (of_a.any() or of_b.any()):  # two arms that never score are not thereby equivalent
        return Comparison("inconclusive", difference)
    loss = Interval(-mean, -mean - half_width, -mean + half_width)
    if seeds >= FEWEST_SEEDS and (verdict := verdict_on(loss, 0, allowed)) != "inconclusive":
        return Comparison(verdict, difference)
    spread = max(float(by_seed.std(ddof=1)), least_spread)
    return Comparison("inconclusive", difference, seeds_needed=seeds_needed(spread, room, seeds))


def compare_starts(
    a: Sequence[float], b: Sequence[float], margin: float, is_rate: bool, confidence: float = CONFIDENCE
) -> Comparison:
    """Compare two single models, start by start. Here the episodes are the sampling unit."""
    of_a, of_b, count = np.array([a], float), np.array([b], float), len(a)
    mean, spread = float((of_b - of_a).mean()), spread_of_episodes(of_a, of_b)
    if count < 2:
        return Comparison("inconclusive", Interval(mean, None, None))
    half_width, bound = (
        float(stats.t.ppf((1 + confidence) / 2, count - 1)) * spread,
        1 if is_rate else math.inf,
    )
    low, high = max(-bound, mean - half_width), min(bound, mean + half_width)
    difference, allowed = Interval(mean, low, high), margin if is_rate else margin * abs(of_a.mean())
    room = max(abs(mean), allowed - abs(mean))
    if not room or not (of_a.any() or of_b.any()):
        return Comparison("inconclusive", difference)
    verdict = verdict_on(Interval(-mean, -high, -low), 0, allowed)
    wins, losses = int((of_b > of_a).sum()), int((of_b < of_a).sum())
    # With a handful of episodes the interval alone is too eager, so McNemar's exact test must agree.
    is_eager = (
        is_rate
        and verdict in ("better", "worse")
        and stats.binomtest(wins, wins + losses).pvalue >= 1 - confidence
    )
    if verdict != "inconclusive" and not is_eager:
        return Comparison(verdict, difference)
    needed = seeds_needed(spread * math.sqrt(count), room, count, confidence)
    return Comparison("inconclusive", difference, seeds_needed=needed)


def spread_of_episodes(a: np.ndarray, b: np.ndarray) -> float:
    """Return the standard deviation of a seed's mean difference that the episodes' noise alone causes."""
    seeds, episodes = a.shape
    squares = seeds * episodes * (b - a).var(axis=1).mean()
    # Add two outright wins for each arm, so that arms that never differed do not get a spread of zero.
    added, outright = 4, np.ptp([a, b]) or abs(a.mean()) or 1
    return math.sqrt((squares + added * outright**2) / (seeds * (episodes - 1) + added) / episodes)
