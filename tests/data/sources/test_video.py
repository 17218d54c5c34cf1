import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe.base.errors import InputError
from egopipe.base.hashes import FileDigests
from tests.support.files import truncate
from tests.support.formats import write_csv, write_video
from tests.support.numbered import assert_exact, assert_frames, fault_of, numbered_frames, read, shown, states

CODECS = {".mp4": "libx264", ".mov": "libx264", ".mkv": "libx264", ".webm": "libvpx-vp9", ".avi": "libx264"}


@pytest.fixture(scope="module")
def one_second(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", numbered_frames(0, 0, 30))


@pytest.fixture
def video(one_second, tmp_path):
    return shutil.copy(one_second, tmp_path / "a.mp4")


def write_table(path, episode, length):
    columns = {"state": states(episode, length, 3), "action": states(episode, length, 3) + 0.5}
    if path.suffix == ".csv":
        write_csv(path, episode, length)
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    else:
        pq.write_table(pa.table({name: list(values) for name, values in columns.items()}), path)
    return path


@settings(max_examples=14)
@given(
    st.lists(st.integers(1, 25), min_size=1, max_size=2),
    st.sampled_from(list(CODECS)),
    st.sampled_from([None, ".csv", ".parquet", ".npz"]),
    st.integers(0, 300),
    st.integers(1, 15),
    st.sampled_from([10, 24, 30, 60]),
)
def test_every_row_and_frame_is_exact(tmp_path_factory, lengths, suffix, table, start, keyframes, fps):
    folder = tmp_path_factory.mktemp("video")
    for number, length in enumerate(lengths):
        ticks = None if suffix == ".avi" else range(start, start + length)  # AVI knows no late start
        video = folder / f"take.{9 + number}{suffix}"
        write_video(
            video, numbered_frames(0, number, length), fps, ticks, gop=keyframes, codec=CODECS[suffix]
        )
        if table:
            write_table(video.with_suffix(table), number, length)
    source = read(folder)
    if table:
        assert_exact(source, lengths, 3)
    for number, (episode, length) in enumerate(zip(source.episodes, lengths, strict=True)):
        assert_frames(episode, number, range(length))
        assert episode.table().warnings == () and (episode.table().fps == fps or length == 1)


def test_folders_are_classes_and_litter_is_ignored(video, tmp_path):
    for name in ("pour/b.MP4", "pour/deep/b.mp4", "wipe/b.mp4", "wipe/b.mov", "wipe/._b.mp4"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(video, tmp_path / name)
    (tmp_path / "labels.csv").write_text("file,label\n")
    source = read(tmp_path)
    labels = {episode.id: episode.table().label for episode in source.episodes}
    assert labels == {
        "a": None,
        "pour/b": "pour",
        "pour/deep/b": "pour",
        "wipe/b.mov": "wipe",
        "wipe/b.mp4": "wipe",
    }
    assert "no state or action" in source.notes[0] and "labels.csv" in source.warnings[0]


def test_a_variable_rate_holds_each_frame_until_the_next(tmp_path):
    ticks = [0, 1, 2, 3, 7, 8, 9, 11, 12]
    (episode,) = read(write_video(tmp_path / "a.mp4", numbered_frames(0, 0, 9), ticks=ticks)).episodes
    assert_frames(episode, 0, [0, 1, 2, 3, 3, 3, 3, 4, 5, 6, 6, 7, 8])
    assert episode.table().warnings == ("The frame rate varies, so its 9 frames are shown as 13 at 30 fps.",)
    assert episode.cameras()["video"].probe(FileDigests()).worst_skew_s == pytest.approx(0.1)
    write_csv(tmp_path / "a.csv", 0, 9)
    assert_exact(read(tmp_path), [9], 3)


def test_jitter_repeats_no_frame(tmp_path):
    ticks = (40 * np.arange(30) + np.random.default_rng(0).integers(0, 9, 30)).tolist()
    (episode,) = read(write_video(tmp_path / "a.mp4", numbered_frames(0, 0, 30), 1000, ticks)).episodes
    assert episode.table().fps == 25
    assert_frames(episode, 0, range(30))


def test_fps_resamples_and_gives_the_rate_of_a_table(video):
    assert_frames(read(video, fps=10).episodes[0], 0, range(0, 30, 3))
    write_csv(video.with_suffix(".csv"), 0, 15)
    assert_frames(read(video, fps=15).episodes[0], 0, range(0, 30, 2))


@pytest.mark.parametrize(
    ("name", "times", "frames"),
    [
        ("timestamp", [0, 0.21, 0.4, 0.6, 0.79], [0, 6, 12, 18, 24]),
        ("Time (s)", [0.5, 0.7, 0.9], [15, 21, 27]),
        ("timestamp", [1.7e9, 1.7e9 + 0.2, 1.7e9 + 0.4], [0, 6, 12]),
        ("time_ms", [5000, 5200, 5400], [0, 6, 12]),
    ],
)
def test_a_tables_times_choose_the_frames(video, name, times, frames):
    table = write_csv(video.with_suffix(".csv"), 0, len(times), times)
    table.write_text(table.read_text().replace("timestamp", name))
    (episode,) = read(video).episodes
    assert_frames(episode, 0, frames)
    assert episode.table().fps == 5


def test_one_spare_frame_is_left_out_with_a_warning(video):
    write_csv(video.with_suffix(".csv"), 0, 29)
    (episode,) = read(video).episodes
    assert_frames(episode, 0, range(29))
    message = episode.table().warnings[0]
    assert "30 frames (1.00 s)" in message and "a.csv has 29 rows" in message


def test_columns_go_by_name_in_every_table(video, tmp_path):
    shutil.copy(video, tmp_path / "b.mp4")
    (tmp_path / "a.csv").write_text("state_10,state_2,Action y,Action x,note\n" + "10,2,1,0,hm\n" * 30)
    (tmp_path / "b.csv").write_text("Action x,state_2,Action y,state_10\n" + "0,2,1,10\n" * 30)
    source = read(tmp_path)
    for episode in source.episodes:
        assert (episode.table().state[0].tolist(), episode.table().action[0].tolist()) == ([2, 10], [1, 0])
    assert source.left_out == ["note (column)"]
    table = read(tmp_path, state=["Action x", "state"], action=[]).episodes[1].table()
    assert (table.state[0].tolist(), table.action) == ([0, 2, 10], None)


def test_a_task_holds_until_the_next(video):
    video.with_suffix(".csv").write_text("action,task\n1,reach\n" + "1,\n" * 27 + '1,"grasp, lift"\n1,\n')
    table = read(video).episodes[0].table()
    assert (table.tasks, table.task_index.tolist()) == (("reach", "grasp, lift"), [0] * 28 + [1] * 2)


def test_tables_of_something_else_can_be_ignored(video):
    video.with_suffix(".csv").write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match="only x, y"):
        read(video)
    assert_frames(read(video, state=[], action=[]).episodes[0], 0, range(30))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"action": "x"}, "no video.*Add the tables"),
        ({"cameras": "top"}, "no camera 'top'"),
        ({"color_order": "rgb"}, "color_order does not apply"),
    ],
)
def test_settings_that_cannot_apply_are_refused(video, setting, message):
    with pytest.raises(InputError, match=message):
        read(video, **setting)


