"""Crop and resize images, and convert them to floats. Conversion, training and serving share this code."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, overload

import numpy as np

if TYPE_CHECKING:
    import av
    import torch

# FFmpeg's constants, some of which older PyAV does not name.
_BILINEAR = 0x2
# Accurate rounding and full chroma. Without them, scaling darkens by 1.5 levels and halves colour resolution.
_EXACT_COLOUR = 0x40000 | 0x2000 | 0x4000
_LIMITED_RANGE, _FULL_RANGE = 1, 2
_BT470BG, _SMPTE170M = 5, 6  # one matrix, but older PyAV takes the first to mean "as the last frame"

_per_thread = threading.local()


@overload
def to_unit_float(frames: np.ndarray) -> np.ndarray: ...
@overload
def to_unit_float(frames: "torch.Tensor") -> "torch.Tensor": ...
def to_unit_float(frames: Any) -> Any:
    """Convert uint8 to exactly `float32(u / 255)`, for an array or for a tensor on any device."""
    if not str(frames.dtype).endswith("uint8"):
        raise TypeError(f"Frames must be uint8, and these are {frames.dtype}.")
    if isinstance(frames, np.ndarray):
        return np.divide(frames, np.float32(255), dtype=np.float32)
    floats = frames.float()
    # CUDA would multiply by the reciprocal of a Python number, which is off by one bit for half the values.
    return floats.div_(floats.new_full((), 255))


def stored_size(height: int, width: int, size: int | None) -> tuple[int, int]:
    """Return the height and width at which a frame is stored.

    The longer side is at most `size`, and the other is rounded down.
    """
    if size is None or max(height, width) <= size:
        return height, width
    return _fitted(height, width, size)


def _fitted(height: int, width: int, side: int) -> tuple[int, int]:
    longest = max(height, width)
    return max(1, height * side // longest), max(1, width * side // longest)


class Crop(TypedDict):
    """The part of a camera's frames that is stored. It is plain data, since a model file holds it."""

    edges: Sequence[float]  # left, top, right and bottom, as fractions of the upright frame
    whole: Sequence[int]  # the height and width of the upright frames that were recorded


def crop_box(edges: Sequence[float], height: int, width: int) -> tuple[int, int, int, int]:
    """Return a crop's left, top, right and bottom in the pixels of a frame. It keeps at least one."""
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(edges, (width, height) * 2, strict=True)
    )
    left, top = min(left, width - 1), min(top, height - 1)
    return left, top, max(right, left + 1), max(bottom, top + 1)


def cropped_size(edges: Sequence[float], height: int, width: int) -> tuple[int, int]:
    """Return the height and width of a frame's crop, before it is scaled."""
    left, top, right, bottom = crop_box(edges, height, width)
    return bottom - top, right - left


def crop_and_resize(rgb: np.ndarray, edges: Sequence[float], height: int, width: int) -> np.ndarray:
    """Cut the crop out of a whole, upright frame (H, W, 3), and scale it to this size."""
    left, top, right, bottom = crop_box(edges, *rgb.shape[-3:-1])
    return resize(np.ascontiguousarray(rgb[..., top:bottom, left:right, :], like=rgb), height, width)


@functools.singledispatch  # an ONNX graph cannot call FFmpeg, and has this filter as an operator
def resize(rgb: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scale uint8 RGB (H, W, 3) with the antialiased bilinear filter that `convert` uses."""
    if rgb.shape[:2] == (height, width):
        return rgb
    import av

    return video_frame_to_rgb(av.VideoFrame.from_ndarray(rgb, format="rgb24"), height, width)


def video_frame_to_rgb(frame: "av.VideoFrame", height: int, width: int) -> np.ndarray:
    """Resize a video frame and convert it to uint8 RGB, by its own colour range and matrix.

    A frame that keeps its size gets FFmpeg's default conversion, and so the same pixels as in LeRobot.
    That conversion is about one level darker than the exact one that resizing uses.
    """
    if (frame.height, frame.width) != (height, width):
        # Scaling into planes and then interleaving gives the same pixels as one step, in half the time.
        frame = _reformat(frame, height, width, "gbrp", _BILINEAR | _EXACT_COLOUR)
    return np.ascontiguousarray(_reformat(frame, height, width, "rgb24", _BILINEAR).to_ndarray())


def _reformat(frame: "av.VideoFrame", height: int, width: int, layout: str, flags: int) -> "av.VideoFrame":
    """Convert a frame with this thread's reformatter for the pixel format `layout`."""
    if not hasattr(_per_thread, layout):
        from av.video.reformatter import VideoReformatter

        setattr(_per_thread, layout, VideoReformatter())  # keeps its filter from one frame to the next
    options = {"threads": 1} if _reformatter_reads_tags() else _colour_arguments(frame)
    return getattr(_per_thread, layout).reformat(frame, width, height, layout, interpolation=flags, **options)


@functools.cache
def _reformatter_reads_tags() -> bool:
    """Return whether PyAV is new enough to apply a frame's colour range and matrix by itself."""
    import av

    return int(av.__version__.partition(".")[0]) >= 17


def _colour_arguments(frame: "av.VideoFrame") -> dict[str, int]:
    """Return the arguments that make older PyAV, which LeRobot pins, apply the frame's range and matrix.

    It does so only if the source and destination ranges differ.
    """
    if frame.format.is_rgb:
        return {}
    is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return {
        "src_colorspace": _SMPTE170M if frame.colorspace == _BT470BG else frame.colorspace,
        "src_color_range": _FULL_RANGE if is_full else _LIMITED_RANGE,
        "dst_color_range": _LIMITED_RANGE if is_full else _FULL_RANGE,
    }


def letterbox(images: "torch.Tensor", side: int) -> "torch.Tensor":
    """Resize float (B, 3, H, W) in [0, 1] to fit a square, and centre it on black.

    An odd pixel of padding goes to the bottom or the right.
    """
    from torch.nn import functional

    height, width = _fitted(images.shape[-2], images.shape[-1], side)
    if (height, width) != images.shape[-2:]:
        images = functional.interpolate(images, (height, width), mode="bilinear", antialias=True)
    if height == width == side:
        return images
    top, left = (side - height) // 2, (side - width) // 2
    return functional.pad(images, (left, side - width - left, top, side - height - top))


def rotate_and_flip(rgb: np.ndarray, degrees: int, flip: str | None) -> np.ndarray:
    """Rotate an image (H, W, 3) clockwise by a multiple of 90 degrees, then mirror it if `flip` is set."""
    rgb = np.rot90(rgb, -degrees // 90, axes=(-3, -2))
    return np.ascontiguousarray(np.flip(rgb, -3 if flip == "vertical" else -2) if flip else rgb, like=rgb)


def rotated_size(height: int, width: int, degrees: int) -> tuple[int, int]:
    """Return the height and width after a rotation by `degrees`, or equally before it."""
    return (width, height) if degrees % 180 else (height, width)
