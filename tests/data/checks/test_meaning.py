"""Data that is well-formed and means something else gets a finding, whose own remedy mends it."""

import json
import re

import numpy as np
import pytest

from egopipe.actions.norm_stats import read_norm_stats
from egopipe.cli import main
from tests.support.converting import convert
from tests.support.lerobot import V3_LISTING, edit_table, edit_tables
from tests.support.motions import (
    following,
    notes_on,
    remedy_in,
    said_by,
    warnings_on,
    wave,
    write_demos,
    write_motions,
)
from tests.support.statistics import plain_chunks

JOINTS = ["hip", "knee", "ankle"]
POSE = ["x", "y", "z", "roll"]
ARMS = [f"{side}_{joint}" for side in ("left", "right") for joint in (*"abcdef", "gripper")]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def swinging(count=4, frames=91, width=3):
    return [following(wave(number, frames, width)) for number in range(count)]


def duplicates_in(source, settings):
    return [note for note in notes_on(source, settings) if "with the same actions" in note]


def statistics(source, settings):
    said_by("normstats", source, {"holdout": 0, **settings})
    return read_norm_stats(source.parent / "results/data/d/norm_stats.json")


def test_clean_motion_is_quiet(source):
    assert warnings_on(write_motions(source, swinging(), JOINTS), {"actions": {"delta": "0-2"}}) == []


@pytest.mark.parametrize("name", ["coded_v30", "coded_images_v30", "pusht.zarr", "g1_v21"])
def test_clean_real_recordings_are_quiet(recordings, source, name):
    source.symlink_to(recordings / name)
    assert warnings_on(source, {"cameras": [], "actions": {"delta": "0-1"}}) == []


@pytest.mark.setting("datasets.*.actions.delta_from")
def test_delta_pairs_joints_by_name(source):
    positions = [wave(number, 40, 3) + np.float32([0, 2, 4]) for number in range(3)]
    states = [np.stack([each, np.gradient(each, axis=0)], axis=2).reshape(40, 6) for each in positions]
    names = [f"{joint}.{part}" for joint in JOINTS for part in ("pos", "vel")]
    write_motions(
        source, list(zip(states, [each + 0.01 for each in positions], strict=True)), names, names[::2]
    )

    for delta in ("0-2", ["hip.pos", "k*", "action[2:]"]):
        actions = statistics(source, {"actions": {"horizon": 1, "delta": delta}}).actions
        np.testing.assert_allclose([actions.min, actions.max], 0.01, atol=1e-6)
    assert "knee.pos with its dimension 2" in said_by("inspect", source, {"actions": {"delta": "0-2"}})

    for pairs, origin in (("position", 1), ({"knee.pos": "ankle.vel"}, 5)):
        actions = statistics(source, {"actions": {"horizon": 1, "delta": 1, "delta_from": pairs}}).actions
        expected = np.concatenate(positions)[:, 1] + 0.01 - np.concatenate(states)[:, origin]
        assert actions.mean[1] == pytest.approx(expected.mean(), abs=1e-5)


def test_delta_says_when_it_goes_by_position(source):
    demos = [{"obs/joint_pos": state, "actions": action} for state, action in swinging()]
    printed = said_by("inspect", write_demos(source / "a.hdf5", demos), {"actions": {"delta": "0-1"}})
    assert "dimensions 0-1" in printed and "by position" in printed and "No faults found." in printed


def test_every_command_warns_of_a_delta_of_steps(source, capsys):
    poses = [wave(number, 91, 3) + 1 for number in range(4)]
    episodes = [(pose[:-1], np.hstack([np.diff(pose, axis=0)[:, :2], pose[1:, 2:]])) for pose in poses]
    write_motions(source, episodes, ["x", "y", "gripper"], ["dx", "dy", "gripper"])
    printed = [
        said_by(each, source, {"actions": {"delta": "0-2"}}) for each in ("inspect", "convert", "normstats")
    ]
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "normstats",
                f"--source={source}",
                f"--out={source}.json",
                "--delta=0-2",
                f"--results={source}-r",
            ]
        )
    for text in (*printed, capsys.readouterr().err):
        assert "widens the action's dx" in text
        assert remedy_in(text.partition("widens")[2], "delta") == {"delta": "2"}
    assert "dx minus x, dy minus y" in printed[0]
    assert warnings_on(source, {"actions": {"delta": "2"}}) == []


