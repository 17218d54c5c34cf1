"""Camera intrinsics: the pinhole matrix that takes a point in the camera's frame to a pixel."""

import math
from typing import Any

from egopipe.config.extrinsics import Matrix

_FORMS = "[fx, fy, cx, cy] in pixels, or the matrix [[fx, 0, cx], [0, fy, cy], [0, 0, 1]]"


def checked_intrinsics(given: Any) -> dict[str, Matrix] | None:
    """Validate the setting, and return a 3x3 matrix for each camera."""
    if not given:
        return None
    if not isinstance(given, dict):
        raise ValueError("it should name each camera, as in {top: [600, 600, 320, 240]}")
    return {str(camera): pinhole_matrix(own) for camera, own in given.items()}


def pinhole_matrix(given: Any) -> Matrix:
    """Return the 3x3 matrix, given four numbers, the matrix, ROS's nine numbers, or EgoVerse's 3x4 form."""
    try:
        numbers = [float(n) for row in given for n in (row if isinstance(row, list | tuple) else [row])]
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) == 4:
        fx, fy, cx, cy = numbers
        numbers = [fx, 0.0, cx, 0.0, fy, cy, 0.0, 0.0, 1.0]
    elif len(numbers) == 12 and not any(numbers[3::4]):
        del numbers[3::4]
    is_matrix = len(numbers) == 9 and all(map(math.isfinite, numbers)) and numbers[6:] == [0, 0, 1]
    if isinstance(given, str) or not is_matrix or min(numbers[0], numbers[4]) <= 0:
        raise ValueError(f"a camera's intrinsics should be {_FORMS}, with fx and fy above 0")
    return tuple(numbers[:3]), tuple(numbers[3:6]), tuple(numbers[6:])
