"""Decodes `sensor_msgs/Image` and `CompressedImage` messages."""

from typing import Any

import av
import numpy as np

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Frame
from egopipe.data.sources.io.images import frame_from_bytes, image_header

RAW, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
# Each encoding's name in FFmpeg, and its bytes for a pixel.
_ENCODINGS = {
    "rgb8": ("rgb24", 3),
    "bgr8": ("bgr24", 3),
    "rgba8": ("rgba", 4),
    "bgra8": ("bgra", 4),
    "8UC3": ("bgr24", 3),  # cv_bridge's name for OpenCV's images, unless it is given another
    **dict.fromkeys(("mono8", "8UC1"), ("gray", 1)),
    **dict.fromkeys(("yuv422", "uyvy"), ("uyvy422", 2)),
    **dict.fromkeys(("yuv422_yuy2", "yuyv"), ("yuyv422", 2)),
    **{f"bayer_{order}8": (f"bayer_{order}8", 1) for order in ("rggb", "bggr", "gbrg", "grbg")},
}


def content_of(message: Any) -> str:
    """Returns `depth`, `grey` or `colour`."""
    encoding = (message.encoding if message.__msgtype__ == RAW else message.format).lower()
    if encoding.startswith(("16uc1", "32fc1", "mono16")) or "depth" in encoding:
        return "depth"
    return "grey" if encoding.startswith(("mono", "8uc1")) else "colour"


def header_of(message: Any, where: str) -> tuple[int, int, str]:
    """Returns the height, the width and the codec. Raises InputError if the image is incomplete."""
    if message.__msgtype__ == COMPRESSED:
        return image_header(message.data.tobytes(), where)
    height, width = message.height, message.width
    if message.encoding not in _ENCODINGS:
        raise InputError(
            f"{where} has the encoding {message.encoding!r}, and egopipe reads {', '.join(_ENCODINGS)}. "
            "Leave this camera out with `cameras`."
        )
    limits.check_frame_size(height, width, where)
    if not 0 < width * _ENCODINGS[message.encoding][1] <= message.step or not (
        0 < height * message.step <= len(message.data)
    ):
        raise InputError(
            f"{where} has {len(message.data):,} bytes in lines of {message.step:,}, which is no "
            f"{message.encoding} image of {height}x{width}. Record the episode again, or leave it out."
        )
    return height, width, "raw"


def frame_of(message: Any, where: str, bgr: bool) -> Frame:
    """Returns a message's image as an RGB frame. `bgr` swaps red and blue."""
    if message.__msgtype__ == COMPRESSED:
        # image_transport names the order in which it handed the channels to OpenCV, which expects BGR.
        is_exchanged = "compressed rgb" in message.format
        frame = frame_from_bytes(message.data.tobytes(), where, bgr=bgr != is_exchanged, may_shrink=True)
        # It compresses a Bayer mosaic as a grey image.
        encoding = message.format.partition(";")[0]
        is_mosaic = encoding.startswith("bayer") and encoding in _ENCODINGS
        if is_mosaic and isinstance(frame, np.ndarray) and (frame == frame[..., :1]).all():
            return _rgb(frame[..., :1], encoding, where, bgr)
        return frame
    height, width, _ = header_of(message, where)
    size = _ENCODINGS[message.encoding][1]
    lines = message.data[: height * message.step].reshape(height, message.step)
    return _rgb(lines[:, : width * size].reshape(height, width, size), message.encoding, where, bgr)


def _rgb(pixels: np.ndarray, encoding: str, where: str, bgr: bool) -> np.ndarray:
    layout, size = _ENCODINGS[encoding]
    if layout == "uyvy422":
        layout, pixels = "yuyv422", pixels[..., ::-1]
    if layout != "rgb24":
        pixels = np.ascontiguousarray(pixels[..., 0] if size == 1 else pixels)
        with limits.reading(where, ValueError, AssertionError, av.FFmpegError):
            pixels = av.VideoFrame.from_ndarray(pixels, layout).to_ndarray(format="rgb24")
    return np.ascontiguousarray(pixels[..., ::-1] if bgr else pixels)
