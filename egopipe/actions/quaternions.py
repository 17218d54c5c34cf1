"""Find the quaternions among named dimensions, and remove the flips between q and -q."""

import re
from collections.abc import Sequence

import numpy as np

_COMPONENT = re.compile(r"(?i)((?:.*[^a-z])?(?:orientation|rotation|quaternion|quat|q)[._/]?)([wxyz])")
_UNIT_LENGTH = 0.01
_OPPOSITE = -0.5  # a cosine. Without a flip it would take a turn of 240 degrees from one row to the next.


def quaternions_in(rows: np.ndarray, names: Sequence[str] | None) -> list[int]:
    """Return the first dimension of each four that are a quaternion by their names, and have length 1."""
    parts = [_COMPONENT.fullmatch(name) for name in names or ()]
    starts = []
    for start in range(len(parts) - 3):
        four = [each for each in parts[start : start + 4] if each]
        axes = "".join(each[2].lower() for each in four)
        if axes in ("xyzw", "wxyz") and len({each[1] for each in four}) == 1:
            lengths = np.linalg.norm(rows[:, start : start + 4], axis=1)
            if (np.abs(lengths - 1) < _UNIT_LENGTH).all():
                starts.append(start)
    return starts


def mean_rotation(rows: np.ndarray) -> np.ndarray:
    """Return the mean of quaternions, whatever their signs. Its largest component is positive."""
    mean = np.linalg.eigh(rows.T.astype(np.float64) @ rows)[1][:, -1]
    return mean * np.sign(mean[np.abs(mean).argmax()])


def without_flips(rows: np.ndarray, names: Sequence[str] | None) -> np.ndarray:
    """Return an episode's rows with each quaternion's sign made continuous. The rotations stay the same.

    One that flipped takes the sign of its mean rotation, so that episodes of one task agree.
    """
    for start in quaternions_in(rows, names):
        four = rows[:, start : start + 4]
        flips = (four[1:] * four[:-1]).sum(axis=1) < _OPPOSITE
        if flips.any():
            signs = np.cumprod(np.where([False, *flips], -1, 1))
            if signs @ four @ mean_rotation(four) < 0:
                signs = -signs
            rows = rows.copy()
            rows[:, start : start + 4] *= signs[:, None]
    return rows
