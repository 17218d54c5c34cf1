"""Video as a player shows it: which way up and in which colours."""

import av
import av.filter
import numpy as np

from egopipe.data.sources import limits
from egopipe.data.sources.io.tone_mapping import needs_mapping, to_standard_colors
from egopipe.images import video_frame_to_rgb

_BT709_MATRIX, _UNTAGGED_MATRIX = 1, 2


class Display:
    """Shows the frames of one stream, given any one of them as a sample. For one thread at a time."""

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
        """Describes all that decides the picture, apart from the frames themselves."""
        return f"{self.height}x{self.width} {self._turns} {self._colors}"

    def upright(self, frame: av.VideoFrame) -> av.VideoFrame | np.ndarray:
        """Returns the frame at `height` x `width`. Where it can, it stays in YUV with true colour tags."""
        turned = self._turned(frame)
        if (turned.height, turned.width) == (self.height, self.width) and not needs_mapping(*self._colors):
            return turned
        return self._to_rgb(turned, self.height, self.width)

    def rgb(self, frame: av.VideoFrame, size: tuple[int, int] | None = None) -> np.ndarray:
        """Returns the frame as uint8 RGB (H, W, 3), stretched to the height and width in `size` if given."""
        return self._to_rgb(self._turned(frame), *(size or (self.height, self.width)))

    def _to_rgb(self, turned: av.VideoFrame, height: int, width: int) -> np.ndarray:
        pixels = video_frame_to_rgb(turned, height, width)
        return to_standard_colors(pixels, *self._colors) if needs_mapping(*self._colors) else pixels

    def _turned(self, frame: av.VideoFrame) -> av.VideoFrame:
        if frame.colorspace == _UNTAGGED_MATRIX and self._high_definition:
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
