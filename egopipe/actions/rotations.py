"""Rotations as unit quaternions (w, x, y, z).

Components lie along the first axis, so that each is one contiguous array and unpacks by name.
"""

import numpy as np

_TINY = 1e-12


def unit(vector: np.ndarray) -> np.ndarray:
    """Scale vectors to length 1. A zero vector stays zero."""
    return vector / np.maximum(np.linalg.norm(vector, axis=0), _TINY)


def inverse(q: np.ndarray) -> np.ndarray:
    """Invert unit quaternions, which is to conjugate them."""
    return np.concatenate([q[:1], -q[1:]])


def compose(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Return the Hamilton product: the rotation `inner` followed by `outer`."""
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
    """Rotate 3D vectors by `q`."""
    twist = 2 * np.cross(q[1:], vector, axis=0)
    return vector + q[0] * twist + np.cross(q[1:], twist, axis=0)


def slerp(start: np.ndarray, end: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Interpolate `fraction` of the way from `start` to `end`, along the shorter arc."""
    cosine = (start * end).sum(axis=0)
    angle = np.maximum(np.arccos(np.minimum(np.abs(cosine), 1)), _TINY)
    # Taking the cosine's sign negates `end` where that is the shorter way.
    end_weight = np.copysign(np.sin(fraction * angle), cosine)
    return unit(np.sin((1 - fraction) * angle) / angle * start + end_weight / angle * end)


def from_vector(vector: np.ndarray) -> np.ndarray:
    """Convert rotation vectors (the axis times the angle in radians) to quaternions."""
    angle = np.linalg.norm(vector, axis=0, keepdims=True)
    return np.concatenate([np.cos(angle / 2), vector * np.sinc(angle / (2 * np.pi)) / 2])


def to_vector(q: np.ndarray) -> np.ndarray:
    """Convert quaternions to rotation vectors.

    The angle runs up to a whole turn, so that nearby quaternions give nearby vectors.
    """
    return unit(q[1:]) * 2 * np.arctan2(np.linalg.norm(q[1:], axis=0), q[0])


def to_euler(q: np.ndarray) -> np.ndarray:
    """Convert quaternions to yaw, pitch and roll (intrinsic Z-Y-X), in radians."""
    # Half angles keep the rotation right at a pitch of 90 degrees, where the matrix entries are all noise.
    w, x, y, z = q
    half_difference = np.arctan2(z - x, w + y)
    half_sum = np.arctan2(z + x, w - y)
    pitch = 2 * np.arctan2(np.hypot(z - x, w + y), np.hypot(z + x, w - y)) - np.pi / 2
    return np.stack([_wrapped(half_sum + half_difference), pitch, _wrapped(half_sum - half_difference)])


def from_euler(angles: np.ndarray) -> np.ndarray:
    """Convert yaw, pitch and roll (intrinsic Z-Y-X, in radians) to quaternions."""
    (cos_yaw, cos_pitch, cos_roll), (sin_yaw, sin_pitch, sin_roll) = np.cos(angles / 2), np.sin(angles / 2)
    zero = np.zeros_like(cos_yaw)
    yaw = np.stack([cos_yaw, zero, zero, sin_yaw])
    pitch = np.stack([cos_pitch, zero, sin_pitch, zero])
    roll = np.stack([cos_roll, sin_roll, zero, zero])
    return compose(yaw, compose(pitch, roll))


def to_6d(q: np.ndarray) -> np.ndarray:
    """Convert quaternions to the 6D representation: the rotation matrix's first two columns."""
    w, x, y, z = q
    first = [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
    second = [2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)]
    return np.stack(first + second)


def from_6d(columns: np.ndarray) -> np.ndarray:
    """Convert the 6D representation to quaternions.

    Gram-Schmidt comes first, since a model's columns are not exactly orthonormal.
    """
    first = unit(columns[:3])
    second = unit(columns[3:] - (first * columns[3:]).sum(axis=0) * first)
    (xx, yx, zx), (xy, yy, zy), (xz, yz, zz) = first, second, np.cross(first, second, axis=0)
    # Each row is the quaternion times one of its components. The longest row has the least rounding error.
    entries = [
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    ]
    rows = np.stack([np.stack(row) for row in entries])
    longest, chosen = np.linalg.norm(rows, axis=1).argmax(axis=0), rows[0]
    for number in 1, 2, 3:  # `take_along_axis` would fix the batch size of an ONNX graph
        chosen = np.where(longest == number, rows[number], chosen)
    return unit(chosen)


def _wrapped(angle: np.ndarray) -> np.ndarray:
    """Wrap angles to [-pi, pi]."""
    return angle - 2 * np.pi * np.round(angle / (2 * np.pi))
