"""Score how unlike the others each episode is, in its motion and in its images.

An episode is sampled at evenly spaced times, so that its speed does not count. Its score is its distance from
its nearest neighbours, divided by the median of that distance. In a dataset of several tasks, an episode is
therefore compared with its own task.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

MOMENTS = 5  # the number of times at which images are compared
_STEPS, _DIMENSIONS, _CELLS = 16, 64, 8
_REFERENCES, _NEIGHBOURS, _BLOCK = 1000, 20, 1000
_NOISE = 0.1  # the least std, as a fraction of that of the dimensions that move most


class EpisodeFeatures(NamedTuple):
    """The features of one episode that are compared."""

    motion: Sequence[np.ndarray]  # (steps, dimensions) of the state and of the action
    images: Mapping[str, np.ndarray]  # (moments, cells, cells, 3) of each camera


class Scores(NamedTuple):
    """Outlier scores with a value for each episode, where 1 is typical.

    None if there is nothing to compare.
    """

    overall: np.ndarray | None
    motion: np.ndarray | None
    images: np.ndarray | None


def spread(count: int, wanted: int) -> np.ndarray:
    """Return `wanted` evenly spaced indices below `count`, from the first to the last."""
    return np.linspace(0, count - 1, wanted).round().astype(int)


def episode_features(tables: Sequence[np.ndarray], frames: Mapping[str, np.ndarray]) -> EpisodeFeatures:
    """Return an episode's features. `frames` holds each camera's images at `MOMENTS` evenly spaced times."""
    motion = [
        rows[spread(len(rows), _STEPS)][:, spread(rows.shape[1], min(rows.shape[1], _DIMENSIONS))]
        for rows in tables
    ]
    return EpisodeFeatures(motion, {camera: _cells(images) for camera, images in frames.items()})


def _cells(images: np.ndarray) -> np.ndarray:
    """Return the mean colour of each cell of a grid, from 16 sampled pixels in each."""
    rows, columns = (spread(side, 4 * _CELLS) for side in images.shape[1:3])
    sampled = images[:, rows][:, :, columns].reshape(-1, _CELLS, 4, _CELLS, 4, 3)
    return (sampled.sum(axis=2, dtype=np.uint16).sum(axis=3) // 16).astype(np.uint8)


def outlier_scores(episodes: Sequence[EpisodeFeatures]) -> Scores:
    """Score each episode by its motion, by its images, and by both."""
    motion = images = None
    if episodes[0].motion:
        vectors = zip(*(each.motion for each in episodes), strict=True)
        motion = _neighbour_distances(
            np.concatenate([_standardized(np.stack(each)) for each in vectors], axis=2)
        )
    by_camera = []
    for camera in sorted({name for each in episodes for name in each.images}):
        owners = [number for number, each in enumerate(episodes) if camera in each.images]
        own = _neighbour_distances(np.stack([episodes[number].images[camera] for number in owners]))
        if own is not None:
            by_camera.append(np.ones(len(episodes)))
            by_camera[-1][owners] = own
    if by_camera:
        images = _combined(by_camera)
    parts = [each for each in (motion, images) if each is not None]
    return Scores(_combined(parts) if parts else None, motion, images)


def _combined(scores: Sequence[np.ndarray]) -> np.ndarray:
    """Combine scores by their root mean square, so that one high score still shows."""
    return np.sqrt(np.square(scores).mean(axis=0))


def _standardized(motion: np.ndarray) -> np.ndarray:
    """Standardize each dimension, with a floor on the std so that a parked joint's noise is not amplified."""
    wide = motion.astype(np.float64)
    deviations = wide.std(axis=(0, 1))
    moving = deviations[deviations > 0]
    # Use the upper quartile, since one gripper in millimetres would make joints in radians look parked.
    floor = _NOISE * np.quantile(moving, 0.75, method="lower") if len(moving) else 1
    return ((wide - wide.mean(axis=(0, 1))) / np.maximum(deviations, floor)).astype(np.float32)


def _neighbour_distances(points: np.ndarray) -> np.ndarray | None:
    """Return each point's mean distance from its nearest neighbours, divided by the median of that."""
    numbers: dict[bytes, int] = {}  # count copies once, or each would make the other look typical
    kinds = [numbers.setdefault(point.tobytes(), len(numbers)) for point in points]
    if len(numbers) < 3:
        return None
    points = points.reshape(len(points), -1)[np.unique(kinds, return_index=True)[1]]
    chosen = spread(len(points), min(len(points), _REFERENCES))
    references = points[chosen].astype(np.float64)
    # With a third of a small dataset as neighbours, a few similar outliers cannot hide one another.
    neighbours = int(np.clip(len(chosen) // 3, 1, _NEIGHBOURS))
    means = []
    for start in range(0, len(points), _BLOCK):
        block = points[start : start + _BLOCK].astype(np.float64)
        # Squared distances, as |a|^2 + |b|^2 - 2 a.b. A point is not its own neighbour.
        squares = np.square(block).sum(axis=1)[:, None] + np.square(references).sum(axis=1)
        squares -= 2 * block @ references.T
        squares[np.arange(start, start + len(block))[:, None] == chosen] = np.inf
        nearest = np.partition(squares, neighbours - 1, axis=1)[:, :neighbours]
        means.append(np.sqrt(np.maximum(nearest, 0)).mean(axis=1))
    distances = np.concatenate(means)
    return distances[kinds] / usual if (usual := np.median(distances)) else None
