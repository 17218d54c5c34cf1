"""The `dataset.meta` that LeRobot's policies, samplers and trainer read."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.data.loaders.catalog import Catalog
from egopipe.data.loaders.columns import Columns
from egopipe.data.loaders.frames import common_size
from egopipe.images import to_unit_float

VECTOR_KEYS = {"state": "observation.state", "action": "action"}
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


class LeRobotMeta:
    """LeRobot's metadata for a store. As in LeRobot, it covers all episodes, whichever a view chooses."""

    robot_type = None
    has_language_columns = False

    def __init__(
        self, catalog: Catalog, columns: Columns, cameras: Mapping[str, str], image_stats_frames: int | None
    ) -> None:
        self._catalog, self._columns, self._cameras = catalog, columns, cameras
        self._image_stats_frames = image_stats_frames
        rate = catalog.common_rate("LeRobot knows one rate for a dataset, so convert them apart.")
        self.fps = int(rate) if rate.is_integer() else rate
        self.total_frames, self.total_episodes = catalog.rows.total, len(catalog.episodes)
        self.total_tasks = len(columns.tasks)
        self.camera_keys = self.video_keys = list(cameras.values())
        self.image_keys: list[str] = []
        self.depth_keys: list[str] = []
        self.episodes = {
            "episode_index": list(range(self.total_episodes)),
            "tasks": [list(episode.tasks) for episode in catalog.episodes],
            "length": catalog.lengths.tolist(),
            "dataset_from_index": catalog.rows.starts[:-1].tolist(),
            "dataset_to_index": catalog.rows.starts[1:].tolist(),
        }
        self.features = self._describe_features()

    def _describe_features(self) -> dict[str, dict[str, Any]]:
        manifest = self._catalog.stores[0].manifest
        names = {"state": manifest.state_names, "action": manifest.action_names}
        features = {
            VECTOR_KEYS[name]: _feature("float32", column.shape[1:], names[name])
            for name, column in self._columns.vectors.items()
        }
        for camera, key in self._cameras.items():
            shape = (*common_size(self._catalog, camera), 3)
            features[key] = _feature("video", shape, ("height", "width", "channels"))
        return features | {"timestamp": _feature("float32")} | {key: _feature("int64") for key in _COUNTERS}

    @cached_property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """LeRobot's statistics, computed on first use. Those of state and action are exact."""
        stats = {VECTOR_KEYS[name]: _vector_stats(rows) for name, rows in self._columns.vectors.items()}
        return stats | {key: self._image_stats(camera) for camera, key in self._cameras.items()}

    def _image_stats(self, camera: str) -> dict[str, np.ndarray]:
        """Compute each channel's statistics from the histogram of evenly spaced frames."""
        store = self._catalog.stores[0]
        with_camera = Catalog(store, [episode.id for episode in store.episodes if camera in episode.cameras])
        count = min(with_camera.rows.total, self._image_stats_frames or with_camera.rows.total)
        episodes, frames = with_camera.rows.locate(np.arange(count) * with_camera.rows.total // count)
        histogram = np.zeros(3 * 256, np.int64)
        for episode, frame in zip(episodes.tolist(), frames.tolist(), strict=True):
            histogram += Image.fromarray(with_camera.episodes[episode].frames(camera, [frame])[0]).histogram()
        channels = [_channel_stats(counts) for counts in histogram.reshape(3, 256)]
        return _stacked(channels, (3, 1, 1), count)


def camera_keys(catalog: Catalog, cameras: Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    """Return LeRobot's key for each chosen camera."""
    keys = {
        camera: camera if camera.startswith("observation.") else f"observation.images.{camera}"
        for camera in catalog.cameras(list(cameras) if isinstance(cameras, Mapping) else cameras)
    }
    keys |= cameras if isinstance(cameras, Mapping) else {}
    if len(set(keys.values())) < len(keys):
        raise InputError(f"Two cameras have the same key in {keys}. Give each its own.")
    return keys


def _feature(dtype: str, shape: tuple[int, ...] = (1,), names: Sequence[str] | None = None) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "names": None if names is None else list(names)}


def _vector_stats(rows: np.ndarray) -> dict[str, np.ndarray]:
    dimensions = []
    for column in rows.T:  # one at a time, since all of them in float64 may not fit in memory
        values = column.astype(np.float64)
        quantiles = dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values())), strict=True))
        moments = {"mean": values.mean(), "std": values.std()}
        dimensions.append({"min": values.min(), "max": values.max(), **moments, **quantiles})
    return _stacked(dimensions, rows.shape[1:], len(rows))


def _channel_stats(counts: np.ndarray) -> dict[str, Any]:
    """Compute one channel's statistics, on a scale of 0 to 1, from its histogram of 256 levels."""
    levels = to_unit_float(np.arange(256, dtype=np.uint8)).astype(np.float64)
    seen, at_most = levels[counts > 0], counts.cumsum()
    mean = np.average(levels, weights=counts)
    std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
    quantiles = {name: levels[np.searchsorted(at_most, q * at_most[-1])] for name, q in _QUANTILES.items()}
    return {"min": seen[0], "max": seen[-1], "mean": mean, "std": std, **quantiles}


def _stacked(parts: Sequence[dict[str, Any]], shape: tuple[int, ...], count: int) -> dict[str, np.ndarray]:
    """Stack the statistics of single dimensions into arrays of `shape`."""
    stats = {name: np.reshape([part[name] for part in parts], shape) for name in parts[0]}
    return stats | {"count": np.array([count])}
