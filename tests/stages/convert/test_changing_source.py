"""An episode is never stored under the name of content that its source no longer has."""

import pytest

from egopipe.base.errors import InputError
from egopipe.stages.convert import converter
from tests.support import formats
from tests.support.coded import code, coded_frames, read_code, write_video
from tests.support.converting import convert
from tests.support.lerobot import video_file, write_lerobot
from tests.support.numbered import numbered_frames


def aloha(root, take):
    if not root.exists():
        formats.write_aloha(root / "a.hdf5", 0, 4, cameras=["top"])
    with formats.h5py.File(root / "a.hdf5", "a") as file:
        file["observations/images/top"][:] = numbered_frames(0, take, 4)


def buffer(root, take):
    if not root.exists():
        formats.write_replay(root, [4])
    formats.zarr.open_group(root)["data/img"][:] = numbered_frames(0, take, 4)


def lerobot(root, take):
    if not root.exists():
        write_lerobot(root, [4], cameras=["top"])
    write_video(video_file(root, 0), coded_frames(0, take, range(4)))


def video(root, take):
    formats.write_video(root / "a.mp4", numbered_frames(0, take, 4))


@pytest.mark.parametrize("film", [aloha, buffer, lerobot, video])
def test_frames_that_change_after_the_survey(tmp_path, monkeypatch, film):
    source, write = tmp_path / "source", converter.write_episodes
    film(source, 0)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed"):
        patch.setattr(converter, "write_episodes", lambda *given: (film(source, 1), write(*given))[1])
        convert(source)
    film(source, 0)
    (episode,) = convert(source).episodes
    assert read_code(episode.frames(episode.cameras[0])[2]) == code(0, 0, 2)
