import json
import shutil

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe.data.sources.episode import Jpeg
from tests.support.files import edit_json, truncate
from tests.support.formats import jpeg, write_byte_strings, write_egoverse
from tests.support.numbered import assert_frames, digests, fault_of, numbered_frames, read, states


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("egoverse")
    for episode, name in enumerate("ab"):
        write_egoverse(folder / f"{name}.zarr", episode, 3, block=4)
    return folder


def table_of(folder, length=4, **options):
    return read(write_egoverse(folder / "a.zarr", 0, length, block=5, **options)).episodes[0].table()


@settings(max_examples=6)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=2), st.integers(2, 6), st.booleans())
def test_every_row_and_frame_is_exact_and_no_padding_is_kept(tmp_path_factory, lengths, block, sharded):
    folder = tmp_path_factory.mktemp("egoverse")
    for number, length in enumerate(lengths):
        write_egoverse(folder / f"2026-01-0{number}.zarr", number, length, block=block, sharded=sharded)
    (folder / "2026-01-00.mp4").write_bytes(b"a preview")
    for number, (episode, length) in enumerate(zip(read(folder).episodes, lengths, strict=True)):
        assert episode.id == f"2026-01-0{number}"
        np.testing.assert_array_equal(episode.table().state, states(number, length, 21))
        np.testing.assert_array_equal(episode.table().action, states(number, length, 21)[:, 7:])
        assert_frames(episode, number, range(length))


def test_an_episode_by_itself_with_an_empty_shard_of_annotations(tmp_path):
    folder = write_egoverse(tmp_path / "a", 0, 3)
    grid = {"name": "regular", "configuration": {"chunk_shape": [0]}}
    edit_json(folder / "annotations/zarr.json", chunk_grid=grid)
    (episode,) = read(folder).episodes
    table = episode.table()
    assert (episode.id, table.fps, table.tasks, table.warnings) == ("a", 30, ("fold",), ())
    assert (table.state_names[0], table.state_names[10], table.action_names[7]) == (
        "head.x",
        "left.qw",
        "right.x",
    )
    assert list(episode.cameras()["front_1"].frames()) == [
        Jpeg(jpeg(frame)) for frame in numbered_frames(0, 0, 3)
    ]


def test_one_hand(tmp_path):
    table = table_of(
        tmp_path, numbers={"obs_head_pose": states(0, 4, 7), "right.obs_ee_pose": states(1, 4, 7)}
    )
    np.testing.assert_array_equal(table.state, np.hstack([states(0, 4, 7), states(1, 4, 7)]))
    np.testing.assert_array_equal(table.action, states(1, 4, 7))


@pytest.mark.parametrize("grippers", [("obs_gripper", "cmd_gripper"), ("gripper", "gripper")])
def test_a_robot_observes_and_commands(tmp_path, grippers):
    numbers, expected = {}, {"obs": [], "cmd": []}
    for kind, gripper in zip(expected, grippers, strict=True):
        for side in ("left", "right"):
            for key, width in ((f"{side}.{kind}_ee_pose", 7), (f"{side}.{gripper}", 1)):
                expected[kind].append(numbers.setdefault(key, states(len(numbers), 4, width)))
    table = table_of(tmp_path, numbers=numbers)
    np.testing.assert_array_equal(table.state, np.hstack(expected["obs"]))
    np.testing.assert_array_equal(table.action, np.hstack(expected["cmd"]))
    assert table.action_names[6:9] == ("left.qz", "left.gripper", "right.x")


def test_annotations_give_each_frame_its_task(tmp_path):
    spans = [("grasp", 1, 3), ("überlappt", 2, 4), ("beyond", 6, 99), ("backwards", 5, -1)]
    spans = [{"text": text, "start_idx": start, "end_idx": end} for text, start, end in spans]
    table = table_of(tmp_path, 7, spans=spans, task_description="fold it")
    tasks = [table.tasks[number] for number in table.task_index]
    assert tasks == ["fold it", "grasp", "grasp", "überlappt", "fold it", "fold it", "beyond"]


@pytest.mark.parametrize(
    ("ends", "attributes", "expected"),
    [
        ([(0, 2), (3, 5)], {}, "aaabbb"),
        ([(0, 2), (3, 5)], {"intrinsics": {}}, "aa-bb-"),
        ([(0, 3), (3, 5)], {}, "aaabb-"),
        ([(0, 2), (3, 6)], {}, "aa-bbb"),
        ([(0, 5)], {}, "aaaaaa"),
    ],
)
def test_older_writers_include_a_spans_end(tmp_path, ends, attributes, expected):
    spans = [{"text": "ab"[n], "start_idx": start, "end_idx": end} for n, (start, end) in enumerate(ends)]
    table = table_of(tmp_path, 6, spans=spans, task_name="-", **attributes)
    assert "".join(table.tasks[number] for number in table.task_index) == expected


