"""Choose which frames of a catalog are samples, and map positions of the stream to them."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.loaders.catalog import Catalog
from egopipe.data.loaders.order import Runs, mixed, shuffled, stream_key, uniform
from egopipe.data.store import StoredEpisode

Keep: TypeAlias = Callable[[StoredEpisode], np.ndarray | None]


class FrameSampler:
    """Shuffle the kept frames. With weights, each store supplies its weight's fraction of the samples.

    If `keep` gives frames unequal weights, they are drawn with replacement instead.
    """

    def __init__(
        self, catalog: Catalog, keep: Keep | None, weights: Sequence[float] | None, seed: int
    ) -> None:
        self._rows = catalog.rows
        self._key = stream_key(seed, "order")
        kept = [_kept_runs(catalog, episode, keep) for episode in range(len(catalog.episodes))]
        self._first_rows, ends = np.concatenate([runs for runs, _ in kept]).T
        frame_weights = np.concatenate([own for _, own in kept])
        self._runs = Runs(ends - self._first_rows)
        if not self._runs.total:
            raise InputError(f"`keep` leaves no frame of {catalog} to draw. Keep at least one.")
        stores = catalog.store_numbers[catalog.rows.locate(self._first_rows)[0]]
        self._sizes = np.bincount(stores, ends - self._first_rows, len(catalog.stores)).astype(int).tolist()
        self._weights = None if weights is None else _checked_weights(weights, self._sizes, catalog)
        self._cumulative = None  # each run's start on a line from 0 to 1, on which it is as long as it weighs
        if np.ptp(frame_weights):
            masses = frame_weights * (ends - self._first_rows)
            if self._weights is not None:
                masses *= np.array(self._weights)[stores] / np.bincount(stores, masses)[stores]
            sums = np.concatenate([[0], np.cumsum(masses)])
            self._cumulative = sums / sums[-1]

    def __len__(self) -> int:
        return self._runs.total

    def draw(self, positions: np.ndarray) -> np.ndarray:
        """Return the episode and the frame at each position, as (n, 2)."""
        if self._cumulative is not None:
            runs = np.searchsorted(self._cumulative, uniform(positions, self._key), side="right") - 1
            firsts, stops = self._runs.starts[runs], self._runs.starts[runs + 1]
            samples = firsts + (uniform(positions, ~self._key) * (stops - firsts)).astype(np.int64)
        elif self._weights is None:
            samples = shuffled(positions, len(self), self._key)
        else:
            samples = mixed(positions, self._sizes, self._weights, self._key)
        runs, places = self._runs.locate(samples)
        return np.stack(self._rows.locate(self._first_rows[runs] + places), axis=1)


def _kept_runs(catalog: Catalog, episode: int, keep: Keep | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row and the end of each run of equally weighted frames, as (n, 2), and its weight."""
    length, first_row = catalog.lengths[episode], catalog.rows.starts[episode]
    kept = None if keep is None else keep(catalog.episodes[episode])
    if kept is None:
        return np.array([[first_row, first_row + length]]), np.ones(1)
    kept = np.asarray(kept)
    if kept.dtype.kind not in "bf" or kept.shape != (length,) or not np.all((kept >= 0) & (kept < math.inf)):
        raise InputError(
            f"`keep` gave {kept.dtype} of shape {kept.shape} for {catalog.describe(episode)}. Return one "
            f"bool for each of its {length} frames, or a finite float weight of 0 or more, or None for all."
        )
    weights = kept.astype(np.float64)
    edges = np.flatnonzero(np.diff(weights, prepend=0, append=0))
    runs = np.stack([edges[:-1], edges[1:]], axis=1)
    runs = runs[weights[runs[:, 0]] > 0]
    return first_row + runs, weights[runs[:, 0]]


def _checked_weights(weights: Sequence[float], sizes: Sequence[int], catalog: Catalog) -> list[float]:
    values = [float(weight) for weight in weights]
    if len(values) != len(sizes) or not all(0 <= weight < math.inf for weight in values) or not any(values):
        raise InputError(
            f"weights is {values}. Give one number for each of the {len(sizes)} stores, none negative and "
            "not all 0."
        )
    for store, weight, size in zip(catalog.stores, values, sizes, strict=True):
        if weight and not size:
            raise InputError(
                f"{store.path} has weight {weight:g} but no frame to draw. Check `episodes` and `keep`, or "
                "set its weight to 0."
            )
    return values
