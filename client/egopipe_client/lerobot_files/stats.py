"""The statistics that LeRobot expects of each episode, and of the whole dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import av
import numpy as np
import pyarrow as pa

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# A video's statistics come from every so many frames, thinned to about this side.
_FRAMES_BETWEEN_SAMPLES, _SAMPLED_SIDE = 16, 48

Stats = dict[str, Any]


class Pixels:
    """Count how often each level occurs in each channel of every so many frames."""

    def __init__(self) -> None:
        self._counts, self._frames, self._seen = np.zeros((3, 256)), 0, 0

    def see(self, frame: np.ndarray | av.VideoFrame) -> None:
        self._seen += 1
        if (self._seen - 1) % _FRAMES_BETWEEN_SAMPLES:
            return
        rgb = frame if isinstance(frame, np.ndarray) else frame.to_ndarray(format="rgb24")
        stride = max(1, max(rgb.shape[:2]) // _SAMPLED_SIDE)
        for channel, counts in enumerate(self._counts):
            counts += np.bincount(rgb[::stride, ::stride, channel].ravel(), minlength=256)
        self._frames += 1

    def stats(self) -> Stats:
        levels, shares = np.arange(256) / 255, self._counts / self._counts.sum(axis=1, keepdims=True)
        mean = shares @ levels
        found = {
            "min": np.where(shares > 0, levels, 1).min(axis=1),
            "max": np.where(shares > 0, levels, 0).max(axis=1),
            "mean": mean,
            "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1)),
        }
        return {name: each.reshape(3, 1, 1).tolist() for name, each in found.items()} | {
            "count": [self._frames]
        }


def column_stats(rows: np.ndarray) -> Stats:
    rows = (rows[:, None] if rows.ndim == 1 else rows).astype(np.float64)
    found = {"min": rows.min(axis=0), "max": rows.max(axis=0), "mean": rows.mean(axis=0), "std": rows.std(0)}
    found |= dict(zip(_QUANTILES, np.quantile(rows, list(_QUANTILES.values()), axis=0), strict=True))
    return {name: each.tolist() for name, each in found.items()} | {"count": [len(rows)]}


def dataset_stats(
    features: Mapping[str, Any], tables: Sequence[pa.Table], rows: Sequence[Mapping[str, Any]]
) -> dict[str, Stats]:
    """Return exact statistics of each column, and those of each camera pooled from its episodes'."""
    stats = {}
    for key, feature in features.items():
        if feature["dtype"] != "video":
            values = pa.concat_arrays([part for table in tables for part in _numbers(table[key])])
            columns = values.to_numpy(zero_copy_only=False).reshape(-1, *feature["shape"])
            stats[key] = column_stats(columns)
            continue
        least, most, means, stds, counts = (
            np.array([row[f"stats/{key}/{name}"] for row in rows])
            for name in ("min", "max", "mean", "std", "count")
        )
        weights = [row["length"] for row in rows]
        mean = np.average(means, axis=0, weights=weights)
        std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=weights))
        found = {"min": least.min(0), "max": most.max(0), "mean": mean, "std": std, "count": counts.sum(0)}
        stats[key] = {name: each.tolist() for name, each in found.items()}
    return stats


def _numbers(column: pa.ChunkedArray) -> list[pa.Array]:
    parts = column.chunks
    while pa.types.is_nested(parts[0].type):
        parts = [part.flatten() for part in parts]
    return parts
