"""Encode a camera's frames into a dataset's video."""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.frame import PictureType

from .layout import LOSSLESS_COMMENT
from .stats import Pixels, Stats


@dataclass(frozen=True)
class Encoding:
    codec: str
    pix_fmt: str
    options: Mapping[str, str]
    comment: str = ""


# Both take frames of any size, and keep the colour of every pixel apart.
_QUICK = {"preset": "ultrafast", "threads": "1"}
LOSSLESS = Encoding("libx264rgb", "rgb24", {"qp": "0", "g": "30", **_QUICK}, comment=LOSSLESS_COMMENT)
COMPACT = Encoding("libx264", "yuv444p", {"crf": "15", "g": "10", **_QUICK})


@dataclass(frozen=True)
class Video:
    """A finished video file that waits for `DatasetWriter.add`. Episodes of one call may share a file."""

    path: Path
    height: int
    width: int
    codec: str
    pix_fmt: str
    stats: Stats
    start: float = 0.0  # the time of the episode's first frame


class VideoEncoder:
    """Encode one camera's frames into a file."""

    def __init__(self, path: Path, height: int, width: int, fps: float, encoding: Encoding) -> None:
        self._path, self._frames, self._pixels = path, 0, Pixels()
        self._file = av.open(str(path), "w")
        self._file.metadata["comment"] = encoding.comment
        self._tick = 1 / Fraction(fps).limit_denominator(1001)
        stream: Any = self._file.add_stream(encoding.codec, 1 / self._tick, dict(encoding.options))
        stream.height, stream.width, stream.pix_fmt = height, width, encoding.pix_fmt
        self._stream = stream

    def add(self, frame: np.ndarray | av.VideoFrame) -> None:
        """Append a frame: uint8 RGB (H, W, 3), or a decoded one."""
        self._pixels.see(frame)
        if isinstance(frame, np.ndarray):
            frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(frame), format="rgb24")
        # A decoded frame still has the clock and the keyframes of its own file.
        frame.pts, frame.time_base, frame.pict_type = self._frames, self._tick, PictureType.NONE
        self._file.mux(self._stream.encode(frame))
        self._frames += 1

    def close(self) -> Video:
        """Finish the file, which must have a frame."""
        stream, self._stream = self._stream, None
        with self._file:
            self._file.mux(stream.encode())
            codec = stream.codec_context.codec.canonical_name
            return Video(self._path, stream.height, stream.width, codec, stream.pix_fmt, self._pixels.stats())