@pytest.mark.setting(
    "datasets.*.actions.wrap", "datasets.*.actions.wrap.unit", "datasets.*.actions.wrap.around"
)
@pytest.mark.parametrize(
    ("turn", "lowest", "delta"),
    [
        (2 * np.pi, -np.pi, "0-3"),
        (360, 0, "0-2"),
        pytest.param(2 * np.pi, -np.pi, "0-2", marks=pytest.mark.long),
        pytest.param(360, 0, "0-3", marks=pytest.mark.long),
        pytest.param(360, -180, "0-3", marks=pytest.mark.long),
        pytest.param(360, -180, "0-2", marks=pytest.mark.long),
    ],
)
def test_an_angle_that_wraps_is_named_and_mended(source, turn, lowest, delta):
    smooth = [wave(n, 91, 4) * [1, 1, 1, turn / 100] + [0, 0, 0, lowest % turn] for n in range(3)]
    recorded = [np.column_stack([each[:, :3], (each[:, 3] - lowest) % turn + lowest]) for each in smooth]
    write_motions(source, list(map(following, recorded)), POSE)
    actions = {"horizon": 5, "delta": delta}
    (warning,) = warnings_on(source, {"actions": actions})
    assert "roll is an angle that wraps" in warning and ("2 pi" if turn < 7 else "360 degrees") in warning

    mended = {"actions": actions | remedy_in(warning, "actions")["actions"]}
    assert warnings_on(source, mended) == []
    relative = [3] * (delta == "0-3")
    expected = np.concatenate([plain_chunks(*following(each), 5, relative) for each in smooth])[..., 3]
    found = statistics(source, mended).actions
    np.testing.assert_allclose(
        [found.min[3], found.max[3]], [expected.min(), expected.max()], atol=turn * 1e-6
    )


@pytest.mark.parametrize("closed_and_open", [(0, 100), (0, 1), (-1, 1), (0, 255)])
def test_a_gripper_that_snaps_is_no_angle(source, closed_and_open):
    episodes = [np.column_stack([each, np.take(closed_and_open, each[:, 0] > 0)]) for each, _ in swinging()]
    assert warnings_on(write_motions(source, list(map(following, episodes)), [*JOINTS, "gripper"])) == []


@pytest.mark.parametrize("opened", [70, 0.04])
def test_alohas_grippers_in_other_units(source, opened):
    joints = [wave(number, 121, 14) for number in range(3)]
    for each in joints:
        each[:, [6, 13]] = opened * (each[:, [6, 13]] + 1) / 2
    write_motions(source, list(map(following, joints)), ARMS)
    (warning,) = warnings_on(source, {"actions": {"convention": "aloha"}})
    remedy = remedy_in(warning, "gripper_range")
    assert "within about 0 to 1" in warning and remedy == {"gripper_range": [0, opened]}
    assert warnings_on(source, {"actions": {"convention": "aloha", **remedy}}) == []


@pytest.mark.setting(
    "datasets.*.rescale",
    "datasets.*.rescale.episodes",
    "datasets.*.rescale.factor",
    "datasets.*.rescale.state",
    "datasets.*.rescale.action",
)
@pytest.mark.parametrize(
    ("factors", "named"), [([np.pi / 180] * 3, "1/57 of"), ([1000] * 3, "1000 times"), ([1, 1, 100], "ankle")]
)
def test_episodes_in_other_units(source, factors, named):
    true = swinging(8)
    recorded = [*true[:5], *((state * factors, action * factors) for state, action in true[5:])]
    (warning,) = warnings_on(write_motions(source, recorded, JOINTS))
    assert "episodes 5-7" in warning and named in warning
    assert warnings_on(source, remedy_in(warning, "episodes")) == []
    assert warnings_on(source, {"rescale": remedy_in(warning, "rescale")["rescale"][0]}) == []
    for episode, tables in zip(convert(source, remedy_in(warning, "rescale")).episodes, true, strict=True):
        np.testing.assert_allclose([episode.state, episode.action], tables, atol=1e-5)


@pytest.mark.parametrize("part", [slice(None), slice(10, 80)])
def test_duplicates_are_paired_even_if_one_is_cut(source, part):
    for name, rows in (("annotated", slice(None)), ("dataset", part)):
        demos = [{"obs/joint_pos": state[rows], "actions": action[rows]} for state, action in swinging(3)]
        write_demos(source / f"{name}.hdf5", demos)
    (warning,) = duplicates_in(source, {})
    pairs = re.findall(r"(\w+)/demo_(.) = (\w+)/demo_\2", warning)
    assert [(number, {one, other}) for one, number, other in pairs] == [
        (n, {"annotated", "dataset"}) for n in "012"
    ]
    assert duplicates_in(source, remedy_in(warning, "episodes")) == []


