"""Several recordings of one robot as one dataset."""

import shutil

import numpy as np
import pytest

from egopipe import open_store
from egopipe.actions.norm_stats import read_norm_stats
from tests.support import formats
from tests.support.coded import assert_exact
from tests.support.converting import convert, dag_for, refusal_of
from tests.support.lerobot import write_lerobot
from tests.support.motions import following, notes_on, remedy_in, said_by, warnings_on, wave, write_motions
from tests.support.numbered import numbered_frames, states
from tests.support.projects import Project
from tests.support.statistics import assert_pooled

JOINTS = ["hip", "knee", "ankle"]
MONDAY, TUESDAY = ([following(wave(seed, 31, 3)) for seed in seeds] for seeds in ((0, 1), (2, 3)))


def ids_of(store):
    return [episode.id for episode in store.episodes]


@pytest.fixture
def days(tmp_path):
    write_motions(tmp_path / "days/monday", MONDAY, JOINTS)
    return tmp_path / "days"


def test_a_list_a_glob_and_a_parent_folder_give_the_same_episodes(tmp_path):
    days, results = tmp_path / "days [new]", tmp_path / "results"
    write_lerobot(days / "monday", (4, 5), "v2.1")
    write_lerobot(days / "tuesday", {2: 6}, "v3.0")
    (days / "notes").mkdir()
    (days / "notes/todo.txt").write_text("no recording")
    stores = [
        convert(days, {"source": source}, results)
        for source in ([f"{days}/monday", f"{days}/tuesday/"], f"{days}/*day", f"{days}/*", str(days))
    ]
    assert ids_of(stores[0]) == ["monday/0", "monday/1", "tuesday/2"]
    for number, episode in enumerate(stores[0].episodes):
        assert_exact(episode, number=number)
    assert len({tuple(each.record.path for each in store.episodes) for store in stores}) == 1

    assert dag_for(days, results).step("convert", "d").is_current()
    write_lerobot(days / "a_new_day", (4,))
    assert not dag_for(days, results).step("convert", "d").is_current()
    assert convert(days, results=results).manifest.episodes[1:] == stores[0].manifest.episodes


@pytest.mark.setting("datasets.*.recordings", "datasets.*.recordings.fps", "datasets.*.recordings.task")
@pytest.mark.setting("datasets.*.recordings.state", "datasets.*.recordings.action")
@pytest.mark.setting("datasets.*.recordings.cameras", "datasets.*.recordings.rename_cameras")
@pytest.mark.setting("datasets.*.recordings.turn_cameras", "datasets.*.recordings.flip_cameras")
@pytest.mark.setting("datasets.*.recordings.color_order", "datasets.*.recordings.true_fps")
def test_formats_mix_and_each_recording_may_have_its_own_settings(tmp_path):
    formats.write_aloha(tmp_path / "all/arms/episode_0.hdf5", 0, 4)
    formats.write_replay(tmp_path / "all/push.zarr", [5])
    formats.write_robomimic(tmp_path / "lift.hdf5", [6])
    own = {
        "arms": {"state": ["qpos[0:7]"], "action": ["action[0:7]"], "cameras": ["cam_high"], "fps": 10},
        "push": {"rename_cameras": {"img": "cam_high"}, "turn_cameras": {"img": 180}, "task": "push"},
        "lift": {"state": ["state[:7]"], "action": ["actions[:7]"], "true_fps": 10},
    }
    own["arms"] |= {"color_order": "bgr"}
    own["lift"] |= {
        "rename_cameras": {"agentview_image": "cam_high"},
        "flip_cameras": {"cam_high": "vertical"},
    }
    settings = {"source": [f"{tmp_path}/all", f"{tmp_path}/lift.hdf5"], "match_joints": "position"}
    own = {name if name == "lift" else f"all/{name}": each for name, each in own.items()}
    store = convert(tmp_path / "all", settings | {"recordings": own})

    assert ids_of(store) == ["all/arms/episode_0", "all/push/0", "lift/demo_0"]
    views = (np.s_[..., ::-1], np.s_[:, ::-1, ::-1], np.s_[:, ::-1])
    for episode, length, view in zip(store.episodes, (4, 5, 6), views, strict=True):
        np.testing.assert_array_equal([episode.state, episode.action - 0.5], [states(0, length, 7)] * 2)
        np.testing.assert_array_equal(episode.frames("cam_high"), numbered_frames(0, 0, length)[view])
        assert (episode.fps, episode.cameras) == (10, ("cam_high",))
    assert [episode.tasks for episode in store.episodes] == [(), ("push",), ()]


