"""Well-formed LeRobot datasets: every row gets its own frame."""

import subprocess
import sys

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe.config.datasets import ReadSettings
from egopipe.data.sources.formats.lerobot import embedded
from egopipe.data.sources.io import video_file
from egopipe.data.sources.opening import open_source
from egopipe.layout import Layout
from tests.support.coded import assert_exact, coded_frames, read_code, write_video
from tests.support.converting import convert, warnings_of
from tests.support.lerobot import TASKS, edit_table, table_file, write_lerobot


@pytest.mark.long
@settings(max_examples=15)
@given(
    lengths=st.dictionaries(st.integers(0, 1200), st.integers(1, 24), min_size=1, max_size=5),
    version=st.sampled_from(["v3.0", "v2.1", "v3.0", "v2.0"]),
    layout=st.fixed_dictionaries(
        {
            "fps": st.sampled_from([10, 30, 50]),
            "per_data_file": st.integers(1, 4),
            "per_video_file": st.tuples(st.integers(1, 5), st.integers(1, 5)),
            "gop": st.sampled_from([1, 2, 5, 12, 250]),
            "b_frames": st.integers(0, 3),
            "open_gop": st.booleans(),
            "first_tick": st.sampled_from([0, 3, 250]),
        }
    ),
)
def test_every_row_gets_its_own_frame(tmp_path_factory, lengths, version, layout):
    store = convert(write_lerobot(tmp_path_factory.mktemp("d") / "source", lengths, version, **layout))
    assert [(int(episode.id), len(episode)) for episode in store.episodes] == sorted(lengths.items())
    for episode in store.episodes:
        assert_exact(episode)
        assert (episode.fps, episode.tasks) == (layout["fps"], (TASKS[int(episode.id) % 2],))
    assert store.manifest.about["worst_skew_s"] < 1e-5


@pytest.mark.parametrize("codec", ["libsvtav1", "libx265", "mpeg4"])
def test_codecs(tmp_path, codec):
    store = convert(write_lerobot(tmp_path / "s", (9, 11), "v3.0", ["top"], codec=codec, gop=4))
    for episode in store.episodes:
        assert_exact(episode, ["top"])


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts", "h264"])
@pytest.mark.parametrize("kept_open", [False, True])
def test_any_frames_of_any_container_are_exact(tmp_path, monkeypatch, suffix, kept_open):
    if kept_open:
        monkeypatch.setattr(video_file, "_LONG_FILE_FRAMES", 1)
    path = write_video(tmp_path / f"v.{suffix}", coded_frames(0, 0, range(40)), gop=8, b_frames=2)
    video = video_file.VideoFile(path)
    assert len(video.index) == 40
    for wanted in ([17, 18, 18, 30], [39], [9, 10], [0, 1], [15, 16]):
        assert [read_code(f.to_ndarray(format="rgb24")) for f in video.decode(np.array(wanted))] == wanted


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("streamed", [False, True])
def test_png_inside_the_table_is_stored_bit_for_bit(tmp_path, monkeypatch, version, streamed):
    if streamed:
        monkeypatch.setattr(embedded, "_KEPT_GROUP_BYTES", 0)
    store = convert(write_lerobot(tmp_path / "s", (40, 5, 6), version, image_format="PNG"))
    for number, episode in enumerate(store.episodes):
        assert np.array_equal(episode.frames("wrist"), coded_frames(1, number, range(len(episode))))
    assert warnings_of(store) == ""


def test_the_task_can_change_within_an_episode(tmp_path):
    source = write_lerobot(tmp_path / "s", [4], cameras=[])
    edit_table(table_file(source, 0), lambda columns: columns.update(task_index=[1, 1, 0, 1]))
    episode = convert(source).episodes[0]
    assert [episode.tasks[n] for n in episode.task_index] == [TASKS[1], TASKS[1], TASKS[0], TASKS[1]]


def test_tables_are_read_without_the_videos(tmp_path):
    source = write_lerobot(tmp_path / "s", version="v3.0")
    for video in source.rglob("*.mp4"):
        video.unlink()
    opened = open_source(str(source), ReadSettings(), Layout(tmp_path), tables_only=True)
    assert [episode.table().length for episode in opened.episodes] == [5, 7, 6]


def test_conversion_imports_no_heavy_library_and_a_current_store_no_reader(tmp_path):
    source = write_lerobot(tmp_path / "s")
    script = (
        "import sys; from egopipe.config.loading import load_config;"
        "from egopipe.stages.table import open_dag;"
        "from egopipe.stages.convert.step import ensure_store; loaded = load_config([], sys.argv[1:]);"
        "ensure_store(open_dag(loaded), 'd'); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, f"results={tmp_path / 'r'}", f"datasets.d.source={source}"]
    first, second = (set(subprocess.check_output(command, text=True).split()) for _ in range(2))
    assert {"av", "pyarrow"} <= first
    assert not first & {"torch", "jax", "lerobot", "pandas", "matplotlib"}
    assert not second & {"av", "pyarrow", "h5py", "jinja2", "egopipe.data.sources.opening"}


@pytest.mark.parametrize(("name", "episodes"), [("coded_v30", 6), ("coded_images_v30", 2)])
def test_sets_written_by_lerobot_itself(recordings, tmp_path, name, episodes):
    store = convert(recordings / name, results=tmp_path)
    assert len(store.episodes) == episodes
    for episode in store.episodes:
        assert_exact(episode)
    assert not all(task.isascii() for episode in store.episodes for task in episode.tasks)
    assert warnings_of(store) == ""


@pytest.mark.long
def test_g1_is_the_same_in_both_versions(recordings, tmp_path):
    old = convert(recordings / "g1_v21", results=tmp_path / "old")
    new = convert(recordings / "g1_v30", {"episodes.include": [0, 1, 4]}, tmp_path / "new")
    assert [episode.id for episode in old.episodes] == ["10", "11", "14"]
    for a, b in zip(old.episodes, new.episodes, strict=True):
        assert (a.record.files, a.tasks) == (b.record.files, b.tasks)
    assert old.manifest.state_names[0] == "kLeftShoulderPitch"


@pytest.mark.long
def test_agilex_with_b_frames_equals_plain_decoding(recordings, tmp_path):
    source = recordings / "agilex_v21"
    settings = {"images.size": None, "images.codec": "raw", "cameras": ["cam_left_wrist"]}
    store = convert(source, settings, tmp_path)
    with av.open(str(next(source.glob("videos/*/*left_wrist/*.mp4")))) as container:
        for number, frame in enumerate(container.decode(video=0)):
            stored = store.episodes[0].frames("cam_left_wrist", [number])[0]
            assert np.array_equal(stored, frame.to_ndarray(format="rgb24"))
    assert store.manifest.about["state_columns"] == ["observation.qpos"]
    message = warnings_of(store)
    assert "action is constant" in message and "7 of its 14" in message
