"""Turns still images, encoded or in arrays, into frames."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.base.files import natural_key
from egopipe.data.sources import limits
from egopipe.data.sources.episode import Footage, Frame, Jpeg

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _SEQUENTIAL_FRAMES = b"\xff\xda", (b"\xff\xc0", b"\xff\xc1")
_MARKER = re.compile(rb"\xff[^\x00\xff]")
# Only these, since some of Pillow's other readers start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
LOSSLESS = ("png", "bmp", "tiff")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError)
_REMEDY = "Copy or record the episode again."
# What libjpeg says of JPEGs whose pixels are all there. Many more spare bytes are a sign of damage.
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
_MOST_SPARE_BYTES = 64
_A_HABIT = 0.1  # the fraction of a camera's frames from which leftover bytes are the camera's doing
_ODD_HEADER = re.compile("Invalid SOS parameters for sequential|unknown JFIF revision")

# Where it is set, decoding adds each JPEG that has bytes left over in its scan, other than padding.
with_leftovers: ContextVar[set[str]] = ContextVar("with_leftovers")


def is_encoded_image(data: bytes) -> bool:
    return data.startswith((_JPEG_START + b"\xff", b"\x89PNG"))


def footage_of(images: Iterable[tuple[str, bytes]], summary: Callable[[bytes], bytes] = bytes) -> Footage:
    """Validates and hashes encoded images without decoding them. Each comes with a location for messages."""
    digest, first = hashlib.sha256(), None
    for where, data in images:
        header = image_header(data, where)
        first = first or header
        if header[:2] != first[:2]:
            raise InputError(
                f"{where} is {header[0]}x{header[1]}, and the first frame is {first[0]}x{first[1]}. "
                "Record the episode again, or leave it out."
            )
        digest.update(summary(data))
    assert first  # an episode without rows is refused earlier
    return Footage(*first, lossless=first[2] in LOSSLESS, digest=digest.hexdigest())


def image_header(data: bytes, where: str) -> tuple[int, int, str]:
    """Returns the height, the width and the codec."""
    if data.startswith(_JPEG_START):
        return *jpeg_header(_without_padding(data, where), where)[:2], "jpeg"
    with _open(data, where) as image:
        return image.height, image.width, str(image.format).lower()


def frame_from_bytes(data: bytes, where: str, *, bgr: bool = False, may_shrink: bool = False) -> Frame:
    """Decodes an image. A colour JPEG stays encoded, unless `bgr` says to swap red and blue."""
    if not data.startswith(_JPEG_START):
        return frame_from_array(_decode_with_pillow(data, where), where, bgr=bgr)
    data = _without_padding(data, where)
    if jpeg_header(data, where)[2] == "YCbCr" and not bgr:
        return Jpeg(data, may_shrink)
    return decode_jpeg(data, where, colorspace="BGR" if bgr else "RGB")


def decode_jpeg(data: bytes, where: str, **options: Any) -> np.ndarray:
    """Decodes a JPEG, even if it has the spare bytes or the odd header that some cameras write."""
    try:
        return simplejpeg.decode_jpeg(data, **options)
    except ValueError as error:
        _refuse_unless_harmless(error, data, where)
        if _has_leftovers(error, data):
            with_leftovers.get(set()).add(where)
    # libjpeg reports only the first flaw, so an odd header would hide damage to the pixels.
    if (plain := _with_plain_header(data)) != data:
        return decode_jpeg(plain, where, **options)
    pixels = _decode_with_pillow(data, where)
    return np.ascontiguousarray(pixels[..., ::-1]) if options.get("colorspace") == "BGR" else pixels


def _with_plain_header(data: bytes) -> bytes:
    """Returns a JPEG whose header has no spare bytes, and the usual values in fields that nothing reads."""
    plain, is_sequential, end = bytearray(_JPEG_START), False, len(_JPEG_START)
    while marker := _MARKER.search(data, end):
        end = marker.end() + max(2, int.from_bytes(data[marker.end() : marker.end() + 2]))
        segment = data[marker.start() : end]
        is_sequential |= marker[0] in _SEQUENTIAL_FRAMES
        if marker[0] == _SCAN:
            return bytes(plain) + (segment[:-3] + b"\0\x3f\0" if is_sequential else segment) + data[end:]
        plain += segment[:9] + b"\1" + segment[10:] if segment[4:9] == b"JFIF\0" else segment
    return data


def decode_flawless_jpeg(data: bytes, **options: Any) -> np.ndarray | None:
    """Decodes a JPEG as strictly as training does, or returns None."""
    try:
        return simplejpeg.decode_jpeg(data, **options)
    except ValueError:
        return None


def _refuse_unless_harmless(error: Exception, data: bytes, where: str) -> None:
    if spare := _SPARE_BYTES.search(str(error)):
        is_filler = "0xd9" in str(error) and len(set(data[-2 - int(spare[1]) : -2])) == 1
        if int(spare[1]) <= _MOST_SPARE_BYTES or is_filler:
            return
    if not _ODD_HEADER.search(str(error)):
        raise InputError(f"{where} is a damaged JPEG: {error}. {_REMEDY}") from error


def _has_leftovers(error: Exception, data: bytes) -> bool:
    """Returns whether the decoder passed over bytes before a restart marker or the end, other than zeros."""
    if not (spare := _SPARE_BYTES.search(str(error))) or not 0xD0 <= (marker := int(spare[2], 16)) <= 0xD9:
        return False
    count = int(spare[1])
    return count <= _MOST_SPARE_BYTES and bytes(count) + bytes([0xFF, marker]) not in data


def refuse_rare_leftovers(places: set[str], frames: int) -> None:
    """Refuses a camera's frames if only a few have leftover bytes.

    Some webcams write them in frame after frame. A changed bit also leaves some, as it makes the decoder
    finish early.
    """
    if places and len(places) < min(frames, max(2, _A_HABIT * frames)):
        raise InputError(
            f"{min(places, key=natural_key)} is a damaged JPEG: unlike the camera's other frames, it has "
            f"data left over once it is decoded. {_REMEDY}"
        )


def image_size(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Returns height and width if this is the shape of a colour image, channels last or first."""
    if len(shape) != 3:
        return None
    if shape[2] in (3, 4) and shape[0] > 4:
        return shape[0], shape[1]
    return (shape[1], shape[2]) if shape[0] in (3, 4) and shape[2] > 4 else None


