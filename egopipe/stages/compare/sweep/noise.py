"""Whether a point is worse than the best one by more than the seeds' noise."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

ERROR_RATE = 0.05


def is_beyond_noise(shortfalls: Sequence[float], rivals: int, least_spread: float = 0) -> bool:
    """Test how much worse a point is than the best with each seed, by a paired one-sided t-test.

    The best was chosen from the same figures, and any of the point's `rivals` could have been it. So the
    level is divided by their number, and a point as good as any is called worse at most 5% of the time.
    """
    seeds = len(shortfalls)
    spread = max(float(np.std(shortfalls, ddof=1)), least_spread)
    return bool(
        np.mean(shortfalls) > special.stdtrit(seeds - 1, 1 - ERROR_RATE / rivals) * spread / math.sqrt(seeds)
    )
