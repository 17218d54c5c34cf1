"""Fill a batch with stored frames, decoding each frame once."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.loaders.catalog import Catalog
from egopipe.data.store import StoredEpisode

_INDEXES_KEPT = 4096  # cached shard indexes, of 16 bytes for each frame


class Read(NamedTuple):
    """A stored frame, and the slices of a batch that it goes into."""

    episode: StoredEpisode
    camera: str
    frame: int
    places: list[np.ndarray]


class FrameReader:
    """Decode frames into batches, with a cache of shard indexes."""

    def __init__(self) -> None:
        self._shard = lru_cache(_INDEXES_KEPT)(StoredEpisode.open_shard)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FrameReader, ()

    def read(self, reads: Sequence[Read]) -> None:
        """Decode the frames into their places. A frame that is smaller than its place is centred on black."""
        for episode, camera, frame, (first, *repeats) in reads:
            shard = self._shard(episode, camera)
            if first.shape == shard.frame_shape:
                shard.decode_into(frame, first)
            else:
                pixels = np.empty(shard.frame_shape, np.uint8)
                shard.decode_into(frame, pixels)
                _centre(pixels, first)
            for place in repeats:
                place[:] = first

    def parts(self, reads: Sequence[Read], threads: int) -> list[Callable[[], None]]:
        """Split the reads evenly into one call for each thread."""
        return [partial(self.read, reads[first::threads]) for first in range(min(threads, len(reads)))]


def plan_reads(
    episodes: Sequence[StoredEpisode], camera: str, frames: np.ndarray, out: np.ndarray
) -> list[Read]:
    """Return the reads that fill `out` (B, K, H, W, 3). Samples without the camera are set to black."""
    places: dict[tuple[StoredEpisode, int], list[np.ndarray]] = {}
    for sample, (episode, window) in enumerate(zip(episodes, frames.tolist(), strict=True)):
        if camera not in episode.cameras:
            out[sample] = 0
            continue
        for step, frame in enumerate(window):
            places.setdefault((episode, frame), []).append(out[sample, step])
    return [Read(episode, camera, frame, destinations) for (episode, frame), destinations in places.items()]


def common_size(catalog: Catalog, camera: str) -> tuple[int, int]:
    """Return the size that holds all of a camera's frames, which must have the same longer side.

    Black borders then change nothing for a model that letterboxes its input. With any other mix, it would see
    one scale in training and another when it is served.
    """
    # Unchosen episodes count too, so that training and held-out batches have one shape.
    owners = {
        (record.height, record.width): f"episode {episode.id} of {store.path}"
        for store in catalog.stores
        for episode in store.episodes
        if (record := episode.record.cameras.get(camera))
    }
    small, large = min(owners, key=max), max(owners, key=max)
    if max(small) != max(large):
        raise InputError(
            f"Camera {camera} is {small[0]}x{small[1]} in {owners[small]} but {large[0]}x{large[1]} in "
            f"{owners[large]}, and one batch cannot hold both. Convert with images.size={max(small)}, or "
            "leave this camera out."
        )
    return max(height for height, _ in owners), max(width for _, width in owners)


def _centre(pixels: np.ndarray, place: np.ndarray) -> None:
    height, width = pixels.shape[:2]
    top, left = (place.shape[0] - height) // 2, (place.shape[1] - width) // 2
    place[:] = 0
    place[top : top + height, left : left + width] = pixels
