"""How unlike the others each episode is, in its motion and in its pictures.

An episode is sampled at evenly spaced moments, so that its speed does not count. Its score is its distance
from its nearest neighbours over the usual such distance, so each of several tasks is judged by its own kind.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

MOMENTS = 5  # at which the pictures are compared
_STEPS, _DIMENSIONS, _CELLS = 16, 64, 8
_REFERENCES, _NEIGHBOURS, _BLOCK = 1000, 20, 1000
_NOISE = 0.1  # of the spread of the dimensions that move most; a parked joint is not scaled up beyond it


class Likeness(NamedTuple):
    """What is compared of one episode."""

    motion: Sequence[np.ndarray]  # (steps, dimensions) of the state and of the action
    pictures: Mapping[str, np.ndarray]  # (moments, cells, cells, 3) of each camera


class Scores(NamedTuple):
    """Each has a value for each episode, where 1 is usual, or is None if there is nothing to compare."""

    overall: np.ndarray | None
    motion: np.ndarray | None
    pictures: np.ndarray | None


def spread(count: int, wanted: int) -> np.ndarray:
    """Returns `wanted` evenly spaced positions, from the first to the last."""
    return np.linspace(0, count - 1, wanted).round().astype(int)


def likeness(tables: Sequence[np.ndarray], frames: Mapping[str, np.ndarray]) -> Likeness:
    """`frames` has each camera's pictures at the `MOMENTS`."""
    motion = [
        rows[spread(len(rows), _STEPS)][:, spread(rows.shape[1], min(rows.shape[1], _DIMENSIONS))]
        for rows in tables
    ]
    return Likeness(motion, {camera: _cells(pictures) for camera, pictures in frames.items()})


def _cells(pictures: np.ndarray) -> np.ndarray:
    """Returns the mean colour of each cell of a grid, from 16 pixels in each."""
    rows, columns = (spread(side, 4 * _CELLS) for side in pictures.shape[1:3])
    sampled = pictures[:, rows][:, :, columns].reshape(-1, _CELLS, 4, _CELLS, 4, 3)
    return (sampled.sum(axis=2, dtype=np.uint16).sum(axis=3) // 16).astype(np.uint8)


def outlier_scores(episodes: Sequence[Likeness]) -> Scores:
    motion = pictures = None
    if episodes[0].motion:
        vectors = zip(*(each.motion for each in episodes), strict=True)
        motion = _isolation(np.concatenate([_standardized(np.stack(each)) for each in vectors], axis=2))
    by_camera = []
    for camera in sorted({name for each in episodes for name in each.pictures}):
        owners = [number for number, each in enumerate(episodes) if camera in each.pictures]
        own = _isolation(np.stack([episodes[number].pictures[camera] for number in owners]))
        if own is not None:
            by_camera.append(np.ones(len(episodes)))
            by_camera[-1][owners] = own
    if by_camera:
        pictures = _together(by_camera)
    parts = [each for each in (motion, pictures) if each is not None]
    return Scores(_together(parts) if parts else None, motion, pictures)


def _together(scores: Sequence[np.ndarray]) -> np.ndarray:
    """The root mean square lets one high score show."""
    return np.sqrt(np.square(scores).mean(axis=0))


def _standardized(motion: np.ndarray) -> np.ndarray:
    wide = motion.astype(np.float64)
    deviations = wide.std(axis=(0, 1))
    moving = deviations[deviations > 0]
    # The upper quartile, since a gripper in millimetres would make every joint in radians look parked.
    floor = _NOISE * np.quantile(moving, 0.75, method="lower") if len(moving) else 1
    return ((wide - wide.mean(axis=(0, 1))) / np.maximum(deviations, floor)).astype(np.float32)


def _isolation(points: np.ndarray) -> np.ndarray | None:
    """Returns each point's mean distance from its nearest neighbours, over the median of that."""
    numbers: dict[bytes, int] = {}  # copies count once, since they would vouch for one another
    kinds = [numbers.setdefault(point.tobytes(), len(numbers)) for point in points]
    if len(numbers) < 3:
        return None
    points = points.reshape(len(points), -1)[np.unique(kinds, return_index=True)[1]]
    chosen = spread(len(points), min(len(points), _REFERENCES))
    references = points[chosen].astype(np.float64)
    # With a third of a small dataset as neighbours, a few odd episodes cannot vouch for one another.
    neighbours = int(np.clip(len(chosen) // 3, 1, _NEIGHBOURS))
    means = []
    for start in range(0, len(points), _BLOCK):
        block = points[start : start + _BLOCK].astype(np.float64)
        squares = np.square(block).sum(axis=1)[:, None] + np.square(references).sum(axis=1)
        squares -= 2 * block @ references.T
        squares[np.arange(start, start + len(block))[:, None] == chosen] = np.inf
        nearest = np.partition(squares, neighbours - 1, axis=1)[:, :neighbours]
        means.append(np.sqrt(np.maximum(nearest, 0)).mean(axis=1))
    distances = np.concatenate(means)
    return distances[kinds] / usual if (usual := np.median(distances)) else None
