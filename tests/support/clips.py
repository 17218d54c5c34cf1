"""Folders of small labelled videos."""

import av
import numpy as np


def moving_pattern(length, height, width, seed):
    """Return frames that all differ, and that an encoder predicts from their neighbours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, (width + 2 * length) // 8 + 1, 3))
    scene = coarse.astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)
    return [scene[:height, 2 * frame : 2 * frame + width].copy() for frame in range(length)]


def write_clip(path, length, size=(32, 48), codec="libx264", options=None, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, {"g": "12", "bf": "3", **(options or {})})
        stream.height, stream.width, stream.pix_fmt = *size, "yuv420p"
        for pixels in moving_pattern(length, *size, seed):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
