"""Turns decoded video frames into what a player shows: upright, with square pixels and standard colours.

HDR and wide-gamut colours are tone-mapped here. FFmpeg's scaler can do that too, but takes seconds to
prepare for each file.
"""

from functools import cache

import av
import av.filter
import numpy as np
from PIL import Image, ImageFilter

from egopipe.data.sources import limits
from egopipe.images import video_frame_to_rgb

_BT709_MATRIX, _UNTAGGED_MATRIX = 1, 2
# Transfer functions and primaries go by their numbers in ITU-T H.273.
_PQ, _HLG = 16, 18
_TO_BT709 = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],  # BT.2020
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
_BT2020_LUMINANCE = (0.2627, 0.6780, 0.0593)
_WHITE_NITS = 203  # paper white, by ITU-R BT.2408
_SCREEN_GAMMA = 2.4
_KNEE = 0.5  # the fraction of white up to which light is unchanged
_GRID_POINTS = 65


class Display:
    """Converts the frames of one stream for display. `sample` is any of its frames. Not thread-safe."""

    def __init__(self, stream: av.VideoStream, sample: av.VideoFrame) -> None:
        self._turns = _turning_filters(sample)
        self._graph: av.filter.Graph | None = None
        self._graph_input = ""
        self._colors = (stream.codec_context.color_trc, stream.codec_context.color_primaries)
        self._high_definition = sample.width >= 1280 or sample.height >= 720
        self.height = sample.height
        self.width = max(1, round(sample.width * (stream.sample_aspect_ratio or 1)))
        if "transpose" in self._turns:
            self.height, self.width = self.width, self.height
        limits.check_frame_size(self.height, self.width, stream.container.name)

    @property
    def description(self) -> str:
        """The size, rotation and colour tags as text. It is part of the camera's digest."""
        return f"{self.height}x{self.width} {self._turns} {self._colors}"

    def changes(self, frame: av.VideoFrame) -> bool:
        """Returns whether a decoded frame differs from what is shown, in its shape or its colours."""
        is_stretched = (frame.height, frame.width) != (self.height, self.width)
        return bool(self._turns) or is_stretched or _needs_mapping(*self._colors) or self._lacks_matrix(frame)

    def _lacks_matrix(self, frame: av.VideoFrame) -> bool:
        return frame.colorspace == _UNTAGGED_MATRIX and self._high_definition

    def upright(self, frame: av.VideoFrame) -> av.VideoFrame | np.ndarray:
        """Returns the frame at `height` x `width`. Where it can, it stays in YUV with true colour tags."""
        turned = self._turned(frame)
        if (turned.height, turned.width) == (self.height, self.width) and not _needs_mapping(*self._colors):
            return turned
        return self._to_rgb(turned, self.height, self.width)

    def rgb(self, frame: av.VideoFrame, size: tuple[int, int] | None = None) -> np.ndarray:
        """Returns the frame as uint8 RGB (H, W, 3), stretched to the height and width in `size` if given."""
        return self._to_rgb(self._turned(frame), *(size or (self.height, self.width)))

    def _to_rgb(self, turned: av.VideoFrame, height: int, width: int) -> np.ndarray:
        pixels = video_frame_to_rgb(turned, height, width)
        return _to_standard_colors(pixels, *self._colors) if _needs_mapping(*self._colors) else pixels

    def _turned(self, frame: av.VideoFrame) -> av.VideoFrame:
        if self._lacks_matrix(frame):
            frame.colorspace = _BT709_MATRIX  # what players assume; FFmpeg alone would take BT.601
        if not self._turns:
            return frame
        graph = self._graph_for(frame)
        graph.vpush(frame)
        return graph.vpull()

    def _graph_for(self, frame: av.VideoFrame) -> av.filter.Graph:
        description = (
            f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1000:"
            f"colorspace={frame.colorspace}:range={frame.color_range}"
        )
        if self._graph is None or description != self._graph_input:
            graph = av.filter.Graph()
            turns = [graph.add(name, threads="1") for name in self._turns]
            graph.link_nodes(graph.add("buffer", description), *turns, graph.add("buffersink")).configure()
            self._graph, self._graph_input = graph, description
        return self._graph


def _turning_filters(frame: av.VideoFrame) -> list[str]:
    """Returns the filters that apply the frame's display matrix, to the nearest quarter turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        wanted = {"transpose": True, "hflip": c < 0, "vflip": b < 0}
    else:
        wanted = {"hflip": a < 0, "vflip": d < 0}
    return [name for name, needed in wanted.items() if needed]


def _needs_mapping(transfer: int, primaries: int) -> bool:
    """Returns whether the colours are HDR or wide-gamut."""
    return transfer in (_PQ, _HLG) or primaries in _TO_BT709


def _to_standard_colors(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Converts uint8 (H, W, 3) with the given transfer function and primaries to uint8 BT.709."""
    return np.asarray(Image.fromarray(rgb).filter(_lookup_table(transfer, primaries)))


@cache
def _lookup_table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, _GRID_POINTS, dtype=np.float32)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    light = _light(np.stack([red, green, blue], axis=-1), transfer)
    if primaries in _TO_BT709:
        light = np.maximum(light @ np.transpose(_TO_BT709[primaries]), 0)
    if transfer in (_PQ, _HLG):
        light = _compress_highlights(light)
    signal = np.minimum(light, 1) ** (1 / _SCREEN_GAMMA)
    return ImageFilter.Color3DLUT(_GRID_POINTS, signal.astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Returns light from the screen, with white at 1. The curves are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 299 / 16 * power)
        return 10_000 * ratio ** (8192 / 1305) / _WHITE_NITS
    if transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, upper)
        luminance = scene @ _BT2020_LUMINANCE
        return 1000 * scene * luminance[..., None] ** 0.2 / _WHITE_NITS
    return signal**_SCREEN_GAMMA


def _compress_highlights(light: np.ndarray) -> np.ndarray:
    """Compresses light above the knee so that it stays below white.

    One gain for all channels keeps the hue.
    """
    brightest = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
    excess, room = brightest - _KNEE, 1 - _KNEE
    return light * (_KNEE + room * excess / (excess + room)) / brightest
