"""Keep a store's decoded frames on a device, so that each is decoded and copied only once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egopipe.data.loaders.frames import Read, plan_reads
from egopipe.data.loaders.windows import WindowLoader


@dataclass(frozen=True)
class NewFrames:
    """The frames of one camera that a batch needs and the device lacked, as arrays or as tensors."""

    rows: Any  # int64 (N,)
    pixels: Any  # uint8 (N, H, W, 3)
    mark_held: Callable[[], None]


class ResidentFrames:
    """A table on the device for each camera, with a row for each frame of a loader, and a last, black one.

    Rows are filled as batches first need them, so a training starts at once. A row counts as held only after
    its copy is queued, so any thread may read `held`: at worst, a frame is decoded twice.
    """

    def __init__(self, frames: int, sizes: Mapping[str, tuple[int, int]], device: torch.device) -> None:
        self.black = frames
        self._tables = {
            camera: torch.empty(frames + 1, *size, 3, dtype=torch.uint8, device=device)
            for camera, size in sizes.items()
        }
        self.held = {camera: np.arange(frames + 1) == self.black for camera in sizes}
        for table in self._tables.values():
            table[self.black].zero_()

    def add(self, new: Mapping[str, NewFrames]) -> None:
        """Store a batch's `new_frames`, once they are on the device. Use the stream of `gather`."""
        for camera, frames in new.items():
            self._tables[camera].index_copy_(0, frames.rows, frames.pixels)
            frames.mark_held()

    def gather(self, camera: str, rows: Tensor) -> Tensor:
        """Return the frames (..., H, W, 3) of these rows."""
        return self._tables[camera].index_select(0, rows.flatten()).unflatten(0, rows.shape)


class ResidentLoader(WindowLoader):
    """A `WindowLoader` whose `images` are rows of `resident`. A batch's `new_frames` must be added to it."""

    def __init__(self, resident: ResidentFrames, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._resident = resident

    def _add_images(
        self, batch: dict[str, Any], episodes: np.ndarray, windows: dict[str, np.ndarray]
    ) -> list[Read]:
        catalog, reads = self._catalog, []
        batch.update(images={}, present={}, new_frames={})
        for camera, size in self._frame_sizes.items():
            key, held = camera if camera in self._offsets else "images", self._resident.held[camera]
            present = np.array([camera in catalog.episodes[each].cameras for each in episodes.tolist()])
            rows = catalog.rows.starts[episodes, None] + windows[key]
            rows[~present] = self._resident.black
            batch["images"][camera] = rows if key in self._offsets else rows[:, 0]
            batch["present"][camera] = present
            if len(new := np.unique(rows[~held[rows]])):
                owners, frames = catalog.rows.locate(new)
                pixels = self._buffers[camera].empty((len(new), 1, *size, 3))
                reads += plan_reads(
                    [catalog.episodes[each] for each in owners], camera, frames[:, None], pixels
                )
                batch["new_frames"][camera] = NewFrames(new, pixels[:, 0], partial(held.put, new, True))
        return reads