@pytest.mark.parametrize("copied", [np.float16, lambda rows: rows.round(4)])
def test_a_rounded_copy_is_a_duplicate_and_a_close_repetition_is_not(source, copied):
    episodes = swinging(3)
    episodes += [tuple(map(copied, episodes[1])), tuple(rows * 1.01 for rows in episodes[2])]
    (warning,) = duplicates_in(write_motions(source, episodes, JOINTS), {"holdout": 0})
    assert "1 episode is a duplicate" in warning and "1 = 3." in warning


@pytest.mark.setting("datasets.*.episodes.exclude_failed")
@pytest.mark.parametrize("kind", ["attribute", "column", "listing"])
def test_failed_demonstrations(source, kind):
    if kind == "attribute":
        demos = [{"obs/q": s, "actions": a, "@success": n % 2 == 0} for n, (s, a) in enumerate(swinging())]
        source = write_demos(source / "generated.hdf5", demos)
    else:
        write_motions(source, swinging(), JOINTS)

    def set_at_the_end(columns):
        places = zip(columns["episode_index"], columns["frame_index"], strict=True)
        columns["next.success"] = [episode % 2 == 0 and frame > 85 for episode, frame in places]

    if kind == "column":
        edit_tables(source, set_at_the_end)
    elif kind == "listing":
        edit_table(source / V3_LISTING, lambda columns: columns.update(success=[True, False] * 2))
    (warning,) = warnings_on(source)
    assert "2 of the 4" in warning and "exclude_failed" in warning and warning in said_by("convert", source)
    assert [each.id[-1] for each in convert(source, remedy_in(warning, "episodes")).episodes] == ["0", "2"]


def test_a_success_flag_that_no_episode_sets_means_nothing(source):
    write_motions(source, swinging(), JOINTS)
    edit_tables(source, lambda columns: columns.update({"next.success": [False] * len(columns["index"])}))
    assert warnings_on(source) == []


def test_empty_task_texts(source):
    write_motions(source, swinging(), JOINTS)
    edit_table(source / V3_LISTING, lambda columns: columns.update(tasks=[["stack"], [" "]] * 2))
    edit_table(
        source / "meta/tasks.parquet", lambda columns: columns.update(__index_level_0__=["stack", " "])
    )
    (note,) = notes_on(source)
    assert "empty" in note and "2 of the 4" in note and "episodes 1, 3" in note
    assert notes_on(source, {"tasks": {"1": "fold", "3": "fold"}}) == []


def test_rows_that_contradict_the_listed_task(source):
    write_motions(source, swinging(), JOINTS)
    edit_tables(source, lambda columns: columns.update(task_index=[0] * len(columns["index"])))
    (warning,) = warnings_on(source)
    assert re.search("episodes 1, 3 .*'ouvre la boîte'.*rows.*'pick the cube'", warning)
    assert warning in said_by("convert", source)
    assert warnings_on(source, {"tasks": dict.fromkeys("13", "ouvre la boîte")}) == []


def test_a_long_idle_start(source):
    motions = [wave(number, 91, 3) for number in range(3)]
    for number, wait in ((1, 60), (2, 10)):
        motions[number] = np.pad(motions[number], [(wait, 0), (0, 0)], "edge")
    (note,) = notes_on(write_motions(source, list(map(following, motions)), JOINTS))
    assert "2.0 s" in note and "episode 1," in note
    (warning,) = warnings_on(source, {"episodes": {"include": [1]}})  # now it is the rule
    assert warnings_on(source, {"episodes": {"include": [1]}, **remedy_in(warning, "trim_idle")}) == []


def isaac_demos():
    random = np.random.default_rng(0)
    for _ in range(2):
        actions, pose = random.normal(size=(2, 12, 6))
        yield {
            "actions": actions,
            "obs/actions": np.vstack([np.zeros(6), actions[:-1]]),
            "obs/ee_states": pose,
            "obs/ee_pos": pose[:, :3],
            "obs/ee_ori": pose[:, 3:],
            **{
                f"obs/{key}": random.normal(size=(12, 7)) for key in ("joint_pos", "object", "cube_positions")
            },
            "obs/table_cam": random.integers(0, 256, (12, 8, 8, 3), np.uint8),
            "obs/table_cam_segmentation": 255 * random.integers(0, 2, (12, 8, 8, 4), np.uint8),
        }


