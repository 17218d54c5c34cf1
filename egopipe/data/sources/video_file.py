"""A video file as a numbered sequence of frames, any of which can be decoded exactly."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from egopipe.base.errors import InputError
from egopipe.data.sources import limits

# Playlists are not among them: one that is named like a video could point at any file or host.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,nut,gif,h264,hevc,obu,m4v,yuv4mpegpipe,mxf"
_LONG_FILE_FRAMES, _KEPT_OPEN = 2000, 8
_REMEDY = "Copy or download it again."

# A caller with more cores than videos raises this in the thread that decodes.
decoder_threads = ContextVar("decoder_threads", default=1)


@dataclass(frozen=True)
class VideoIndex:
    """What one pass over the packets tells. Frames are numbered from 0 in the order that they are shown."""

    codec: str
    lossless: bool
    height: int  # as coded, before any rotation
    width: int
    has_audio: bool
    cut_short: bool  # the file ends before its own index does
    times: np.ndarray  # float64 seconds, by frame
    interval: float  # the usual time between two frames
    frame_packets: np.ndarray  # by frame, the number of its packet
    key_packets: np.ndarray  # by frame, the packet from which to start decoding
    packet_pts: np.ndarray | None  # None where time stamps do not identify frames, which are then counted
    packet_hashes: np.ndarray
    header: bytes  # all else that decides the pixels

    def __len__(self) -> int:
        return len(self.times)


class VideoFile:
    """Safe across threads. `frames` below are frame numbers in ascending order, and may repeat."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._index: VideoIndex | None = None

    @property
    def index(self) -> VideoIndex:
        with self._lock:
            if self._index is None:
                with opened(self.path) as (container, stream):
                    self._index = _read_index(self.path, container, stream)
            return self._index

    def digest(self, frames: np.ndarray) -> str:
        """A hash of the packets that these frames need, whatever else the file holds."""
        index = self.index
        first, last = self._packets_needed(frames)
        digest = hashlib.sha256(index.header)
        digest.update(index.packet_hashes[first : last + 1].tobytes())
        digest.update((index.frame_packets[frames] - first).astype("<i8").tobytes())
        return digest.hexdigest()

    def decode(self, frames: np.ndarray) -> Iterator[av.VideoFrame]:
        """Exactly these frames, as coded. Raises InputError rather than give a neighbour or a patched one."""
        done = 0
        try:
            for number, frame in self._numbered_frames(frames):
                if frame.is_corrupt:
                    break
                while done < len(frames) and frames[done] == number:
                    yield frame
                    done += 1
                if done == len(frames):
                    return
        except av.FFmpegError as error:
            raise self._undecodable(frames[done], str(error.strerror)) from error
        raise self._undecodable(frames[done], "its data is damaged or missing")

    def _undecodable(self, frame: int, cause: str) -> InputError:
        return InputError(
            f"{self.path}: cannot decode frame {frame} of {len(self.index)}: {cause}. {_REMEDY}"
        )

    def _packets_needed(self, frames: np.ndarray) -> tuple[int, int]:
        index = self.index
        if index.packet_pts is None:
            return 0, len(index.packet_hashes) - 1
        return int(index.key_packets[frames[0]]), int(index.frame_packets[frames].max())

    def _numbered_frames(self, frames: np.ndarray) -> Iterator[tuple[int, av.VideoFrame]]:
        index = self.index
        first, last = self._packets_needed(frames)
        if index.packet_pts is None:
            yield from enumerate(self._decode_packets(first, last))
            return
        numbers = dict(
            zip(index.packet_pts[index.frame_packets[frames]].tolist(), frames.tolist(), strict=True)
        )
        for frame in self._decode_packets(first, last):
            yield numbers.get(frame.pts, -1), frame

    def _decode_packets(self, first: int, last: int) -> Iterator[av.VideoFrame]:
        # Seeking is not exact in every container, so the second attempt reads from the start.
        for seek in (first > 0, False):
            keep_open = seek and len(self.index) >= _LONG_FILE_FRAMES
            with _long_files.borrow(self) if keep_open else opened(self.path) as (container, stream):
                if not stream.codec_context.is_open:
                    stream.codec_context.thread_count = decoder_threads.get()
                    stream.codec_context.thread_type = "AUTO"
                packets = self._packets_from(first, container, stream, seek)
                fed = False
                for packet in islice(packets, last + 1 - first):
                    fed = True
                    yield from stream.decode(packet)
                if fed:
                    yield from stream.decode(None)
                    return

    def _packets_from(
        self, first: int, container: InputContainer, stream: VideoStream, seek: bool
    ) -> Iterator[av.Packet]:
        pts = self.index.packet_pts
        if pts is None:
            return _packets(container, stream)
        start = int(pts[first])
        if seek:
            try:
                container.seek(start, stream=stream)
            except av.FFmpegError:
                return iter(())
        return dropwhile(lambda packet: packet.pts != start, _packets(container, stream))