def test_joints_are_matched_by_name_and_share_their_statistics(days):
    shuffled = [(state[:, [2, 0, 1]], action[:, ::-1]) for state, action in TUESDAY]
    write_motions(days / "tuesday", shuffled, ["ankle", "hip", "knee"], ["Ankle.pos", "Knee.pos", "Hip.pos"])
    printed = said_by("normstats", days, {"holdout": 0, "actions": {"horizon": 3, "delta": ["knee"]}})
    assert "tuesday is reordered to match monday" in printed
    assert_pooled(read_norm_stats(days.parent / "results/data/d/norm_stats.json"), MONDAY + TUESDAY, 3, [1])


@pytest.mark.setting("datasets.*.match_joints")
def test_other_names_are_refused_unless_they_go_by_position(days):
    write_motions(days / "tuesday", TUESDAY, ["hip", "knee", "toe"])
    refusal = refusal_of(days)
    assert "state of monday has ankle" in refusal and "tuesday has toe" in refusal
    store = convert(days, remedy_in(refusal, "match_joints"))
    np.testing.assert_array_equal(store.episodes[2].state, TUESDAY[0][0])


def test_all_clashes_are_named_at_once_and_settings_mend_them(tmp_path):
    days = tmp_path / "days"
    write_motions(days / "monday", MONDAY, JOINTS, cameras=["top"])
    wider = [following(wave(seed, 31, 4)) for seed in (4, 5)]
    write_motions(days / "tuesday", wider, ["neck", *JOINTS], cameras=["high"], fps=15)
    refusal = refusal_of(days)
    for clash in (
        "30 fps in monday; 15 fps in tuesday",
        "top in monday; high in tuesday",
        "states differ in width: 3 in monday; 4 in tuesday. Only some have neck.",
    ):
        assert clash in refusal
    mended = {"state": JOINTS, "action": JOINTS, "rename_cameras": {"high": "top"}, "cameras": ["top"]}
    store = convert(days, mended | remedy_in(refusal, "resample"))
    assert [(len(each), each.fps, each.cameras) for each in store.episodes[1:3]] == [
        (15, 15, ("top",)),
        (30, 15, ("top",)),
    ]
    np.testing.assert_array_equal(store.episodes[2].action, wider[0][1][:, 1:])


def test_a_recording_in_other_units_is_named(days):
    write_motions(days / "tuesday", [np.degrees(each) for each in TUESDAY], JOINTS)
    (warning,) = warnings_on(days)
    assert "episodes tuesday/0, tuesday/1" in warning and "radians and degrees" in warning


def test_episodes_are_chosen_by_recording_range_and_wildcard(days):
    write_motions(days / "tuesday", [following(wave(seed, 9, 3)) for seed in range(5)], JOINTS)
    for choice, expected in (
        ({"exclude": ["tuesday"]}, "monday/0 monday/1"),
        ({"include": ["tuesday/1-3"], "exclude": ["tuesday/2"]}, "tuesday/1 tuesday/3"),
        ({"include": ["*/1"]}, "monday/1 tuesday/1"),
    ):
        assert ids_of(convert(days, {"episodes": choice})) == expected.split()
    assert "tuesday/4" in refusal_of(days, {"episodes": {"exclude": ["4"]}})


def test_recordings_of_one_name_get_their_folders_and_one_that_is_listed_twice_is_refused(days, tmp_path):
    shutil.copytree(days / "monday", tmp_path / "other/monday")
    both = [f"{days}/monday", f"{tmp_path}/other/monday"]
    assert ids_of(convert(days, {"source": both}))[1:3] == ["days/monday/1", "other/monday/0"]
    assert "twice" in refusal_of(days, {"source": [str(days), f"{days}/monday"]})
    assert "matches nothing" in refusal_of(days, {"source": f"{days}/*night"})
    assert "has no recording 'mondey'" in refusal_of(days, {"recordings": {"mondey": {"task": "x"}}})


def test_a_glob_of_files_gives_the_ids_of_their_folder(tmp_path):
    for number, name in enumerate(
        ("day_1/episode_0", "day_1/episode_1", "day_2/episode_0", "day_3/episode_0")
    ):
        formats.write_aloha(tmp_path / f"arms/{name}.hdf5", number, 2, cameras=())
    for source in (f"{tmp_path}/arms", f"{tmp_path}/arms/*/*.hdf5", f"{tmp_path}/arms/day_*"):
        choice = {"include": ["day_1/episode_1-9", "day_2-3"], "exclude": ["day_3"]}
        store = convert(tmp_path / "arms", {"source": source, "episodes": choice})
        assert ids_of(store) == ["day_1/episode_1", "day_2/episode_0"]


def test_the_two_kinds_of_hdf5_files_are_told_apart_in_a_parent_folder(tmp_path):
    formats.write_aloha(tmp_path / "all/arms/episode_0.hdf5", 0, 4)
    formats.write_robomimic(tmp_path / "all/sim/lift.hdf5", [6])
    shared = {"state": ["state[:7]"], "action": ["action[:7]"], "cameras": [], "match_joints": "position"}
    store = convert(tmp_path / "all", shared | {"recordings": {"arms": {"fps": 25}}})
    assert ids_of(store) == ["arms/episode_0", "sim/lift/demo_0"]


