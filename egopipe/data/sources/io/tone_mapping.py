"""HDR and wide-gamut colours as an ordinary screen shows them.

FFmpeg's scaler can do this too, but takes seconds to prepare for each file.
"""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

# Transfer functions and primaries go by their numbers in ITU-T H.273.
_PQ, _HLG = 16, 18
_TO_BT709 = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
_BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
_WHITE_NITS = 203  # paper white, by ITU-R BT.2408
_SCREEN_GAMMA = 2.4
_KNEE = 0.5  # the share of white up to which light is shown unchanged
_GRID_POINTS = 65


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def to_standard_colors(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Converts uint8 (H, W, 3) with the given transfer function and primaries to uint8 BT.709."""
    return np.asarray(Image.fromarray(rgb).filter(_lookup_table(transfer, primaries)))


@cache
def _lookup_table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, _GRID_POINTS, dtype=np.float32)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    light = _light(np.stack([red, green, blue], axis=-1), transfer)
    if primaries in _TO_BT709:
        light = np.maximum(light @ np.transpose(_TO_BT709[primaries]), 0)
    if transfer in (_PQ, _HLG):
        light = _compress_highlights(light)
    signal = np.minimum(light, 1) ** (1 / _SCREEN_GAMMA)
    return ImageFilter.Color3DLUT(_GRID_POINTS, signal.astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Returns light from the screen, with white at 1. The curves are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 299 / 16 * power)
        return 10_000 * ratio ** (8192 / 1305) / _WHITE_NITS
    if transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, upper)
        luminance = scene @ _BT2020_LUMINANCE
        return 1000 * scene * luminance[..., None] ** 0.2 / _WHITE_NITS
    return signal**_SCREEN_GAMMA


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """Bends all light above the knee into the room below white. One gain for all channels keeps the hue."""
    brightest = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    excess, room = brightest - _KNEE, 1 - _KNEE
    return light * (_KNEE + room * excess / (excess + room)) / brightest
