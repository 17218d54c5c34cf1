"""Each format but LeRobot's, from its path to the store."""

import numpy as np
import pytest

from tests.support import formats
from tests.support.coded import code, read_code
from tests.support.converting import convert, refusal_of, warnings_of
from tests.support.files import truncate
from tests.support.numbered import numbered_frames, states


def video_with_table(folder):
    formats.write_video(folder / "pour/a.mp4", numbered_frames(0, 0, 5))
    formats.write_csv(folder / "pour/a.csv", 0, 5)


WRITERS = {
    "aloha": (lambda folder: formats.write_aloha(folder / "episode_0.hdf5", 0, 5, "padded"), 14),
    "robomimic": (lambda folder: formats.write_robomimic(folder / "lift.hdf5", [5]), 9),
    "egoverse": (lambda folder: formats.write_egoverse(folder / "a.zarr", 0, 5, block=4), 21),
    "replay": (lambda folder: formats.write_replay(folder / "push.zarr", [5]), 7),
    "video": (video_with_table, 3),
}


@pytest.mark.parametrize("name", WRITERS)
def test_it_converts_with_no_config(tmp_path, name):
    write, width = WRITERS[name]
    write(tmp_path / "source")
    (episode,) = convert(tmp_path / "source").episodes
    np.testing.assert_array_equal(episode.state, states(0, 5, width))
    for position, camera in enumerate(episode.cameras):
        assert [read_code(frame) for frame in episode.frames(camera)] == [
            code(position, 0, n) for n in range(5)
        ]


def test_faults_are_listed_together_or_skipped(tmp_path):
    files = [formats.write_aloha(tmp_path / f"source/episode_{n}.hdf5", n, 3) for n in range(3)]
    truncate(files[0])
    files[2].write_bytes(b"")
    message = refusal_of(tmp_path / "source")
    assert "episode_0.hdf5" in message and "episode_2.hdf5 is empty" in message
    store = convert(tmp_path / "source", {"on_bad_episode": "skip"})
    assert [episode.id for episode in store.episodes] == ["episode_1"]


def test_lost_tracking_reaches_the_store_and_the_warnings(tmp_path):
    hand = states(0, 4, 7)
    hand[2] = 1e9
    poses = {"obs_head_pose": states(1, 4, 7), "left.obs_ee_pose": hand}
    store = convert(formats.write_egoverse(tmp_path / "a.zarr", 0, 4, poses, block=4))
    assert store.episodes[0].action[2, 0] == 1e9 and "lost in 1 of 4 frames" in warnings_of(store)


@pytest.mark.long
@pytest.mark.parametrize(("name", "episodes", "frames"), [("pusht.zarr", 24, 3074), ("clips", 9, 1248)])
def test_real_recordings_convert_with_no_config(recordings, tmp_path, name, episodes, frames):
    store = convert(recordings / name, results=tmp_path)
    assert (len(store.episodes), sum(map(len, store.episodes))) == (episodes, frames)
