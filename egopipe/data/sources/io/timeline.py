"""Maps moments to video frames, and checks timestamps for gaps and wrong rates.

`times` are always the frames' own times, in seconds and ascending.
"""

import re
from collections.abc import Iterable

import numpy as np

from egopipe.base.errors import InputError
from egopipe.config.findings import stopping

_GUESS = re.compile(r"(No (frame rate|control_freq) is recorded|buffer records no frame rate), so .* assumed")
CORRECT_THE_RATE = "`true_fps` corrects a rate that is stated wrongly."
_RATE_TOLERANCE = 0.02
_OTHER_RATE = 0.1  # a recorder that merely lags stays within this of the rate that it aims at
_GAP = 1.75  # in usual steps; a missing row gives 2, and jitter seldom this much
_LONG_GAP = 6.5  # in usual steps; across more, an action chunk holds a visible jump
_MAX_DRIFT_ROWS = 2
_ROWS_FOR_A_RATE = 3


def frame_rate(times: np.ndarray, stated: float | None) -> float:
    """Returns the frames' typical rate, rounded to the stated rate or a whole number if it is close."""
    gaps = np.diff(times)
    gaps = gaps[gaps > 1e-12]
    if not len(gaps):
        return stated or 1.0
    middle = np.quantile(gaps, 0.5, method="lower")
    measured = 1 / gaps[np.abs(gaps - middle) < middle / 2].mean()
    for nominal in (stated, round(measured)):
        if nominal and abs(measured / nominal - 1) < _RATE_TOLERANCE:
            return float(nominal)
    return round(measured, 6) if measured > 1e-3 else measured  # nanoseconds would round to a rate of 0


def duration(times: np.ndarray) -> float:
    """Returns the seconds from the start of the first frame to the end of the last."""
    return float(times[-1] - times[0]) + _usual_gap(times)


def reaches(times: np.ndarray, moment: float) -> bool:
    """Returns whether the last frame is still on screen at `moment`, allowing for rounded time stamps."""
    return moment <= duration(times) - _usual_gap(times) / 10


def frames_at(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Returns the frame on screen at each moment after the first frame, or the next if it is nearly due."""
    times = times - times[0]
    shown = np.maximum(np.searchsorted(times, moments, side="right") - 1, 0)
    following = np.minimum(shown + 1, len(times) - 1)
    wait = times[following] - moments
    is_due = wait < np.minimum(moments - times[shown], _usual_gap(times) / 2) - 1e-6
    return np.where(is_due, following, shown)


def steady_frames(times: np.ndarray, fps: float) -> np.ndarray:
    """Returns the frame for each tick of a constant rate. At the video's own rate each comes once."""
    return frames_at(times, np.arange(tick_count(times, fps)) / fps)


def tick_count(times: np.ndarray, fps: float) -> int:
    return max(1, round(min(duration(times) * fps, 2**63)))


def skew(times: np.ndarray, frames: np.ndarray, moments: np.ndarray) -> float:
    """Returns the largest gap between a moment and the time of its frame."""
    return float(np.abs(times[frames] - times[0] - moments).max())


def first_step_back(stamps: np.ndarray) -> int | None:
    """Returns the first row whose time is missing or lies before that of the row above."""
    wrong = np.flatnonzero(~(np.abs(stamps) < np.float64(1e30)) | np.r_[False, stamps[1:] < stamps[:-1]])
    return int(wrong[0]) if len(wrong) else None


def measured_rate(seconds: np.ndarray) -> float | None:
    """Returns the rate of the rows, or None if they are too few or their clock is too coarse to tell."""
    is_fine = len(seconds) >= _ROWS_FOR_A_RATE and (np.diff(seconds) > 0).mean() > 0.9
    return frame_rate(seconds, None) if is_fine else None


def same_rate(one: float, other: float) -> bool:
    return abs(one / other - 1) <= _OTHER_RATE


def unevenness(stamps: np.ndarray, what: str = "timestamps") -> str | None:
    """Returns a sentence on where times or frame numbers skip, repeat or change rate, or None if they are
    even.
    """
    values = stamps.astype(np.float64)
    steps = np.diff(values)
    usual = np.quantile(steps, 0.5, method="lower") if len(steps) else 0
    if not usual > 0:  # the clock is too coarse to tell
        return None
    for odd, verb, cause in ((steps > _GAP * usual, "skip", "missing"), (steps == 0, "repeat", "doubled")):
        if len(places := np.flatnonzero(odd)):
            more = f" and in {len(places) - 1} more places" if len(places) > 1 else ""
            return f"The {what} {verb} after row {places[0] + 1}{more}, as if rows were {cause}."
    drift = np.abs(values - np.linspace(values[0], values[-1], len(values)))
    if drift.max() > _MAX_DRIFT_ROWS * usual:
        return f"The {what} change their rate near row {drift.argmax() + 1}."
    return None


def gap_warnings(stamps: np.ndarray, what: str = "timestamps") -> list[str]:
    """Returns a warning if rows are unevenly spaced. The few that any recorder loses do not stop training."""
    if not (fault := unevenness(stamps, what)):
        return []
    steps = np.diff(stamps.astype(np.float64))
    steps /= np.quantile(steps, 0.5, method="lower")  # now in rows
    misplaced = np.abs(np.cumsum(steps - 1)).max()
    if steps.max() <= _LONG_GAP and misplaced <= max(_MAX_DRIFT_ROWS, _OTHER_RATE * len(stamps)):
        return [fault]
    return [stopping("uneven_rows", f"{fault} Training assumes evenly spaced rows.")]


def rate_warnings(recorded: float, labelled: float) -> list[str]:
    text = (
        f"The rows were recorded at {recorded:.3g} Hz by their timestamps, and are labelled {labelled:g} Hz. "
        f"Where a video has as many frames, they are still paired one to one. {CORRECT_THE_RATE}"
    )
    if same_rate(recorded, labelled):
        return [text]
    return [stopping("wrong_rate", f"{text} If the timestamps are right, set `true_fps: {recorded:.3g}`.")]


def guessed_rate(fps: float) -> str:
    """Returns the warning for rows whose rate neither their file nor their format gives."""
    return stopping(
        "wrong_rate",
        f"No frame rate is recorded, and {fps:g} Hz is only a guess. A robot would play the policy at that "
        "rate. Set `fps` to the rate at which the rows were recorded.",
    )


def assumed_rate(fps: float, is_fixed: bool) -> str:
    """Returns the note for rows that take their format's rate. `is_fixed` says that the format defines it.

    Otherwise the rate is a guess, which is good enough to train with, but not to resample or to play by.
    """
    if is_fixed:
        return f"No frame rate is recorded, so it is the format's own, {fps:g}. `fps` changes it."
    return f"No frame rate is recorded, so {fps:g} is assumed. Set `fps` before the policy drives a robot."


def is_rate_guessed(notes: Iterable[str]) -> bool:
    """Returns whether a source's notes, or those in a store of any release, say that its rate is a guess."""
    return any(map(_GUESS.search, notes))


def relabelling(fps: float, recorded: float, where: object) -> InputError:
    """Returns the error for an `fps` setting that contradicts the timestamps."""
    return InputError(
        f"fps is set to {fps:g}, but the timestamps of {where} are {recorded:.4g} a second, and the setting "
        "does not resample them. Use `resample` for a lower rate, or `true_fps` if the timestamps are wrong."
    )


def _usual_gap(times: np.ndarray) -> float:
    return 1 / frame_rate(times, None) if times[-1] > times[0] else 0.0