def instead(write, suffix):
    def replace_table(path):
        path.unlink()
        write(path.with_suffix(suffix))

    return replace_table


def cut_table(path):
    truncate(write_table(path, 0, 30))


FAULTS = {
    "shorter than its table": lambda path: write_csv(path, 0, 31),
    "has 30 frames (1.00 s), and b.csv has 20 rows (0.67 s)": lambda path: write_csv(path, 0, 20),
    "b.csv has 3 rows (1.80 s)": lambda path: write_csv(path, 0, 3, [0, 0.6, 1.2]),
    "does not rise at row 3": lambda path: write_csv(path, 0, 3, [0, 0.6, 0.3]),
    "b.mp4 has no table": lambda path: path.unlink(),
    "has both b.csv and b.npz": lambda path: write_table(path.with_suffix(".npz"), 0, 30),
    "differ in the columns state_2, state_9": lambda p: p.write_text(
        p.read_text().replace("state_2", "state_9")
    ),
    "b.csv is a Git LFS pointer": lambda path: path.write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "damaged parquet file": instead(cut_table, ".parquet"),
    "is truncated or damaged: File is not a zip": instead(cut_table, ".npz"),
    "is truncated or is not a video": lambda path: truncate(path.with_suffix(".mp4"), 0.3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_spares_the_other_episode(video, tmp_path, message):
    shutil.copy(video, tmp_path / "b.mp4")
    write_csv(tmp_path / "a.csv", 0, 30)
    FAULTS[message](write_csv(tmp_path / "b.csv", 0, 30))
    sound, broken = read(tmp_path).episodes
    assert message in fault_of(broken) and f"{tmp_path}/b." in fault_of(broken)
    assert sound.table().length == 30


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"action": np.array([{}] * 30, object)}, "never unpickles"),
        ({"action": np.array(["a"] * 30)}, "does not hold numbers"),
        ({"action": np.ones(30), "state": np.ones(29)}, "state has 29, action has 30"),
        ({"action": np.ones((0, 2))}, "has no rows"),
    ],
)
def test_faults_of_arrays(video, columns, message):
    np.savez(video.with_suffix(".npz"), **columns)
    assert message in fault_of(read(video).episodes[0])


