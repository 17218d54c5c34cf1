"""Read when a person means to grasp, from the gap between the fingertips.

The gap itself is no command. Fingers that hold a mug stay half open, and a gripper that is told the same
drops it. A gripper is told to close, and the object stops it.
"""

from itertools import pairwise

import numpy as np

_LEAST_SWING = 0.3  # of the grasp's range from 0 to 1. Less is a shifting hold, or an error of the tracking.
_RAMP = 0.4  # the middle part of a swing, over which the command changes


def intended_opening(grasp: np.ndarray, is_tracked: np.ndarray) -> np.ndarray:
    """Return, for one episode's grasps (T,), 0 from each closing to the next opening, and otherwise 1.

    A hand that does neither counts as closed if it is nearer to that.
    """
    frames = np.arange(len(grasp))
    if not is_tracked.any():
        return np.ones(len(grasp))
    grasp = np.interp(frames, frames[is_tracked], grasp[is_tracked])
    if not (turns := _turning_points(grasp.tolist())):
        return np.full(len(grasp), float(grasp.mean() > 0.5))
    opening = np.full(len(grasp), float(grasp[turns[0]] > grasp[turns[1]]))
    for start, end in pairwise(turns):
        narrow, wide = sorted(grasp[[start, end]])
        progress = (grasp[start : end + 1] - narrow) / (wide - narrow)
        opening[start : end + 1] = np.clip(0.5 + (progress - 0.5) / _RAMP, 0, 1)
        opening[end:] = opening[end]
    return opening


def _turning_points(values: list[float]) -> list[int]:
    """Return the frames of the widest and narrowest grasps in turn, or none if there is no swing."""
    turns: list[int] = []
    low = high = direction = 0
    for frame, value in enumerate(values):
        low, high = (frame if value < values[low] else low), (frame if value > values[high] else high)
        if direction <= 0 and value - values[low] >= _LEAST_SWING:
            turns.append(low)
            direction, high = 1, frame
        elif direction >= 0 and values[high] - value >= _LEAST_SWING:
            turns.append(high)
            direction, low = -1, frame
    return [*turns, high if direction > 0 else low] if turns else []
