"""Quantiles by radix selection.

Every float32 has a 32-bit key that sorts as it does. A histogram of the keys' top bits tells which bin holds
the value of a given rank. The next pass counts the next bits inside that bin alone, until one key is left.
Counts are integers, so the result depends on neither the order of the values nor who counted them.
"""

import numpy as np

from egopipe.data.stats.kernels import Search, values_of

QUANTILES = np.array([0.01, 0.99])
_SPANS = 2 * len(QUANTILES)  # a quantile lies between the values of two ranks
_KEY_BITS = 32

# The bits of each pass. The first plan whose histogram fits is taken.
_EXACT_PLANS = ((17, 15), (12, 10, 10), (8, 8, 8, 8))
_EXACT_COUNTERS = 1 << 23
_FAST_PLANS = ((17,), (15,), (14,))
_FAST_COUNTERS = 1 << 25


def wanted_ranks(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the ranks just below the quantiles and then those just above, and the fractions between them."""
    position = QUANTILES[:, None] * (counts - 1)  # as in numpy.quantile
    below = np.floor(position).astype(np.int64)
    return np.concatenate([below, np.minimum(below + 1, counts - 1)]), position - below


def interpolated(at_ranks: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Interpolate linearly between the values at the ranks below and above.

    It starts from the nearer end, as numpy.quantile does, so that the rounding is the same too.
    """
    below, above = np.split(at_ranks.astype(np.float64), 2)
    gap = above - below
    return np.where(fraction < 0.5, below + gap * fraction, above - gap * (1 - fraction))


class Selection:
    """Find q01 and q99 of each group of a block's columns.

    Call `narrow` after each of the `passes`.

    With a `pivot` for each group there is one approximate pass, over the values minus the pivot. Its bins are
    then narrow in proportion to the data's range, even where that lies far from zero.
    """

    def __init__(self, group_of_column: np.ndarray, samples: int, pivot: np.ndarray | None = None) -> None:
        self._group_of_column, self._pivot = group_of_column, pivot
        counts = np.bincount(group_of_column) * samples
        self._groups = len(counts)
        plans, room = (_EXACT_PLANS, _EXACT_COUNTERS) if pivot is None else (_FAST_PLANS, _FAST_COUNTERS)
        plan = next((plan for plan in plans if self._counters(plan) <= room), plans[-1])
        self.passes = len(plan)
        self.histogram_size = self._counters(plan)
        self.histogram_type = np.dtype(np.uint32 if counts.max() < 2**32 else np.int64)
        self._remaining_bits = list(plan)
        self._unknown_bits = _KEY_BITS

        # (span, group): the span's first key, and the wanted rank among the values inside the span.
        self._first_key = np.zeros((_SPANS, self._groups), np.int64)
        self._rank, self._fraction = wanted_ranks(counts)

    def search(self) -> Search:
        """Describe the ranges of values that the next pass over the samples has to count."""
        bits, columns = self._remaining_bits[0], self._group_of_column
        return Search(
            self._first_key[:, columns].astype(np.uint32),
            self._first_counter()[:, columns].astype(np.uint32),
            bins=np.uint32(1 << bits),
            shift=np.uint32(self._unknown_bits - bits),
            pivot=None if self._pivot is None else self._pivot[columns],
        )

    def narrow(self, histogram: np.ndarray) -> None:
        """Narrow each span to the bin of this pass's histogram that holds its rank."""
        first_counter = self._first_counter()
        bits = self._remaining_bits.pop(0)
        self._unknown_bits -= bits
        for first in np.unique(first_counter):
            spans = first_counter == first
            counts = histogram[first : first + (1 << bits)]
            (occupied,) = counts.astype(bool).nonzero()
            before = np.concatenate([[0], counts[occupied].cumsum(dtype=np.int64)])
            found = np.searchsorted(before, self._rank[spans], side="right") - 1
            self._first_key[spans] += occupied[found] << self._unknown_bits
            self._rank[spans] -= before[found]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bound of each (quantile, group). They are equal without a pivot."""
        low = values_of(self._first_key)
        high = values_of(self._first_key + (1 << self._unknown_bits) - 1)
        if self._pivot is not None:
            # Subtracting the pivot rounded the values, and flushed the smallest to zero.
            tiny, pivot = 2 * np.finfo(np.float32).tiny, self._pivot.astype(np.float64)
            low = np.nextafter(low, np.float32(-np.inf)) - tiny + pivot
            high = np.nextafter(high, np.float32(np.inf)) + tiny + pivot
        return interpolated(low, self._fraction), interpolated(high, self._fraction)

    def _first_counter(self) -> np.ndarray:
        """Return where each span's bins start in the histogram.

        Spans of a group that coincide, as all do at first, share their bins.
        """
        first_alike = (self._first_key[:, None] == self._first_key).argmax(axis=0)
        return (first_alike * self._groups + np.arange(self._groups)) << self._remaining_bits[0]

    def _counters(self, plan: tuple[int, ...]) -> int:
        """Return the size of the largest histogram that a plan needs."""
        return self._groups * max([1 << plan[0], *(_SPANS << bits for bits in plan[1:])])
