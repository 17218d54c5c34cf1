"""Carry a camera's intrinsics through the turn, flip, crop and scaling of its frames.

Poses stay in the frame of the camera as it recorded, so the result is a general 3x3 matrix. As in OpenCV, the
centre of the top left pixel is (0, 0).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from egopipe.config.extrinsics import Matrix
from egopipe.images import crop_box, rotated_size

# Each of these maps a place in a frame to its new one, in fractions of the width and the height.
_QUARTER_TURN = np.array([[0, -1, 1], [1, 0, 0], [0, 0, 1]])
_FLIPS = {
    "horizontal": np.array([[-1, 0, 1], [0, 1, 0], [0, 0, 1]]),
    "vertical": np.array([[1, 0, 0], [0, -1, 1], [0, 0, 1]]),
}


@dataclass(frozen=True)
class Intrinsics:
    """A camera's pinhole matrix for its recorded frames, and how those frames are then turned and flipped."""

    matrix: Matrix
    size: tuple[int, int] | None = None  # the height and width that it is for, if not the recorded ones
    degrees: int = 0
    flip: str | None = None

    def as_stored(
        self, whole: tuple[int, int], edges: Sequence[float] | None, stored: tuple[int, int]
    ) -> np.ndarray:
        """Return the matrix for the stored frames, given their height and width and those of upright ones."""
        recorded = self.size or rotated_size(*whole, self.degrees)
        matrix = np.linalg.inv(_to_pixels(*recorded)) @ np.array(self.matrix)
        matrix = np.linalg.matrix_power(_QUARTER_TURN, self.degrees // 90) @ matrix
        if self.flip:
            matrix = _FLIPS[self.flip] @ matrix
        if edges:
            height, width = whole
            left, top, right, bottom = np.divide(crop_box(edges, height, width), (width, height) * 2)
            matrix = np.linalg.inv([[right - left, 0, left], [0, bottom - top, top], [0, 0, 1]]) @ matrix
        return _to_pixels(*stored) @ matrix


def _to_pixels(height: int, width: int) -> np.ndarray:
    return np.array([[width, 0, -0.5], [0, height, -0.5], [0, 0, 1]])
