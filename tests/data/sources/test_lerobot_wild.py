"""LeRobot datasets as people really publish them."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.coded import assert_exact, coded_frames, coded_state, write_video
from tests.support.converting import convert, refusal_of, warnings_of
from tests.support.lerobot import (
    TASKS,
    V3_LISTING,
    edit_features,
    edit_info,
    edit_table,
    edit_tables,
    table_file,
    video_file,
    write_lerobot,
)


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "source")


@pytest.fixture
def tables(tmp_path):
    """One episode and no cameras."""
    return write_lerobot(tmp_path / "source", [5], cameras=[])


def converted_exactly(source, settings=None, lengths=(5, 7, 6)):
    store = convert(source, settings)
    assert tuple(map(len, store.episodes)) == lengths
    for episode in store.episodes:
        assert_exact(episode)
    return store


def dropping(*names):
    return lambda columns: [columns.pop(name) for name in names]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize(
    "missing",
    [
        ("frame_index", "task_index"),
        ("timestamp", "episode_index"),
        ("timestamp", "frame_index", "episode_index", "index", "task_index"),
    ],
)
def test_missing_bookkeeping_columns(tmp_path, version, missing):
    source = write_lerobot(tmp_path / "source", version=version)
    edit_tables(source, dropping(*missing))
    assert converted_exactly(source).episodes[1].tasks == (TASKS[1],)


def test_wrong_totals_types_and_codecs_in_info(source):
    edit_info(source, total_episodes=50, total_frames=1, chunks_size=2, fps=30.0)
    wrong_camera = {"dtype": "image", "shape": [3, 480, 640], "info": {"video.codec": "av1"}}
    edit_features(
        source, {"action": {"dtype": "int64", "shape": [9]}, "observation.images.top": wrong_camera}
    )
    warnings = warnings_of(converted_exactly(source))
    assert "total_episodes as 50, but 3" in warnings
    assert "total_frames as 1, but 18" in warnings


def test_images_in_the_table_that_are_declared_as_video(tmp_path):
    source = write_lerobot(tmp_path / "source", image_format="PNG")
    edit_features(source, {"observation.images.top": {"dtype": "video"}})
    converted_exactly(source)


def test_a_wrong_length_or_rate_yields_to_the_table(source):
    listing = source / "meta/episodes.jsonl"
    listing.write_bytes(listing.read_bytes().replace(b'"length": 7', b'"length": 9'))
    edit_info(source, fps=15)
    store = converted_exactly(source)
    assert store.episodes[0].fps == 30
    message = warnings_of(store)
    assert "In episode 1:" in message and "7 rows, not the 9" in message
    assert "in place of fps 15" in warnings_of(store)


@pytest.mark.setting("datasets.*.fps")
def test_a_missing_rate_comes_from_the_setting(tables):
    edit_info(tables, fps=None)
    edit_tables(tables, dropping("timestamp"))
    assert "gives no fps" in refusal_of(tables)
    assert convert(tables, {"fps": 12.5}).episodes[0].fps == 12.5


def test_unusual_templates(tmp_path):
    templates = {
        "data_path": "ep{episode_index}/rows.parquet",
        "video_path": "ep{episode_index:02}/{video_key}.mkv",
    }
    converted_exactly(write_lerobot(tmp_path / "source", **templates))


def test_a_template_that_names_no_file_yields_to_the_usual_one(tmp_path):
    source = write_lerobot(tmp_path / "source", version="v3.0")
    edit_info(source, data_path="data/chunk-{chunk_index:03d}/file_{file_index:03d}.parquet")
    converted_exactly(source)


@pytest.mark.parametrize(
    ("stamp", "skew"),
    [
        (lambda n: 1.7e9 + n / 30 + 0.004 * (n % 2), 0.004),
        (lambda n: 12.5 + n / 30, 0),
        (lambda n: 1_700_000_000_000_000_000 + round(n / 30 * 1e9), 0),
        (lambda n: np.float32(1.7e9 + n / 30), 0),
        (lambda n: n, 0),
        (lambda n: 100 + n / 20, 0.1),
    ],
    ids=["wall clock", "late start", "nanoseconds", "float32 clock", "frame numbers", "slow recorder"],
)
def test_timestamps_do_not_move_frames_and_their_skew_is_reported(source, stamp, skew):
    edit_tables(source, lambda columns: columns.update(timestamp=list(map(stamp, columns["frame_index"]))))
    store = converted_exactly(source)
    assert store.episodes[0].fps == 30
    assert store.manifest.about["worst_skew_s"] == pytest.approx(skew, abs=1e-5)
    assert ("differ by more than a frame" in warnings_of(store)) == (skew > 1 / 30)


@pytest.mark.parametrize("kept", [[0, 1, 2, 3], [2, 3, 4, 5, 6], [0, 1, 4, 6]])
@pytest.mark.parametrize("clock", ["timestamp", "frame_index"])
def test_rows_that_were_deleted_leave_the_others_their_frames(source, kept, clock):
    path = table_file(source, 1)
    pq.write_table(pq.read_table(path).take(kept), path)
    edit_table(path, dropping("timestamp" if clock == "frame_index" else "frame_index"))
    store = convert(source)
    assert_exact(store.episodes[1], frames=kept)
    assert f"{7 - len(kept)} more frames" in warnings_of(store)


def test_a_longer_video_is_refused_where_timestamps_cannot_pair_it(source):
    write_video(video_file(source, 0), coded_frames(0, 0, range(6)))
    edit_table(table_file(source, 0), lambda columns: columns.update(timestamp=[0, 0.03, 0.04, 0.1, 0.13]))
    assert "belong together: row 2" in refusal_of(source)


@pytest.mark.parametrize("image_format", [None, "PNG"])
def test_episodes_join_by_id_whatever_the_order_of_rows(tmp_path, image_format):
    source = write_lerobot(tmp_path / "source", version="v3.0", image_format=image_format)
    for path in [*source.glob("data/*/*"), source / V3_LISTING]:
        table = pq.read_table(path)
        pq.write_table(table.take(np.random.default_rng(0).permutation(len(table))), path, row_group_size=5)
    converted_exactly(source)


def test_wrong_data_file_numbers_after_a_merge(tmp_path):
    source = write_lerobot(tmp_path / "source", version="v3.0")
    edit_table(source / V3_LISTING, lambda columns: columns.update({"data/file_index": [0, 1, 1]}))
    message = warnings_of(converted_exactly(source))
    assert "In episode 1:" in message and "rows are not in" in message


def test_renumbered_files_that_keep_their_old_number_inside(source):
    edit_table(table_file(source, 1), lambda columns: columns.update(episode_index=[40] * 7))
    assert "disagrees with the file's name" in warnings_of(converted_exactly(source))


def test_stray_files_are_reported_and_not_used(source):
    shutil.copy(table_file(source, 0), table_file(source, 9))
    shutil.copy(video_file(source, 0), video_file(source, 9))
    warnings = warnings_of(converted_exactly(source))
    assert "not used: data/chunk-000/episode_000009.parquet" in warnings
    assert "observation.images.top/episode_000009.mp4" in warnings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_metadata_saved_on_windows(source, encoding):
    for path in (source / "meta").iterdir():
        path.write_bytes((path.read_text("utf-8").replace("\n", "\r\n") + "\r\n").encode(encoding))
    assert converted_exactly(source).episodes[1].tasks == (TASKS[1],)


def test_files_that_are_links_into_a_download_cache(source, tmp_path):
    for number, path in enumerate([path for path in source.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    converted_exactly(source)


def test_what_is_left_out_is_named(source):
    edit_tables(source, lambda columns: columns.update({"observation.point_cloud": columns["action"]}))
    edit_features(
        source,
        {
            "observation.images.range": {"dtype": "video", "video_info": {"video.is_depth_map": True}},
            "observation.images.top_depth": {"dtype": "video"},
            "observation.microphone": {"dtype": "audio"},
        },
    )
    assert converted_exactly(source).manifest.about["left_out"] == [
        "observation.images.range (depth)",
        "observation.images.top_depth (depth)",
        "observation.microphone (audio)",
        "observation.point_cloud (point cloud)",
    ]


def test_a_declared_camera_without_any_file_is_dropped_unless_asked_for(source):
    edit_features(source, {"observation.images.side": {"dtype": "video"}})
    assert "camera side is dropped" in warnings_of(converted_exactly(source))
    assert "side/episode_000000.mp4 is missing" in refusal_of(source, {"cameras": ["side"]})


@pytest.mark.parametrize(("state", "action"), [("state", "actions"), ("observation.qpos", "action")])
def test_other_names_for_state_and_action(tables, state, action):
    edit_tables(tables, lambda c: c.update({state: c.pop("observation.state"), action: c.pop("action")}))
    assert_exact(convert(tables).episodes[0], [])


def split_the_state(columns):
    state = columns.pop("observation.state")
    columns["observation.state.arm"] = [[[row[0]], [row[1]]] for row in state]
    columns["observation.state.gripper"] = [row[2] for row in state]
    columns["closed"] = [row[1] > 2 for row in state]


@pytest.mark.setting("datasets.*.state", "datasets.*.action")
def test_several_columns_join_into_one(tables):
    edit_tables(tables, split_the_state)
    assert_exact(convert(tables).episodes[0], [])

    store = convert(
        tables, {"state": ["closed", "observation.state.arm"], "action": "observation.state.gripper"}
    )
    assert store.episodes[0].state.tolist() == [[n > 2, 0, n] for n in range(5)]
    assert np.array_equal(store.episodes[0].action, coded_state(0, range(5))[:, 2:])
    assert store.manifest.state_names == ("closed", "observation.state.arm.0", "observation.state.arm.1")
    assert "Did you mean 'closed'?" in refusal_of(tables, {"state": "closd"})


@pytest.mark.parametrize(
    "names", [["a", "b", "c"], [["a", "b", "c"]], {"motors": ["a", "b", "c"]}, {"c": 2, "a": 0, "b": 1}]
)
def test_the_forms_of_names(tables, names):
    edit_features(tables, {"action": {"dtype": "float32", "names": names}})
    assert convert(tables).manifest.action_names == ("a", "b", "c")


def as_groot(columns):
    del columns["frame_index"]
    rows = len(columns["index"])
    columns["annotation.human.validity"] = columns["task_index"] = [0] * rows
    columns["annotation.human.action.task_description"] = [1] * rows


@pytest.mark.setting("datasets.*.cameras")
def test_groot(source):
    edit_tables(source, as_groot)
    edit_features(source, {"observation.state": {"dtype": "float64", "shape": [3]}})
    modality = {
        "state": {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3, "absolute": True}},
        "action": {"arm": {"start": 0, "end": 3}},
        "video": {"ego_view": {"original_key": "observation.images.wrist"}},
        "annotation": {"human.validity": {}, "human.action.task_description": {}},
    }
    (source / "meta/modality.json").write_text(json.dumps(modality))
    store = converted_exactly(source)
    assert store.manifest.state_names == ("arm.0", "arm.1", "hand")
    assert store.episodes[0].tasks == (TASKS[1],)

    episode = convert(source, {"state": ["hand", "state.arm"], "cameras": "ego_view"}).episodes[0]
    assert np.array_equal(episode.state, coded_state(0, range(5))[:, [2, 0, 1]])
    assert episode.cameras == ("wrist",)


def test_groot_parts_from_several_columns(tables):
    edit_tables(tables, split_the_state)
    arm = {"original_key": "observation.state.arm", "start": 0, "end": 2}
    hand = {"original_key": "action", "start": 1, "end": 2}
    (tables / "meta/modality.json").write_text(json.dumps({"state": {"hand": hand, "arm": arm}}))
    assert convert(tables).episodes[0].state.tolist() == [[n + 0.5, 0, n] for n in range(5)]
