"""Warnings, `inspect` and the report."""

import base64
import re

import numpy as np
import pytest
import simplejpeg

from egopipe.base.errors import InputError
from egopipe.commands.inspect import inspect_source
from egopipe.config.datasets import ReadSettings
from egopipe.data.split import held_out_ids
from egopipe.data.store.summary import camera_summaries
from egopipe.layout import Layout
from egopipe.stages.convert.report import _length_histogram
from tests.support.coded import code, coded_frames, read_code, write_video
from tests.support.converting import convert, stop_of, warnings_of
from tests.support.lerobot import (
    edit_features,
    edit_tables,
    video_file,
    write_lerobot,
)
from tests.support.motions import remedy_in, wave, write_demos

TEXTURE = np.random.default_rng(0).integers(0, 256, (8, 16, 3), np.uint8).repeat(4, 0).repeat(4, 1)


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "source", (20, 24))


def inspect(source):
    inspect_source(str(source), ReadSettings(), Layout(source.parent / "results"))


def test_black_and_frozen_cameras_stop_training(tmp_path, capsys):
    source = write_lerobot(tmp_path / "source", (20, 24, 6))
    write_video(video_file(source, 0), [np.zeros_like(TEXTURE)] * 20)
    write_video(video_file(source, 1, "wrist"), coded_frames(1, 1, range(10)) + [TEXTURE] * 14, gop=250)
    inspect(source)
    printed = capsys.readouterr()
    assert "2 warnings" in printed.out.splitlines()[-1]
    for text in (printed.err, stop_of(source)):
        black = re.search(r"black_camera: Camera top .* episode 0 \(20 of 20 .*", text)[0]
        frozen = re.search(r"frozen_camera: Camera wrist .* episode 1 \(1[0-3] of 24 .*", text)[0]
        assert remedy_in(black, "episodes") == {"episodes": {"exclude": ["0"]}}
        assert remedy_in(frozen, "cameras") == {"cameras": ["top"]}
    assert stop_of(source, {"episodes.exclude": [0], "cameras": ["top"]}) == ""


def test_a_live_camera_on_a_still_scene_is_not_frozen(source):
    noise = np.random.default_rng(0).normal(0, 3, (20, 32, 64, 1))
    write_video(video_file(source, 0), list((TEXTURE + noise).clip(0, 255).astype(np.uint8)))
    assert stop_of(source) == ""


@pytest.mark.parametrize("cause", ["a slow camera", "a resting robot", None])
def test_repeated_frames_stop_training_only_if_nothing_explains_them(tmp_path, cause):
    rows = np.arange(41)
    shown = rows // 3 if cause == "a slow camera" else np.minimum(rows, 15)
    joints = wave(0, 41, 3)[shown if cause == "a resting robot" else rows]
    images = np.random.default_rng(0).integers(30, 255, (41, 16, 16, 3), np.uint8)[shown[:-1]]
    demo = {"obs/joint_pos": joints[:-1], "actions": joints[1:], "obs/front_image": images}
    source = write_demos(tmp_path / "demos.hdf5", [demo])
    assert ("frozen_camera" in stop_of(source)) == (cause is None)
    assert "looks frozen" in (tmp_path / "results/data/d/report.html").read_text("utf-8")


def test_a_dimension_is_constant_only_if_it_is_so_across_episodes(source):
    assert warnings_of(convert(source)) == ""
    edit_tables(source, lambda columns: [row.__setitem__(2, 0.25) for row in columns["action"]])
    assert warnings_of(convert(source)) == "The action is constant in 1 of its 3 dimensions: 2 (wave)."


def test_inspect_says_what_would_be_chosen_and_writes_nothing(source, capsys):
    edit_features(source, {"observation.sound": {"dtype": "audio"}})
    inspect(source)
    said = " ".join(capsys.readouterr().out.split())
    for fact in (
        "Format LeRobot v2.1",
        "Episodes 2 (0 to 1)",
        "Frames 44 at 30 fps; 20 to 24 in an episode",
        "State 3 dimensions from observation.state",
        "Camera wrist: 32x64 h264, frame times within 0.0 ms of the rows' times",
        "Task ouvre la boîte",
        "Left out observation.sound (audio)",
        "No faults found.",
    ):
        assert fact in said
    assert not (source.parent / "results").exists()


def test_inspect_describes_the_rest_before_it_raises_the_faults(source, capsys):
    video_file(source, 0).unlink()
    with pytest.raises(InputError, match=r"Episode 0: .*episode_000000\.mp4 is missing"):
        inspect(source)
    assert "2, 1 of them usable" in capsys.readouterr().out


def test_inspect_finds_short_videos_in_a_source_too_large_to_hash(source, monkeypatch):
    monkeypatch.setattr("egopipe.commands.inspect._HASHED_BYTES", 0)
    write_video(video_file(source, 1), coded_frames(0, 1, range(23)))
    with pytest.raises(InputError, match="23 frames for 24 rows"):
        inspect(source)


def test_psnr_is_that_of_the_stored_frames(tmp_path):
    source = write_lerobot(tmp_path / "source", [1], cameras=["top"], image_format="PNG")
    store = convert(source, {"images.codec": "jpeg", "images.quality": 30})
    error = np.square(store.episodes[0].frames("top").astype(float) - coded_frames(0, 0, [0])).mean()
    psnr = f"{10 * np.log10(255**2 / error):.1f} dB"
    assert camera_summaries(store.manifest)[0].psnr == psnr
    assert psnr in (store.path / "report.html").read_text("utf-8")


def test_the_report_is_self_contained_and_shows_the_stored_frames(source):
    edit_features(source, {"action": {"names": ["<b>x</b>", '"y', "z"]}})
    store = convert(source, {"task": "<script>alert(1)</script>"})
    page = (store.path / "report.html").read_text("utf-8")
    assert "&lt;script&gt;alert" in page
    assert "<script>alert" not in page
    assert "<b>x" not in page
    assert page.count("<polyline") == 3 * 2
    links = re.findall(r'(?:src|href)="([^,"]*),?([^"]*)"', page.partition("<body>")[2])
    assert {kind for kind, _ in links} == {"data:image/jpeg;base64"}
    sheet = re.findall(r'base64,([^"]*)" alt="Frame', page)
    shown = [read_code(simplejpeg.decode_jpeg(base64.b64decode(data))) for data in sheet]
    assert (len(shown), shown[0], shown[-1]) == (24, code(0, 0, 0), code(1, 1, 23))


def test_the_report_follows_the_held_out_share(source):
    for share in (0, 0.5):
        page = (convert(source, {"holdout": share}).path / "report.html").read_text("utf-8")
        assert set(re.findall(r">(\d+)</a></td><td>.*held out", page)) == held_out_ids(["0", "1"], share)


def test_the_length_histogram_ends_at_the_longest_episode():
    bins = _length_histogram([10, 11, 108])
    assert (bins[0], bins[-1]) == ((10, 14, 2), (105, 108, 1))
