"""Encodes a source's frames into the bytes that the store keeps."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from egopipe import images
from egopipe.config.datasets import Edges, ImageSettings
from egopipe.data.sources.episode import Footage, Frame, Jpeg, Rendered, Turned
from egopipe.data.sources.io.images import decode_flawless_jpeg, decode_jpeg, jpeg_header
from egopipe.data.store.manifest import Codec

RAW_UP_TO = 128  # pixels; JPEG does the most harm to small, sharp images
FULL_CHROMA_UP_TO = 256
_THUMBNAIL_SIDE = 32
_LEAST_THUMBNAIL_SIDE = 20  # from 160 pixels on that is an eighth, which decodes fastest


@dataclass(frozen=True)
class Target:
    """The size and codec with which one camera of one episode is stored."""

    height: int
    width: int
    codec: Codec
    quality: int | None
    subsampling: str | None
    crop: Edges | None = None

    def for_recipe(self) -> dict[str, Any]:
        """Returns what the hash of the stored frames covers."""
        return {key: value for key, value in asdict(self).items() if key != "crop" or value}


def choose_target(footage: Footage, settings: ImageSettings, camera: str) -> Target:
    """Chooses the stored size and codec. By default small lossless frames stay raw, and the rest are JPEG."""
    crop, whole = None if footage.crop else settings.crop_of(camera), (footage.height, footage.width)
    kept = images.cropped_size(crop, *whole) if crop else whole
    height, width = images.stored_size(*kept, settings.size)
    longest = max(kept)
    codec = settings.codec or ("raw" if footage.lossless and longest <= RAW_UP_TO else "jpeg")
    if codec == "raw":
        return Target(height, width, codec, None, None, crop)
    # Large lossy sources already have half the colour resolution, so 4:2:0 loses nothing.
    full_chroma = footage.lossless or longest > max(height, width) or longest <= FULL_CHROMA_UP_TO
    return Target(height, width, codec, settings.quality, "444" if full_chroma else "420", crop)


@dataclass(frozen=True)
class Encoded:
    data: bytes
    thumbnail: np.ndarray  # a subsampled copy, for the health checks
    squared_error: float | None  # mean, against the source at the stored size; None where not measured
    whole: np.ndarray | None = None  # a small copy of the frame before its crop, where that is checked


def encode(frame: Frame, target: Target, where: str, measure: bool = False) -> Encoded:
    """Encodes a frame for the store. `where` names it in errors, and `measure` asks for its squared error."""
    if target.crop:
        frame = _cropped(frame, target.crop, target.height, target.width, where)
    if (
        isinstance(frame, Jpeg)
        and target.codec == "jpeg"
        and jpeg_header(frame.data, where)[:2] == (target.height, target.width)
    ):
        # Keep the JPEG as it is. A small decode checks that training will be able to read it.
        side = _LEAST_THUMBNAIL_SIDE if frame.may_shrink else _THUMBNAIL_SIDE
        small = decode_flawless_jpeg(frame.data, min_height=side, min_width=side)
        if small is not None:
            return Encoded(frame.data, _thumbnail(small), 0.0)
    rgb = to_rgb(frame, target.height, target.width, where, is_lossy=target.codec == "jpeg")
    if target.codec == "raw":
        return Encoded(rgb.tobytes(), _thumbnail(rgb), 0.0)
    data = simplejpeg.encode_jpeg(rgb, target.quality, colorsubsampling=target.subsampling)
    error = None
    if measure:
        is_shrunk = isinstance(frame, Jpeg) and frame.may_shrink
        exact = to_rgb(frame, target.height, target.width, where) if is_shrunk else rgb
        error = float(np.square(np.subtract(simplejpeg.decode_jpeg(data), exact, dtype=np.float32)).mean())
    return Encoded(data, _thumbnail(rgb), error)


def encode_with_whole(frame: Frame, target: Target, where: str, measure: bool, side: int) -> Encoded:
    """Encodes a frame that is cropped, and keeps all of it too, at most `side` long. It is decoded once."""
    size = frame_size(frame, where)
    height, width = images.stored_size(*size, side)
    if isinstance(frame, Rendered):
        whole = to_rgb(frame, height, width, where)
    else:
        frame = to_rgb(frame, *size, where)
        # FFmpeg would make its filter anew for each of the two sizes in turn, which takes ten times as long.
        small = Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR, reducing_gap=1)
        whole = np.asarray(small)
    return replace(encode(frame, target, where, measure), whole=whole)


def to_rgb(frame: Frame, height: int, width: int, where: str, is_lossy: bool = False) -> np.ndarray:
    """Returns any kind of frame as uint8 RGB of this size. `is_lossy` allows JPEGs to be decoded smaller."""
    if isinstance(frame, Turned):
        scaled = to_rgb(frame.frame, *images.rotated_size(height, width, frame.degrees), where)
        return images.rotate_and_flip(scaled, frame.degrees, frame.flip)
    if isinstance(frame, Rendered):
        return frame.render((0, 0, frame.width, frame.height), height, width)
    if isinstance(frame, Jpeg):
        smaller = _shrinking(frame, height, width, where) if is_lossy and frame.may_shrink else {}
        frame = decode_jpeg(frame.data, where, **smaller)
    if isinstance(frame, np.ndarray):
        return np.ascontiguousarray(images.resize(frame, height, width))
    return images.video_frame_to_rgb(frame, height, width)


def _cropped(frame: Frame, edges: Edges, height: int, width: int, where: str) -> np.ndarray:
    """Returns a frame's crop at this size. A simulator draws only that part."""
    whole = frame_size(frame, where)
    if isinstance(frame, Rendered):
        return frame.render(images.crop_box(edges, *whole), height, width)
    return images.crop_and_resize(to_rgb(frame, *whole, where), edges, height, width)


def frame_size(frame: Frame, where: str) -> tuple[int, int]:
    """Returns the height and width of any kind of frame, once it is upright."""
    if isinstance(frame, Turned):
        return images.rotated_size(*frame_size(frame.frame, where), frame.degrees)
    if isinstance(frame, Jpeg):
        return jpeg_header(frame.data, where)[:2]
    if isinstance(frame, np.ndarray):
        return frame.shape[0], frame.shape[1]
    return frame.height, frame.width


def _shrinking(frame: Jpeg, height: int, width: int, where: str) -> dict[str, int]:
    """Returns decoder options for the smallest exact 1/2, 1/4 or 1/8 scale that is still large enough."""
    rows, columns, _ = jpeg_header(frame.data, where)
    for factor in (8, 4, 2):
        if not (rows % factor or columns % factor) and rows >= factor * height and columns >= factor * width:
            return {"min_height": rows // factor, "min_width": columns // factor}
    return {}


def _thumbnail(rgb: np.ndarray) -> np.ndarray:
    step = max(1, max(rgb.shape[:2]) // _THUMBNAIL_SIDE)
    return rgb[::step, ::step]
