"""No row gets another row's frame, or another rate than its own, without a word."""

import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from tests.support.formats import write_csv, write_real_robot, write_replay, write_video
from tests.support.lerobot import edit_tables, write_lerobot
from tests.support.numbered import assert_frames, fault_of, numbered_frames, read


@pytest.fixture(scope="module")
def six_frames(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", numbered_frames(0, 0, 6), fps=10)


@pytest.fixture
def clip(six_frames, tmp_path):
    def episode(times, column="timestamp", **settings):
        video = shutil.copy(six_frames, tmp_path / "a.mp4")
        table = write_csv(tmp_path / "a.csv", 0, len(times), times)
        table.write_text(table.read_text().replace("timestamp", column))
        return read(video, **settings).episodes[0]

    return episode


def warnings(episode):
    return " ".join(episode.table().warnings)


SWAPPED = [0, 1, 3, 2, 4, 5]


@pytest.mark.parametrize(
    ("column", "times"),
    [
        ("timestamp", [k / 10 for k in SWAPPED]),
        ("time_ms", [100 * k for k in SWAPPED]),
        ("timestamp", [f"2026-01-05 10:00:00.{k}" for k in SWAPPED]),
        ("Time", [f"10:00:00.{k}" for k in SWAPPED]),
        ("frame_index", SWAPPED),
        ("t", [0, 0.1, 0.2, "", 0.4, 0.5]),
    ],
)
def test_rows_out_of_order_are_refused_though_as_many_as_the_frames(clip, column, times):
    assert "does not rise at row 4" in fault_of(clip(times, column))


@pytest.mark.parametrize(
    "times",
    [range(6), range(0, 600, 100), range(10**18, 10**18 + 6 * 10**8, 10**8), [7] * 6, [7, 7, 7, 8, 8, 8]],
)
def test_counters_unnamed_units_and_coarse_clocks_are_ordinary(clip, times):
    episode = clip(list(times), fps=10)
    assert (episode.table().fps, warnings(episode)) == (10, "")
    assert_frames(episode, 0, range(6))


def test_dates_in_parquet_are_checked_too(six_frames, tmp_path):
    stamps = pa.array([10**8 * k for k in SWAPPED], pa.timestamp("ns"))
    pq.write_table(pa.table({"timestamp": stamps, "action": range(6)}), tmp_path / "a.parquet")
    assert "does not rise at row 4" in fault_of(read(shutil.copy(six_frames, tmp_path)).episodes[0])


def test_a_missing_row_is_named_and_moves_no_other(clip):
    episode = clip([0, 0.1, 0.3, 0.4, 0.5])
    assert_frames(episode, 0, [0, 1, 3, 4, 5])
    assert "timestamps skip after row 2" in warnings(episode)
    assert "timestamps skip after row 2" in warnings(clip([0, 0.1, 0.3, 0.4, 0.5, 0.6]))
    assert "frame numbers skip after row 2" in fault_of(clip([0, 1, 3, 4, 5], "frame"))
    assert "wrong frames" in warnings(clip(list("abcde"), "note"))


def test_fps_relabels_nothing_silently(clip):
    refusal = "fps is set to 30, but the timestamps of"
    assert refusal in fault_of(clip([k / 10 for k in range(6)], fps=30))
    assert refusal in fault_of(clip([0, 0.2, 0.4], fps=30))
    message = warnings(clip(list("abcdef"), "note", fps=30))
    assert "10 fps" in message and "`fps` labels it 30" in message


def test_a_mislabelled_video_is_named_and_fps_corrects_it(clip):
    times = [k / 20 for k in range(6)]
    assert "at 20 Hz" in warnings(clip(times))
    assert (clip(times, fps=20).table().fps, warnings(clip(times, fps=20))) == (20, "")


def restamp(buffer, seconds):
    zarr.open_group(buffer).create_array("data/timestamp", data=1.7e9 + np.array(seconds), overwrite=True)


def test_a_buffers_episodes_have_their_own_rates(tmp_path):
    restamp(write_replay(tmp_path / "b", [6, 4]), [*np.arange(6) / 10, *(9 + np.arange(4) / 30)])
    assert [episode.table().fps for episode in read(tmp_path / "b").episodes] == [10, 30]
    assert "fps is set to 10, but" in fault_of(read(tmp_path / "b", fps=10).episodes[1])


def test_a_real_robots_rows_keep_their_frames(tmp_path):
    buffer = write_real_robot(tmp_path, [6, 4], speedup=1) / "replay_buffer.zarr"
    for camera in range(2):
        write_video(tmp_path / f"videos/0/{camera}.mp4", numbered_frames(camera, 0, 7), 10)
    restamp(buffer, [0, 0.1, 0.2, 0.4, 0.5, 0.6, 9, 9.2, 9.1, 9.3])
    gapped, unsorted = read(tmp_path).episodes
    assert_frames(gapped, 0, [0, 1, 2, 4, 5, 6])
    assert "skip after row 3" in warnings(gapped)
    assert "does not rise at row 3" in fault_of(unsorted)


def lerobot(root, without=(), **columns):
    def change(table):
        table.update(columns)
        for name in without:
            del table[name]

    edit_tables(write_lerobot(root, [6], cameras=[], fps=10), change)
    return read(root).episodes[0]


def test_lerobot_rows_out_of_order(tmp_path):
    stamps = [k / 10 for k in SWAPPED]
    assert "frame numbers order" in warnings(lerobot(tmp_path / "a", timestamp=stamps))
    shuffled = lerobot(tmp_path / "b", ["frame_index"], timestamp=stamps, index=SWAPPED)
    assert "do not rise at row 4" in fault_of(shuffled)


def test_lerobot_rows_that_are_missing_or_slow(tmp_path):
    assert "skip after row 2" in warnings(lerobot(tmp_path / "a", frame_index=[0, 1, 3, 4, 5, 6]))
    slow = lerobot(tmp_path / "b", timestamp=[5 + k / 5 for k in range(6)])
    assert "at 5 Hz" in warnings(slow)


def test_a_doubled_row_and_a_change_of_rate_are_named(clip, tmp_path):
    assert "timestamps repeat after row 3" in warnings(clip([0, 0.1, 0.2, 0.2, 0.3, 0.4], "Time Stamp"))
    numbers = [0, 1, 2, 2, 3, 4]
    doubled = lerobot(tmp_path / "a", frame_index=numbers, timestamp=[k / 10 for k in numbers])
    assert "timestamps repeat after row 3" in warnings(doubled)
    assert "Check the rows' order" in warnings(
        lerobot(tmp_path / "b", ["frame_index", "timestamp"], index=SWAPPED)
    )
    restamp(write_replay(tmp_path / "c", [30], camera=None), [*np.arange(20) / 10, *(2 + np.arange(10) / 30)])
    assert "change their rate near row 21" in warnings(read(tmp_path / "c").episodes[0])


def test_a_table_on_another_clock_may_have_begun_late(clip):
    assert "video began before" in warnings(clip([1.7e9 + k / 10 for k in range(4)]))
    assert "began before" not in warnings(clip([0.2, 0.3, 0.4, 0.5]))


def test_a_dropped_frame_is_named_though_the_counts_are_equal(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=64, height=16)
        for number in (0, 1, 2, 4, 5, 6):
            frame = av.VideoFrame.from_ndarray(numbered_frames(0, 0, 1)[0])
            frame.pts = number
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    write_csv(tmp_path / "a.csv", 0, 6, [k / 10 for k in range(6)])
    assert "as if frames were dropped" in warnings(read(tmp_path).episodes[0])


def test_a_real_robot_that_lags_keeps_its_frames(tmp_path):
    buffer = write_real_robot(tmp_path, [12], speedup=1) / "replay_buffer.zarr"
    for camera in range(2):
        write_video(tmp_path / f"videos/0/{camera}.mp4", numbered_frames(camera, 0, 14), 10)
    restamp(buffer, np.arange(12) * 0.108)
    assert_frames(read(tmp_path, fps=10).episodes[0], 0, [round(1.08 * row) for row in range(12)])


@pytest.mark.parametrize("dtype", ["f8", "f4", "u8"])
def test_a_buffers_timestamps_of_any_type_show_its_order(tmp_path, dtype):
    group = zarr.open_group(write_real_robot(tmp_path, [4, 4]) / "replay_buffer.zarr")
    stamps = np.array([400, 300, 200, 100, 500, 600, 800, 900], dtype)
    group.create_array("data/timestamp", data=stamps, overwrite=True)
    reversed_rows, gapped = read(tmp_path).episodes
    assert "does not rise at row 2" in fault_of(reversed_rows)
    assert "skip after row 2" in warnings(gapped) and "wrong video frames" in warnings(gapped)


def test_a_column_of_words_does_not_hide_the_times_after_it(clip):
    assert "'timestamp' of" in fault_of(clip([f"morning,{k / 10}" for k in SWAPPED], "time,timestamp"))


def test_a_time_that_is_missing_is_not_blamed_on_the_order(clip):
    assert fault_of(clip([0, "#N/A", 0.2, 0.3, 0.4, 0.5])).endswith("holds no time. Correct the cell.")
