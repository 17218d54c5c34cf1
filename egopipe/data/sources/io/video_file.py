"""Indexes a video file, and decodes exactly the frames that are asked for."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from egopipe.base.errors import InputError
from egopipe.data.lerobot_files.layout import LOSSLESS_COMMENT
from egopipe.data.sources import limits

# Playlists are excluded, since one named like a video could point at any file or host.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,nut,gif,h264,hevc,obu,m4v,yuv4mpegpipe,mxf"
_LONG_FILE_FRAMES, _KEPT_OPEN = 2000, 8
_REMEDY = "Copy or download it again."
_Decoder = TypeVar("_Decoder", bound="Decoder")

# A caller with more cores than videos raises this in the thread that decodes.
decoder_threads = ContextVar("decoder_threads", default=1)


@dataclass(frozen=True)
class VideoIndex:
    """The index of a video, built from one pass over its packets.

    Frames are numbered from 0 in display order.
    """

    container: str  # FFmpeg's name for the file's format
    stream: int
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
    header: bytes  # the size, colour tags and codec data, which also affect the pixels

    def __len__(self) -> int:
        return len(self.times)


class VideoFile:
    """A thread-safe video file. Its methods take `frames`: ascending frame numbers, which may repeat."""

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
        """Returns a hash of the packets that these frames need, whatever else the file holds."""
        index = self.index
        first, last = self._packets_needed(frames)
        digest = hashlib.sha256(index.header)
        digest.update(index.packet_hashes[first : last + 1].tobytes())
        digest.update((index.frame_packets[frames] - first).astype("<i8").tobytes())
        return digest.hexdigest()

    def decode(self, frames: np.ndarray, decoder: "Decoder | None" = None) -> Iterator[av.VideoFrame]:
        """Yields exactly these frames, unrotated. Raises InputError rather than give a nearby or concealed
        frame.

        A caller that keeps the file open passes its `decoder`.
        """
        done, cause = 0, "its data is damaged or missing"
        # Seeking is not exact in every container, so a second attempt reads from the start.
        can_seek = self.index.packet_pts is not None and (decoder or self._packets_needed(frames)[0] > 0)
        for seek in (True, False) if can_seek else (False,):
            try:
                with self._decoder(decoder, seek) as own:
                    for number, frame in own.frames(
                        frames[done:], *self._packets_needed(frames[done:]), seek
                    ):
                        if frame.is_corrupt:
                            break
                        while done < len(frames) and frames[done] == number:
                            yield frame
                            done += 1
                        if done == len(frames):
                            return
            except av.FFmpegError as error:
                limits.raise_if_machine_fault(error, self.path)
                cause = str(error.strerror)
        raise InputError(
            f"{self.path}: cannot decode frame {frames[done]} of {len(self.index)}: {cause}. {_REMEDY}"
        )

    def decode_few(self, frames: np.ndarray) -> Iterator[av.VideoFrame]:
        """Yields frames that lie far apart, each from its own keyframe, without decoding those between."""
        for run in np.split(frames, 1 + np.flatnonzero(np.diff(self.index.key_packets[frames]))):
            yield from self.decode(run)

    def _decoder(self, given: "Decoder | None", seek: bool) -> AbstractContextManager["Decoder"]:
        if seek and given:
            return nullcontext(given)
        # Opening a file reads its whole table of frames, and doing so for each episode takes quadratic time.
        is_long = len(self.index) >= _LONG_FILE_FRAMES
        return _long_files.borrow(self, Decoder) if seek and is_long else closing(Decoder(self))

    def _packets_needed(self, frames: np.ndarray) -> tuple[int, int]:
        index = self.index
        if index.packet_pts is None:
            return 0, len(index.packet_hashes) - 1
        return int(index.key_packets[frames[0]]), int(index.frame_packets[frames].max())


class Decoder:
    """An open video file, for one thread at a time."""

    def __init__(self, video: VideoFile, *, quickly: bool = False) -> None:
        """Opens the file. `quickly` skips FFmpeg's probing of frames, so colour tags are unknown at first."""
        self.video, self._resources = video, ExitStack()
        self._container, self.stream = (quickly and self._reopen()) or self._resources.enter_context(
            opened(video.path)
        )
        self._threads = decoder_threads.get()
        self.stream.codec_context.thread_count = self._threads
        self.stream.codec_context.thread_type = "AUTO"

    def close(self) -> None:
        self._resources.close()

    def frames(
        self, wanted: np.ndarray, first: int, last: int, seek: bool
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Decodes the packets `first` to `last`. A frame comes with its number, or -1 if it is not wanted."""
        index, codec = self.video.index, self.stream.codec_context
        if index.packet_pts is None:
            packets = chain(islice(_packets(self._container, self.stream), last + 1), [None])
            yield from enumerate(frame for packet in packets for frame in self.stream.decode(packet))
            return
        stamps = index.packet_pts[index.frame_packets[wanted]].tolist()
        numbers = dict(zip(stamps, wanted.tolist(), strict=True))
        start = int(index.packet_pts[first])
        if seek:
            self._container.seek(start, stream=self.stream)
        # In other codecs a "non-reference" frame may still be needed.
        may_skip = seek and index.codec == "h264" and self._threads == 1
        onward = dropwhile(lambda packet: packet.pts != start, _packets(self._container, self.stream))
        # The closing None makes the decoder give up the frames that it holds back for reordering.
        for packet in chain(islice(onward, last + 1 - first), [None]):
            if may_skip and packet is not None:
                codec.skip_frame = "DEFAULT" if packet.pts in numbers else "NONREF"
            for frame in self.stream.decode(packet):
                yield numbers.get(frame.pts, -1), frame

    def _reopen(self) -> tuple[InputContainer, VideoStream] | None:
        index = self.video.index
        try:
            container = _open_container(
                self.video.path, {"skip_frame": "all", "threads": "1"}, index.container
            )
        except av.FFmpegError:
            return None  # opening it in full explains the fault
        return self._resources.enter_context(container), cast(VideoStream, container.streams[index.stream])


class DecoderPool(Generic[_Decoder]):
    """A thread-safe pool that keeps the most recently used decoders open."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._idle: list[_Decoder] = []  # the longest unused first
        self._lock = threading.RLock()  # the garbage collector may end a borrowing at any moment

    @contextmanager
    def borrow(self, video: VideoFile, make: Callable[[VideoFile], _Decoder]) -> Iterator[_Decoder]:
        with self._lock:
            if decoder := next((each for each in reversed(self._idle) if each.video is video), None):
                self._idle.remove(decoder)
        decoder = decoder or make(video)
        try:
            yield decoder
        finally:
            with self._lock:
                self._idle.append(decoder)
            self.close(keep=self._size)

    def close(self, keep: int = 0) -> None:
        with self._lock:
            surplus = [self._idle.pop(0) for _ in range(len(self._idle) - keep)]
        for decoder in surplus:
            decoder.close()


_long_files: DecoderPool[Decoder] = DecoderPool(_KEPT_OPEN)


def _open_container(
    path: Path, options: dict[str, str], container_format: str | None = None
) -> InputContainer:
    # Before release 19, which dropped this argument, PyAV fails on a tag that is not UTF-8.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(str(path.absolute()), "r", format=container_format, options=options, **lenient)


@contextmanager
def opened(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Opens a file and its default video stream, or else the largest. Cover art does not count."""
    limits.check_file(path)
    options = {"format_whitelist": _CONTAINERS, "max_pixels": str(limits.MAX_FRAME_SIDE**2), "threads": "1"}
    try:
        container = _open_container(path, options)
    except av.FFmpegError as error:
        limits.raise_if_machine_fault(error, path)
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
    """Scans the packets, and works out each frame's time and the keyframe from which it decodes."""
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
        container=container.format.name.partition(",")[0],
        stream=stream.index,
        codec=decoder.codec.canonical_name,
        lossless=not decoder.codec.lossy or container.metadata.get("comment") == LOSSLESS_COMMENT,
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
    """Returns the packets that are whole, and whether a broken one ended the scan."""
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
            if len(rows) > limits.MAX_ROWS:
                limits.check_rows(len(rows), container.name)
    except av.FFmpegError as error:
        limits.raise_if_machine_fault(error, container.name)
        broken = True
    return np.array(rows, _PACKET), broken