def test_steps_are_named_in_the_merged_order(tmp_path):
    for name, order in (("monday", [0, 1]), ("tuesday", [1, 0])):
        state, target = following(wave(len(name), 61, 2))
        action = np.column_stack([target[:, 0] - state[:, 0], target[:, 1]])
        names = np.take(["dx", "grip"], order).tolist()
        write_motions(tmp_path / "days" / name, [(state, action[:, order])], ["x", "grip"], names)
    tuesday = convert(tmp_path / "days", {"resample": 10, "action_steps": {"0": "sum"}}).episodes[1]
    np.testing.assert_allclose(tuesday.action[:, 0], target[2::3, 0] - state[::3, 0], atol=1e-6)


def test_a_recording_with_another_order_leaves_the_published_order(tmp_path):
    project = Project(tmp_path)
    project.config.parent.mkdir()
    project.config.write_text("datasets: {arm: {source: 'days/*', state: [hip]}, all: {source: 'days/*'}}")
    state, action = following(wave(1, 61, 2))
    cuts = []
    for name, order in ("tuesday", [0, 1]), ("monday", [1, 0]):
        names = np.take(["hip", "knee"], order).tolist()
        write_motions(tmp_path / "days" / name, [(state[:, order], action[:, order])], names, names)
        project.say("convert", "--dataset", "all")
        project.say("convert", "--dataset", "arm")
        assert open_store(tmp_path / "results/data/arm").manifest.about["state_cut"] == [2, [0]]
        project.say("convert", "--dataset", "arm", "--set", "datasets.arm.episodes.include=[tuesday]")
        cuts.append(open_store(tmp_path / "results/data/arm").manifest)
    moved = cuts[0].model_copy(update={"about": cuts[0].about | {"state_cut": [2, [1]]}})
    assert cuts[0].frames_fingerprint == cuts[1].frames_fingerprint != moved.frames_fingerprint

    for options in [], ["--set=datasets.all.episodes.include=[monday]"]:
        project.say("convert", "--dataset", "all", *options)
        store = open_store(tmp_path / "results/data/all")
        assert store.manifest.state_names == store.manifest.action_names == ("hip", "knee")
        np.testing.assert_array_equal(store.episodes[0].action, action)
    project.say("convert", "--dataset", "all", "--set=datasets.all.action=[knee, hip]")
    np.testing.assert_array_equal(
        open_store(tmp_path / "results/data/all").episodes[0].action, action[:, ::-1]
    )


def test_replay_buffers_side_by_side(tmp_path):
    for name in ("a", "b"):
        formats.write_replay(tmp_path / f"buffers/{name}.zarr", [3])
    assert ids_of(convert(tmp_path / "buffers")) == ["a/0", "b/0"]


def test_the_two_versions_of_the_g1_set_have_three_episodes_in_common(recordings, tmp_path):
    sources = [tmp_path / name for name in ("g1_v21", "g1_v30")]
    for link in sources:
        link.symlink_to(recordings / link.name)
    notes = " ".join(notes_on(sources, {"cameras": []}))
    assert "g1_v21/10 = g1_v30/0, g1_v21/11 = g1_v30/1, g1_v21/14 = g1_v30/4." in notes


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["hip", "knee", "motor_2"], ["motor_2", "knee", "hip"]),
        (["leader_hip", "knee", "follower_hip"], ["Follower.Hip", "Knee", "Leader.Hip"]),
    ],
)
def test_names_that_say_little_still_order_the_joints(tmp_path, ours, theirs):
    write_motions(tmp_path / "days/monday", MONDAY[:1], ours)
    write_motions(tmp_path / "days/tuesday", [[rows[:, ::-1] for rows in TUESDAY[0]]], theirs)
    np.testing.assert_array_equal(convert(tmp_path / "days").episodes[1].state, TUESDAY[0][0])


def test_a_turn_under_one_of_a_cameras_several_names_is_refused(tmp_path):
    for name, camera in (("monday", "top"), ("tuesday", "high")):
        write_lerobot(tmp_path / "days" / name, [2], cameras=[camera], image_format="PNG")
    settings = {"rename_cameras": {"high": "top"}, "turn_cameras": {"high": 180}}
    assert "recordings.NAME.turn_cameras" in refusal_of(tmp_path / "days", settings)


def test_a_folder_that_looks_like_a_range_means_itself(tmp_path):
    for name in ("take_1", "take_2", "take_1-2"):
        formats.write_aloha(tmp_path / f"source/{name}/episode_0.hdf5", 0, 2, cameras=())
    store = convert(tmp_path / "source", {"episodes.exclude": ["take_1-2"]})
    assert ids_of(store) == ["take_1/episode_0", "take_2/episode_0"]
