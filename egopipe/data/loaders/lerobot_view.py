"""Present a store as the dataset that LeRobot's policies expect, without importing LeRobot."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from egopipe.base.errors import InputError, suggest
from egopipe.data.loaders.catalog import Catalog, StoreOrPath
from egopipe.data.loaders.columns import Columns
from egopipe.data.loaders.frames import FrameReader, plan_reads
from egopipe.data.loaders.lerobot_meta import VECTOR_KEYS, LeRobotMeta, camera_keys
from egopipe.data.loaders.order import Runs
from egopipe.data.loaders.schedule import whole_number
from egopipe.images import to_unit_float


class LeRobotView(Dataset[dict[str, Any]]):
    """A replacement for `LeRobotDataset` that reads a store.

    Arguments and sample keys that both have mean the same. It works in DataLoader workers under `fork` and
    `spawn`. It differs from LeRobot's dataset in these ways:

    - There are no extra columns, and a state joined from several columns is all in `observation.state`.
    - Episodes and tasks are numbered from 0 without gaps, and `timestamp` is `frame_index / fps`.
    - `meta.stats` is computed from the whole store on first use. Its quantiles are exact, where LeRobot
      merges those of single episodes. The counters have no statistics.
    - Episodes that differ in frame rate, or lack a chosen camera, are refused.

    Args:
        store: A store, or its path.
        delta_timestamps: For each key, the offsets in seconds at which to load it.
        episodes: The episodes to use, as indices into `store.episodes`. The default is all.
        cameras: The cameras to use, or a mapping from each to its key. The default key is
            `observation.images.<camera>`.
        image_transforms: Applied to each camera's images.
        return_uint8: Whether images are uint8 and not floats in [0, 1].
        tolerance_s: How far an offset may be from a multiple of the frame interval.
        image_stats_frames: How many frames the image statistics are computed from, or None for all.
    """

    def __init__(
        self,
        store: StoreOrPath,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        *,
        episodes: Iterable[int] | None = None,
        cameras: Sequence[str] | Mapping[str, str] | None = None,
        image_transforms: Callable[[Tensor], Tensor] | None = None,
        return_uint8: bool = False,
        tolerance_s: float = 1e-4,
        image_stats_frames: int | None = 1000,
    ) -> None:
        if image_stats_frames is not None:
            whole_number("image_stats_frames", image_stats_frames, 1)
        self._catalog = catalog = Catalog([store])
        self._cameras = camera_keys(catalog, cameras)
        self.episodes = None if episodes is None else sorted({operator.index(each) for each in episodes})
        self._chosen = list(range(len(catalog.episodes))) if self.episodes is None else self.episodes
        self._check_episodes()
        self._rows = Runs(catalog.lengths[self._chosen])
        self._columns = Columns(catalog)
        self._reader = FrameReader()
        self._return_uint8 = return_uint8

        self.meta = LeRobotMeta(catalog, self._columns, self._cameras, image_stats_frames)
        self.fps, self.features = self.meta.fps, self.meta.features
        self.num_frames, self.num_episodes = self._rows.total, len(self._chosen)
        self.image_transforms = image_transforms
        self._offsets = {
            key: self._in_frames(key, list(seconds), tolerance_s)
            for key, seconds in (delta_timestamps or {}).items()
        }

    def __len__(self) -> int:
        return self.num_frames

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= index < len(self):
            raise IndexError(f"This view has {len(self)} frames, so it has no frame {index}.")
        chosen, frame = self._rows.locate(np.array([operator.index(index) % len(self)]))
        episode = self._chosen[chosen[0]]
        item: dict[str, Any] = {}
        windows = dict.fromkeys(self.features, frame)
        for key, offsets in self._offsets.items():
            frames, is_pad = self._catalog.window(np.array([episode]), frame, offsets)
            windows[key], item[f"{key}_is_pad"] = frames[0], torch.from_numpy(is_pad[0])
        for key, values in self._numbers(episode, windows).items():
            item[key] = torch.from_numpy(values if key in self._offsets else values[0, ...])
        for camera, key in self._cameras.items():
            item[key] = self._images(episode, camera, windows[key])
        row = self._catalog.rows.starts[episode] + frame[0]
        item["task"] = self._columns.tasks[self._columns.task_index[row]]
        return item

    @property
    def absolute_to_relative_idx(self) -> dict[int, int] | None:
        """The position in this view of each `index`, for LeRobot's sampler. None if all episodes are used."""
        if self.episodes is None:
            return None
        starts = self._catalog.rows.starts
        rows = (row for episode in self.episodes for row in range(starts[episode], starts[episode + 1]))
        return {row: place for place, row in enumerate(rows)}

    def _numbers(self, episode: int, windows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return every key but the images, each at the frames of its window."""
        first_row = self._catalog.rows.starts[episode]
        numbers = {
            VECTOR_KEYS[name]: column[first_row + windows[VECTOR_KEYS[name]]]
            for name, column in self._columns.vectors.items()
        }
        return numbers | {
            "timestamp": (windows["timestamp"] / self.fps).astype(np.float32),
            "frame_index": windows["frame_index"].copy(),
            "episode_index": np.full_like(windows["episode_index"], episode),
            "index": first_row + windows["index"],
            "task_index": self._columns.task_index[first_row + windows["task_index"]].astype(np.int64),
        }

    def _images(self, episode: int, camera: str, frames: np.ndarray) -> Tensor:
        pixels = np.empty((1, len(frames), *self.features[self._cameras[camera]]["shape"]), np.uint8)
        self._reader.read(plan_reads([self._catalog.episodes[episode]], camera, frames[None], pixels))
        images = torch.from_numpy(pixels[0] if self._return_uint8 else to_unit_float(pixels[0]))
        # LeRobot drops the time axis of a single video frame, even of one that was asked for by a delta.
        images = images.permute(0, 3, 1, 2).squeeze(0)
        return images if self.image_transforms is None else self.image_transforms(images)

    def _check_episodes(self) -> None:
        catalog = self._catalog
        if not self._chosen or self._chosen[0] < 0 or self._chosen[-1] >= len(catalog.episodes):
            raise InputError(
                f"episodes is {self._chosen}. Choose from 0 to {len(catalog.episodes) - 1} for {catalog}."
            )
        for episode in self._chosen:
            if missing := sorted(set(self._cameras) - set(catalog.episodes[episode].cameras)):
                raise InputError(
                    f"There is no camera {missing[0]} in {catalog.describe(episode)}, and a LeRobot sample "
                    "cannot say so. Leave one of them out with `cameras` or `episodes`."
                )

    def _in_frames(self, key: str, seconds: Sequence[float], tolerance_s: float) -> np.ndarray:
        """Convert a key's offsets from seconds to frames."""
        if key not in self.features:
            raise InputError(f"delta_timestamps has the unknown key {key!r}. {suggest(key, self.features)}")
        frames = np.array(seconds, np.float64) * self.fps
        if not len(frames) or not (abs(frames - np.rint(frames)) <= tolerance_s * self.fps).all():
            raise InputError(
                f"delta_timestamps[{key!r}] is {seconds}. Give one or more multiples of 1/{self.fps} s, the "
                f"time between the frames of {self._catalog}."
            )
        return np.rint(frames).astype(np.int64)