def test_the_embodiment_tells_a_robot_that_records_no_commanded_pose(tmp_path):
    pose, opening, command = states(0, 4, 7), states(1, 4, 1), states(2, 4, 1)
    numbers = {"left.obs_ee_pose": pose, "left.obs_gripper": opening, "left.cmd_gripper": command}
    source = read(write_egoverse(tmp_path / "a.zarr", 0, 4, numbers, block=4, embodiment="eva_left_arm"))
    table = source.episodes[0].table()
    assert source.format == "EgoVerse (robot)" and "records no cmd_ee_pose" in " ".join(source.notes)
    np.testing.assert_array_equal([table.state, table.action], [np.c_[pose, opening], np.c_[pose, command]])


def test_a_one_handed_episode_whose_other_hand_zarr_did_not_write(tmp_path):
    head, hand = states(0, 4, 7), states(1, 4, 7)
    numbers = {"obs_head_pose": head, "left.obs_ee_pose": 0 * hand, "right.obs_ee_pose": hand}
    write_egoverse(tmp_path / "a.zarr", 0, 4, numbers, block=4, embodiment="aria_right_arm")
    write_egoverse(tmp_path / "b.zarr", 0, 4, numbers, block=4, embodiment="aria_bimanual")
    assert not (tmp_path / "a.zarr/left.obs_ee_pose/c").exists()
    alone = read(tmp_path, episodes={"include": ["a"]}).episodes[0].table()
    np.testing.assert_array_equal(alone.state, np.hstack([head, hand]))
    assert alone.warnings == ()
    one_handed, damaged = read(tmp_path).episodes
    np.testing.assert_array_equal(one_handed.table().action, np.hstack([0 * hand, hand]))
    assert "a dataset of their own" in one_handed.table().warnings[-1]
    message = fault_of(damaged)
    assert "lacks 1 of" in message and "1 chunks" in message


def test_lost_tracking_is_counted_and_kept(tmp_path):
    head, hand = states(0, 6, 7), states(1, 6, 7)
    head[1], hand[1], hand[2], hand[4, 3:] = 1e9, 1e9, (0, 0, 0, 1, 0, 0, 0), 0
    table = table_of(tmp_path, 6, numbers={"obs_head_pose": head, "left.obs_ee_pose": hand})
    assert (
        "3 of 6 frames" in table.warnings[0]
        and "obs_head_pose in 1, left.obs_ee_pose in 3" in table.warnings[0]
    )
    np.testing.assert_array_equal(table.state, np.hstack([head, hand]))


def test_a_gripper_of_zeros_which_zarr_does_not_write_is_a_warning(tmp_path):
    poses = {f"left.{kind}_ee_pose": states(0, 4, 7) for kind in ("obs", "cmd")}
    table = table_of(tmp_path, numbers={**poses, "left.gripper": np.zeros((4, 1))})
    assert not table.action[:, 7].any() and "which zarr reads as zeros" in table.warnings[0]


def test_digests_ignore_padding_and_sharding(pristine, tmp_path):
    first, second = read(pristine).episodes
    rewritten = read(write_egoverse(tmp_path / "c.zarr", 0, 3, sharded=False)).episodes[0]
    assert digests(rewritten) == digests(first) != digests(second)


def pickle_inside_the_shard(folder):
    metadata = json.loads((folder / "images.front_1/zarr.json").read_text())
    metadata["codecs"][0]["configuration"]["codecs"].append({"name": "numcodecs.pickle", "configuration": {}})
    edit_json(folder / "images.front_1/zarr.json", **metadata)


def with_attributes(**attributes):
    return lambda folder: edit_json(folder / "zarr.json", attributes=attributes)


FAULTS = {
    "gives no total_frames": with_attributes(fps=30),
    "has 4 rows, and the episode needs 5": with_attributes(total_frames=5),
    "has no frames of episode a": with_attributes(total_frames=0),
    "has schema_version 2": with_attributes(total_frames=3, schema_version=2),
    "zarr.json is missing": lambda folder: (folder / "zarr.json").unlink(),
    "has no zarr.json or .zarray": lambda folder: (folder / "obs_head_pose/zarr.json").unlink(),
    "'obs_head_pose/zarr.json' in": lambda folder: truncate(folder / "obs_head_pose/zarr.json"),
    "lacks 1 of the episode's 1 chunks": lambda folder: (folder / "obs_head_pose/c/0/0").unlink(),
    "in rows 0 to 2, is truncated or damaged": lambda folder: truncate(folder / "left.obs_ee_pose/c/0/0"),
    "in rows 0 to 0, is truncated or damaged": lambda folder: truncate(folder / "images.front_1/c/0"),
    "lacks 'images.front_1'": lambda folder: shutil.rmtree(folder / "images.front_1"),
    "needs the codec 'pickle'": pickle_inside_the_shard,
    "is not JSON with text": lambda folder: write_byte_strings(
        zarr.open_group(folder), "annotations", [b"{"], False
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_spares_the_other_episode(pristine, tmp_path, message):
    folder = shutil.copytree(pristine, tmp_path / "copy")
    FAULTS[message](folder / "a.zarr")
    broken, sound = read(folder).episodes
    assert message in fault_of(broken) and "a.zarr" in fault_of(broken)
    assert_frames(sound, 1, range(3))