def test_a_simulators_file_gives_only_what_a_robot_would_have(source):
    steps = json.dumps({"sim_args": {"dt": 1 / 120, "decimation": 4}})
    store = convert(write_demos(source / "demos.hdf5", isaac_demos(), env_args=steps))
    assert store.manifest.about["state_columns"] == ["obs/ee_ori", "obs/ee_pos", "obs/joint_pos"]
    assert (store.cameras, store.episodes[0].fps) == (("table_cam",), 30)
    assert warnings_on(source) == []


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"state": ["joint_pos", "cube_positions"]}, "object poses: obs/cube_positions."),
        ({"state": ["joint_pos", "obs/actions"]}, "the previous action: obs/actions."),
        ({"cameras": ["table_cam", "table_cam_segmentation"]}, "table_cam_segmentation is a label image"),
    ],
)
def test_choosing_the_rest_by_hand_is_warned_of(source, settings, expected):
    warnings = warnings_on(write_demos(source / "demos.hdf5", isaac_demos()), settings)
    (warning,) = (each for each in warnings if expected in each)
    assert warnings_on(source, remedy_in(warning, next(iter(settings)))) == []


def test_a_column_that_the_state_holds_twice_is_harmless(source):
    notes = notes_on(write_demos(source / "demos.hdf5", isaac_demos()), {"state": ["ee_states", "ee_pos"]})
    assert any("twice: obs/ee_pos.0 = obs/ee_states.0" in note for note in notes)


def test_the_previous_action_is_found_by_its_values(source):
    episodes = []
    for number in range(3):
        joints, action = wave(number, 50, 3), wave(number + 10, 50, 3)
        episodes.append((np.hstack([joints, np.vstack([np.zeros(3), action[:-1]])]), action))
    (warning,) = warnings_on(write_motions(source, episodes, [*JOINTS, *"uvw"], JOINTS))
    assert "the previous action: u, v, w." in warning
    store = convert(source, remedy_in(warning, "state"))
    assert store.manifest.state_names == tuple(JOINTS)


def test_images_that_are_marked_as_upside_down(source):
    demos = list(isaac_demos())
    (warning,) = warnings_on(write_demos(source / "a.hdf5", demos, macros_image_convention="opengl"))
    remedy = remedy_in(warning, "flip_cameras")
    assert warnings_on(source, remedy) == []
    stored = convert(source, remedy).episodes[0].frames("table_cam")
    np.testing.assert_array_equal(stored, demos[0]["obs/table_cam"][:, ::-1])


def test_a_robots_own_state_under_a_plain_name_is_kept(source):
    demo = {key: value for key, value in next(isaac_demos()).items() if key in ("actions", "obs/table_cam")}
    demo |= {
        f"obs/{key}": wave(n, 12, 2) for n, key in enumerate(("cartesian_pose", "gripper", "towel_pose"))
    }
    store = convert(write_demos(source / "demos.hdf5", [demo]))
    assert store.manifest.about["state_columns"] == ["obs/cartesian_pose", "obs/gripper"]


def test_episodes_that_press_the_same_few_keys_are_no_duplicates(source):
    keys = np.random.default_rng(0).integers(-1, 2, (3, 120, 2)).astype(np.float32)
    path = write_demos(source / "a.hdf5", [{"obs/q": each, "actions": each[:, :1]} for each in keys])
    assert "duplicate" not in said_by("inspect", path).replace(str(path), "")


def test_a_recording_that_never_sets_the_flag_has_not_failed_beside_one_that_does(source):
    for name, episodes in (("monday", swinging()[:2]), ("tuesday", swinging()[2:])):
        flags = {"next.success": [name == "monday"] * 180}
        edit_tables(
            write_motions(source / name, episodes, JOINTS), lambda columns, f=flags: columns.update(f)
        )
    assert warnings_on(source) == []


def test_inspect_names_the_damage_of_a_held_out_episode(source):
    episodes = swinging(3)
    episodes[1][0][5] = np.nan
    write_motions(source, episodes, JOINTS)
    assert "has NaN at frame" in said_by("inspect", source, {"episodes": {"holdout": [1]}}, status=2)