def test_uneven_lists_in_parquet(video):
    pq.write_table(pa.table({"action": [[1.0], [1.0, 2.0]]}), video.with_suffix(".parquet"))
    assert "does not hold equally many numbers" in fault_of(read(video).episodes[0])


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {}), ("a.avi", {})]
)
def test_a_cut_video_that_still_plays_is_reported(tmp_path, name, options):
    noise = np.random.default_rng(0).integers(0, 256, (60, 16, 32, 3), np.uint8)
    truncate(write_video(tmp_path / name, noise, **options))
    assert f"{name} is truncated" in fault_of(read(tmp_path).episodes[0])


def test_a_long_last_frame_is_no_truncation(tmp_path):
    assert_frames(
        read(write_video(tmp_path / "a.mkv", numbered_frames(0, 0, 3), fps=1)).episodes[0], 0, range(3)
    )


def test_the_main_stream_is_taken_and_the_others_are_named(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        preview, main = (container.add_stream("libx264", 30) for _ in range(2))
        main.disposition = av.stream.Disposition.default.value
        preview.height, preview.width, main.height, main.width = 16, 32, 16, 64
        for stream, camera in ((preview, 1), (main, 0)):
            for pixels in numbered_frames(camera, 0, 3):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            container.mux(stream.encode())
    source = read(tmp_path)
    assert source.left_out == ["other video streams"]
    assert_frames(source.episodes[0], 0, range(3))


def test_real_clips(recordings):
    episodes = {episode.id.partition("__")[2]: episode for episode in read(recordings / "clips").episodes}
    expected = {
        "big_buck_bunny_432_433": (24, 720, 1280),
        "sample_sef_slow_motion": (63, 240, 320),
        "video_90": (3, 568, 320),
        "sample_android_slow_motion": (16, 720, 1280),
        "test_non_zero_start": (12, 112, 199),
        "nasa_13013_rotated": (17, 480, 270),
    }
    assert {name: shown(episodes[name].cameras()["video"]).shape[:3] for name in expected} == expected
    assert episodes["nasa_13013"].table().length == 390
