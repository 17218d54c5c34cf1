"""Which frame of a video is on screen when. `times` are the frames' own, in seconds, ascending."""

import numpy as np

_RATE_TOLERANCE = 0.02


def frame_rate(times: np.ndarray, stated: float | None) -> float:
    """The rate at which frames usually follow one another: the stated one, if that is about true."""
    gaps = np.diff(times)
    gaps = gaps[gaps > 0]
    if not len(gaps):
        return stated or 1.0
    middle = np.quantile(gaps, 0.5, method="lower")
    measured = 1 / gaps[np.abs(gaps - middle) < middle / 2].mean()
    nominal = [stated, round(measured)]
    return next(
        (float(r) for r in nominal if r and abs(measured / r - 1) < _RATE_TOLERANCE), round(measured, 6)
    )


def duration(times: np.ndarray) -> float:
    """From the start of the first frame to the end of the last."""
    return float(times[-1] - times[0]) + _usual_gap(times)


def reaches(times: np.ndarray, moment: float) -> bool:
    """Whether the last frame is still on screen at `moment`, allowing for rounded time stamps."""
    return moment <= duration(times) - _usual_gap(times) / 10


def frames_at(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """For each moment after the first frame: the frame on screen, or the next if that is all but due."""
    times = times - times[0]
    shown = np.maximum(np.searchsorted(times, moments, side="right") - 1, 0)
    following = np.minimum(shown + 1, len(times) - 1)
    wait = times[following] - moments
    is_due = wait < np.minimum(moments - times[shown], _usual_gap(times) / 2) - 1e-6
    return np.where(is_due, following, shown)


def steady_frames(times: np.ndarray, fps: float) -> np.ndarray:
    """The frame for each tick of a constant rate. A video of that rate gives each of its frames once."""
    return frames_at(times, np.arange(tick_count(times, fps)) / fps)


def tick_count(times: np.ndarray, fps: float) -> int:
    return max(1, round(duration(times) * fps))


def skew(times: np.ndarray, frames: np.ndarray, moments: np.ndarray) -> float:
    """The largest gap between a moment and the time of its frame."""
    return float(np.abs(times[frames] - times[0] - moments).max())


def _usual_gap(times: np.ndarray) -> float:
    return 1 / frame_rate(times, None) if times[-1] > times[0] else 0.0
