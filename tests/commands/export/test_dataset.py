"""`export --dataset`, read back without egopipe. tests/lerobot has LeRobot itself read it."""

import errno
import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from egopipe.base.hashes import FileDigests
from egopipe.data.sources.io.timeline import is_rate_guessed
from egopipe.data.sources.opening import checked_table
from tests.support import bags, formats, rlds
from tests.support.coded import code, coded_state, read_code
from tests.support.converting import convert
from tests.support.exported_datasets import episodes_in, export_dataset
from tests.support.hub_projects import logged_in_hub
from tests.support.lerobot import TASKS, edit_features, edit_table, table_file, video_file, write_lerobot
from tests.support.numbered import as_rgb, numbered_frames, read
from tests.support.projects import Project

WRITERS = {
    "RLDS": lambda root: rlds.write_numbered(root),
    "ALOHA": lambda root: formats.write_aloha(root / "episode_0.hdf5", 0, 4),
    "robomimic": lambda root: formats.write_robomimic(root / "demo.hdf5", [3, 4]),
    "bag": lambda root: bags.write_steady(root),
    "replay buffer": lambda root: formats.write_real_robot(root, [3, 4]),
    "EgoVerse": lambda root: formats.write_egoverse(root / "one.zarr", 0, 4),
    "LeRobot images": lambda root: write_lerobot(root, image_format="PNG"),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_keeps_its_values_frames_and_names(kind, tmp_path):
    source = WRITERS[kind](tmp_path / "source")
    export_dataset(tmp_path, source, accept=["wrong_rate"] if kind == "RLDS" else [])
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    for found, episode in zip(episodes_in(tmp_path / "out"), read(source).episodes, strict=True):
        table = episode.table()
        np.testing.assert_array_equal(found["observation.state"], table.state)
        np.testing.assert_array_equal(found["action"], table.action)
        assert features["action"]["names"] == (table.action_names and list(table.action_names))
        assert (found["source_episode"], found["task"][0]) == (episode.id, (*table.tasks, "")[0])
        for name, camera in episode.cameras().items():
            theirs = np.stack([as_rgb(frame) for frame in camera.frames()])
            assert list(map(read_code, found[name])) == list(map(read_code, theirs))
            assert np.abs(found[name].astype(int) - theirs).mean() < 3


def test_the_export_has_the_exclusions_merges_units_and_instructions(tmp_path):
    sources = [write_lerobot(tmp_path / name, lengths) for name, lengths in (("a", [5, 7, 6]), ("b", [4]))]
    export_dataset(
        tmp_path,
        sources,
        episodes={"exclude": ["a/1"]},
        rescale=[{"episodes": ["b/0"], "factor": 2}],
        tasks={"a/2": "stack it"},
        rename_cameras={"top": "front"},
        images={"size": 16, "crop": [0, 0, 0.5, 0.5]},
    )
    found = episodes_in(tmp_path / "out")
    assert [each["source_episode"] for each in found] == ["a/0", "a/2", "b/0"]
    assert [set(each["task"]) for each in found] == [{TASKS[0]}, {"stack it"}, {TASKS[0]}]
    rows = [coded_state(0, range(5)), coded_state(2, range(6)), 2 * coded_state(0, range(4))]
    for each, expected in zip(found, rows, strict=True):
        np.testing.assert_array_equal(each["observation.state"], expected)
    assert found[1]["front"].shape == (6, 32, 64, 3)
    assert list(map(read_code, found[1]["front"])) == [code(0, 2, frame) for frame in range(6)]

    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    expected = np.quantile(np.concatenate(rows), 0.99, axis=0)
    np.testing.assert_allclose(stats["observation.state"]["q99"], expected, rtol=1e-6)
    pixels = np.concatenate([each["front"] for each in found]) / 255
    np.testing.assert_allclose(
        np.ravel(stats["observation.images.front"]["mean"]), pixels.mean((0, 1, 2)), atol=0.05
    )


def test_marks_and_outcomes_are_read_again_as_they_were(tmp_path):
    attempts, demonstrations = (write_lerobot(tmp_path / name, [4, 4], cameras=["top"]) for name in "ab")
    marks = {"intervention": [False, True, True, False], "next.reward": [0.0, 0.25, 0.5, 1.0]}
    for episode in range(2):
        own = marks | {"next.success": [False, False, False, episode == 0]}
        edit_table(table_file(attempts, episode), lambda columns, own=own: columns.update(own))
    edit_features(attempts, {key: {"dtype": "float32", "shape": [1]} for key in own})
    export_dataset(tmp_path, [attempts, demonstrations])

    tables = [checked_table(episode) for episode in read(tmp_path / "out").episodes]
    assert [bool(table.is_attempt) for table in tables] == [True, True, False, False]
    assert [table.outcome for table in tables] == ["succeeded", "failed", None, None]
    assert tables[1].marks["intervention"].tolist() == marks["intervention"]
    assert tables[1].marks["reward"].tolist() == marks["next.reward"]


def test_the_seeds_of_recorded_rollouts_reach_the_store_of_their_export(tmp_path):
    sources = [write_lerobot(tmp_path / name, [4, 4], cameras=["top"]) for name in "ab"]
    for source, seeds in zip(sources, ([0, 1], [70, 71]), strict=True):
        (source / "meta/egopipe.json").write_text(json.dumps({"env": "rail", "seeds": seeds}))
    export_dataset(tmp_path, sources)
    assert convert(tmp_path / "out").manifest.about["attempted_seeds"] == [["rail", 0, 1], ["rail", 70, 71]]


@pytest.mark.parametrize("fps", [None, 15])
def test_a_guessed_rate_is_still_a_guess_when_the_export_is_read(tmp_path, fps):
    export_dataset(tmp_path, formats.write_replay(tmp_path / "source.zarr", [3, 4]), fps=fps)
    assert is_rate_guessed(read(tmp_path / "out").notes) == (fps is None)
    assert ("assumed" in (tmp_path / "out/README.md").read_text()) == (fps is None)


def pasted(printed):
    """Return the `accept` line of a refusal, as settings."""
    return yaml.safe_load(re.search(r"`(accept: [^`]+)`", printed)[1])


def test_a_rate_that_nothing_gives_is_not_stated(tmp_path):
    source = rlds.write_numbered(tmp_path / "source")
    assert "Set `fps`" in export_dataset(tmp_path, source, status=2)
    assert not list(tmp_path.glob("*out*"))
    export_dataset(tmp_path, source, fps=7)
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["fps"] == 7


def test_a_gap_in_time_is_closed_only_once_it_is_accepted(tmp_path):
    source = write_lerobot(tmp_path / "source", [8, 8], image_format="PNG")
    times = [frame / 30 + (frame > 3) for frame in range(8)]
    edit_table(table_file(source, 1), lambda columns: columns.update(timestamp=times))
    printed = export_dataset(tmp_path, source, status=2)
    assert "uneven_rows" in printed
    export_dataset(tmp_path, source, **pasted(printed))
    assert len(episodes_in(tmp_path / "out")) == 2


def test_episodes_in_other_units_are_not_mixed(tmp_path):
    source = write_lerobot(tmp_path / "source", [30] * 4, cameras=["top"])
    for episode, factor in enumerate((1, 1, 1, 180 / np.pi)):
        rows = (factor * np.sin(np.arange(30)[:, None] / 5 + np.arange(3) + episode / 9)).tolist()
        angles = {"observation.state": rows, "action": rows}
        edit_table(table_file(source, episode), lambda columns, angles=angles: columns.update(angles))
    assert "rescale" in export_dataset(tmp_path, source, status=2)


def test_frames_that_come_cropped_stay_known_as_such_and_apart_from_whole_ones(tmp_path):
    cropped, whole = (write_lerobot(tmp_path / name, [4], cameras=["top"]) for name in ("cropped", "whole"))
    crop = {"edges": [0, 0, 0.5, 0.5], "whole": [64, 128]}
    about = {"frame_edits": {"observation.images.top": {"crop": crop}}}
    (cropped / "meta/egopipe.json").write_text(json.dumps(about))
    assert "whole/0" in export_dataset(tmp_path, [cropped, whole], status=2)
    export_dataset(tmp_path, cropped)
    assert read(tmp_path / "out").episodes[0].cameras()["top"].probe(FileDigests()).crop == crop


def test_a_camera_that_an_episode_lacks_is_black_there_only_once_that_is_accepted(tmp_path):
    formats.write_aloha(tmp_path / "a/episode_0.hdf5", 0, 3)
    formats.write_aloha(tmp_path / "b/episode_1.hdf5", 1, 3, cameras=["cam_high"])
    printed = export_dataset(tmp_path, [tmp_path / "a", tmp_path / "b"], status=2)
    assert "cam_left_wrist" in printed and "`cameras: [cam_high" in printed
    export_dataset(tmp_path, [tmp_path / "a", tmp_path / "b"], **pasted(printed))
    first, second = episodes_in(tmp_path / "out")
    np.testing.assert_array_equal(first["cam_left_wrist"], numbered_frames(1, 0, 3))
    np.testing.assert_array_equal(second["cam_left_wrist"], np.zeros((3, 16, 64, 3)))


def test_no_file_names_a_folder_of_this_machine(tmp_path):
    source = write_lerobot(tmp_path / "secret_customer/source")
    video_file(source, 1).write_bytes(b"")
    assert "secret_customer" in export_dataset(tmp_path, source, on_bad_episode="skip")
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    texts = [
        str(pq.read_table(path)).encode() if path.suffix == ".parquet" else path.read_bytes()
        for path in files
    ]
    assert len(episodes_in(tmp_path / "out")) == 2
    assert not any(name in text for text in texts for name in (b"secret_customer", tmp_path.name.encode()))
    assert not any(path.name.startswith(".") for path in (tmp_path / "out").rglob("*"))


def test_a_frame_that_fails_to_decode_leaves_nothing_or_is_skipped(tmp_path):
    episodes = [rlds.episode(number, 3) for number in range(3)]
    images = episodes[1]["steps/observation/image"]
    images[2] = images[2][:-60]
    source = rlds.write_rlds(tmp_path / "source", {"train": [episodes]})
    assert "on_bad_episode" in export_dataset(tmp_path, source, status=2, fps=5)
    assert not list(tmp_path.glob("*out*"))
    export_dataset(tmp_path, source, on_bad_episode="skip", fps=5)
    found = episodes_in(tmp_path / "out")
    assert [read_code(each["wrist_image"][0]) for each in found] == [code(1, 0, 0), code(1, 2, 0)]


def test_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert "disk is full" in export_dataset(tmp_path, write_lerobot(tmp_path / "source"), status=1)
    assert not list(tmp_path.glob("*out*"))


def test_the_same_export_is_kept_and_any_other_content_is_refused(tmp_path):
    source, info = write_lerobot(tmp_path / "source"), tmp_path / "out/meta/info.json"
    export_dataset(tmp_path, source)
    written = info.stat().st_mtime_ns
    export_dataset(tmp_path, source)
    assert "another export" in export_dataset(tmp_path, source, status=2, task="another")
    assert "another export" in export_dataset(tmp_path, source, status=2, flip_cameras={"top": "horizontal"})
    video_file(source, 0).write_bytes(video_file(source, 0, "wrist").read_bytes())
    assert "another export" in export_dataset(tmp_path, source, status=2)
    assert info.stat().st_mtime_ns == written
    assert "among recordings" in export_dataset(tmp_path, source, status=2, out="source/export")
    assert "holds other things" in export_dataset(tmp_path, source, status=2, out="config")


def test_what_lerobot_cannot_hold_is_refused_with_the_setting_that_mends_it(tmp_path):
    slow, fast = (write_lerobot(tmp_path / str(fps), [8], cameras=["top"], fps=fps) for fps in (15, 30))
    assert "resample: 15" in export_dataset(tmp_path, [slow, fast], status=2)
    turned = {"30": {"turn_cameras": {"top": 90}}}
    printed = export_dataset(tmp_path, [slow, fast], status=2, resample=15, recordings=turned)
    assert "several sizes" in printed and "exclude" in printed

    export_dataset(tmp_path, [slow, fast], resample=15)
    thinned = episodes_in(tmp_path / "out")[1]
    assert list(map(read_code, thinned["top"])) == [code(0, 0, frame) for frame in (0, 2, 4, 6)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out=out"], "--format lerobot"),
        (["--out=out", "--format=lerobot", "--no-ema"], "--run"),
        (["--out=out", "--format=lerobot", "--public"], "hf://datasets"),
        (["--out=hf://datasets/lab", "--format=lerobot"], "owner/name"),
    ],
)
def test_options_that_do_not_fit_a_dataset_are_refused(tmp_path, options, message):
    assert message in Project(tmp_path).say("export", "--dataset=d", "--source=.", *options, status=2)


def test_an_upload_is_private_and_its_version_tag_follows_the_latest_export(tmp_path, monkeypatch):
    source = write_lerobot(tmp_path / "source")
    with logged_in_hub(monkeypatch, tmp_path) as hub:
        export_dataset(tmp_path, source, out="hf://datasets/lab/pick")
        export_dataset(tmp_path, source, out="hf://lab/pick", cameras=["top"])
        repository = hub.models["datasets/lab/pick"]
        files = repository.commits[-1]
        assert (repository.private, repository.tags) == (True, {"v3.0": repository.head})
        assert {name.split("/")[1] for name in files if name.endswith(".mp4")} == {"observation.images.top"}
        files["notes.txt"] = b"mine"
        assert "notes.txt" in export_dataset(tmp_path, source, out="hf://datasets/lab/pick", status=2)
    assert not list(tmp_path.glob(".egopipe-export*"))
