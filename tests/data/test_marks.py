"""Marks reach the store from each format, survive edits, and tell attempts from demonstrations."""

import h5py
import numpy as np
import pytest
import zarr

from egopipe.base.errors import InputError
from egopipe.data.marks import at_rows, takeovers
from tests.support import rlds
from tests.support.converting import convert, refusal_of
from tests.support.formats import write_maniskill, write_replay, write_video
from tests.support.lerobot import V3_LISTING, edit_features, edit_info, edit_table, edit_tables
from tests.support.motions import following, said_by, wave, write_demos, write_motions
from tests.support.numbered import numbered_frames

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


@pytest.mark.setting("datasets.*.recordings.attempts")
def test_one_recording_can_be_declared_attempts(tmp_path):
    for name in "demos", "tries":
        recording(tmp_path / "all" / name, next_success=ends_well)
    store = convert(tmp_path / "all", {"recordings": {"tries": {"attempts": True}}})
    assert [each.id for each in store.episodes if each.is_attempt] == ["tries/0", "tries/1", "tries/2"]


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


def test_a_column_that_is_never_set_does_not_decide_who_acted(tmp_path):
    recording(tmp_path / "all/helped", intervention=taken_over)
    recording(tmp_path / "all/unclear", idle=2, intervention=lambda *_: False)
    said = " ".join(said_by("convert", tmp_path / "all").split())
    assert said.count("maybe_demonstrations:") == 1 and '{"unclear": {attempts: false}}' in said
    stated = {"recordings": {"unclear": {"attempts": False}}}
    assert "maybe_demonstrations" not in said_by("convert", tmp_path / "all", stated)
    stated["recordings"]["unclear"]["attempts"] = True
    assert "maybe_demonstrations" not in said_by("convert", tmp_path / "all", stated)


def test_an_attempt_that_nobody_judged_has_not_failed(tmp_path):
    source = recording(tmp_path / "a", intervention=taken_over, next_success=lambda *at: at == (0, 29))
    edit_table(source / V3_LISTING, lambda columns: columns.update(success=[True, None, False]))
    assert [each.succeeded for each in convert(source).episodes] == [True, None, False]


def test_demonstrations_merged_among_attempts_have_empty_flags(tmp_path):
    source = recording(
        tmp_path / "a", intervention=lambda episode, frame: frame > 9 if episode == 2 else None
    )
    assert [each.is_attempt for each in convert(source).episodes] == [False, False, True]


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


def marks_in(store):
    return [{name: values.tolist() for name, values in each.marks.items()} for each in store.episodes]


def test_the_list_of_episodes_may_say_which_are_attempts(tmp_path):
    source = recording(tmp_path / "a", intervention=taken_over)
    edit_table(source / V3_LISTING, lambda columns: columns.update(is_attempt=[False, True, None]))
    assert [each.is_attempt for each in convert(source).episodes] == [False, True, True]


def test_robomimic(tmp_path):
    state, action = following(wave(0, 4, 3))
    plain = {"obs/q": state, "actions": action, "rewards": [0.0, 0.0, 1.0]}
    demos = [
        plain | {"interventions": np.zeros((3, 1)), "policy_acting": np.zeros(3)},
        plain | {"interventions": [[0], [1], [0]], "policy_acting": [1, 0, 1]},
        plain | {"interventions": [0, 0, 0], "rewards": np.zeros(3)},
    ]
    store = convert(write_demos(tmp_path / "a.hdf5", demos))
    assert kinds(store) == [(False, None), (True, True), (True, False)]
    assert marks_in(store)[:2] == [{"reward": [0, 0, 1]}, {"intervention": [0, 1, 0], "reward": [0, 0, 1]}]


