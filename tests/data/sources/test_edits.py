"""The settings that edit a recording: joints, episodes, tasks, cameras and rates."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from egopipe.actions.norm_stats import read_norm_stats
from egopipe.config.datasets import DatasetConfig
from egopipe.data.split import held_out_of
from tests.support import formats
from tests.support.coded import assert_exact, code, coded_frame, read_code
from tests.support.converting import convert, refusal_of, warnings_of
from tests.support.lerobot import edit_tables, write_lerobot
from tests.support.motions import following, remedy_in, said_by, warnings_on, wave, write_demos, write_motions
from tests.support.statistics import assert_pooled

JOINTS = ["left_hip", "left_knee", "right_hip", "right_knee"]
EPISODES = [following(wave(seed, 21, 4)) for seed in range(12)]


@pytest.fixture
def source(tmp_path):
    return write_motions(tmp_path / "source", EPISODES, JOINTS)


@pytest.mark.parametrize(
    ("entries", "dimensions"),
    [
        (["right_knee", "left_hip"], [3, 0]),
        (["*_knee"], [1, 3]),
        (["state[2:]", "left_hip"], [2, 3, 0]),
        (["observation.state[right_*]", "observation.state[0]"], [2, 3, 0]),
    ],
)
def test_joints_by_name(source, entries, dimensions):
    store = convert(source, {"state": entries, "action": ["left_*"], "episodes.include": 0})
    assert store.manifest.state_names == tuple(JOINTS[each] for each in dimensions)
    np.testing.assert_array_equal(store.episodes[0].state, EPISODES[0][0][:, dimensions])
    np.testing.assert_array_equal(store.episodes[0].action, EPISODES[0][1][:, :2])


def test_a_misspelt_joint_gets_the_nearest_name(source):
    assert "left_knee" in refusal_of(source, {"state": ["left_kne"]})
    assert "left_knee" in said_by("normstats", source, {"actions": {"delta": ["left_kne"]}}, status=2)


def test_ranges_of_episodes(source):
    store = convert(source, {"episodes": {"include": ["2-11"], "exclude": ["4-9", 11]}})
    assert [episode.id for episode in store.episodes] == ["2", "3", "10"]
    assert "It has episodes 0-11." in refusal_of(source, {"episodes.exclude": ["20-30"]})


def test_an_id_that_looks_like_a_range_means_itself(tmp_path):
    for name in ("take_1", "take_2", "take_1-2"):
        formats.write_aloha(tmp_path / f"source/{name}.hdf5", 0, 2, cameras=())
    store = convert(tmp_path / "source", {"episodes.exclude": ["take_1-2"]})
    assert [episode.id for episode in store.episodes] == ["take_1", "take_2"]


@pytest.mark.setting("datasets.*.episodes.holdout")
def test_named_episodes_are_held_out_and_the_store_stays(source):
    for held_out, numbers in (([3, "7-9"], {3, 7, 8, 9}), ([], set())):
        printed = said_by("normstats", source, {"episodes": {"holdout": held_out}, "actions": {"horizon": 2}})
        stats = read_norm_stats(source.parent / "results/data/d/norm_stats.json")
        assert_pooled(stats, [each for number, each in enumerate(EPISODES) if number not in numbers], 2)
    assert "convert d" not in printed
    assert "has no episode '12'" in said_by("normstats", source, {"episodes": {"holdout": [12]}}, status=2)
    assert "none is left" in said_by("normstats", source, {"episodes": {"holdout": ["0-11"]}}, status=2)


FOLD, WIPE = "plie, puis range l'été", 'say "hi"; =1+1'
PASTED = FOLD.replace(" ", "\xa0")
TASK_FILES = {
    "plain": (f'episode,task\n0-1,"{FOLD}"\n2,"say ""hi""; =1+1"\n', "utf-8"),
    "a spreadsheet's": (
        f"Labels;;\r\n;;\r\nTask;Notes;Episode Index\r\n{FOLD};;0\r\n{FOLD};x;1,0\r\n"
        '"say ""hi""; =1+1";;2\r\n',
        "cp1252",
    ),
    "tabs": (f'episode_index\tinstruction\n0-1\t{PASTED}\n\n2\t"say ""hi""; =1+1"', "utf-16"),
}


@pytest.mark.setting("datasets.*.tasks")
@pytest.mark.parametrize("form", [None, *TASK_FILES])
def test_each_episode_gets_its_task(source, form):
    file = source.parent / "tasks.csv"
    if form:
        file.write_bytes(TASK_FILES[form][0].encode(TASK_FILES[form][1]))
    tasks = str(file) if form else {"0-1": FOLD, "2": WIPE}
    store = convert(source, {"tasks": tasks, "task": "rest", "episodes.include": ["0-3"]})
    assert [episode.tasks for episode in store.episodes] == [(FOLD,), (FOLD,), (WIPE,), ("rest",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,fold\n", "no header"),
        ("episode,task\n0,fold, then stack\n", "Line 2 of"),
        ("episode,task\n0,fold\n1,\n", "has no task"),
        ("episode,task\n0-1,fold\n1,stack\n", "already has 'fold'"),
        ("episode,task\n40,fold\n", "no episode '40'"),
    ],
)
def test_a_doubtful_file_of_tasks_is_refused(source, text, message):
    (file := source.parent / "tasks.csv").write_text(text)
    refusal = refusal_of(source, {"tasks": str(file)})
    assert message in refusal and "tasks.csv" in refusal


def test_an_edit_to_the_file_of_tasks_reaches_the_store(source):
    for task in ("fold", "stack"):
        (file := source.parent / "tasks.csv").write_text(f"episode,task\n0,{task}\n")
        assert convert(source, {"tasks": str(file), "episodes.include": 0}).episodes[0].tasks == (task,)


@pytest.mark.setting("datasets.*.rename_cameras", "datasets.*.turn_cameras", "datasets.*.flip_cameras")
@pytest.mark.parametrize(
    ("degrees", "flip"), [(90, None), (180, None), (-90, "horizontal"), (0, "vertical"), (0, "horizontal")]
)
def test_a_camera_is_renamed_turned_and_flipped_as_pillow_would(tmp_path, degrees, flip):
    source = write_lerobot(tmp_path / "source", [2], image_format="PNG")
    settings = {"rename_cameras": {"top": "front"}, "turn_cameras": {"front": degrees}}
    (episode,) = convert(source, settings | {"flip_cameras": {"front": flip} if flip else None}).episodes
    expected = Image.fromarray(coded_frame(code(0, 0, 1))).rotate(-degrees, expand=True)
    if flip:
        expected = expected.transpose(Image.FLIP_TOP_BOTTOM if flip == "vertical" else Image.FLIP_LEFT_RIGHT)
    assert episode.cameras == ("front", "wrist")
    np.testing.assert_array_equal(episode.frames("front")[1], expected)
    np.testing.assert_array_equal(episode.frames("wrist")[1], coded_frame(code(1, 0, 1)))


@pytest.mark.parametrize("options", [{}, {"image_format": "JPEG"}])
def test_videos_and_jpegs_that_would_be_copied_are_turned_too(tmp_path, options):
    source = write_lerobot(tmp_path / "source", [3], cameras=["top"], **options)
    (episode,) = convert(source, {"turn_cameras": {"top": 180}}).episodes
    assert [read_code(frame[::-1, ::-1]) for frame in episode.frames("top")] == [0, 1, 2]


def test_edits_of_cameras_that_cannot_be_are_refused(tmp_path):
    source = write_lerobot(tmp_path / "source", [2], image_format="PNG")
    assert "'tpo' is not among" in refusal_of(source, {"turn_cameras": {"tpo": 90}})
    assert "two cameras" in refusal_of(source, {"rename_cameras": {"top": "wrist"}})
    assert "not by 45" in refusal_of(source, {"turn_cameras": {"top": 45}})
    assert "needs a name" in refusal_of(source, {"rename_cameras": {"top": " "}})
    blind = write_lerobot(tmp_path / "blind", [2], cameras=())
    assert "It has none" in refusal_of(blind, {"flip_cameras": {"top": "vertical"}})


@pytest.mark.setting("datasets.*.resample")
@pytest.mark.parametrize(("rate", "kept"), [(10, [0, 3, 6, 9]), (12, [0, 3, 5, 8, 10]), (30, range(11))])
def test_resampling_keeps_rows_with_their_frames(tmp_path, rate, kept):
    (episode,) = convert(write_lerobot(tmp_path / "source", [11]), {"resample": rate}).episodes
    assert (episode.fps, len(episode)) == (rate, len(kept))
    assert_exact(episode, frames=kept)


def test_resampling_makes_up_no_frames(source):
    assert refusal_of(source, {"resample": 60}).count("has only 30 frames a second") == 1


@pytest.mark.setting("datasets.*.action_steps")
@pytest.mark.parametrize("names", [["dx", "drx", "dry", "drz", "vel"], list("abcde")])
def test_steps_are_refused_until_it_is_said_how_they_join(tmp_path, names):
    steps = 0.2 * wave(0, 60, 5)
    turns = [Rotation.identity()]
    for step in steps:
        turns.append(Rotation.from_rotvec(step[1:4]) * turns[-1])
    places = np.vstack([[0, 0], steps[:, [0, 4]].cumsum(axis=0)])
    state = np.column_stack([places, Rotation.concatenate(turns).as_quat()])[:-1]
    source = write_motions(tmp_path / "source", [(state, steps)], ["x", "y", "qx", "qy", "qz", "qw"], names)
    refusal = refusal_of(source, {"resample": 10})
    assert "look like steps" in refusal and remedy_in(refusal, "action_steps")

    kinds = {names[0]: "sum", "1-3": "rotation_vector", names[4]: "mean"}
    (episode,) = convert(source, {"resample": 10, "action_steps": kinds}).episodes
    # Played back at the lower rate, the joined steps pass through the poses that were recorded.
    np.testing.assert_allclose(episode.action[:, 0].cumsum(), places[3::3, 0], atol=1e-5)
    np.testing.assert_allclose(3 * episode.action[:, 4].cumsum(), places[3::3, 1], atol=1e-5)
    for row, turn in enumerate(Rotation.from_rotvec(episode.action[:, 1:4])):
        assert (turn * turns[3 * row] * turns[3 * row + 3].inv()).magnitude() < 1e-5


@pytest.mark.setting("datasets.*.true_fps")
def test_a_rate_that_is_stated_wrongly_is_corrected(tmp_path):
    source = write_lerobot(tmp_path / "source", [12])
    clock = 1.7e9 + np.arange(12) / 15 + 1e-3 * np.sin(np.arange(12))
    edit_tables(source, lambda columns: columns.update(timestamp=clock))
    assert "`true_fps`" in warnings_of(convert(source)) and "`true_fps`" in refusal_of(source, {"fps": 15})
    store = convert(source, {"true_fps": 15})
    assert store.episodes[0].fps == 15 and "true_fps" not in warnings_of(store)
    assert_exact(store.episodes[0])
    assert_exact(convert(source, {"true_fps": 15, "resample": 5}).episodes[0], frames=[0, 3, 6, 9])


def test_real_targets_are_resampled_without_a_warning(recordings, tmp_path):
    (tmp_path / "g1").symlink_to(recordings / "g1_v30")
    assert warnings_on(tmp_path / "g1", {"resample": 10, "cameras": []}) == []


def test_steps_are_refused_although_the_first_episodes_need_no_resampling(tmp_path):
    (tmp_path / "source").mkdir()
    for number, rate in enumerate([10] * 8 + [30]):
        state, target = following(wave(number, 31, 2))
        rates = json.dumps({"env_kwargs": {"control_freq": rate}})
        demo = {"obs/q": state, "actions": target - state}
        write_demos(tmp_path / f"source/{number}.hdf5", [demo], env_args=rates)
    assert "look like steps" in refusal_of(tmp_path / "source", {"resample": 10})


def test_a_step_of_one_size_is_no_gripper(tmp_path):
    steps = 0.01 * (wave(0, 90, 1) > 0)
    source = write_motions(tmp_path / "source", [(steps.cumsum(axis=0) - steps, steps)], ["x"], ["dx"])
    assert "look like steps" in refusal_of(source, {"resample": 10})


def test_an_exclusion_does_not_swallow_a_held_out_range():
    settings = DatasetConfig(source="x", episodes={"holdout": ["2-4", "14"], "exclude": ["*4"]})
    assert held_out_of(["0", "1", "2", "3"], settings) == {"2", "3"}
