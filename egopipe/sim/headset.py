"""Writing what a simulated headset saw and tracked, as an episode in EgoDex's layout."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import av
import h5py
import numpy as np

from egopipe.base.files import replacing


def write_episode(
    file: Path,
    frames: Sequence[np.ndarray],
    poses: Mapping[str, np.ndarray],
    focal_length: float,
    fps: int,
    description: str,
) -> None:
    """Write RGB frames as a video, and then `file` beside it, with (frames, 4, 4) poses for each joint."""
    height, width, _ = frames[0].shape
    with replacing(file.with_suffix(".mp4")) as scratch, av.open(str(scratch), "w", format="mp4") as video:
        stream = video.add_stream("libx264", fps, {"crf": "18", "preset": "veryfast", "threads": "1"})
        stream.width, stream.height, stream.pix_fmt = width, height, "yuv420p"
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        video.mux(stream.encode())
    with replacing(file) as scratch, h5py.File(scratch, "w") as root:
        for joint, matrices in poses.items():
            root[f"transforms/{joint}"] = matrices.astype(np.float32)
        root["camera/intrinsic"] = [[focal_length, 0, width / 2], [0, focal_length, height / 2], [0, 0, 1]]
        root.attrs.update({"llm_description": description, "fps": fps})
