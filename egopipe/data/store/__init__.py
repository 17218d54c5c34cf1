"""The store: one immutable zarr v3 group per episode, listed by a manifest."""

from egopipe.data.store.reading import Store, StoredEpisode, open_store

__all__ = ["Store", "StoredEpisode", "open_store"]
