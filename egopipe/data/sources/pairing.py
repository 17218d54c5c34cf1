"""Which frame of a plain video each row gets."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from egopipe.base.errors import InputError
from egopipe.data.sources import timeline
from egopipe.data.sources.arrays import MAX_ROWS
from egopipe.data.sources.choosing import check_same_length
from egopipe.data.sources.sidecar import Sidecar, time_column
from egopipe.data.sources.video_file import VideoFile, opened

_SECONDS_UNACCOUNTED = 0.5


@dataclass(frozen=True)
class Pairing:
    fps: float
    frames: np.ndarray  # by row
    moments: np.ndarray  # by row, in seconds after the first frame
    warnings: tuple[str, ...] = ()


def pair_alone(video: VideoFile, fps: float | None) -> Pairing:
    """Without a table there is one row for each tick of a constant rate."""
    times, own_fps = _times_and_rate(video)
    rate = fps or own_fps
    if (count := timeline.tick_count(times, rate)) > MAX_ROWS:
        raise InputError(
            f"{video.path} lasts {timeline.duration(times):,.0f} s, which makes {count:,} frames at "
            f"{rate:g} fps, and the limit is {MAX_ROWS:,}. Split the video, or set a lower `fps`."
        )
    frames = timeline.steady_frames(times, rate)
    warnings: tuple[str, ...] = ()
    if fps is None and not np.array_equal(frames, np.arange(len(times))):
        warnings = (
            f"The frame rate varies, so its {len(times)} frames are shown as {count} at {rate:g} fps.",
        )
    return Pairing(rate, frames, np.arange(count) / rate, warnings)


def pair_with_rows(video: VideoFile, fps: float | None, table: Sidecar, rows: int, file: Path) -> Pairing:
    """One for one if the counts are equal; else by the table's times; else at a constant rate."""
    times, own_fps = _times_and_rate(video)
    if rows == len(times):
        return Pairing(fps or own_fps, np.arange(rows), times - times[0])
    column = time_column(table.names)
    moments = _moments(table, *column, rows, times, file) if column else np.arange(rows) / (fps or own_fps)
    rate = fps or (timeline.frame_rate(moments, own_fps) if column else own_fps)
    counts = (
        f"{video.path} has {len(times)} frames ({timeline.duration(times):.2f} s), "
        f"and {file.name} has {rows} rows ({moments[-1] + 1 / rate:.2f} s)"
    )
    remedy = (
        "Give the table one row for each frame or a `timestamp` column in seconds, or set `fps` to its rate."
    )
    if not timeline.reaches(times, moments[-1]):
        raise InputError(f"The video is shorter than its table: {counts}. {remedy}")
    spare = timeline.tick_count(times, rate) - rows
    if spare > 1 and not column:
        raise InputError(f"The video is longer than its table: {counts}. {remedy}")
    warnings = (f"Part of the video has no rows, and is left out: {counts}.",) if spare > 0 else ()
    return Pairing(rate, timeline.frames_at(times, moments), moments, warnings)


def _moments(table: Sidecar, name: str, unit: float, rows: int, times: np.ndarray, file: Path) -> np.ndarray:
    stamps = table.numbers(name)
    if stamps.dtype.kind not in "iuf":
        raise InputError(f"The column {name!r} of {file} does not hold numbers. Give the times in seconds.")
    seconds = stamps.astype(np.float64).ravel() * unit
    check_same_length({"the table": rows, name: len(seconds)}, file)
    if len(backwards := np.flatnonzero(~(np.diff(seconds, prepend=-np.inf) >= 0))):
        raise InputError(
            f"The column {name!r} of {file} does not rise at row {backwards[0] + 1} of the data. "
            "Sort the table by time, or correct the cell."
        )
    # Times that do not fit into the video are those of another clock, which starts with it.
    within_video = seconds[0] >= 0 and timeline.reaches(times, seconds[-1])
    return seconds if within_video else seconds - seconds[0]


def _times_and_rate(video: VideoFile) -> tuple[np.ndarray, float]:
    index = video.index
    with opened(video.path) as (container, stream):
        if index.cut_short or _ends_early(container, stream, index.times[-1]):
            raise InputError(
                f"{video.path} is truncated: it breaks off after {len(index)} frames "
                f"({timeline.duration(index.times):.2f} s). Copy or download it again."
            )
        return index.times, timeline.frame_rate(index.times, float(stream.guessed_rate or 0))


def _ends_early(container: InputContainer, stream: VideoStream, last_frame: float) -> bool:
    """Matroska has no index of all frames that would show a truncation, but its header gives a length."""
    tag = re.fullmatch(r"(\d+):(\d+):(\d+(?:\.\d*)?)", stream.metadata.get("DURATION", ""))
    if not tag or "matroska" not in container.format.name:
        return False
    promised = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3]) - _SECONDS_UNACCOUNTED
    # The last frame may be meant to stay on screen for long.
    ends = (((p.pts or 0) + (p.duration or 0)) * p.time_base for p in container.demux(stream) if p.size)
    return last_frame < promised and max(ends) < promised
