"""An environment's images as RGB frames, and an episode's frames as a small video."""

import io
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from egopipe import images
from egopipe.sim.suite import View

_MAX_FPS, _MAX_FRAMES, _MAX_SIDE = 10, 300, 320
_VP9 = {"crf": "30", "b": "0", "deadline": "realtime", "cpu-used": "8", "g": "30", "threads": "1"}


def as_rgb(image: Any) -> np.ndarray:
    """Return uint8 (H, W, 3) for an image that may have its channels first, or floats from 0 to 1."""
    pixels = np.asarray(image)
    if pixels.shape[2] != 3:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype.kind == "f":
        pixels = np.rint(pixels * 255)
    return pixels.clip(0, 255).astype(np.uint8)


def scaled(pixels: np.ndarray, view: View) -> np.ndarray:
    """Bring the pixels of a view to its size, with the filter that conversion and the policy use."""
    return images.resize(np.ascontiguousarray(pixels), view.height, view.width)


def frame_stride(steps: int, fps: float) -> int:
    """Return the steps from one frame of an episode's video to the next."""
    return max(round(fps / _MAX_FPS), math.ceil(steps / _MAX_FRAMES))


def video_frame(image: Any) -> Any:
    from PIL import Image

    frame = Image.fromarray(as_rgb(image))
    frame.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return frame


def encode_webm(frames: Sequence[Any], seconds_each: float) -> bytes:
    """Encode what `video_frame` gave as VP9, which browsers play without the system's codecs."""
    import av

    webm, rate = io.BytesIO(), Fraction(1 / seconds_each).limit_denominator(1000)
    with av.open(webm, "w", format="webm") as container:
        stream = container.add_stream("libvpx-vp9", rate=rate, options=_VP9)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return webm.getvalue()
