"""Finds an episode's video when merging datasets has left the episode list pointing at the wrong file."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.data.sources.formats.lerobot.metadata import VideoPlace
from egopipe.data.sources.formats.lerobot.videos import ListedVideo
from egopipe.data.sources.io import video_file

_SLACK = 1.5  # frames
MOVED = "The frames are not where the list of episodes says. They were found by the videos' lengths."


@dataclass(frozen=True)
class VideoSpan:
    """The video file and span in which the episode list places one episode."""

    episode: int
    path: Path
    place: VideoPlace
    length: int | None


class _Header(NamedTuple):
    frames: int
    rate: float
    start: float


class CameraVideos:
    """All videos of one camera. Their headers are read on first use."""

    def __init__(self, claims: Sequence[VideoSpan], unlisted: Sequence[Path], shares_files: bool) -> None:
        self._claims = {claim.episode: claim for claim in sorted(claims, key=lambda claim: claim.episode)}
        self._unlisted, self._shares_files = unlisted, shares_files
        self._lock = threading.Lock()
        self._videos: dict[Path, ListedVideo] | None = None
        self._found: Mapping[int, VideoSpan] = self._claims
        self._errors: dict[Path, str] = {}

    def of(self, episode: int) -> tuple[ListedVideo, VideoPlace, tuple[str, ...]] | None:
        """Returns an episode's video, its span and any warning, or None if the list gives it no video."""
        with self._lock:
            if self._videos is None:
                if self._shares_files:
                    self._check()
                by_file = _by_file(self._found)
                self._videos = {
                    path: ListedVideo(path, [c.place for c in own]) for path, own in by_file.items()
                }
        if (claim := self._found.get(episode)) is None:
            return None
        if claim.path in self._errors:
            raise InputError(self._errors[claim.path])
        listed = self._claims[episode]
        shift = abs((claim.place.from_timestamp or 0) - (listed.place.from_timestamp or 0))
        has_moved = claim.path != listed.path or shift > 1e-3
        return self._videos[claim.path], claim.place, (MOVED,) if has_moved else ()

    def _check(self) -> None:
        """Compares the listed spans with the videos' lengths.

        Relocates the episodes if that is unambiguous, and otherwise marks the files that may be wrong.
        """
        by_file = _by_file(self._claims)
        if len(by_file) + len(self._unlisted) < 2:
            return
        headers = {path: header for path in (*by_file, *self._unlisted) if (header := _header(path))}
        spans = {path: sorted(_spans(own, headers[path])) for path, own in by_file.items() if path in headers}
        ends = {path: max(end for _, end in own) for path, own in spans.items()}
        overrun = {path for path, end in ends.items() if end > headers[path].frames + _SLACK}
        overlapping = {
            path for path, own in spans.items() if any(a[1] > b[0] + _SLACK for a, b in pairwise(own))
        }
        misfits = overrun | overlapping | {path for path in by_file if not path.exists()}
        if not misfits:
            return
        if found := self._tiled(headers):
            self._found = found
            return
        unlisted = headers.keys() - by_file.keys()
        with_spare_frames = {
            path for path, own in spans.items() if _unclaimed(own, headers[path].frames) > _SLACK
        }
        # If no other file has spare frames, the video is just short, and only its last episodes fail.
        suspect = {path for path in overrun | overlapping if unlisted or with_spare_frames - {path}}
        if suspect & overrun:  # two files may be swapped
            suspect |= {path for path, end in ends.items() if end < headers[path].frames - _SLACK}
        if unlisted:  # every file between the unlisted one and the misfit may be off by one
            first, *_, last = sorted(map(_order, [*unlisted, *misfits]))
            suspect |= {path for path in spans if first <= _order(path) <= last}
        for path in suspect:
            other = min(
                (unlisted or with_spare_frames | overrun) - {path}, key=_order, default="another place"
            )
            self._errors[path] = (
                "The list of episodes does not fit this camera's videos, so the frames that it puts in "
                f"{path} may be in {other}. Correct file_index and from_timestamp in meta/episodes, or merge "
                "the datasets again."
            )

    def _tiled(self, headers: Mapping[Path, _Header]) -> dict[int, VideoSpan] | None:
        """Returns the episodes laid end to end through the files, or None unless each file ends with an
        episode.
        """
        claims, found = iter(self._claims.values()), {}
        for path in sorted(headers, key=_order):
            header, used = headers[path], 0
            while used < header.frames and (claim := next(claims, None)):
                start, used = used, used + _frames(claim, header)
                place = VideoPlace(from_timestamp=start / header.rate, to_timestamp=used / header.rate)
                found[claim.episode] = VideoSpan(claim.episode, path, place, claim.length)
            if used != header.frames:
                return None
        return found if len(found) == len(self._claims) else None


def _order(path: Path) -> tuple[list[int | str], str]:
    return natural_key(str(path))


def _unclaimed(spans: Sequence[tuple[float, float]], frames: int) -> float:
    """Counts the frames of a video that lie in none of these sorted spans."""
    free = reached = 0.0
    for start, end in [*spans, (frames, frames)]:
        free += max(0.0, min(start, frames) - reached)
        reached = max(reached, end)
    return free


def _by_file(claims: Mapping[int, VideoSpan]) -> dict[Path, list[VideoSpan]]:
    by_file = defaultdict(list)
    for claim in claims.values():
        by_file[claim.path].append(claim)
    return by_file


def _header(path: Path) -> _Header | None:
    try:
        with video_file.opened(path) as (container, stream):
            rate, start = float(stream.average_rate or 0), (stream.start_time or 0) * (stream.time_base or 0)
            frames = stream.frames or round((container.duration or 0) / 1e6 * rate)
    except InputError:
        return None  # the episodes that are listed in it report that
    return _Header(frames, rate, float(start)) if frames and rate else None


def _frames(claim: VideoSpan, header: _Header) -> int:
    listed = round(((claim.place.to_timestamp or 0) - (claim.place.from_timestamp or 0)) * header.rate)
    return claim.length or max(listed, 0)


def _spans(claims: Sequence[VideoSpan], header: _Header) -> Iterator[tuple[float, float]]:
    """Yields the frames at which each episode starts and ends."""
    starts = [claim.place.from_timestamp or 0.0 for claim in claims]
    origin = header.start if abs(min(starts) - header.start) * header.rate < 0.5 else 0.0
    for claim, start in zip(claims, starts, strict=True):
        first = (start - origin) * header.rate
        yield first, first + _frames(claim, header)
