"""Still pictures, encoded or in arrays, as frames."""

import io
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.data.sources.episode import Frame, Jpeg

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# Pillow's other readers include some that start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
_LOSSLESS = ("png", "bmp", "tiff")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
_REMEDY = "Copy or record the episode again."


@dataclass(frozen=True)
class Header:
    height: int
    width: int
    codec: str
    lossless: bool


def read_header(data: bytes, where: str) -> Header:
    """Check an encoded picture as far as is possible without decoding it. `where` names file and frame."""
    if data.startswith(_JPEG_START):
        height, width, _ = _jpeg_header(_without_padding(data, where), where)
        return Header(height, width, "jpeg", lossless=False)
    with _open(data, where) as image:
        codec = str(image.format).lower()
        return Header(image.height, image.width, codec, codec in _LOSSLESS)


def frame_from_bytes(data: bytes, where: str, *, bgr: bool = False) -> Frame:
    """A colour JPEG stays encoded unless `bgr` says that its red and blue are exchanged."""
    if not data.startswith(_JPEG_START):
        return frame_from_array(_decode_with_pillow(data, where), where, bgr=bgr)
    data = _without_padding(data, where)
    if _jpeg_header(data, where)[2] == "YCbCr" and not bgr:
        return Jpeg(data)
    try:
        return simplejpeg.decode_jpeg(data, colorspace="BGR" if bgr else "RGB")
    except ValueError as error:
        raise InputError(f"{where} is a damaged JPEG: {error}. {_REMEDY}") from error


def picture_size(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Height and width, if one frame of this shape is a colour picture with its channels last or first."""
    if len(shape) != 3:
        return None
    if shape[2] in (3, 4) and shape[0] > 4:
        return shape[0], shape[1]
    return (shape[1], shape[2]) if shape[0] in (3, 4) and shape[2] > 4 else None


def frame_from_array(pixels: np.ndarray, where: str, *, bgr: bool = False, white: float = 255) -> np.ndarray:
    """uint8 RGB (H, W, 3) from a colour picture of any number type, in which `white` is full brightness."""
    if pixels.shape[2] not in (3, 4):
        pixels = pixels.transpose(1, 2, 0)
    pixels = pixels[..., 2::-1] if bgr else pixels[..., :3]
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    levels = np.rint(pixels * np.float32(255 / white))
    if not (levels.min() >= 0 and levels.max() <= 255):  # NaN fails this too
        raise InputError(
            f"{where} has pixel values from {pixels.min():g} to {pixels.max():g}, outside 0 to {white:g}. "
            "Save the pictures as uint8, or leave this camera out with the cameras setting."
        )
    return levels.astype(np.uint8, order="C")


def _without_padding(data: bytes, where: str) -> bytes:
    """Recorders pad JPEGs to one length, and webcams append bytes of their own."""
    end = data.rfind(_JPEG_END)
    if end < data.rfind(b"\xff\xda"):  # an end before the last scan's start belongs to a thumbnail
        raise InputError(f"{where} is a truncated JPEG. {_REMEDY}")
    return data[: end + len(_JPEG_END)]


def _jpeg_header(data: bytes, where: str) -> tuple[int, int, str]:
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError) as error:
        raise InputError(f"{where} is a damaged JPEG: {error}. {_REMEDY}") from error
    return height, width, colorspace


def _open(data: bytes, where: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except _PILLOW_ERRORS as error:
        raise InputError(f"{where} is not a JPEG or PNG picture ({len(data)} bytes). {_REMEDY}") from error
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
            raise InputError(f"{where} is a damaged {image.format} picture: {error}. {_REMEDY}") from error
