"""Frames whose pixels encode their camera, episode and frame number.

The top half is 16 stripes, white for 1 and least significant first, that spell
`camera << 15 | episode << 10 | frame`. The lower-left quarter is red, which shows exchanged channels.
"""

from fractions import Fraction

import av
import numpy as np

RED = (220, 30, 30)


def code(camera, episode, frame):
    return camera << 15 | episode % 32 << 10 | frame


def coded_frame(number, height=32, width=64):
    frame = np.full((height, width, 3), 128, np.uint8)
    bits = number >> (np.arange(width) * 16 // width) & 1
    frame[: height // 2] = 255 * bits[None, :, None]
    frame[height // 2 :, : width // 2] = RED
    return frame


def coded_frames(camera, episode, frames, height=32, width=64):
    return [coded_frame(code(camera, episode, frame), height, width) for frame in frames]


def coded_state(episode, frames):
    frames = np.asarray(frames)
    return np.stack([np.full(len(frames), episode), frames, np.sin(frames / 7)], axis=1).astype(np.float32)


def read_code(frame):
    height, width = frame.shape[:2]
    stripes = frame[height // 4, (2 * np.arange(16) + 1) * width // 32].mean(axis=1)
    return int((stripes > 127) @ (1 << np.arange(16)))


def assert_exact(episode, cameras=("top", "wrist"), number=None, frames=None):
    """Assert that a stored episode has the right rows, and for each the right frame and colours."""
    number = int(episode.id) if number is None else number
    frames = range(len(episode)) if frames is None else frames
    np.testing.assert_allclose(episode.state, coded_state(number, frames), atol=1e-6)
    np.testing.assert_allclose(episode.action, coded_state(number, frames) + 0.5, atol=1e-6)
    assert sorted(episode.cameras) == sorted(cameras)
    for position, camera in enumerate(cameras):
        images = episode.frames(camera)
        assert [read_code(image) for image in images] == [code(position, number, n) for n in frames]
        height, width = images.shape[1:3]
        assert np.abs(images[:, 3 * height // 4, width // 4].astype(int) - RED).max() <= 12


_TUNING = {
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none"},
    "libsvtav1": {"preset": "12", "svtav1-params": "lp=1"},
}


def write_video(
    path,
    frames,
    fps=30,
    ticks=None,
    *,
    codec="libx264",
    gop=2,
    b_frames=0,
    first_tick=0,
    open_gop=False,
    prepare=None,
    **muxing,
):
    """Encode RGB arrays or video frames, shown at `ticks` of 1 / fps. `prepare` may tag the stream."""
    options = {"g": str(gop), "bf": str(b_frames), "crf": "10", "threads": "1", **_TUNING.get(codec, {})}
    if codec == "libx264":
        options["x264-params"] = f"open-gop={open_gop:d}:b-adapt=0:scenecut=0"
    frames = [f if isinstance(f, av.VideoFrame) else av.VideoFrame.from_ndarray(f, "rgb24") for f in frames]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=muxing) as container:
        stream = container.add_stream(codec, fps, options, width=frames[0].width, height=frames[0].height)
        stream.pix_fmt = "yuv420p" if frames[0].format.is_rgb else frames[0].format.name
        if prepare:
            prepare(stream)
        for tick, frame in zip(ticks or range(len(frames)), frames, strict=True):
            frame.pts, frame.time_base = first_tick + tick, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
