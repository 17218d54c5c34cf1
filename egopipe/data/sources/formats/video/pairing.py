"""Pairs the rows of a table with the frames of a plain video."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from egopipe.base.errors import InputError
from egopipe.config.findings import stopping
from egopipe.data.sources import limits
from egopipe.data.sources.formats.video.sidecar import Sidecar, frame_column, time_columns
from egopipe.data.sources.io import timeline
from egopipe.data.sources.io.video_file import VideoFile, opened

_SECONDS_UNACCOUNTED = 0.5
_SPARE_FRAMES = 3  # two recorders that start together stop within this many frames of each other
_DRIFT = 0.05


@dataclass(frozen=True)
class Pairing:
    fps: float
    frames: np.ndarray  # by row
    moments: np.ndarray  # by row, in seconds after the first frame
    warnings: tuple[str, ...] = ()


def pair_alone(video: VideoFile, fps: float | None) -> Pairing:
    """Samples a video that has no table at a constant rate."""
    times, own_fps = _times_and_rate(video)
    rate = fps or own_fps
    if (count := timeline.tick_count(times, rate)) > limits.MAX_ROWS:
        raise InputError(
            f"{video.path} lasts {timeline.duration(times):,.0f} s, which makes {count:,} frames at "
            f"{rate:g} fps, and the limit is {limits.MAX_ROWS:,}. Split the video, or set a lower `fps`."
        )
    frames = timeline.steady_frames(times, rate)
    warnings: tuple[str, ...] = ()
    if fps is None and not np.array_equal(frames, np.arange(len(times))):
        warnings = (
            f"The frame rate varies, so its {len(times)} frames are shown as {count} at {rate:g} fps.",
        )
    return Pairing(rate, frames, np.arange(count) / rate, warnings)


def pair_with_rows(video: VideoFile, fps: float | None, table: Sidecar, rows: int, file: Path) -> Pairing:
    """Pairs rows with frames: one to one if the counts match, else by the table's times, else at a constant
    rate.
    """
    times, own_fps = _times_and_rate(video)
    name, seconds = None, None
    for name, unit in time_columns(table.names).items():
        if (seconds := _seconds(table, name, unit, rows, file)) is not None:
            break
    numbers = _frame_numbers(table, rows, file) if seconds is None else None
    skips = [] if numbers is None else timeline.gap_warnings(numbers, "frame numbers")
    if rows == len(times):
        warnings = [
            *skips,
            *_gaps_in_either(seconds, times),
            *_compare_clocks(seconds, times, fps, own_fps, file),
        ]
        if name and seconds is None:
            warnings.append(f"The column {name!r} holds no times, so the order of the rows is not checked.")
        return Pairing(fps or own_fps, np.arange(rows), times - times[0], tuple(warnings))

    if seconds is None:
        if name:
            raise InputError(
                f"The column {name!r} of {file} does not hold numbers. Give each row its time in seconds."
            )
        if numbers is not None and (fault := timeline.unevenness(numbers, "frame numbers")):
            raise InputError(f"{file}: {fault} Add a `timestamp` column in seconds.")
        rate = fps or own_fps
        moments = np.arange(rows) / rate
        consequence = " If the row that is missing is not the last, those after it get the wrong frames."
        remedy = (
            "Give the table one row for each frame, or a `timestamp` column in seconds. If it is complete "
            "and was recorded at another rate than the video, set `fps` to that rate."
        )
    else:
        # Times outside the video come from another clock. Assume that both started together.
        fits = seconds[0] >= 0 and timeline.reaches(times, seconds[-1])
        moments = seconds if fits else seconds - seconds[0]
        consequence = "" if fits else " If the video began before the table, every row gets the wrong frame."
        rate = fps or timeline.frame_rate(moments, own_fps)
        if fps and (recorded := timeline.measured_rate(moments)) and not timeline.same_rate(recorded, fps):
            raise timeline.relabelling(fps, recorded, file)
        skips = timeline.gap_warnings(moments)
        remedy = f"Check that the video is whole, and that {name!r} is in seconds or is named like `time_ms`."
    counts = (
        f"{video.path} has {len(times)} frames ({timeline.duration(times):.2f} s), "
        f"and {file.name} has {rows} rows ({moments[-1] + 1 / rate:.2f} s)"
    )
    if not timeline.reaches(times, moments[-1]):
        raise InputError(f"The video is shorter than its table: {counts}. {remedy}")
    spare = timeline.tick_count(times, rate) - rows
    if spare > 1 and seconds is None:
        raise InputError(f"The video is longer than its table: {counts}. {remedy}")
    left_out = f"Part of the video has no rows, and is left out: {counts}.{consequence}"
    if consequence and spare > _SPARE_FRAMES:
        left_out = stopping("out_of_sync", f"{left_out} Give the table's times in the video's seconds.")
    warnings = [left_out, *skips] if spare > 0 else skips
    return Pairing(rate, timeline.frames_at(times, moments), moments, tuple(warnings))


def _gaps_in_either(seconds: np.ndarray | None, times: np.ndarray) -> list[str]:
    """Returns warnings if gaps suggest that the row and frame counts match only by chance."""
    if seconds is None:
        return []
    if (warnings := timeline.gap_warnings(seconds)) or not timeline.unevenness(times):
        return warnings
    return [
        stopping(
            "out_of_sync",
            "The video's frames are unevenly spaced and the table's timestamps are not, as if frames were "
            "dropped. They are paired one to one, since there are as many, so some rows may get the wrong "
            "frame.",
        )
    ]


def _compare_clocks(
    seconds: np.ndarray | None, times: np.ndarray, fps: float | None, own_fps: float, file: Path
) -> list[str]:
    """Returns warnings if the table's rate, the video's rate and `fps` disagree although the counts match."""
    rate = fps or own_fps
    recorded = None if seconds is None else timeline.measured_rate(seconds)
    # Steps of 1 are a counter, not times.
    if seconds is None or recorded is None or (np.diff(seconds) == 1).all():
        if len(times) == 1 or timeline.same_rate(own_fps, rate):
            return []
        return [
            f"The video runs at {own_fps:g} fps, and `fps` labels it {rate:g} without resampling it. "
            "That is right only if it was recorded at that rate."
        ]
    # A column's name may not give its unit, which is then the one that comes nearest to the video's rate.
    recorded *= 1000.0 ** round(np.log(own_fps / recorded) / np.log(1000))
    if not timeline.same_rate(recorded, rate) and timeline.same_rate(recorded, own_fps):
        raise timeline.relabelling(rate, recorded, file)
    return timeline.rate_warnings(recorded, rate) if abs(recorded / rate - 1) > _DRIFT else []


def _seconds(table: Sidecar, name: str, unit: float, rows: int, file: Path) -> np.ndarray | None:
    """Returns the ascending times in a column of numbers or of ISO times, or None if it holds neither."""
    stamps = _numbers_in(table, name)
    if stamps is not None:
        return _ascending(stamps * unit, name, file) if len(stamps) == rows else None
    texts = table.texts(name)
    seconds = np.array([_read_time(text, unit) for text in texts])
    # A mostly readable column has bad cells, which `_ascending` reports.
    return _ascending(seconds, name, file) if len(texts) == rows < 2 * np.isfinite(seconds).sum() else None


def _read_time(text: str, unit: float) -> float:
    with suppress(ValueError):
        return float(text.replace(",", ".")) * unit
    with suppress(ValueError):
        moment = datetime.fromisoformat(text if text[2:3] != ":" else f"2000-01-01T{text}")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan


def _frame_numbers(table: Sidecar, rows: int, file: Path) -> np.ndarray | None:
    name = frame_column(table.names)
    numbers = _numbers_in(table, name) if name else None
    return _ascending(numbers, name, file) if name and numbers is not None and len(numbers) == rows else None


def _numbers_in(table: Sidecar, name: str) -> np.ndarray | None:
    try:
        values = table.numbers(name)
    except InputError:
        return None
    return values.astype(np.float64).ravel() if values.dtype.kind in "iuf" else None


def _ascending(values: np.ndarray, name: str, file: Path) -> np.ndarray:
    if (row := timeline.first_step_back(values)) is not None:
        fault = f"The column {name!r} of {file} does not rise at row {row + 1} of the data"
        if not np.isfinite(values[row]):
            raise InputError(f"{fault}, whose cell is empty or holds no time. Correct the cell.")
        raise InputError(
            f"{fault}. If the rows are out of order, sort them by it. If they are in order and the column "
            "is wrong, correct or remove it."
        )
    return values


def _times_and_rate(video: VideoFile) -> tuple[np.ndarray, float]:
    """Returns the frames' times and their rate. Raises InputError if the video is truncated."""
    index = video.index
    with opened(video.path) as (container, stream):
        if index.cut_short or _ends_early(container, stream, index.times[-1]):
            raise InputError(
                f"{video.path} is truncated: it breaks off after {len(index)} frames "
                f"({timeline.duration(index.times):.2f} s). Copy or download it again."
            )
        return index.times, timeline.frame_rate(index.times, float(stream.guessed_rate or 0))


def _ends_early(container: InputContainer, stream: VideoStream, last_frame: float) -> bool:
    """Returns whether a Matroska file ends before the duration in its header.

    It has no index that shows this.
    """
    tag = re.fullmatch(r"(\d+):(\d+):(\d+(?:\.\d*)?)", stream.metadata.get("DURATION", ""))
    if not tag or "matroska" not in container.format.name:
        return False
    promised = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) - _SECONDS_UNACCOUNTED
    # The last frame may be meant to stay on screen for long.
    ends = (((p.pts or 0) + (p.duration or 0)) * p.time_base for p in container.demux(stream) if p.size)
    return last_frame < promised and max(ends) < promised
