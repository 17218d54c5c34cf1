"""Redraw a fixed camera's frame as that camera would show it on another day.

Between sessions a camera is nudged and the daylight changes. Neither moves anything in the scene.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

_TURNS = (0, -1, 1, -2, 2, -3, 3)  # degrees; one moves no pixel of a small frame by much more than 1
_OTHER_THING = 30  # of 255; a larger difference says no more of where the camera points
_DOUBT = 0.01  # levels for each pixel or degree, so that a blank scene stays where it is
_WHITE = 250
_REWEIGHTINGS = 8


def aligned(reference: np.ndarray, frame: np.ndarray, most_shift: float) -> np.ndarray:
    """Return `reference` turned, shifted and lit to match `frame`, which fills in the edges that it lacks.

    Both are uint8 RGB of one size. `most_shift` is a fraction of their longest side.
    """
    height, width = frame.shape[:2]
    reach = min(round(most_shift * max(height, width)), min(height, width) // 4)
    everywhere = np.ones((height, width), bool)
    with_mask = Image.fromarray(_lit_like(reference, frame, everywhere)).convert("RGBA")
    grey = frame.mean(axis=2, dtype=np.float32)
    shifts = np.hypot(*np.mgrid[-reach : reach + 1, -reach : reach + 1])
    candidates = []
    for degrees in _TURNS:
        turned = np.asarray(with_mask.rotate(degrees, Image.Resampling.BILINEAR))
        padded = np.pad(turned, ((reach, reach), (reach, reach), (0, 0)))
        theirs = np.where(padded[..., 3] == 255, padded[..., :3].mean(axis=2, dtype=np.float32), np.nan)
        gaps = np.abs(sliding_window_view(theirs, grey.shape)[..., ::3, ::3] - grey[::3, ::3])
        costs = np.nanmean(np.minimum(gaps, _OTHER_THING), axis=(2, 3)) + _DOUBT * (shifts + abs(degrees))
        top, left = np.unravel_index(costs.argmin(), costs.shape)
        candidates.append((costs[top, left], padded[top : top + height, left : left + width]))
    _, best = min(candidates, key=lambda each: each[0])
    # The outermost pixels lack the neighbours with which a fraction of a pixel's shift would mix them.
    covered = sliding_window_view(np.pad(best[..., 3] == 255, 1), (3, 3)).min(axis=(2, 3))
    return np.where(covered[..., None], _lit_like(best[..., :3], frame, covered), frame)


def _lit_like(image: np.ndarray, frame: np.ndarray, covered: np.ndarray) -> np.ndarray:
    """Scale each colour by a gain that changes evenly across the image, and that fits most pixels."""
    rows, columns = np.indices(covered.shape) / max(covered.shape)
    places = np.dstack([np.ones(covered.shape), rows, columns])
    known = places[::4, ::4][covered[::4, ::4]]
    ratios = ((frame[::4, ::4] + 1.0) / (image[::4, ::4] + 1.0))[covered[::4, ::4]]
    weights = np.ones((len(known), 1))
    for _ in range(_REWEIGHTINGS):  # towards the least absolute error, which objects do not sway
        plane = np.linalg.lstsq(known * weights, ratios * weights)[0]
        weights = (np.abs(known @ plane - ratios).mean(axis=1, keepdims=True) + 0.01) ** -0.5
    lit = (image * (places @ plane)).clip(0, 255).round().astype(np.uint8)
    return np.where(image >= _WHITE, np.maximum(lit, frame), lit)  # white may have been any brighter
