"""Exact quantiles in one pass: a random sample brackets each, and only what falls inside is kept.

The counts show whether a bracket held its quantile, so a sample that misleads costs only time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from egopipe.data.stats.selection import QUANTILES

_STANDARD_ERRORS = 5.5  # on each side of the quantile; about one bracket in ten million then misses


@dataclass(frozen=True)
class Tally:
    """One block's values, counted against one bracket."""

    counts: tuple[int, int, int]  # the values below the lower edge, on it, and on the upper edge
    inside: np.ndarray  # those between the edges


def edges_from(sample: np.ndarray) -> np.ndarray:
    """Return the brackets' edges as (D, quantile, 2), from a sorted sample (D, n) of independent draws."""
    size = sample.shape[1]
    # The number of draws below a quantile is binomial, which gives its standard error.
    reach = _STANDARD_ERRORS * np.sqrt(size * QUANTILES * (1 - QUANTILES)) + 1
    ranks = np.rint(size * QUANTILES[:, None] + reach[:, None] * [-1, 1]).astype(int)
    return np.where(ranks < 0, -np.inf, np.where(ranks >= size, np.inf, sample.take(ranks, 1, mode="clip")))


def tally(
    rows: np.ndarray, origins: np.ndarray, least: np.ndarray, greatest: np.ndarray, edges: np.ndarray
) -> Tally:
    """Count one dimension's chunk values against a bracket.

    Chunk t is the window of `rows` from t on, minus `origins[t]`. `least` and `greatest` are each chunk's
    extremes, or NaN where t is not a frame. A chunk is built only if it overlaps the bracket and is not
    constant.
    """
    (low, high), steps = edges, len(rows) - len(origins) + 1
    reaching = np.flatnonzero((greatest >= low) & (least <= high))
    is_flat = least[reaching] == greatest[reaching]
    flat, varied = least[reaching[is_flat]], reaching[~is_flat]
    chunks = sliding_window_view(rows, steps)[varied]
    chunks -= origins[varied, None]
    is_below = chunks < low
    within = chunks[(chunks <= high) ^ is_below]

    def on(edge: np.ndarray) -> int:
        return int(np.count_nonzero(within == edge) + steps * np.count_nonzero(flat == edge))

    def between(values: np.ndarray) -> np.ndarray:
        return values[(values > low) & (values < high)]

    below = int(np.count_nonzero(is_below) + steps * np.count_nonzero(greatest < low))
    inside = np.concatenate([between(within), between(flat).repeat(steps)])
    return Tally((below, on(low), on(high) if high > low else 0), inside)


def values_at(ranks: np.ndarray, tallies: Sequence[Tally], edges: np.ndarray) -> np.ndarray | None:
    """Return the values at these overall ranks, or None if one lies outside the bracket."""
    below, on_low, on_high = np.sum([each.counts for each in tallies], axis=0)
    inside = np.concatenate([edges[:1], *(each.inside for each in tallies), edges[1:]])
    if ranks.min() < below or ranks.max() >= below + on_low + len(inside) - 2 + on_high:
        return None
    places = np.clip(ranks - below - on_low + 1, 0, len(inside) - 1)
    inside.partition(places)
    return inside[places]
