"""Which videos `export --dataset` copies, and that every row still finds its own frame."""

from fractions import Fraction

import av
import h5py
import numpy as np
import pytest

from tests.support import formats
from tests.support.coded import code, coded_frames, read_code, write_video
from tests.support.exported_datasets import episodes_in, export_dataset, packets_in
from tests.support.lerobot import edit_table, table_file, video_file, write_lerobot
from tests.support.numbered import read, shown

TOP = "out/videos/observation.images.top"


def assert_codes(folder, episodes):
    """`episodes` maps each episode's number in the source to its frames."""
    found = [list(map(read_code, each["top"])) for each in episodes_in(folder / "out")]
    assert found == [[code(0, episode, frame) for frame in frames] for episode, frames in episodes.items()]


@pytest.mark.parametrize(
    "encoding", [{}, {"b_frames": 2, "gop": 6}, {"codec": "libsvtav1"}, {"codec": "libx265"}], ids=str
)
def test_videos_are_copied_into_one_file(tmp_path, encoding):
    source = write_lerobot(tmp_path / "source", cameras=["top"], **encoding)
    export_dataset(tmp_path, source)
    assert packets_in(tmp_path / TOP) == packets_in(source)
    assert len(list((tmp_path / TOP).rglob("*.mp4"))) == 1
    assert_codes(tmp_path, {0: range(5), 1: range(7), 2: range(6)})


@pytest.mark.parametrize("codec", ["libx264", "libsvtav1"])
def test_an_excluded_episode_stays_behind_though_it_shares_a_file(tmp_path, codec):
    source = write_lerobot(tmp_path / "source", [4, 6, 4], "v3.0", ["top"], codec=codec)
    export_dataset(tmp_path, source, episodes={"exclude": [1]})
    whole = packets_in(source)
    assert packets_in(tmp_path / TOP) == whole[:4] + whole[10:]
    assert_codes(tmp_path, {0: range(4), 2: range(4)})


@pytest.mark.parametrize("encoding", [{"gop": 30}, {"gop": 4, "b_frames": 3, "open_gop": True}], ids=str)
def test_an_episode_that_needs_anothers_packets_is_encoded(tmp_path, encoding):
    source = write_lerobot(tmp_path / "source", [4, 7, 6], "v3.0", ["top"], **encoding)
    export_dataset(tmp_path, source, episodes={"exclude": [0]})
    assert len(packets_in(tmp_path / TOP)) == 13
    assert_codes(tmp_path, {1: range(7), 2: range(6)})


def test_a_trimmed_video_is_copied_from_its_last_idle_keyframe(tmp_path):
    source = write_lerobot(tmp_path / "source", [60, 60], cameras=["top"], gop=8, b_frames=2)
    moving = np.maximum(0, np.arange(60) - 35)[:, None].repeat(3, 1).astype(np.float32).tolist()
    for episode in range(2):
        idle = {"observation.state": moving, "action": moving}
        edit_table(table_file(source, episode), lambda columns, idle=idle: columns.update(idle))
    start = read(source, trim_idle=True).episodes[0].table().trimmed
    assert start > 8 and start % 8
    export_dataset(tmp_path, source, trim_idle=True)
    assert packets_in(tmp_path / TOP)[0] == packets_in(source)[start // 8 * 8]
    assert_codes(tmp_path, {0: range(start, 60), 1: range(start, 60)})


def test_a_file_is_closed_once_it_is_large(tmp_path, monkeypatch):
    monkeypatch.setattr("egopipe.commands.export.packing._FILE_BYTES", 1)
    export_dataset(tmp_path, write_lerobot(tmp_path / "source", [4, 6, 4], "v3.0", ["top"]))
    assert len(list((tmp_path / TOP).rglob("*.mp4"))) == 3
    assert_codes(tmp_path, {0: range(4), 1: range(6), 2: range(4)})


def test_damage_inside_a_video_is_not_copied(tmp_path):
    source = write_lerobot(tmp_path / "source", cameras=["top"])
    file, packet = video_file(source, 1), packets_in(source)[9]
    file.write_bytes(file.read_bytes().replace(packet, b"\xff" * len(packet)))
    assert "cannot decode" in export_dataset(tmp_path, source, status=2)


def test_a_clips_tags_stay_behind_and_its_uneven_times_become_even(tmp_path):
    def tag(stream):
        stream.container.metadata["comment"] = stream.metadata["handler_name"] = "at the customer's"

    rate, ticks = Fraction(30_000, 1001), [1000 * n + n % 2 * 20 for n in range(9)]
    frames = coded_frames(0, 0, range(9))
    write_video(tmp_path / "source/a.mp4", frames, rate * 1000, ticks, prepare=tag)
    assert b"customer" in (tmp_path / "source/a.mp4").read_bytes()
    export_dataset(tmp_path, tmp_path / "source")
    (file,) = (tmp_path / "out").rglob("*.mp4")
    assert b"customer" not in file.read_bytes()
    assert packets_in(tmp_path / "out") == packets_in(tmp_path / "source")
    assert list(map(read_code, episodes_in(tmp_path / "out")[0]["video"])) == list(range(9))


@pytest.mark.parametrize("case", ["rotated", "untagged HD", "full range, thinned", "plain, thinned", "odd"])
def test_encoded_frames_look_as_egopipe_shows_them(tmp_path, case):
    source, settings = tmp_path / "source", {"resample": 15} if "thinned" in case else {}
    size = {"untagged HD": (720, 64), "odd": (17, 321)}.get(case, (32, 320))
    frames = coded_frames(0, 0, range(4), *size)
    if case == "odd":
        formats.write_aloha(source / "episode_0.hdf5", 0, 4, cameras=[])
        with h5py.File(source / "episode_0.hdf5", "a") as file:
            file["observations/images/top"] = frames
    else:
        layout = "yuvj420p" if "full range" in case else "yuv420p"
        frames = [av.VideoFrame.from_ndarray(each, "rgb24").reformat(format=layout) for each in frames]
        for frame in frames:
            frame.colorspace = 2
        write_video(source / "a.mp4", frames)
        if case == "rotated":
            rotate(source / "a.mp4")
    export_dataset(tmp_path, source, **settings)
    ((name, camera),) = read(source, **settings).episodes[0].cameras().items()
    found, expected = episodes_in(tmp_path / "out")[0][name], shown(camera)
    assert found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean() < 2


def rotate(path):
    """Give an MP4's track the display matrix of a quarter turn."""
    upright, turned = (
        np.array([a, b, 0, -b, a, 0, 0, 0, 2**30], ">i4").tobytes() for a, b in ((2**16, 0), (0, 2**16))
    )
    before, _, after = path.read_bytes().rpartition(upright)
    path.write_bytes(before + turned + after)
