"""A loader of shuffled time windows from one or more stores."""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from egopipe.base.errors import InputError, suggest
from egopipe.data.loaders.ahead import BatchJob, run_ahead, thread_count
from egopipe.data.loaders.buffers import BufferPool
from egopipe.data.loaders.catalog import Catalog, EpisodeIds, StoreOrPath
from egopipe.data.loaders.columns import columns_for_windows
from egopipe.data.loaders.frames import FrameReader, Read, common_size, plan_reads
from egopipe.data.loaders.sampling import FrameSampler, Keep
from egopipe.data.loaders.schedule import Schedule, ScheduledLoader


class WindowLoader(ScheduledLoader):
    """Yield batches as dicts of NumPy arrays, built on threads ahead of the consumer.

    Every frame is a sample once an epoch. A batch's memory is reused only when nothing refers to it.

    Args:
        stores: One or more stores, or their paths.
        batch_size: The samples in a batch, over all ranks together.
        offsets: Maps "state", "action", "images" or a camera to offsets in frames. That key gets a time axis
            and a `<key>_is_pad` mask. A camera's offsets override "images". Past an episode's edge, its first
            or last frame is repeated.
        seed: Decides the order.
        threads: The number of decoding threads. The default is one for each core, up to 16. Divide them
            among a machine's ranks, and use more on a network file system.
        weights: Each store's relative part of the samples. By default all frames are equally likely.
        cameras: The cameras to load. The default is all. A camera's frames may differ in size if they share
            their longest side, and are then centred on black.
        episodes: The ids of the episodes to use, as one list for all stores or a list for each.
        keep: Returns a mask of an episode's frames that may be sampled, or None for all. Floats in its place
            are the frames' weights. Unequal ones make the loader draw with replacement.
        fps: The rate at which offsets are counted, for episodes whose rates differ. Each offset takes the
            nearest frame. Without it, rates more than 0.5% apart are refused.
        start_step: The first batch, for resuming.
        steps: The batch at which a loop ends. Without it, each loop is one epoch.
        rank: This process's rank.
        world_size: The number of ranks.
        uneven: Allows a batch size that the ranks cannot share equally. It needs `steps`.
        numbered: Gives each batch its number, as `step`.
        transform: Applied to each batch, on the loader's threads, possibly to two batches at once.

    A batch has these keys. Only a key with offsets has the axis K.
        state, action: float32 (B, K, D) as recorded, if any store has it.
        images: For each camera, uint8 RGB (B, K, H, W, 3).
        present: For each camera, bool (B,). Where an episode lacks the camera, its frames are black.
        <key>_is_pad: bool (B, K) for each key of `offsets`, true where the offset is outside the episode.
        store, episode, frame: int64 (B,). `episode` is an index into `store.episodes`.
        task: A list of strings.
        state_dim, action_dim: Only if the stores' widths differ: each sample's width before zero padding.
    """

    def __init__(
        self,
        stores: StoreOrPath | Sequence[StoreOrPath],
        batch_size: int,
        offsets: Mapping[str, Iterable[int]] | None = None,
        seed: int = 0,
        threads: int | None = None,
        *,
        weights: Sequence[float] | None = None,
        cameras: Sequence[str] | None = None,
        episodes: EpisodeIds | None = None,
        keep: Keep | None = None,
        fps: float | None = None,
        start_step: int = 0,
        steps: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        uneven: bool = False,
        numbered: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        self._threads = thread_count(threads)
        self._numbered, self._transform = numbered, transform or _unchanged
        self._catalog = catalog = Catalog(stores, episodes)
        self._frame_sizes = {camera: common_size(catalog, camera) for camera in catalog.cameras(cameras)}
        self._strides = _strides(catalog, fps)
        sampler = FrameSampler(catalog, keep, weights, seed)
        self._schedule = Schedule(
            sampler.draw, len(sampler), batch_size, start_step, steps, rank, world_size, uneven
        )
        self._columns = columns_for_windows(catalog)
        keys = [*self._columns.widths, "images", *self._frame_sizes]
        self._offsets = {key: _checked_offsets(key, given, keys) for key, given in (offsets or {}).items()}
        self._reader = FrameReader()
        self._buffers = {camera: BufferPool() for camera in self._frame_sizes}

    def __iter__(self) -> Generator[Any, None, None]:
        return run_ahead(self._plan, self._schedule.next_loop(), self._threads)

    def _plan(self, step: int) -> BatchJob:
        """Fill in a step's numeric keys, and return the job that decodes its images."""
        episodes, frames = self._schedule.samples(step).T
        batch: dict[str, Any] = {"step": step} if self._numbered else {}
        windows = dict.fromkeys(("state", "action", "images"), frames[:, None])
        for key, offsets in self._offsets.items():
            in_own_frames = np.rint(offsets * self._strides[episodes, None]).astype(np.int64)
            windows[key], batch[f"{key}_is_pad"] = self._catalog.window(episodes, frames, in_own_frames)
        self._add_numbers(batch, episodes, frames, windows)
        reads = self._add_images(batch, episodes, windows)
        return BatchJob(self._reader.parts(reads, self._threads), partial(self._transform, batch))

    def _add_numbers(
        self, batch: dict[str, Any], episodes: np.ndarray, frames: np.ndarray, windows: dict[str, np.ndarray]
    ) -> None:
        catalog, columns = self._catalog, self._columns
        stores = catalog.store_numbers[episodes]
        for key, widths in columns.widths.items():
            values = columns.take(key, episodes, windows[key])
            batch[key] = values if key in self._offsets else values[:, 0]
            if widths.min() < widths.max():
                batch[f"{key}_dim"] = widths[stores]
        batch["task"] = columns.task_texts(episodes, frames)
        batch.update(store=stores, episode=catalog.positions[episodes], frame=frames.copy())

    def _add_images(
        self, batch: dict[str, Any], episodes: np.ndarray, windows: dict[str, np.ndarray]
    ) -> list[Read]:
        """Allocate the batch's images, and return the reads that fill them."""
        stored = [self._catalog.episodes[episode] for episode in episodes.tolist()]
        batch.update(images={}, present={})
        reads = []
        for camera, size in self._frame_sizes.items():
            key = camera if camera in self._offsets else "images"
            images = self._buffers[camera].empty((*windows[key].shape, *size, 3))
            reads += plan_reads(stored, camera, windows[key], images)
            batch["images"][camera] = images if key in self._offsets else images[:, 0]
            batch["present"][camera] = np.array([camera in episode.cameras for episode in stored])
        return reads


def _unchanged(batch: dict[str, Any]) -> dict[str, Any]:
    return batch


def _checked_offsets(key: str, given: Iterable[int], keys: Collection[str]) -> np.ndarray:
    if key not in keys:
        raise InputError(
            f"offsets has the key {key!r}, which this loader does not load. {suggest(key, keys)}"
        )
    offsets = np.array(list(given) if isinstance(given, Iterable) else given)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not len(offsets):
        raise InputError(
            f"offsets[{key!r}] is {given!r}. Give a list of whole frames, such as [-1, 0] or range(50)."
        )
    return offsets.astype(np.int64)


def _strides(catalog: Catalog, fps: float | None) -> np.ndarray:
    """Return how many of each episode's own frames one unit of offset spans."""
    if fps is None:
        catalog.common_rate(
            "Use episodes of one rate, with `resample` or `episodes.exclude`. A dataset's `fps` setting "
            f"does not resample them. In Python, WindowLoader(fps={catalog.rates.min():g}) "
            "counts offsets at that rate."
        )
        return np.ones(len(catalog.rates))
    if not 0 < fps < math.inf:
        raise InputError(f"fps must be a positive number, not {fps!r}.")
    return catalog.rates / fps
