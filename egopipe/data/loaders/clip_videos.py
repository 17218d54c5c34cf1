"""Decode clips directly from video files, with the same frames that `convert` would store."""

import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np

from egopipe.base.console import progress
from egopipe.base.errors import InputError
from egopipe.data.loaders.clip_sources import LabelledVideo
from egopipe.data.sources.formats.video import VIDEO_SUFFIXES, class_of
from egopipe.data.sources.formats.video.pairing import pair_alone
from egopipe.data.sources.io.display import Display
from egopipe.data.sources.io.video_file import Decoder, DecoderPool, VideoFile
from egopipe.data.sources.listing import FileTree
from egopipe.images import stored_size

IDLE_DECODERS = 16  # each holds a file and several frames at full size


class ClipDecoder(Decoder):
    display: Display | None = None  # one for each decoder, since a display is not thread-safe


class VideoClips:
    """A `ClipSource` for a folder laid out as `root/class/*.mp4`."""

    def __init__(self, root: Path, longest_side: int, threads: int) -> None:
        found = _labelled_videos(root)
        self._files = [VideoFile(path) for _, _, path in found]
        self._frame_numbers = _scan(self._files, threads)
        self.videos = [
            LabelledVideo(name, label, len(numbers))
            for (name, label, _), numbers in zip(found, self._frame_numbers, strict=True)
        ]
        self._longest_side = longest_side
        self._displays: dict[VideoFile, Display] = {}  # templates, which each decoder copies
        self._decoders: DecoderPool[ClipDecoder] = DecoderPool(IDLE_DECODERS)

    def read(self, video: int, frames: np.ndarray) -> np.ndarray:
        file = self._files[video]
        distinct, places = np.unique(self._frame_numbers[video][frames], return_inverse=True)
        with self._decoders.borrow(file, self._open) as decoder:
            images = [self._to_rgb(decoder, frame) for frame in file.decode(distinct, decoder)]
        return np.stack([images[place] for place in places])

    def close(self) -> None:
        self._decoders.close()

    def _open(self, file: VideoFile) -> ClipDecoder:
        return ClipDecoder(file, quickly=file in self._displays)

    def _to_rgb(self, decoder: ClipDecoder, frame: av.VideoFrame) -> np.ndarray:
        """Convert a frame to RGB as a player would show it, at the size that `convert` would store."""
        if decoder.video not in self._displays:
            self._displays[decoder.video] = Display(decoder.stream, frame)
        display = decoder.display = decoder.display or copy.copy(self._displays[decoder.video])
        return display.rgb(frame, stored_size(display.height, display.width, self._longest_side))


def _labelled_videos(root: Path) -> list[tuple[str, str, Path]]:
    """Return the id, class and path of each video."""
    names = FileTree.on_disk(root).by_id(VIDEO_SUFFIXES) if root.is_dir() else {}
    paths = {episode: root / name for episode, name in names.items()}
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
    """Return each video's frame number at each tick of a constant rate.

    It counts packets, since headers can be wrong.
    """
    with progress("Indexing", len(files), "videos") as advance, ThreadPoolExecutor(threads) as pool:

        def scan(file: VideoFile) -> np.ndarray:
            advance()
            return pair_alone(file, None).frames

        return list(pool.map(scan, files))
