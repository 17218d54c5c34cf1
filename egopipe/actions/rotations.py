"""Rotations as unit quaternions (w, x, y, z).

Components lie along the first axis, so that each is one contiguous array and unpacks by name.
"""

import numpy as np

_TINY = 1e-12


def unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.maximum(np.linalg.norm(vector, axis=0), _TINY)


def inverse(q: np.ndarray) -> np.ndarray:
    return np.concatenate([q[:1], -q[1:]])


def compose(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    (a, b, c, d), (w, x, y, z) = outer, inner
    return np.stack(
        [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    )


def rotate(q: np.ndarray, vector: np.ndarray) -> np.ndarray:
    twist = 2 * np.cross(q[1:], vector, axis=0)
    return vector + q[0] * twist + np.cross(q[1:], twist, axis=0)


def slerp(start: np.ndarray, end: np.ndarray, share: np.ndarray) -> np.ndarray:
    """The rotation `share` of the way from `start` to `end`, along the shorter arc."""
    cosine = (start * end).sum(axis=0)
    angle = np.maximum(np.arccos(np.minimum(np.abs(cosine), 1)), _TINY)
    end_weight = np.copysign(np.sin(share * angle), cosine)
    return unit(np.sin((1 - share) * angle) / angle * start + end_weight / angle * end)


def from_vector(vector: np.ndarray) -> np.ndarray:
    """Make a quaternion from an axis that is as long as its angle in radians."""
    angle = np.linalg.norm(vector, axis=0, keepdims=True)
    return np.concatenate([np.cos(angle / 2), vector * np.sinc(angle / (2 * np.pi)) / 2])


def to_vector(q: np.ndarray) -> np.ndarray:
    """The angle runs up to a whole turn, so that quaternions which are near give vectors which are near."""
    return unit(q[1:]) * 2 * np.arctan2(np.linalg.norm(q[1:], axis=0), q[0])


def to_euler(q: np.ndarray) -> np.ndarray:
    """Yaw, pitch and roll (intrinsic Z-Y-X), in radians."""
    # Half angles keep the rotation right at a pitch of 90 degrees, where the matrix entries are all noise.
    w, x, y, z = q
    half_difference = np.arctan2(z - x, w + y)
    half_sum = np.arctan2(z + x, w - y)
    pitch = 2 * np.arctan2(np.hypot(z - x, w + y), np.hypot(z + x, w - y)) - np.pi / 2
    return np.stack([_wrapped(half_sum + half_difference), pitch, _wrapped(half_sum - half_difference)])


def from_euler(angles: np.ndarray) -> np.ndarray:
    (cos_yaw, cos_pitch, cos_roll), (sin_yaw, sin_pitch, sin_roll) = np.cos(angles / 2), np.sin(angles / 2)
    zero = np.zeros_like(cos_yaw)
    yaw = np.stack([cos_yaw, zero, zero, sin_yaw])
    pitch = np.stack([cos_pitch, zero, sin_pitch, zero])
    roll = np.stack([cos_roll, sin_roll, zero, zero])
    return compose(yaw, compose(pitch, roll))


def to_6d(q: np.ndarray) -> np.ndarray:
    """The first column of the rotation matrix, then the second."""
    w, x, y, z = q
    first = [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
    second = [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)]
    return np.stack(first + second)


def from_6d(columns: np.ndarray) -> np.ndarray:
    """Make a quaternion from two columns, straightened by Gram-Schmidt since a model's are inexact."""
    first = unit(columns[:3])
    second = unit(columns[3:] - (first * columns[3:]).sum(axis=0) * first)
    (xx, yx, zx), (xy, yy, zy), (xz, yz, zz) = first, second, np.cross(first, second, axis=0)
    # Each row is the quaternion times one of its components. The longest row has the least rounding error.
    rows = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    longest = np.linalg.norm(rows, axis=1, keepdims=True).argmax(axis=0, keepdims=True)
    return unit(np.take_along_axis(rows, longest, axis=0)[0])


def _wrapped(angle: np.ndarray) -> np.ndarray:
    return angle - 2 * np.pi * np.round(angle / (2 * np.pi))
