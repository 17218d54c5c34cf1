"""The time of each row, and the rule that pairs rows with the frames of a video."""

from dataclasses import dataclass

import numpy as np

from egopipe.base.errors import InputError

_SECONDS_PER_UNIT = np.array([1, 1e-3, 1e-6, 1e-9])


def row_times(stamps: np.ndarray | None, frame_index: np.ndarray | None, rows: int, fps: float) -> np.ndarray:
    """Seconds by `timestamp`; where that is absent or does not advance, by frame number and rate."""
    numbers = frame_index if frame_index is not None and _advances(frame_index) else np.arange(rows)
    if stamps is None or rows < 2 or not _advances(stamps) or np.array_equal(stamps, numbers):
        return numbers.astype(np.float64) / fps
    stamps = stamps.astype(np.float64)
    step = np.median(np.diff(stamps))
    return stamps * _SECONDS_PER_UNIT[np.abs(np.log(step * _SECONDS_PER_UNIT * fps)).argmin()]


def _advances(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all())


def computed_rate(times: np.ndarray) -> float | None:
    """The rate from which the recorder computed these times, or None if a clock gave them."""
    if len(times) < 3 or times[0] != 0:
        return None
    rate = (len(times) - 1) / times[-1]
    on_grid = np.allclose(times, np.arange(len(times)) / rate, rtol=1e-6, atol=1e-5)
    return float(f"{rate:.5g}") if on_grid else None


@dataclass(frozen=True)
class Pairing:
    frames: np.ndarray  # for each row, its frame among those of the episode
    worst_skew_s: float


def pair(rows: np.ndarray, frames: np.ndarray, where: object) -> Pairing:
    """Give each row its own frame. Both are in seconds, the frames from the episode's first."""
    if len(frames) < len(rows):
        raise InputError(
            f"{where} is shorter than its table: it has {len(frames)} frames for {len(rows)} rows. "
            "Copy or download it again, or leave the episode out."
        )
    if len(frames) == len(rows):
        return Pairing(np.arange(len(rows)), float(np.abs(rows - rows[0] - frames).max()))

    half_frame = np.median(np.diff(frames)) / 2
    if rows[0] < -half_frame or rows[-1] > frames[-1] + half_frame:
        rows = rows - rows[0]  # not times in the video, so a clock's
    nearest = np.searchsorted((frames[:-1] + frames[1:]) / 2, rows)
    skews = np.abs(rows - frames[nearest])
    unpaired = (skews > half_frame * 1.001) | (np.diff(nearest, prepend=-1) == 0)
    if unpaired.any():
        row = int(unpaired.argmax())
        raise InputError(
            f"{where} has {len(frames)} frames for {len(rows)} rows, and the timestamps do not say which "
            f"belong together: row {row}, at {rows[row]:.3f} s, has no frame of its own. "
            "Cut the video to one frame for each row, or leave the episode out."
        )
    return Pairing(nearest, float(skews.max()))
