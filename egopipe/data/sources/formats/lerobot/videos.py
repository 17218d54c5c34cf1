"""Cameras whose frames are in video files. In v3.0 several episodes share a file."""

import hashlib
import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Footage, Frame, VideoExcerpt
from egopipe.data.sources.formats.lerobot.metadata import RESTORE, VideoPlace
from egopipe.data.sources.io.video_file import VideoFile
from egopipe.images import Crop

_PAIRING_VERSION = 1  # raise it when the rule changes, since probes are cached


class ListedVideo:
    """A video file, and the time spans that the episode list assigns in it."""

    def __init__(self, path: Path, places: Sequence[VideoPlace]) -> None:
        self.file = VideoFile(path)
        self._starts = sorted(place.from_timestamp or 0.0 for place in places)
        self._end = max(place.to_timestamp or 0.0 for place in places)

    def time_span(self, place: VideoPlace) -> tuple[float, float]:
        """Returns the episode's start and end in seconds. It ends where the next starts, at the latest."""
        start = place.from_timestamp or 0.0
        following = bisect_right(self._starts, start)
        # A repeated offset means that two files were listed as one, so any episode may belong to the other.
        for time in (start, self._starts[0]):
            if (sharing := bisect_right(self._starts, time) - bisect_left(self._starts, time)) > 1:
                raise InputError(
                    f"{sharing} episodes are listed as starting at {time:g} s of {self.file.path}. "
                    "Correct file_index and from_timestamp in meta/episodes, or video_path in meta/info.json."
                )
        end = self._starts[following] if following < len(self._starts) else np.inf
        if place.to_timestamp and place.to_timestamp > start:
            end = min(end, place.to_timestamp)
        return start, end

    def frames_in(self, start: float, end: float) -> slice:
        """Returns the frame numbers between two listed times."""
        index = self.file.index
        times, half_frame = index.times, index.interval / 2
        # Offsets count from the first frame, unless they plainly are the file's own times.
        origin = 0.0 if abs(self._starts[0] - times[0]) < half_frame else times[0]
        runs_over = origin + self._end > times[-1] + 3 * half_frame and not index.cut_short
        if runs_over and origin + self._starts[0] > times[0] + half_frame:
            raise InputError(
                f"The episodes of {self.file.path} are listed from {self._starts[0]:g} to {self._end:g} s, "
                f"and its {len(times)} frames last {times[-1] - times[0] + index.interval:g} s. {RESTORE}"
            )
        return slice(*np.searchsorted(times, np.array([start, end]) + origin - half_frame).tolist())

    @property
    def extent(self) -> tuple[float, float]:
        return self._starts[0], self._end


@dataclass(frozen=True)
class ListedVideoCamera:
    video: ListedVideo
    place: VideoPlace
    row_times: np.ndarray
    warnings: tuple[str, ...] = ()
    crop: Crop | None = None
    is_turned: bool = False  # as the settings ask, already

    def probe(self, digests: FileDigests) -> Footage:
        footage = self._cached_footage(digests)
        return replace(footage, warnings=(*self.warnings, *footage.warnings), crop=self.crop)

    def _cached_footage(self, digests: FileDigests) -> Footage:
        """Returns the probe's result, cached for as long as the file and the rows' times stay the same."""
        path = self.video.file.path
        limits.check_file(path)
        rows = hashlib.sha256(self.row_times.tobytes()).hexdigest()[:20]
        part = f"lerobot {_PAIRING_VERSION} {self.video.time_span(self.place)} {self.video.extent} {rows}"
        remembered = digests.of_part(path, part, lambda: json.dumps(asdict(self._footage())))
        if not remembered:  # `inspect` skips hashing a large source, but pairs all its rows
            return self._footage()
        facts = json.loads(remembered)
        return Footage(**{**facts, "warnings": tuple(facts["warnings"])})

    def frames(self) -> Iterator[Frame]:
        return self.video.file.decode(self._paired()[0])

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        return self.video.file.decode_few(self._paired()[0][list(rows)])

    def video_excerpt(self) -> VideoExcerpt:
        return VideoExcerpt(self.video.file, self._paired()[0])

    def files(self) -> list[Path]:
        return [self.video.file.path]

    def _footage(self) -> Footage:
        frames, skew, spare = self._paired()
        file, index = self.video.file, self.video.file.index
        warnings = []
        if spare:
            warnings.append(
                f"The video has {spare} more frames than the table has rows; timestamps paired them."
            )
        if index.has_audio:
            warnings.append("The video's audio is left out.")
        digest = file.digest(frames)
        return Footage(index.height, index.width, index.codec, index.lossless, digest, skew, tuple(warnings))

    def _paired(self) -> tuple[np.ndarray, float, int]:
        """Returns each row's frame, the largest gap between their times, and how many frames are spare."""
        file = self.video.file
        time_span = self.video.frames_in(*self.video.time_span(self.place))
        times = file.index.times[time_span]
        where = f"{file.path}, which is truncated," if file.index.cut_short else file.path
        frames, skew = _pair(self.row_times, times - times[:1], where)
        return time_span.start + frames, skew, len(times) - len(self.row_times)


def _pair(rows: np.ndarray, frames: np.ndarray, where: object) -> tuple[np.ndarray, float]:
    """Returns the frame number for each row, and the worst skew. Both arguments are times in seconds."""
    if len(frames) < len(rows):
        raise InputError(
            f"{where} is shorter than its table: it has {len(frames)} frames for {len(rows)} rows. "
            "Copy or download it again, or leave the episode out."
        )
    if len(frames) == len(rows):
        return np.arange(len(rows)), float(np.abs(rows - rows[0] - frames).max())

    half_frame = np.median(np.diff(frames)) / 2
    if rows[0] < -half_frame or rows[-1] > frames[-1] + half_frame:
        rows = rows - rows[0]  # they are wall-clock times, not times in the video
    nearest = np.searchsorted((frames[:-1] + frames[1:]) / 2, rows)
    skews = np.abs(rows - frames[nearest])
    unpaired = (skews > half_frame * 1.001) | (np.diff(nearest, prepend=-1) == 0)
    if unpaired.any():
        row = int(unpaired.argmax())
        raise InputError(
            f"{where} has {len(frames)} frames for {len(rows)} rows, and the timestamps do not say which "
            f"belong together: row {row}, at {rows[row]:.3f} s, has no frame of its own. "
            "Correct the timestamps, or leave the episode out."
        )
    return nearest, float(skews.max())
