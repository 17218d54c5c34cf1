import pickle
from pathlib import Path

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import numcodecs as image_codecs
from numcodecs.registry import codec_registry

from egopipe.base import hashes as fingerprint
from egopipe.base.errors import InputError
from tests.support.files import edit_json, truncate
from tests.support.formats import write_real_robot, write_replay, write_video, zipped
from tests.support.numbered import (
    assert_exact,
    assert_frames,
    digests,
    fault_of,
    numbered_frames,
    read,
    shown,
    states,
)

PIXELS = {
    "uint8": lambda frames: frames,
    "floats to 255": lambda frames: frames.astype("f4"),
    "floats to 1, channels first": lambda frames: frames.transpose(0, 3, 1, 2) / 255,
}
UMI = {"robot0_eef_pos": [0, 1, 2], "robot0_eef_rot_axis_angle": [3, 4, 5], "robot0_gripper_width": [6]}


@pytest.fixture
def buffer(tmp_path):
    return write_replay(tmp_path / "push.zarr", [4, 4], chunk=4)


def set_ends(buffer, ends):
    zarr.open_group(buffer).create_array("meta/episode_ends", data=np.array(ends), overwrite=True)


@settings(max_examples=10)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=3),
    st.integers(2, 20),
    st.sampled_from(list(PIXELS)),
    st.sampled_from([None, "", "inner/push.zarr/"]),
)
def test_every_row_and_frame_is_exact(tmp_path_factory, lengths, chunk, pixels, zip_prefix):
    path = write_replay(
        tmp_path_factory.mktemp("replay") / "push.zarr", lengths, chunk, pixels=PIXELS[pixels]
    )
    source = read(path if zip_prefix is None else zipped(path, path.with_name("push.zip"), zip_prefix))
    assert_exact(source, lengths, 7)
    np.testing.assert_array_equal(
        shown(source.episodes[0].cameras()["img"]), numbered_frames(0, 0, lengths[0])
    )


@pytest.mark.parametrize(
    "codec", [image_codecs.Jpegxl(level=99, lossless=False), image_codecs.Jpeg2k(level=50)]
)
def test_umi_with_its_image_codecs(tmp_path, codec):
    image_codecs.register_codecs([codec.codec_id], verbose=False)
    folder = write_replay(tmp_path / "cups", [3, 2], chunk=1, columns=UMI, camera="camera0_rgb", codec=codec)
    del codec_registry[codec.codec_id]  # the reader must bring its own
    edit_json(folder / "data/camera0_rgb/.zarray", compressor={**codec.get_config(), "since_removed": 1})
    source = read(zipped(folder, tmp_path / "cups.zarr.zip"))
    table = source.episodes[1].table()
    assert (source.format, table.fps) == ("UMI replay buffer", 59.94)
    np.testing.assert_array_equal(np.stack([table.state, table.action]), [states(1, 2, 7)] * 2)
    assert_frames(source.episodes[1], 1, range(2))
    assert digests(source.episodes[1]) == digests(read(folder).episodes[1]) != digests(source.episodes[0])


@settings(max_examples=4)
@given(st.lists(st.integers(2, 8), min_size=1, max_size=2), st.integers(1, 3), st.integers(1, 9))
def test_a_real_robots_videos_are_taken_at_the_rate_of_the_rows(
    tmp_path_factory, lengths, speedup, keyframes
):
    source = read(write_real_robot(tmp_path_factory.mktemp("real"), lengths, speedup, keyframes))
    for number, (episode, length) in enumerate(zip(source.episodes, lengths, strict=True)):
        assert (episode.table().fps, list(episode.cameras())) == (10, ["camera_0", "camera_1"])
        assert_frames(episode, number, range(0, length * speedup, speedup))


def test_a_real_robots_missing_or_short_video(tmp_path):
    write_real_robot(tmp_path, [4, 4])
    (tmp_path / "videos/0/1.mp4").unlink()
    write_video(tmp_path / "videos/1/1.mp4", numbered_frames(1, 1, 9))
    missing, short = read(tmp_path).episodes
    assert "videos/0/1.mp4 is missing" in fault_of(missing)
    message = fault_of(short)
    assert "videos/1/1.mp4 has 9 frames (0.30 s)" in message and "4 rows" in message
    source = read(tmp_path / "replay_buffer.zarr", cameras="camera_0")
    assert "camera_1 (camera)" in source.left_out
    assert_frames(source.episodes[1], 1, [0, 3, 6, 9])


def test_settings(buffer):
    source = read(buffer.parent, state=["action", "state"], action=[], cameras=[], fps=12)
    table = source.episodes[0].table()
    assert (table.state.shape, table.action, table.fps, source.left_out) == (
        (4, 14),
        None,
        12,
        ["img (camera)"],
    )
    assert source.episodes[0].cameras() == {}


