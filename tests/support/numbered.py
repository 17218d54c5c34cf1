"""Reading a source of frame-numbered episodes, and checking that every row and frame is the right one."""

import io
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.episode import Jpeg
from egopipe.data.sources.opening import open_source
from egopipe.images import video_frame_to_rgb
from egopipe.layout import Layout
from tests.support.coded import RED, code, coded_frames, read_code


def numbered_frames(camera, episode, length):
    return np.stack(coded_frames(camera, episode, range(length), height=16))


def states(episode, length, width):
    """Return an episode's states. No two values in a recording are equal."""
    return (1000 * episode + np.arange(length)[:, None] + np.arange(1, width + 1) / 32).astype(np.float32)


def read(source, results=Path("unused"), tables_only=False, **settings):
    return open_source(str(source), ReadSettings(**settings), Layout(results), tables_only=tables_only)


def as_rgb(frame):
    if isinstance(frame, Jpeg):
        return np.asarray(Image.open(io.BytesIO(frame.data)))
    return video_frame_to_rgb(frame, frame.height, frame.width) if isinstance(frame, av.VideoFrame) else frame


def shown(camera):
    """Return a camera's frames as RGB, and assert that they have the size that its probe gave."""
    footage = camera.probe(FileDigests())
    frames = np.stack([as_rgb(frame) for frame in camera.frames()])
    assert frames.dtype == np.uint8 and frames.shape[1:] == (footage.height, footage.width, 3)
    return frames


def assert_frames(episode, number, frames):
    """Assert that each camera shows these frames of episode `number`, in true colours."""
    assert episode.cameras() and episode.table().length == len(frames)
    for position, camera in enumerate(episode.cameras().values()):
        pixels = shown(camera)
        assert [read_code(each) for each in pixels] == [code(position, number, frame) for frame in frames]
        height, width = pixels.shape[1:3]
        assert np.abs(pixels[:, -height // 8, width // 4].astype(int) - RED).max() < 25


def assert_exact(source, lengths, width):
    """Assert every episode's states, frames and actions. The action is the state plus 0.5."""
    for number, (episode, length) in enumerate(zip(source.episodes, lengths, strict=True)):
        np.testing.assert_array_equal(episode.table().state, states(number, length, width), strict=True)
        np.testing.assert_array_equal(
            episode.table().action, states(number, length, width) + 0.5, strict=True
        )
        assert_frames(episode, number, range(length))


def digests(episode):
    return [camera.probe(FileDigests()).digest for camera in episode.cameras().values()]


def fault_of(episode):
    """Return the message of an episode's fault, which must be raised before any frame is decoded."""
    with pytest.raises(InputError) as raised:
        episode.table()
        digests(episode)
    return str(raised.value)