class _OpenFiles:
    """Opening a file reads its whole table of frames. Doing so for each episode would take quadratic time."""

    def __init__(self) -> None:
        self._idle: list[tuple[VideoFile, ExitStack, tuple[InputContainer, VideoStream]]] = []
        self._lock = threading.RLock()  # the garbage collector may end a borrowing at any moment

    @contextmanager
    def borrow(self, video: VideoFile) -> Iterator[tuple[InputContainer, VideoStream]]:
        with self._lock:
            if entry := next((entry for entry in self._idle if entry[0] is video), None):
                self._idle.remove(entry)
        if entry is None:
            closer = ExitStack()
            entry = (video, closer, closer.enter_context(opened(video.path)))
        try:
            yield entry[2]
        finally:
            with self._lock:
                self._idle.append(entry)
                if len(self._idle) > _KEPT_OPEN:
                    self._idle.pop(0)[1].close()


_long_files = _OpenFiles()


def open_container(
    path: Path, options: dict[str, str], container_format: str | None = None
) -> InputContainer:
    # Before release 19, which dropped this argument, PyAV fails on a tag that is not UTF-8.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(str(path.absolute()), "r", format=container_format, options=options, **lenient)


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """The file and its video stream: the default one, or the largest of several. Cover art is none."""
    limits.check_file(path)
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(limits.MAX_FRAME_SIDE**2), "threads": "1"}
    try:
        container = open_container(path, options)
    except av.FFmpegError as error:
        raise InputError(
            f"{path} ({path.stat().st_size:,} bytes) is truncated or is not a video: "
            f"{error.strerror}. {_REMEDY}"
        ) from error
    with container:
        moving = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        streams = [stream for stream in moving if stream.codec_context is not None]
        if not streams:
            raise InputError(f"{path} holds no video stream that can be decoded. Remove or replace the file.")
        yield (
            container,
            max(streams, key=lambda s: (bool(s.disposition & Disposition.default), s.width * s.height)),
        )


def _packets(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


_PACKET = np.dtype([("pts", "i8"), ("stamped", "?"), ("key", "?"), ("shown", "?"), ("hash", "S12")])


def _read_index(path: Path, container: InputContainer, stream: VideoStream) -> VideoIndex:
    decoder = stream.codec_context
    limits.check_frame_size(decoder.height, decoder.width, path)
    packets, cut_short = _scan(container, stream)
    size = path.stat().st_size
    if hasattr(stream, "index_entries") and len(entries := stream.index_entries):  # PyAV 17 and later
        cut_short |= entries[-1].pos + entries[-1].size > size
    if not (packets["key"].any() and packets["shown"].any() and decoder.width):
        raise InputError(f"{path} ({size:,} bytes) holds no whole frame. {_REMEDY}")

    pts = packets["pts"]
    shown = np.flatnonzero(packets["shown"])
    # AVI stamps its packets in the order of decoding.
    identified = packets["stamped"].all() and len(np.unique(pts[shown])) == len(shown)
    identified = identified and container.format.name != "avi"
    if identified:
        keys = np.flatnonzero(packets["key"])
        keys = keys[np.argsort(pts[keys])]
        shown = shown[np.argsort(pts[shown])]
        shown = shown[pts[shown] >= pts[keys[0]]]  # a stream that was cut can start with undecodable frames
        key_packets = keys[np.searchsorted(pts[keys], pts[shown], side="right") - 1]
    else:
        key_packets = np.zeros_like(shown)
    if packets["stamped"].all() and stream.time_base:
        times = np.sort(pts[shown]) * stream.time_base.numerator / stream.time_base.denominator
    else:
        times = np.arange(len(shown)) / float(stream.guessed_rate or 25)

    colour = (decoder.pix_fmt, decoder.color_range, decoder.colorspace, decoder.color_trc)
    return VideoIndex(
        codec=decoder.codec.canonical_name,
        lossless=not decoder.codec.lossy,
        height=decoder.height,
        width=decoder.width,
        has_audio=bool(container.streams.audio),
        cut_short=cut_short,
        times=times,
        interval=float(np.median(np.diff(times))) if len(times) > 1 else 1e-3,
        frame_packets=shown,
        key_packets=key_packets,
        packet_pts=pts if identified else None,
        packet_hashes=packets["hash"],
        header=repr((decoder.height, decoder.width, colour)).encode() + (decoder.extradata or b""),
    )


def _scan(container: InputContainer, stream: VideoStream) -> tuple[np.ndarray, bool]:
    """The whole packets, and whether a broken one ended the scan."""
    is_vp8 = stream.codec_context.codec.canonical_name == "vp8"
    rows = []
    broken = False
    try:
        for packet in _packets(container, stream):
            if broken := packet.is_corrupt:
                break
            content = memoryview(packet)
            hidden = packet.is_discard or (is_vp8 and not content[0] & 0x10)  # VP8's show_frame bit
            digest = hashlib.sha256(content).digest()[:12]
            rows.append((packet.pts or 0, packet.pts is not None, packet.is_keyframe, not hidden, digest))
    except av.FFmpegError:
        broken = True
    return np.array(rows, _PACKET), broken