def test_a_reward_for_surviving_is_no_success(tmp_path):
    state, action = following(wave(0, 6, 3))
    plain = {"obs/q": state, "actions": action, "interventions": np.zeros(5)}
    rewards = [[1, 1, 1, 1, 1], [1, 1, 1, 1, 0], [0, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
    store = convert(write_demos(tmp_path / "a.hdf5", [plain | {"rewards": each} for each in rewards]))
    assert [each.succeeded for each in store.episodes] == [None, None, None, True]


def test_hdf5_with_a_last_observation(tmp_path):
    source = write_maniskill(tmp_path / "a.h5", cameras=False)
    with h5py.File(source, "a") as file:
        file["traj_0/rewards"], file["traj_1/rewards"] = [1, 2, 3], [0, 1, 2, 3]
    store = convert(source)
    assert marks_in(store) == [{"reward": [1, 2, 3], "success": [0, 1, last]} for last in (0, 1)]
    assert kinds(store) == [(False, False), (False, True)]


def test_a_replay_buffer(tmp_path):
    source = write_replay(tmp_path / "a.zarr", (2, 3), camera=None)
    rewards = zarr.open_group(source).create_array("data/reward", data=np.arange(5.0))
    assert marks_in(convert(source)) == [{"reward": [0, 1]}, {"reward": [2, 3, 4]}]
    rewards[0] = 9
    assert marks_in(convert(source))[0] == {"reward": [9, 1]}


def test_rlds_keeps_the_reward_of_a_dropped_last_step(tmp_path):
    record = rlds.episode(1, 4) | {
        "steps/reward": np.float32([0, 0.5, 0, 1]),
        "steps/is_intervention": np.array([0, 1, 0, 1]),
        "steps/is_last": np.array([0, 0, 0, 1]),
    }
    record["steps/action"][-1] = 0
    flag = rlds.tensor(dtype="bool")
    steps = rlds.STEPS | {"reward": rlds.tensor(), "is_intervention": flag, "is_last": flag}
    store = convert(rlds.write_rlds(tmp_path / "a", {"train": [[record]]}, steps), {"fps": 10})
    assert marks_in(store) == [{"intervention": [0, 1, 0], "reward": [0, 0.5, 1]}]


def test_tables_beside_videos(tmp_path):
    for number, name in enumerate("abcde"):
        write_video(tmp_path / f"tries/{name}.mp4", numbered_frames(0, number, 3))
    for name, cells in {
        "a": ["yes", "", ""],
        "b": ["FALSE", "FALSE", "TRUE"],
        "c": ["", "", "failed"],
    }.items():
        rows = zip(("0,5", "1,5", "2,5"), cells, ("", "1", ""), ("", "0,25", "-1"), strict=True)
        lines = ["action;Success;intervention;reward", *map(";".join, rows)]
        (tmp_path / f"tries/{name}.csv").write_text("\r\n".join(lines))
    np.savez(tmp_path / "tries/d.npz", action=np.arange(3.0), success=False)
    (tmp_path / "tries/e.csv").write_text("action,success\n1,0\n2,0\n3,0\n")
    store = convert(tmp_path / "tries", {"attempts": True})
    assert [each.succeeded for each in store.episodes] == [True, True, False, False, False]
    assert marks_in(store)[1] == {"intervention": [0, 1, 0], "reward": [0, 0.25, -1], "success": [0, 0, 1]}


@pytest.mark.setting("datasets.*.outcomes")
def test_a_file_of_outcomes(tmp_path):
    source, file = recording(tmp_path / "a", next_success=ends_well), tmp_path / "notes.csv"
    settings = {"attempts": True, "outcomes": str(file)}
    assert "outcomes" in refusal_of(source, settings)
    file.write_text("Episode;Note;Success\n0;dropped it;no\n2;;1,0\n")
    store = convert(source, settings)
    assert [each.succeeded for each in store.episodes] == [False, True, True]
    assert [list(each.marks) for each in store.episodes] == [[], ["success"], []]
    file.write_text("episode,success\n0-1,0\n2,1\n")
    assert [each.succeeded for each in convert(source, settings).episodes] == [False, False, True]
    assert [each.id for each in convert(source, settings | {"episodes.exclude_failed": True}).episodes] == [
        "2"
    ]
    for rows, cause in (
        ("0,maybe", "Line 2.*'maybe'"),
        ("0,1\n0,0", "Line 3.*already"),
        ("7,1", "Line 2.*7"),
    ):
        file.write_text(f"episode,success\n{rows}\n")
        with pytest.raises(InputError, match=cause):
            convert(source, settings)


def test_inspect_counts_the_marks(tmp_path):
    printed = said_by("inspect", recording(tmp_path / "a", intervention=taken_over, next_success=ends_well))
    for count in (
        "3 of the 3 episodes: 2 succeeded, 1 failed",
        "1 in 1 of the attempts, with 9 frames",
        "success in 3",
    ):
        assert count in printed
