"""Stores and statistics of release 0.1 keep their meaning where today's defaults differ."""

import json

import numpy as np
import pytest

from egopipe import open_store
from egopipe.actions.norm_stats import read_norm_stats
from tests.support.coded import assert_exact
from tests.support.lerobot import V3_LISTING, edit_table, write_lerobot
from tests.support.motions import following, wave, write_demos, write_motions
from tests.support.projects import Project

pytestmark = pytest.mark.long


def made_by(release, root, command, **settings):
    project = Project(root)
    project.config.parent.mkdir()
    project.config.write_text(json.dumps({"datasets": {"d": {"source": "source", **settings}}}))
    release.egopipe(command, "--dataset", "d", cwd=root)
    return project


def test_a_simulators_store_keeps_its_state_cameras_and_rate_and_shares_its_images(release_0_1, tmp_path):
    def write(count):
        images = {f"obs/{name}": np.full((9, 8, 8, 3), 99, np.uint8) for name in ("top", "top_mask")}
        tables = [np.split(wave(number, 9, 6), 3, axis=1) for number in range(count)]
        demos = [dict(zip(("actions", "obs/joint_pos", "obs/object"), each, strict=True)) for each in tables]
        steps = json.dumps({"sim_args": {"dt": 0.01, "decimation": 2}})
        write_demos(tmp_path / "source/a.hdf5", [demo | images for demo in demos], env_args=steps)

    def robot():
        store = open_store(tmp_path / "results/data/d")
        return store.state_dim, store.cameras, store.episodes[-1].fps

    write(2)
    project = made_by(release_0_1, tmp_path, "convert")
    before = project.finished_work()
    assert "object poses" in project.say("convert", "--dataset", "d") and project.finished_work() == before

    page = tmp_path / "results/data/d/report.html"
    assert "Outlier" not in page.read_text()
    project.say("show", "--dataset", "d")
    assert "Outlier" in page.read_text()

    project.edit("datasets.d.task", "lift")
    message = project.say("convert", "--dataset", "d")
    assert "4 of their 4" in message and "stored already" in message
    write(3)
    project.say("convert", "--dataset", "d")
    assert robot() == (4, ("top", "top_mask"), 20)
    project.say("convert", "--dataset", "d", "--force")
    assert robot() == (2, ("top",), 50)


def test_statistics_that_went_by_position_are_kept_and_stop_a_training(release_0_1, tmp_path):
    episodes = [following(wave(number, 20, 2)) for number in range(2)]
    write_motions(tmp_path / "source", [(s[:, ::-1], a) for s, a in episodes], ["b", "a"], ["a", "b"])
    project = made_by(release_0_1, tmp_path, "normstats", actions={"horizon": 1, "delta": "0-1"})
    before = project.finished_work()
    assert "was computed with `delta` by position" in project.say("normstats", "--dataset", "d")
    assert project.finished_work() == before
    project.edit("runs.r", {"datasets": "d", "model": {"name": "hpt"}, "train": {"steps": 1}})
    assert "accept: [wrong_delta/" in project.say("train", "--run", "r", status=2)
    project.edit("datasets.d.actions.delta", ["a", "b"])
    assert "by position" not in project.say("normstats", "--dataset", "d")
    assert read_norm_stats(tmp_path / "results/data/d/norm_stats.json").actions.max.max() < 0.1


def test_a_store_that_got_other_episodes_images_is_made_again(release_0_1, tmp_path):
    source = write_lerobot(tmp_path / "source", [5] * 4, "v3.0", ["top"], per_video_file=[2])
    starts = np.arange(4) * 5 / 30
    wrong = {"file_index": [1] * 4, "from_timestamp": starts, "to_timestamp": starts + 5 / 30}
    places = {f"videos/observation.images.top/{key}": values for key, values in wrong.items()}
    edit_table(source / V3_LISTING, lambda columns: columns.update(places))
    project = made_by(release_0_1, tmp_path, "convert", on_bad_episode="skip")
    assert len(open_store(tmp_path / "results/data/d").episodes) == 2
    project.say("convert", "--dataset", "d")
    episodes = open_store(tmp_path / "results/data/d").episodes
    assert len(episodes) == 4
    for episode in episodes:
        assert_exact(episode, ["top"])