def frame_from_array(pixels: np.ndarray, where: str, *, bgr: bool = False, white: float = 255) -> np.ndarray:
    """Turns a colour image of any number type into uint8 RGB (H, W, 3). `white` is full brightness."""
    if pixels.shape[2] not in (3, 4):
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., 2::-1] if bgr else pixels[..., :3]
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    levels = np.rint(pixels * np.float32(255 / white))
    if not (levels.min() >= 0 and levels.max() <= 255):  # NaN fails this too
        raise InputError(
            f"{where} has pixel values from {pixels.min():g} to {pixels.max():g}, outside 0 to {white:g}. "
            "Save the images as uint8, or leave this camera out with the cameras setting."
        )
    return levels.astype(np.uint8, order="C")


def _without_padding(data: bytes, where: str) -> bytes:
    """Returns a JPEG without the bytes after its end.

    Recorders pad JPEGs, and webcams append their own data.
    """
    end = data.rfind(_JPEG_END)
    if data.find(_SCAN, max(end, 0)) >= 0:  # an end before the last scan's start belongs to a thumbnail
        raise InputError(f"{where} is a truncated JPEG. {_REMEDY}")
    return data[: end + len(_JPEG_END)]


def jpeg_header(data: bytes, where: str) -> tuple[int, int, str]:
    """Returns the height, the width and the colour space."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError) as error:
        _refuse_unless_harmless(error, data, where)
        with _open(data, where) as image:
            height, width, colorspace = image.height, image.width, image.mode
    limits.check_frame_size(height, width, where)
    return height, width, colorspace


def _open(data: bytes, where: str) -> Image.Image:
    """Opens an image without decoding it, and refuses one that is too large or holds depth."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{where} is too large: the limit is {limits.MAX_FRAME_SIDE} pixels a side. Scale it down first."
        ) from error
    except _PILLOW_ERRORS as error:
        raise InputError(f"{where} is not a JPEG or PNG image ({len(data)} bytes). {_REMEDY}") from error
    limits.check_frame_size(image.height, image.width, where)
    if image.mode.startswith(("I", "F")):
        raise InputError(
            f"{where} has one channel of more than 8 bits, as depth has. "
            "Leave this camera out with the cameras setting."
        )
    return image


def _decode_with_pillow(data: bytes, where: str) -> np.ndarray:
    with _open(data, where) as image:
        try:
            return np.asarray(image.convert("RGB"))
        except _PILLOW_ERRORS as error:
            raise InputError(f"{where} is a damaged {image.format} image: {error}. {_REMEDY}") from error
