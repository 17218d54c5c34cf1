"""Choose which frames of a catalog are samples, and map positions of the stream to them."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.loaders.catalog import Catalog
from egopipe.data.loaders.order import Runs, mixed, shuffled, stream_key
from egopipe.data.store import StoredEpisode

Keep: TypeAlias = Callable[[StoredEpisode], np.ndarray | None]


class FrameSampler:
    """Shuffle the kept frames. With weights, each store supplies its weight's fraction of the samples."""

    def __init__(
        self, catalog: Catalog, keep: Keep | None, weights: Sequence[float] | None, seed: int
    ) -> None:
        self._rows = catalog.rows
        self._key = stream_key(seed, "order")
        kept = [_kept_runs(catalog, episode, keep) for episode in range(len(catalog.episodes))]
        self._first_rows, ends = np.concatenate(kept).T
        self._runs = Runs(ends - self._first_rows)
        if not self._runs.total:
            raise InputError(f"`keep` leaves no frame of {catalog} to draw. Keep at least one.")
        stores = catalog.store_numbers[catalog.rows.locate(self._first_rows)[0]]
        self._sizes = np.bincount(stores, ends - self._first_rows, len(catalog.stores)).astype(int).tolist()
        self._weights = None if weights is None else _checked_weights(weights, self._sizes, catalog)

    def __len__(self) -> int:
        return self._runs.total

    def draw(self, positions: np.ndarray) -> np.ndarray:
        """Return the episode and the frame at each position, as (n, 2)."""
        if self._weights is None:
            samples = shuffled(positions, len(self), self._key)
        else:
            samples = mixed(positions, self._sizes, self._weights, self._key)
        runs, places = self._runs.locate(samples)
        return np.stack(self._rows.locate(self._first_rows[runs] + places), axis=1)


def _kept_runs(catalog: Catalog, episode: int, keep: Keep | None) -> np.ndarray:
    """Return the first row and the end of each run of kept frames, as (n, 2)."""
    length, first_row = catalog.lengths[episode], catalog.rows.starts[episode]
    kept = None if keep is None else keep(catalog.episodes[episode])
    if kept is None:
        return np.array([[first_row, first_row + length]])
    kept = np.asarray(kept)
    if kept.dtype != bool or kept.shape != (length,):
        raise InputError(
            f"`keep` gave {kept.dtype} of shape {kept.shape} for {catalog.describe(episode)}. Return one "
            f"bool for each of its {length} frames, or None for all."
        )
    return first_row + np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)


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
