"""Camera extrinsics: the camera's pose in the frame of each arm's base, as EgoVerse records it."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, TypeAlias

from egopipe.base.errors import suggest

Matrix: TypeAlias = tuple[tuple[float, ...], ...]  # the first three rows of a 4x4 transform
Extrinsics: TypeAlias = dict[str, Matrix]

SIDES = ("left", "right")
_ROUNDING = 2e-3  # a matrix may have been written with three decimals
_STEEPEST = 0.17  # the sine of 10 degrees. Nearer to the vertical, a small error would turn the picture far.

# The calibration that EgoVerse's code applies to Eva episodes which record none, by its name there.
CALIBRATIONS: dict[str, Extrinsics] = {
    "x5Dec13_2": {
        "left": (
            (0.01329544, -0.71757193, 0.69635749, -0.04409191),
            (-0.99959782, -0.02698416, -0.00872107, -0.23221381),
            (0.02504862, -0.69596148, -0.7176421, 0.57323278),
        ),
        "right": (
            (-0.04733948, -0.76631195, 0.64072222, -0.01998031),
            (-0.9983006, 0.05811952, -0.00424732, 0.32539554),
            (-0.0339837, -0.63983444, -0.76776103, 0.64809634),
        ),
    }
}


def matrices_of(setting: Extrinsics | str | None) -> Extrinsics:
    """Return the matrix of each arm, looking up a calibration that is given by name."""
    return CALIBRATIONS[setting] if isinstance(setting, str) else setting or {}


def checked_extrinsics(given: Any) -> Extrinsics | str | None:
    """Validate the setting, and return a calibration's name or a 3x4 matrix for each arm."""
    if given is None or (isinstance(given, str) and given in CALIBRATIONS):
        return given
    if isinstance(given, str):
        raise ValueError(f"there is no calibration {given!r}. {suggest(given, CALIBRATIONS)}")
    if not isinstance(given, dict) or not given or not given.keys() <= set(SIDES):
        raise ValueError("it should name a calibration, or give a 4x4 matrix for `left`, `right` or both")
    return {side: _checked_matrix(given[side], side) for side in SIDES if side in given}


def _looking(given: dict[str, Any], side: str) -> list[list[float]]:
    """Return the matrix of a camera that is `at` one point and `looks_at` another."""
    try:
        points = {key: tuple(map(float, each)) for key, each in {"up": (0, 0, 1), **given}.items()}
    except (TypeError, ValueError, OverflowError):
        points = {}
    if points.keys() != {"at", "looks_at", "up"} or any(len(each) != 3 for each in points.values()):
        raise ValueError(f"{side} should be a matrix, or as in {{at: [0, 0.2, 0.5], looks_at: [0.3, 0, 0]}}")
    forward = _unit([end - start for start, end in zip(points["at"], points["looks_at"], strict=True)])
    right = _cross(forward, _unit(points["up"]))
    if not math.hypot(*right) > _STEEPEST:
        raise ValueError(
            f"{side} looks nearly straight down, or at its own place. Give the direction of the picture's "
            "top as well, such as `up: [1, 0, 0]`"
        )
    columns = _unit(right), _cross(forward, _unit(right)), forward, points["at"]
    return [[round(each, 6) + 0 for each in row] for row in zip(*columns, strict=True)]


def _unit(vector: Sequence[float]) -> list[float]:
    return [each / (math.hypot(*vector) or 1) for each in vector]


def _cross(a: Sequence[float], b: Sequence[float]) -> list[float]:
    return [a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)]


def _checked_matrix(given: Any, side: str) -> Matrix:
    if isinstance(given, dict):
        given = _looking(given, side)
    try:
        rows = tuple(tuple(map(float, row)) for row in given)
    except (TypeError, ValueError, OverflowError):
        rows = ()
    is_matrix = len(rows) >= 3 and all(len(row) == 4 and all(map(math.isfinite, row)) for row in rows)
    if not is_matrix or rows[3:] not in ((), ((0, 0, 0, 1),)):
        raise ValueError(f"{side} should be three rows of four numbers, and perhaps the row [0, 0, 0, 1]")
    (a, b, c, _), (d, e, f, _), (g, h, i, _) = rows[:3]
    is_orthonormal = all(
        abs(sum(rows[m][k] * rows[n][k] for k in range(3)) - (m == n)) <= _ROUNDING
        for m, n in product(range(3), repeat=2)
    )
    determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)  # negative for a mirror
    if not is_orthonormal or determinant < 0:
        raise ValueError(f"the first three columns of {side} are not a rotation: they scale, shear or mirror")
    return rows[:3]
