"""Clips decoded straight from video files, frame for frame as `convert` would store them."""

import copy
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer

from egopipe.base.console import progress
from egopipe.base.errors import InputError
from egopipe.data.loaders.clip_sources import Video
from egopipe.data.sources.display import VIDEO_SUFFIXES, Display, class_of
from egopipe.data.sources.listing import find_files
from egopipe.data.sources.pairing import pair_alone
from egopipe.data.sources.video_file import VideoFile, open_container, opened
from egopipe.images import stored_size

IDLE_DECODERS = 16  # each holds a file and several frames at full size


class Probe(NamedTuple):
    """What the first opening of a video found out. FFmpeg decodes a frame for it, which later ones save."""

    container_format: str
    stream: int
    display: Display  # unused, so that each decoder can have a copy


class VideoClips:
    def __init__(self, root: Path, longest_side: int, threads: int) -> None:
        found = _labelled_videos(root)
        self._files = [VideoFile(path) for _, _, path in found]
        self._frame_numbers = _scan(self._files, threads)
        self.videos = [
            Video(name, label, len(numbers))
            for (name, label, _), numbers in zip(found, self._frame_numbers, strict=True)
        ]
        self._longest_side = longest_side
        self._probes: dict[VideoFile, Probe] = {}
        self._idle: list[SeekingDecoder] = []  # the longest unused first
        self._lock = threading.Lock()

    def read(self, video: int, frames: np.ndarray) -> np.ndarray:
        file = self._files[video]
        decoder = self._take_idle(file) or SeekingDecoder(file, self._longest_side, self._probes)
        try:
            return decoder.read(self._frame_numbers[video][frames])
        finally:
            with self._lock:
                self._idle.append(decoder)
            self._close_all_but(IDLE_DECODERS)

    def close(self) -> None:
        self._close_all_but(0)

    def _take_idle(self, file: VideoFile) -> "SeekingDecoder | None":
        with self._lock:
            places = [place for place, decoder in enumerate(self._idle) if decoder.file is file]
            return self._idle.pop(places[-1]) if places else None

    def _close_all_but(self, kept: int) -> None:
        with self._lock:
            surplus = [self._idle.pop(0) for _ in range(len(self._idle) - kept)]
        for decoder in surplus:
            decoder.close()


def _labelled_videos(root: Path) -> list[tuple[str, str, Path]]:
    """The id, class and path of each video."""
    paths = find_files(root, VIDEO_SUFFIXES) if root.is_dir() else {}
    if not paths:
        kinds = ", ".join(VIDEO_SUFFIXES)
        raise InputError(f"{root} is neither a store nor a folder with videos ({kinds}). Check the path.")
    found = []
    for name, path in paths.items():
        if (label := class_of(name)) is None:
            raise InputError(f"{path} has no class. Move it into a folder of {root} that is named after one.")
        found.append((name, label, path))
    return found


def _scan(files: list[VideoFile], threads: int) -> list[np.ndarray]:
    """Each video's frame at each tick of a steady rate. Packets are counted, since headers can be wrong."""
    with progress("Indexing", len(files), "videos") as advance, ThreadPoolExecutor(threads) as pool:

        def scan(file: VideoFile) -> np.ndarray:
            advance()
            return pair_alone(file, None).frames

        return list(pool.map(scan, files))


class SeekingDecoder:
    """Keeps one video open between clips. For one thread at a time."""

    def __init__(self, file: VideoFile, longest_side: int, probes: dict[VideoFile, Probe]) -> None:
        self.file = file
        self._longest_side, self._probes = longest_side, probes
        self._resources = ExitStack()
        self._container, self._stream = self._open()
        self._stream.codec_context.thread_count = 1  # clips are decoded side by side instead
        self._display: Display | None = None

    def read(self, frames: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(frames, return_inverse=True)
        pictures = []
        if self.file.index.packet_pts is not None:
            with suppress(av.FFmpegError):
                pictures = [self._shown(frame) for frame in self._seek(distinct, self.file.index.packet_pts)]
        if len(pictures) < len(distinct):
            # The slow way reads files in which seeking goes astray, and explains those that are damaged.
            pictures = [self._shown(frame) for frame in self.file.decode(distinct)]
        return np.stack([pictures[place] for place in places])

    def close(self) -> None:
        self._resources.close()

    def _open(self) -> tuple[InputContainer, av.VideoStream]:
        if probe := self._probes.get(self.file):
            with suppress(av.FFmpegError):  # the full opening below explains it
                options = {"skip_frame": "all", "threads": "1"}
                container = open_container(self.file.path, options, probe.container_format)
                self._resources.enter_context(container)
                return container, cast(av.VideoStream, container.streams[probe.stream])
        return self._resources.enter_context(opened(self.file.path))

    def _seek(self, frames: np.ndarray, packet_pts: np.ndarray) -> Iterator[av.VideoFrame]:
        """The frames, known by their time stamps, in order and for as long as each turns up whole."""
        index = self.file.index
        wanted = packet_pts[index.frame_packets[frames]].tolist()
        keyframe = int(packet_pts[index.key_packets[frames[0]]])
        for frame in self._decode_from(keyframe, set(wanted)):
            if frame.is_corrupt or frame.pts is None or frame.pts > wanted[0]:
                return
            if frame.pts == wanted[0]:
                yield frame
                del wanted[0]
                if not wanted:
                    return

    def _decode_from(self, keyframe: int, unread: set[int | None]) -> Iterator[av.VideoFrame]:
        """Decodes no more than the packets with the `unread` time stamps need."""
        codec = self._stream.codec_context
        self._container.seek(keyframe, stream=self._stream)
        for packet in dropwhile(lambda each: each.pts != keyframe, self._container.demux(self._stream)):
            if self.file.index.codec == "h264":  # elsewhere a "non-reference" frame may still be needed
                codec.skip_frame = "DEFAULT" if packet.pts in unread else "NONREF"
            yield from packet.decode()
            unread.discard(packet.pts)
            if not unread:
                yield from codec.decode(None)  # gives up the frames that it holds back for reordering
                return

    def _shown(self, frame: av.VideoFrame) -> np.ndarray:
        if self.file not in self._probes:
            container_format = self._container.format.name.partition(",")[0]
            self._probes[self.file] = Probe(
                container_format, self._stream.index, Display(self._stream, frame)
            )
        display = self._display = self._display or copy.copy(self._probes[self.file].display)
        return display.rgb(frame, stored_size(display.height, display.width, self._longest_side))
