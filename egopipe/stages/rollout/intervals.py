"""95% intervals over the episodes of one policy. They say nothing of how much trainings differ."""

from collections.abc import Sequence

import numpy as np
from scipy import special  # scipy.stats takes a second longer to import

CONFIDENCE = 0.95


def score_interval(
    scores: Sequence[float], possible: tuple[float, float] | None = None
) -> list[float] | None:
    """Return Hall's interval for a mean: Student's, corrected for the skew that a few failures give."""
    values, count = np.asarray(scores), len(scores)
    if not np.ptp(values):  # equal scores show nothing of how others would spread
        return None
    mean, spread = values.mean(), values.std(ddof=1)
    reach = special.stdtrit(count - 1, (1 + CONFIDENCE) / 2) / np.sqrt(count) * np.array([1, -1])
    skew = np.mean(((values - mean) / spread) ** 3)
    if abs(skew) > 1e-6:
        reach = 3 / skew * (np.cbrt(1 + skew * (reach - skew / (6 * count))) - 1)
    return (mean - spread * reach).clip(*possible or (-np.inf, np.inf)).tolist()


def rate_interval(successes: float, count: float) -> list[float]:
    """Return Wilson's interval for a success rate."""
    square = special.ndtri((1 + CONFIDENCE) / 2) ** 2
    reach = np.sqrt(square * (successes * (count - successes) / count + square / 4))
    return ((successes + square / 2 + np.array([-reach, reach])) / (count + square)).clip(0, 1).tolist()


def weighted_rate(successes: Sequence[bool], weights: Sequence[float]) -> tuple[float, list[float]]:
    """Return a weighted success rate, and Wilson's interval at Kish's effective number of episodes."""
    fractions = np.asarray(weights) / np.sum(weights)
    rate, count = min(1.0, float(fractions @ np.asarray(successes))), float(1 / np.square(fractions).sum())
    return rate, rate_interval(rate * count, count)
