"""Each fault's message names the episode, the file and the counts."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from egopipe.data.sources import limits
from egopipe.data.sources.io.video_file import opened
from tests.support.coded import assert_exact, coded_frames, write_video
from tests.support.converting import convert, refusal_of
from tests.support.files import truncate
from tests.support.lerobot import (
    V3_LISTING,
    edit_features,
    edit_info,
    edit_table,
    encoded,
    table_file,
    video_file,
    write_lerobot,
)

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
TOP = "videos/observation.images.top"


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "source")


@pytest.fixture
def shared(tmp_path):
    return write_lerobot(tmp_path / "source", version="v3.0")


def set_value(path, column, frame, dimension, value):
    edit_table(path, lambda columns: columns[column][frame].__setitem__(dimension, value))


def test_a_truncated_table(source):
    truncate(path := table_file(source, 1))
    message = refusal_of(source)
    assert f"Episode 1: {path} ({path.stat().st_size:,} bytes)" in message and "is a truncated" in message


def test_a_truncated_video(source):
    truncate(path := video_file(source, 2), 0.5)
    message = refusal_of(source)
    assert f"Episode 2: {path} ({path.stat().st_size:,} bytes)" in message and "is truncated" in message


def test_a_truncated_video_whose_index_survives(source):
    path = write_video(video_file(source, 1), coded_frames(0, 1, range(7)), movflags="faststart")
    path.write_bytes(path.read_bytes()[:-5])
    message = refusal_of(source)
    assert f"{path}, which is truncated" in message and "6 frames for 7" in message


@pytest.mark.parametrize("file", [video_file, table_file, lambda root, _: root / "meta/info.json"])
def test_a_git_lfs_pointer(source, file):
    file(source, 0).write_bytes(POINTER)
    message = refusal_of(source)
    assert f"{file(source, 0)} is a Git LFS" in message and "`git lfs pull`" in message


def test_a_missing_camera_file(source):
    (path := video_file(source, 1, "wrist")).unlink()
    assert f"Episode 1: {path} is missing" in refusal_of(source)


def test_a_video_shorter_than_its_table(source):
    path = write_video(video_file(source, 1), coded_frames(0, 1, range(6)))
    message = refusal_of(source)
    assert f"Episode 1: {path} is shorter" in message and "6 frames for 7 rows" in message


@pytest.mark.parametrize("ends", [[5, 11, 17], [5, 12, 17], [0, 0, 0]])
def test_a_short_episode_never_borrows_the_next_ones_frames(shared, ends):
    frames = coded_frames(0, 0, range(5)) + coded_frames(0, 1, range(6)) + coded_frames(0, 2, range(6))
    write_video(shared / TOP / "chunk-000/file-000.mp4", frames)
    times = {f"{TOP}/from_timestamp": np.array([0, 5, 11]) / 30, f"{TOP}/to_timestamp": np.array(ends) / 30}
    edit_table(shared / V3_LISTING, lambda columns: columns.update(times))
    assert "6 frames for 7 rows" in refusal_of(shared)
    store = convert(shared, {"on_bad_episode": "skip"})
    assert [episode.id for episode in store.episodes] == ["0", "2"]
    assert_exact(store.episodes[1])


@pytest.mark.parametrize(
    ("starts", "message"),
    [([0, 0, 0], "3 episodes are listed as starting at 0 s"), ([3, 8, 15], "are listed from 0.1 to 0.7 s")],
)
def test_offsets_that_cannot_be_right_condemn_the_whole_file(shared, starts, message):
    starts = np.array(starts)
    times = {f"{TOP}/from_timestamp": starts / 30, f"{TOP}/to_timestamp": np.add(starts, (5, 7, 6)) / 30}
    edit_table(shared / V3_LISTING, lambda columns: columns.update(times))
    refusal = refusal_of(shared, {"on_bad_episode": "skip"})
    assert "Episodes 0-2: " in refusal and refusal.count(message) == 1


def test_damage_inside_a_video_is_found_when_decoding(source):
    path = video_file(source, 1)
    with opened(path) as (container, stream):
        packet = list(container.demux(stream))[4]
    data = bytearray(path.read_bytes())
    data[packet.pos + 12 : packet.pos + packet.size] = bytes(packet.size - 12)
    path.write_bytes(data)
    message = refusal_of(source)
    assert f"Episode 1: {path}" in message and "decode frame 4 of 7" in message
    assert [episode.id for episode in convert(source, {"on_bad_episode": "skip"}).episodes] == ["0", "2"]


@pytest.mark.parametrize(
    ("value", "name"), [(np.nan, "NaN"), (None, "NaN"), (-np.inf, "infinity"), (1e300, "infinity")]
)
def test_numbers_that_are_not_finite(source, value, name):
    set_value(path := table_file(source, 2), "action", 4, 1, value)
    message = refusal_of(source)
    assert (
        f"{path}: the action of episode 2" in message
        and f"{name} at frame 4, dimension 1" in message
        and "(frame); 1 of its 18" in message
    )


def test_rows_of_uneven_width(source):
    edit_table(table_file(source, 0), lambda columns: columns["action"][2].pop())
    assert "hold from 2 to 3 values" in refusal_of(source)


def test_an_episode_of_another_width(source):
    edit_table(table_file(source, 0), lambda columns: [row.pop() for row in columns["action"]])
    message = refusal_of(source)
    assert "3 state and 2 action" in message and "3 and 3" in message


def test_an_episode_that_was_recorded_twice(shared):
    path = shared / "data/chunk-000/file-001.parquet"
    pq.write_table(pa.concat_tables([pq.read_table(path)] * 2), path)
    message = refusal_of(shared)
    assert "12 rows for episode 2" in message and "6 frame numbers" in message


def test_a_damaged_image_in_the_table(tmp_path):
    source = write_lerobot(tmp_path / "source", image_format="PNG")
    edit_table(table_file(source, 1), lambda columns: columns["observation.images.top"][3].update(bytes=b"?"))
    message = refusal_of(source)
    assert (
        "Frame 3 of observation.images.top" in message and f"{table_file(source, 1)} is not a JPEG" in message
    )


@pytest.mark.parametrize("version", ["v1.6", "v4.0", None])
def test_an_unsupported_version(source, version):
    edit_info(source, codebase_version=version)
    message = refusal_of(source)
    assert f"codebase_version {version!r}" in message and "v2.0, v2.1, v3.0" in message


def test_what_is_nearly_a_dataset_is_not_read_as_plain_video(source, tmp_path):
    (tmp_path / "several").mkdir()
    inner = source.rename(tmp_path / "several/one")
    assert [episode.id for episode in convert(inner.parent).episodes] == ["one/0", "one/1", "one/2"]
    shutil.rmtree(inner / "meta")
    assert "meta/info.json is missing" in refusal_of(inner)


def test_an_interrupted_recording(shared):
    (shared / V3_LISTING).unlink()
    assert "holds no list of episodes" in refusal_of(shared)


def test_a_broken_line_of_metadata(source):
    truncate(source / "meta/episodes.jsonl")
    message = refusal_of(source)
    assert "episodes.jsonl, line 2" in message and "not valid JSON" in message


@pytest.mark.setting("datasets.*.on_bad_episode")
def test_all_faults_come_at_once_and_skip_converts_the_rest(tmp_path, capsys):
    source = write_lerobot(tmp_path / "source", [4] * 5)
    truncate(table_file(source, 0))
    set_value(table_file(source, 1), "observation.state", 0, 0, np.nan)
    video_file(source, 1).unlink()
    video_file(source, 3).write_bytes(POINTER)
    video_file(source, 3, "wrist").write_bytes(b"")

    lines = refusal_of(source).splitlines()
    assert lines[0] == "3 of 5 episodes cannot be used:"
    assert [line.split(":")[0].strip() for line in lines[1:-1]] == [f"Episode {n}" for n in (0, 1, 1, 3, 3)]
    assert not (tmp_path / "results/data/d/episodes").exists()

    store = convert(source, {"on_bad_episode": "skip"})
    assert [episode.id for episode in store.episodes] == ["2", "4"]
    assert {skipped["episode"] for skipped in store.manifest.about["skipped"]} == {"0", "1", "3"}
    assert "Episode 3 is skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("field", "template", "message"),
    [
        ("data_path", "../other/{episode_index}.parquet", "outside its folder"),
        ("data_path", "..\\other\\{episode_index}.parquet", "outside its folder"),
        ("video_path", "{root}/other/{video_key}/{episode_index}.mp4", "outside its folder"),
        ("data_path", "{episode_index.real}.parquet", "not a template"),
        ("data_path", "{episode_index:999999999d}.parquet", "not a template"),
        ("video_path", "videos/{video_key", "not a template"),
        ("video_path", "videos/chunk-000/observation.images.top/episode_{episode_index:06d}.mp4", "Several"),
    ],
)
def test_templates_stay_inside_the_dataset(source, tmp_path, field, template, message):
    edit_info(source, **{field: template.replace("{root}", str(tmp_path))})
    assert message in refusal_of(source)


def test_camera_names_stay_inside_the_dataset(source):
    edit_features(source, {"../../../other": {"dtype": "video"}})
    assert "outside its folder" in refusal_of(source)


def test_camera_names_stay_inside_the_store(tmp_path):
    store = convert(write_lerobot(tmp_path / "source", [3], cameras=["/../../../x"], image_format="PNG"))
    assert_exact(store.episodes[0], ["/../../../x"])
    assert all(
        path.is_relative_to(store.path / store.episodes[0].record.path) for path in tmp_path.rglob("c.0*")
    )


def test_a_playlist_named_like_a_video_is_not_followed(source):
    video_file(source, 0).write_text("ffconcat version 1.0\nfile episode_000001.mp4\n")
    assert "is not a video" in refusal_of(source)


@pytest.mark.parametrize("image_format", [None, "PNG"])
def test_the_limit_on_frame_size(tmp_path, image_format):
    source = write_lerobot(tmp_path / "source", [1], cameras=["top"], image_format=image_format)
    frame = np.zeros((16, limits.MAX_FRAME_SIDE + 16, 3), np.uint8)
    if image_format:
        cell = {"bytes": encoded(frame, image_format)}
        edit_table(table_file(source, 0), lambda columns: columns.update({"observation.images.top": [cell]}))
    else:
        write_video(video_file(source, 0), [frame])
    message = refusal_of(source)
    assert "16x8208" in message and "limit is 8192" in message


def test_the_limit_on_dimensions(source):
    edit_table(table_file(source, 0), lambda columns: columns.update(action=[[0.0] * 5000] * 5))
    message = refusal_of(source)
    assert "action has 5,000 dimensions" in message and "limit is 4,096" in message


def test_the_limit_on_metadata(source):
    with (source / "meta/info.json").open("r+b") as file:
        file.truncate(65 * 2**20)
    assert "limit is 64 MiB" in refusal_of(source)
