"""Join episodes' video packets into a few MP4 files, without decoding them.

Only the packets are taken. The source's other episodes, its sound and its tags, such as a place, stay behind.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.lerobot_files.videos import LOSSLESS, Video
from egopipe.data.sources.episode import VideoExcerpt
from egopipe.data.sources.io.video_file import opened

_FILE_BYTES = 200 * 2**20  # LeRobot's own size for a video file
_CONTAINERS, _CODECS = ("mov", "matroska"), ("av1", "h264", "hevc", "vp9")


@dataclass(frozen=True)
class Packets:
    """Consecutive packets of a file that begin at a keyframe, and need no others."""

    path: Path
    first: int
    positions: np.ndarray  # for each packet, its frame's number among these
    kind: Hashable  # equal for packets that one decoder can play in turn
    is_lossless: bool
    lead: int = 0  # the frames before the episode's first

    @classmethod
    def of_excerpt(cls, excerpt: VideoExcerpt) -> "Packets | None":
        """Return the packets of a camera's frames, or None if they hold any from outside the episode."""
        index, frames = excerpt.file.index, excerpt.frames
        if index.container not in _CONTAINERS or index.codec not in _CODECS or index.packet_pts is None:
            return None
        if (np.diff(frames) != 1).any():
            return None
        first = int(index.key_packets[frames[excerpt.trimmed]])
        keyframe = np.flatnonzero(index.frame_packets[frames[: excerpt.trimmed + 1]] == first)
        if not len(keyframe):
            return None
        packets = index.frame_packets[frames[keyframe[0] :]] - first
        if packets.min() < 0 or packets.max() >= len(packets):
            return None
        kind, lead = (index.codec, index.header, index.lossless), excerpt.trimmed - int(keyframe[0])
        return cls(excerpt.file.path, first, np.argsort(packets), kind, index.lossless, lead)

    @property
    def end(self) -> int:
        return self.first + len(self.positions)

    @property
    def delay(self) -> int:
        """By how many frames decoding must run ahead of showing."""
        return int((np.arange(len(self.positions)) - self.positions).max())


@dataclass(frozen=True)
class Clip:
    """One camera's frames in one episode."""

    packets: Packets
    video: Video  # `pack` gives it its path and its start
    is_scratch: bool  # whether its file was written for this, and may be deleted


def pack(clips: Sequence[Clip], fps: float, new_file: Callable[[str], Path]) -> list[Video]:
    """Write the clips into new files, in order and at exactly `fps`. Returns where each one lies."""
    delay, tick = max(clip.packets.delay for clip in clips), 1 / Fraction(fps).limit_denominator(1001)
    videos: list[Video] = []
    with ExitStack() as writing, _Reader() as reader:
        output, previous = None, None
        for clip in clips:
            template, packets = reader.read(clip.packets)
            if output is None or previous is None or output.is_full or not _may_follow(previous, clip):
                writing.close()
                path = new_file(".mp4")
                container = writing.enter_context(av.open(str(path), "w", options={"movflags": "faststart"}))
                if clip.packets.is_lossless:
                    container.metadata["comment"] = LOSSLESS.comment
                output = _Output(path, container, container.add_stream_from_template(template, opaque=True))
                output.stream.time_base = tick
            start = float((output.frames + clip.packets.lead) * tick)
            videos.append(replace(clip.video, path=output.path, start=start))
            output.append(packets, clip.packets, delay, tick)
            if clip.is_scratch:
                clip.packets.path.unlink()
            previous = clip
    return videos


def _may_follow(previous: Clip, clip: Clip) -> bool:
    """Return whether a clip can follow another in one file.

    In H.264 and HEVC, a keyframe inside a file may continue the count of the frames before it.
    """
    before, own = previous.packets, clip.packets
    is_next = (before.path, before.end) == (own.path, own.first)
    starts_afresh = own.first == 0 or clip.video.codec not in ("h264", "hevc")
    return before.kind == own.kind and (is_next or starts_afresh)


@dataclass
class _Output:
    path: Path
    container: Any
    stream: Any
    frames: int = 0
    size: int = 0

    @property
    def is_full(self) -> bool:
        return self.size >= _FILE_BYTES

    def append(self, packets: Iterator[av.Packet], where: Packets, delay: int, tick: Fraction) -> None:
        start = self.frames
        for position, packet in zip(where.positions.tolist(), packets, strict=False):
            packet.stream, packet.time_base = self.stream, tick
            packet.pts, packet.dts, packet.duration = start + position, self.frames - delay, 1
            self.frames, self.size = self.frames + 1, self.size + packet.size
            self.container.mux(packet)
        if self.frames - start < len(where.positions):
            raise InputError(f"{where.path} changed during the export. Run the command again.")


class _Reader(ExitStack):
    """Reads on in the file that it has open, since many episodes may share one."""

    _path: Path | None = None
    _next = 0

    def read(self, wanted: Packets) -> tuple[Any, Iterator[av.Packet]]:
        """Return the file's stream and the packets, all of which the caller must take."""
        if wanted.path != self._path or wanted.first < self._next:
            self.close()
            container, self._stream = self.enter_context(opened(wanted.path))
            self._packets = (packet for packet in container.demux(self._stream) if packet.size)
            self._path, self._next = wanted.path, 0
        skipped, self._next = wanted.first - self._next, wanted.end
        return self._stream, islice(self._packets, skipped, skipped + len(wanted.positions))
