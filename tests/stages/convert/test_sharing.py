"""Pictures that a project has stored are not decoded again, and take their room once."""

import shutil

import pytest

from egopipe.base.files import size_text
from egopipe.data.store import open_store
from egopipe.stages.convert.episodes import PlannedEpisode
from tests.support.coded import assert_exact, code, read_code
from tests.support.files import flip_a_bit
from tests.support.lerobot import write_lerobot
from tests.support.projects import Project


@pytest.fixture
def decoded(monkeypatch):
    """The cameras of which any frame is decoded."""
    cameras, encoded = set(), PlannedEpisode.encoded

    def noting(job, camera, *options):
        cameras.add(camera)
        return encoded(job, camera, *options)

    monkeypatch.setattr(PlannedEpisode, "encoded", noting)
    return cameras


@pytest.fixture
def home(tmp_path, decoded):
    project = Project(tmp_path)
    project.config.parent.mkdir()
    project.config.write_text("datasets: {a: {source: recordings/coded}, b: {source: recordings/coded}}")
    write_lerobot(project.source, (4, 5))
    project.say("convert", "--dataset", "a")
    assert decoded == {"top", "wrist"}
    decoded.clear()
    return project


def shards(project, dataset):
    store = open_store(project.root / "results/data" / dataset)
    return [
        store.path / episode.path / camera.shard
        for episode in store.manifest.episodes
        for camera in episode.cameras.values()
    ]


def inodes(project, dataset):
    return {shard.stat().st_ino for shard in shards(project, dataset)}


@pytest.mark.parametrize(
    ("dataset", "key", "value"),
    [
        ("b", "actions.delta", 1),
        pytest.param("a", "state", ["wave"], marks=pytest.mark.long),
        pytest.param("a", "tasks", {"1": "fold"}, marks=pytest.mark.long),
        pytest.param("a", "true_fps", 15, marks=pytest.mark.long),
        ("a", "rename_cameras", {"top": "front"}),
        ("b", "source", ["recordings/coded"]),
    ],
)
def test_an_edit_that_leaves_the_images_alone_decodes_nothing(home, decoded, dataset, key, value):
    before = inodes(home, "a")
    home.edit(f"datasets.{dataset}.{key}", value)
    home.say("convert", "--dataset", dataset)
    assert not decoded and inodes(home, dataset) == before
    episode = open_store(home.root / "results/data" / dataset).episodes[1]
    assert read_code(episode.frames(episode.cameras[0])[4]) == code(0, 1, 4)
    home.say("verify", "--dataset", dataset)


def test_only_the_camera_that_is_turned_is_decoded(home, decoded):
    home.edit("datasets.b.turn_cameras", {"wrist": 180})
    home.say("convert", "--dataset", "b")
    assert decoded == {"wrist"} and len(inodes(home, "a") & inodes(home, "b")) == 2


def test_other_sizes_and_forced_conversions_share_nothing(home):
    home.say("convert", "--dataset", "b", "--set", "datasets.b.images.size=32")
    assert not inodes(home, "a") & inodes(home, "b")
    home.say("convert", "--dataset", "b", "--force")
    assert not inodes(home, "a") & inodes(home, "b")


def test_damage_is_not_shared_and_a_store_outlives_the_one_that_it_shares_with(home, decoded):
    flip_a_bit(shards(home, "a")[0])
    home.say("convert", "--dataset", "b")
    assert decoded == {"top"}
    shutil.rmtree(home.root / "results/data/a")
    for episode in open_store(home.root / "results/data/b").episodes:
        assert_exact(episode)


def test_clean_counts_no_room_for_images_that_stay(home):
    home.edit("datasets.a.images", {"codec": "raw"})
    home.say("convert", "--dataset", "a")
    home.edit("datasets.a.task", "fold")
    home.say("convert", "--dataset", "a")
    stored = home.root / "results/data/a"

    def room():
        return sum(
            {each.stat().st_ino: each.stat().st_size for each in stored.rglob("*") if each.is_file()}.values()
        )

    before = room()
    printed = home.say("clean", "--delete")
    assert size_text(before - room()) in printed.splitlines()[-1]
    home.say("verify", "--dataset", "a")
