"""A camera whose frames come from a video file of its own."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import av

from egopipe.base.hashes import FileDigests, fingerprint
from egopipe.data.sources.episode import Footage, Frame, VideoExcerpt
from egopipe.data.sources.formats.video.pairing import Pairing
from egopipe.data.sources.io import timeline
from egopipe.data.sources.io.display import Display
from egopipe.data.sources.io.video_file import VideoFile, opened


class VideoCamera:
    """Shows a video as a player does. `pair` returns the frame for each row, and is called when needed."""

    def __init__(self, video: VideoFile, pair: Callable[[], Pairing]) -> None:
        self._video, self._pair = video, pair

    def probe(self, digests: FileDigests) -> Footage:
        index, pairing = self._video.index, self._pairing
        display = self._display(next(self._video.decode(pairing.frames[:1])))
        digest = fingerprint([self._video.digest(pairing.frames), display.description])
        skew = timeline.skew(index.times, pairing.frames, pairing.moments)
        return Footage(display.height, display.width, index.codec, index.lossless, digest, skew)

    def frames(self) -> Iterator[Frame]:
        return self._upright(self._video.decode(self._pairing.frames))

    def frames_at(self, rows: Sequence[int]) -> Iterator[Frame]:
        return self._upright(self._video.decode_few(self._pairing.frames[list(rows)]))

    def video_excerpt(self) -> VideoExcerpt | None:
        frames = self._pairing.frames
        sample = next(self._video.decode(frames[:1]))
        return None if self._display(sample).changes(sample) else VideoExcerpt(self._video, frames)

    def _upright(self, frames: Iterator[av.VideoFrame]) -> Iterator[Frame]:
        display = None
        for frame in frames:
            display = display or self._display(frame)
            yield display.upright(frame)

    def files(self) -> list[Path]:
        return [self._video.path]

    @cached_property
    def _pairing(self) -> Pairing:
        return self._pair()

    def _display(self, sample: av.VideoFrame) -> Display:
        with opened(self._video.path) as (_, stream):
            return Display(stream, sample)
