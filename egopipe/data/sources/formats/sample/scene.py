"""Draws the table, the pen and the arms as each camera sees them."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from egopipe.data.sources.formats.sample.motion import ARM_BASES, GRIP_FROM_MIDDLE, PEN_LENGTH, ScriptedMotion

CAMERAS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
HEIGHT, WIDTH = 96, 128

_OVERSAMPLING = 2
_Colour = tuple[int, int, int]
_TABLE, _SEAM = (226, 212, 184), (208, 192, 160)
_BARREL, _NIB, _CAP, _CLIP = (20, 60, 205), (35, 35, 40), (225, 30, 30), (250, 250, 250)
_ARM, _JOINT, _FINGER = (140, 144, 152), (96, 100, 108), (40, 42, 48)

# Points are complex numbers, x + iy, so that turning one is a product.


class _View:
    """A camera that looks straight down at `centre`, with `up` at the top and `span` metres across."""

    def __init__(self, centre: complex, up: complex, span: float) -> None:
        self._image = Image.new("RGB", (WIDTH * _OVERSAMPLING, HEIGHT * _OVERSAMPLING), _TABLE)
        self._draw = ImageDraw.Draw(self._image)
        self._centre = centre
        self._to_pixels = 1j / up * self._image.width / span

    def bar(self, start: complex, end: complex, width: float, colour: _Colour) -> None:
        side = (end - start) / abs(end - start) * 0.5j * width
        self.polygon([start + side, end + side, end - side, start - side], colour)

    def polygon(self, corners: Sequence[complex], colour: _Colour) -> None:
        self._draw.polygon([self._pixel(corner) for corner in corners], fill=colour)

    def disc(self, centre: complex, radius: float, colour: _Colour) -> None:
        self._draw.circle(self._pixel(centre), radius * abs(self._to_pixels), fill=colour)

    def pixels(self) -> np.ndarray:
        return np.asarray(self._image.reduce(_OVERSAMPLING))

    def _pixel(self, point: complex) -> tuple[float, float]:
        seen = (point - self._centre) * self._to_pixels
        return self._image.width / 2 + seen.real, self._image.height / 2 - seen.imag


def draw(demonstration: ScriptedMotion, frame: int, camera: str) -> np.ndarray:
    hands = demonstration.hands[frame].tolist()
    if camera == "cam_high":
        view = _View(0, 1j, 1.0)
    else:
        x, y, height, heading, _ = hands[CAMERAS.index(camera) - 1]
        ahead = complex(np.exp(1j * heading))
        view = _View(complex(x, y) + (0.04 + 0.4 * height) * ahead, ahead, 0.36 + 1.7 * height)
    for seam in (-0.5, -0.3, -0.1, 0.1, 0.3, 0.5):
        view.bar(complex(-1, seam), complex(1, seam), 0.006, _SEAM)
    _draw_pen(view, demonstration, frame)
    for base, hand in zip(ARM_BASES.tolist(), hands, strict=True):
        _draw_arm(view, complex(*base), hand)
    return view.pixels()


def _draw_pen(view: _View, demonstration: ScriptedMotion, frame: int) -> None:
    along = complex(np.exp(1j * demonstration.pen_angle))
    barrel = cap = complex(*demonstration.pen_middle)
    hands = demonstration.hands
    if frame > hands[:, 0, 2].argmin():  # from their lowest point on, the hands carry the two parts
        barrel = complex(*hands[frame, 0, :2]) + GRIP_FROM_MIDDLE * along
        cap = complex(*hands[frame, 1, :2]) - GRIP_FROM_MIDDLE * along
    half = PEN_LENGTH / 2 * along
    neck = barrel + 0.25 * half
    view.polygon([neck + 0.024j * along, neck + 0.45 * half, neck - 0.024j * along], _NIB)
    view.bar(barrel - half, neck, 0.06, _BARREL)
    view.bar(cap + 0.2 * half, cap + half, 0.072, _CAP)
    view.bar(cap + 0.45 * half, cap + half, 0.012, _CLIP)


def _draw_arm(view: _View, base: complex, hand: Sequence[float]) -> None:
    x, y, _, heading, opening = hand
    tip, ahead = complex(x, y), complex(np.exp(1j * heading))
    wrist = tip - 0.075 * ahead
    view.disc(base, 0.055, _JOINT)
    view.bar(base, wrist, 0.036, _ARM)
    view.disc((base + wrist) / 2, 0.025, _JOINT)
    spread = (0.028 + 0.04 * opening) * 1j * ahead
    view.bar(wrist + spread, wrist - spread, 0.02, _FINGER)
    for finger in (spread, -spread):
        view.bar(wrist + finger, tip + finger + 0.01 * ahead, 0.014, _FINGER)
