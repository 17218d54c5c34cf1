"""Moments that merge without losing precision (Chan, Golub and LeVeque's update, in float64)."""

from dataclasses import dataclass
from functools import reduce

import numpy as np


@dataclass(frozen=True)
class Moments:
    count: int
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean
    min: np.ndarray
    max: np.ndarray

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / self.count)

    def merged(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap = other.mean - self.mean
        return Moments(
            count,
            self.mean + gap * (other.count / count),
            self.squares + other.squares + gap**2 * (self.count * other.count / count),
            np.minimum(self.min, other.min),
            np.maximum(self.max, other.max),
        )

    def pooled(self, columns: np.ndarray) -> "Moments":
        """Merge along the first axis of `columns`, an array of positions."""
        parts = (
            Moments(self.count, self.mean[at], self.squares[at], self.min[at], self.max[at]) for at in columns
        )
        return reduce(Moments.merged, parts)
