"""The chosen episodes of one or more stores, as one numbered list."""

import math
import os
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.data.loaders.order import Runs
from egopipe.data.store import Store, StoredEpisode, open_store

StoreOrPath: TypeAlias = Store | str | os.PathLike[str]
EpisodeIds: TypeAlias = Collection[str] | Sequence[Collection[str]]

_SAME_RATE = 0.005  # 29.97 and 30 Hz drift apart by a tenth of a frame in a window of 100


def as_store(store: StoreOrPath) -> Store:
    """Open a store, unless it is open already."""
    return store if isinstance(store, Store) else open_store(os.fspath(store))


class Catalog:
    """Number the chosen episodes consecutively across stores, and likewise their frames, called rows.

    Args:
        stores: One or more stores, or their paths.
        ids: The ids of the episodes to use, as one list for all stores or a list for each. The default is all
            episodes.
    """

    def __init__(self, stores: StoreOrPath | Sequence[StoreOrPath], ids: EpisodeIds | None = None) -> None:
        several = [stores] if isinstance(stores, Store | str | os.PathLike) else stores
        self.stores = [as_store(store) for store in several]
        chosen = [
            (number, position)
            for number, wanted in enumerate(_ids_by_store(self.stores, ids))
            for position, episode in enumerate(self.stores[number].episodes)
            if episode.id in wanted
        ]
        if not chosen:
            raise InputError("There is no episode to load. Give at least one store and one of its episodes.")
        self.episodes: list[StoredEpisode] = [self.stores[store].episodes[at] for store, at in chosen]
        self.store_numbers, self.positions = np.array(chosen).T
        self.lengths = np.array([len(episode) for episode in self.episodes])
        self.rates = np.array([episode.fps for episode in self.episodes])
        self.rows = Runs(self.lengths)

    def cameras(self, wanted: Sequence[str] | None) -> tuple[str, ...]:
        """Return the wanted cameras, or by default all. Raise if no store has one of them."""
        if wanted is None:
            return tuple(sorted({camera for episode in self.episodes for camera in episode.cameras}))
        cameras = (wanted,) if isinstance(wanted, str) else tuple(dict.fromkeys(wanted))
        known = {camera for store in self.stores for camera in store.cameras}
        for camera in cameras:
            if camera not in known:
                raise InputError(f"There is no camera {camera!r} in {self}. {suggest(camera, known)}")
        return cameras

    def common_rate(self, remedy: str) -> float:
        """Return the frame rate of all episodes. If they differ, raise an error that ends with `remedy`."""
        slow, fast = int(self.rates.argmin()), int(self.rates.argmax())
        if not math.isclose(self.rates[slow], self.rates[fast], rel_tol=_SAME_RATE):
            raise InputError(
                f"Frame rates differ: {self.describe(slow)} runs at {self.rates[slow]:g} Hz and "
                f"{self.describe(fast)} at {self.rates[fast]:g} Hz. {remedy}"
            )
        return float(self.rates[0])

    def window(
        self, episodes: np.ndarray, frames: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the frames (B, K) at `offsets`, clamped to each episode, and a mask of the clamped ones."""
        wanted = frames[:, None] + offsets
        inside = np.minimum(np.maximum(wanted, 0), self.lengths[episodes, None] - 1)
        return inside, inside != wanted

    def describe(self, episode: int) -> str:
        """Name an episode and its store, for a message."""
        return f"episode {self.episodes[episode].id} of {self.stores[self.store_numbers[episode]].path}"

    def __str__(self) -> str:
        return " and ".join(str(store.path) for store in self.stores)


def _ids_by_store(stores: Sequence[Store], ids: EpisodeIds | None) -> list[set[str]]:
    """Return the chosen episode ids for each store."""
    known = [{episode.id for episode in store.episodes} for store in stores]
    if ids is None:
        return known
    groups = [ids] if isinstance(ids, str) else list(ids)
    # A flat list of ids applies to every store.
    if not groups or any(isinstance(group, str) or not isinstance(group, Collection) for group in groups):
        return [_known_ids(groups, set().union(*known), "the stores")] * len(stores)
    if len(groups) != len(stores):
        raise InputError(f"episodes has {len(groups)} lists of ids for {len(stores)} stores. Give one each.")
    return [_known_ids(group, known[number], stores[number].path) for number, group in enumerate(groups)]


def _known_ids(ids: Collection[object], known: set[str], where: object) -> set[str]:
    """Return the ids as strings, and raise if one is not `known`."""
    wanted = {str(episode_id) for episode_id in ids}
    if unknown := sorted(wanted - known):
        raise InputError(f"There is no episode {unknown[0]!r} in {where}. {suggest(unknown[0], known)}")
    return wanted
