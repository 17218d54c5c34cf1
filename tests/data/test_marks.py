"""Marks reach the store from each format, survive edits, and tell attempts from demonstrations."""

import numpy as np
import pytest
import zarr

from egopipe.base.errors import InputError
from egopipe.data.marks import at_rows, takeovers
from tests.support.converting import convert
from tests.support.lerobot import V3_LISTING, edit_features, edit_info, edit_table, edit_tables
from tests.support.motions import following, wave, write_motions

JOINTS = ["hip", "knee", "ankle"]
LENGTH = 30
FRAMES = np.arange(LENGTH)


def recording(root, idle=0, **columns):
    """Write three episodes. Each column is a function of the episode and the frame."""
    motions = [
        following(wave(seed, LENGTH + 1, 3)[np.maximum(np.arange(LENGTH + 1), idle)]) for seed in range(3)
    ]
    write_motions(root, motions, JOINTS)

    def add(table):
        places = list(zip(table["episode_index"], table["frame_index"], strict=True))
        table.update(
            {name.replace("_", "."): [value(*at) for at in places] for name, value in columns.items()}
        )

    edit_tables(root, add)
    return root


def taken_over(episode, frame):
    return [episode == 1 and 12 <= frame < 21]  # LeRobot declares the shape (1,)


def ends_well(episode, frame):
    return episode != 2 and frame == LENGTH - 1


def reward(episode, frame):
    return episode + frame / 4


def kinds(store):
    return [(each.is_attempt, each.succeeded) for each in store.episodes]


def test_a_store_keeps_the_marks_of_each_frame(tmp_path):
    source = recording(tmp_path / "a", intervention=taken_over, next_reward=reward, next_success=ends_well)
    store = convert(source)
    assert kinds(store) == [(True, True), (True, True), (True, False)]
    assert store.manifest.about["left_out"] == []
    for number, episode in enumerate(store.episodes):
        group = zarr.open_group(store.path / episode.record.path, mode="r")
        for name, value in {"intervention": taken_over, "reward": reward, "success": ends_well}.items():
            expected = np.ravel([value(number, frame) for frame in FRAMES]).tolist()
            assert episode.marks[name].tolist() == group[name][:].tolist() == expected


@pytest.mark.setting("datasets.*.attempts")
def test_what_makes_an_attempt(tmp_path):
    source = recording(tmp_path / "a", next_success=ends_well)
    shown = convert(source)
    assert kinds(shown) == [(False, True), (False, True), (False, False)]
    tried = convert(source, {"attempts": True})
    assert kinds(tried) == [(True, True), (True, True), (True, False)]
    assert tried.manifest.frames_fingerprint != shown.manifest.frames_fingerprint
    edit_info(source, recorder="egopipe-client")
    assert kinds(convert(source)) == kinds(tried)
    assert kinds(convert(source, {"attempts": False})) == kinds(shown)


@pytest.mark.parametrize(("robot", "is_attempt"), [(None, True), ("unknown", False)])
def test_lerobots_evaluations_are_attempts(tmp_path, robot, is_attempt):
    source = recording(tmp_path / "a", next_reward=reward, next_success=ends_well, next_done=ends_well)
    edit_features(
        source, {key: {"names": None} for key in ("action", "next.reward", "next.success", "next.done")}
    )
    edit_info(source, robot_type=robot)
    assert kinds(convert(source))[2] == (is_attempt, False)


@pytest.mark.parametrize(
    ("columns", "outcomes"),
    [
        ({"next_success": lambda *_: False}, [False] * 3),
        ({"next_reward": lambda *at: float(ends_well(*at))}, [True, True, False]),
        ({"next_reward": lambda *_: 0.0}, [None] * 3),
        ({"next_reward": reward}, [None] * 3),
    ],
)
def test_the_outcome_of_attempts(tmp_path, columns, outcomes):
    store = convert(recording(tmp_path / "a", intervention=taken_over, **columns))
    assert [each.succeeded for each in store.episodes] == outcomes


def test_an_attempt_that_nobody_judged_has_not_failed(tmp_path):
    source = recording(tmp_path / "a", intervention=taken_over, next_success=lambda *at: at == (0, 29))
    edit_table(source / V3_LISTING, lambda columns: columns.update(success=[True, None, False]))
    assert [each.succeeded for each in convert(source).episodes] == [True, None, False]


def test_demonstrations_merged_among_attempts_have_empty_flags(tmp_path):
    source = recording(tmp_path / "a", intervention=lambda episode, frame: frame > 9 if episode else None)
    assert [each.is_attempt for each in convert(source).episodes] == [False, True, True]


def test_only_the_marks_of_attempts_change_a_model(tmp_path):
    def fingerprints(name, **columns):
        manifest = convert(recording(tmp_path / name, **columns)).manifest
        return manifest.tables_fingerprint, manifest.frames_fingerprint

    assert fingerprints("plain") == fingerprints("rewarded", next_reward=reward)
    assert fingerprints("a", intervention=taken_over) != fingerprints("b", intervention=lambda *_: False)


def test_a_corrected_mark_is_stored_again(tmp_path):
    source = recording(tmp_path / "a", intervention=taken_over)
    convert(source)
    edit_tables(source, lambda table: table.update(intervention=[True] * len(table["index"])))
    assert all(each.marks["intervention"].all() for each in convert(source).episodes)


def test_marks_follow_their_frames_through_edits(tmp_path):
    columns = {"intervention": taken_over, "next_reward": reward, "next_success": ends_well}
    recording(tmp_path / "all/demos")
    recording(tmp_path / "all/tries", idle=6, **columns)
    edits = {"trim_idle": True, "resample": 10, "action": ["knee", "hip"], "task": "wave"}
    episodes = {each.id: each for each in convert(tmp_path / "all", edits).episodes}
    assert not (episodes["demos/1"].marks or episodes["demos/1"].is_attempt)
    episode, knee = episodes["tries/1"], wave(1, LENGTH + 1, 3)[1:, 1].tolist()
    rows = np.array([knee.index(value) for value in episode.action[:, 0].tolist()])
    assert rows[0] > 3 and episode.is_attempt and episode.succeeded
    assert episode.marks["intervention"].tolist() == [12 <= row < 21 for row in rows]
    assert episode.marks["reward"].tolist() == [reward(1, FRAMES[row : row + 3]).sum() for row in rows]
    assert episode.marks["success"].tolist() == [row == rows[-1] for row in rows]


def test_resampling_loses_no_takeover():
    flags = np.array([0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0, 1], bool)
    assert takeovers(flags) == [range(1, 2), range(8, 10), range(13, 14)]
    assert at_rows({"intervention": flags}, np.arange(0, 14, 3))["intervention"].tolist() == [1, 0, 0, 1, 1]


def test_marks_that_are_not_one_number_a_row(tmp_path):
    store = convert(recording(tmp_path / "a", next_reward=lambda *_: [1.0, 2.0]))
    assert not store.episodes[0].marks and "reward" in store.manifest.about["warnings"][0]
    with pytest.raises(InputError, match=r"parquet.*intervention.*Correct"):
        convert(recording(tmp_path / "b", intervention=lambda *_: [True, False]))