def test_appending_changes_no_digest_although_chunks_are_shared(tmp_path):
    before = [digests(episode) for episode in read(write_replay(tmp_path / "a.zarr", [3, 2])).episodes]
    after = [digests(episode) for episode in read(write_replay(tmp_path / "a.zarr", [3, 2, 4])).episodes]
    assert after[:2] == before and after[2] not in before


def test_a_remembered_digest_notices_any_changed_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SETTLED_AFTER_NS", 0)
    path, memory = write_replay(tmp_path / "a.zarr", [6], chunk=2), fingerprint.FileDigests()
    seen = {read(path).episodes[0].cameras()["img"].probe(memory).digest}
    for row in (0, 3, 5):
        zarr.open_array(path / "data/img")[row, 0, 0] = 77
        seen.add(read(path).episodes[0].cameras()["img"].probe(memory).digest)
    assert len(seen) == 4


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "field", [{"compressor": {"id": "pickle"}}, {"compressor": None, "filters": [{"id": "pickle"}]}]
)
def test_nothing_is_unpickled(buffer, tmp_path, field):
    edit_json(buffer / "data/action/.zarray", **field)
    (buffer / "data/action/0.0").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    message = fault_of(read(buffer).episodes[0])
    assert "codec 'pickle'" in message and "does not run" in message
    assert not (tmp_path / "ran").exists()
    assert read(buffer, action=[]).episodes[0].table().length == 4


EPISODE_FAULTS = {
    "lacks 1 of the episode's 1 chunks, such as data/img/1.0.0.0": lambda b: (
        b / "data/img/1.0.0.0"
    ).unlink(),
    "such as data/action/1.0": lambda b: (b / "data/action/1.0").unlink(),
    "in rows 4 to 7, is truncated or damaged": lambda b: truncate(b / "data/img/1.0.0.0"),
    "has 8 rows, and the episode needs 9": lambda b: set_ends(b, [4, 9]),
    "has no frames of episode 1": lambda b: set_ends(b, [4, 4]),
}


@pytest.mark.parametrize("message", EPISODE_FAULTS)
def test_a_fault_is_named_and_spares_the_other_episode(buffer, message):
    EPISODE_FAULTS[message](buffer)
    sound, broken = read(buffer).episodes
    assert message in fault_of(broken) and "push.zarr" in fault_of(broken)
    assert_frames(sound, 0, range(4))


BUFFER_FAULTS = {
    "has episode 1 end at row 3, before its start at 5": lambda b: set_ends(b, [5, 3]),
    "whole numbers at meta/episode_ends": lambda b: set_ends(b, [4.5, 8.0]),
    "lists no frames": lambda b: (b / "meta/episode_ends/0").unlink(),
    "The metadata of 'data/state'": lambda b: edit_json(b / "data/state/.zarray", chunks=None),
}


@pytest.mark.parametrize("message", BUFFER_FAULTS)
def test_a_fault_of_the_whole_buffer(buffer, message):
    BUFFER_FAULTS[message](buffer)
    with pytest.raises(InputError, match=message):
        read(buffer.parent)


def test_faults_of_a_zip_file(buffer, tmp_path):
    truncate(zipped(buffer, tmp_path / "cut.zip"))
    with pytest.raises(InputError, match=r"cut\.zip is truncated or damaged"):
        read(tmp_path / "cut.zip")
    with pytest.raises(InputError, match=r"holds 0 replay buffers.* Unpack it"):
        read(zipped(buffer / "data", tmp_path / "other.zip"))


def test_a_huge_chunk_is_refused_at_once(buffer):
    edit_json(buffer / "data/img/.zarray", shape=[10**7, 16, 64, 3], chunks=[10**7, 16, 64, 3])
    assert "1 GiB a chunk" in fault_of(read(buffer).episodes[0])


def test_rows_of_an_unfinished_episode_are_reported(buffer):
    set_ends(buffer, [4])
    assert "end at 4 are not used" in read(buffer).warnings[0]


def test_pixels_out_of_range_are_not_wrapped_round(tmp_path):
    source = read(write_replay(tmp_path / "a.zarr", [2], pixels=lambda frames: frames / 127.5 - 1))
    with pytest.raises(InputError, match=r"Frame 0 of 'data/img' .* from -1 to .*, outside 0 to 1"):
        shown(source.episodes[0].cameras()["img"])


def test_push_t_equals_what_zarr_reads(recordings):
    source, group = read(recordings / "pusht.zarr"), zarr.open_group(recordings / "pusht.zarr", mode="r")
    assert (len(source.episodes), sum(episode.table().length for episode in source.episodes)) == (24, 3074)
    rows = slice(*group["meta/episode_ends"][1:3])
    np.testing.assert_array_equal(source.episodes[2].table().action, group["data/action"][rows])
    np.testing.assert_array_equal(shown(source.episodes[2].cameras()["img"]), group["data/img"][rows])
