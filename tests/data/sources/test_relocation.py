"""Merged LeRobot sets whose list of episodes names the wrong file. No episode gets another's frames."""

import shutil

import pytest

from egopipe.base.errors import InputError
from tests.support.coded import assert_exact
from tests.support.converting import convert, warnings_of
from tests.support.lerobot import V3_LISTING, edit_table, write_lerobot

LENGTHS = (6, 8, 7, 5, 9, 6)
TOP = "videos/observation.images.top"
TRUE_FILES, OWN_STARTS, RUNNING_STARTS = (0, 0, 1, 1, 2, 2), (0, 6, 0, 7, 0, 9), (0, 6, 14, 21, 26, 35)
MISTAKES = {
    "all in the last file, with offsets that run on": ((2,) * 6, RUNNING_STARTS),
    "all in the first file, with offsets that run on": ((0,) * 6, RUNNING_STARTS),
    "all in the first file": ((0,) * 6, OWN_STARTS),
    "offsets that run on": (TRUE_FILES, RUNNING_STARTS),
    "one in the file before": ((0, 0, 0, 1, 2, 2), OWN_STARTS),
    "one in the file after": ((0, 0, 1, 2, 2, 2), OWN_STARTS),
    "two files exchanged": ((1, 1, 0, 0, 2, 2), OWN_STARTS),
    "each in the next file": ((1, 1, 2, 2, 3, 3), OWN_STARTS),
}


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("merged"), LENGTHS, "v3.0", ["top"], per_video_file=[2])


@pytest.fixture
def source(merged, tmp_path):
    return shutil.copytree(merged, tmp_path / "source")


def list_videos(source, files, starts):
    places = {
        f"{TOP}/file_index": files,
        f"{TOP}/from_timestamp": [start / 30 for start in starts],
        f"{TOP}/to_timestamp": [(start + length) / 30 for start, length in zip(starts, LENGTHS, strict=True)],
    }
    edit_table(source / V3_LISTING, lambda columns: columns.update(places))


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_right_video_is_found(source, mistake):
    list_videos(source, *MISTAKES[mistake])
    store = convert(source)
    assert len(store.episodes) == 6
    for episode in store.episodes:
        assert_exact(episode, ["top"])
    assert "The frames are not where" in warnings_of(store) and "Stray" not in warnings_of(store)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_where_the_lengths_prove_nothing_no_episode_in_doubt_is_stored(source, mistake):
    list_videos(source, *MISTAKES[mistake])
    edit_table(source / V3_LISTING, lambda columns: [values.pop(0) for values in columns.values()])
    try:
        store = convert(source, {"on_bad_episode": "skip"})
    except InputError as error:
        assert "does not fit this camera's videos" in str(error)
        return
    assert store.manifest.about["skipped"]
    for episode in store.episodes:
        assert_exact(episode, ["top"])


def test_an_episode_that_was_dropped_from_the_list_moves_no_other(source):
    edit_table(source / V3_LISTING, lambda columns: [values.pop(2) for values in columns.values()])
    store = convert(source)
    assert len(store.episodes) == 5 and "elsewhere" not in warnings_of(store)
    for episode in store.episodes:
        assert_exact(episode, ["top"])


def test_rows_are_found_in_a_data_file_that_no_episode_lists(source):
    edit_table(source / V3_LISTING, lambda columns: columns.update({"data/file_index": [0] * 6}))
    store = convert(source)
    for episode in store.episodes:
        assert_exact(episode, ["top"])
    message = warnings_of(store)
    assert "In episodes 2, 3, 4, 5:" in message and "rows are not in" in message
    assert "Stray" not in warnings_of(store)


def test_episodes_of_a_video_that_is_lost_get_no_frames_of_the_one_before(tmp_path):
    source = write_lerobot(tmp_path / "source", (6, 12, 7, 5, 4), "v3.0", ["top"], per_video_file=[2])
    next(source.rglob("file-001.mp4")).unlink()
    edit_table(source / V3_LISTING, lambda columns: columns.update({f"{TOP}/file_index": [0, 0, 0, 0, 2]}))
    assert [episode.id for episode in convert(source, {"on_bad_episode": "skip"}).episodes] == ["4"]
