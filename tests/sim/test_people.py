"""The stand-in for people, from its files to the verdict of `config/ego.yaml`."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from egopipe import InputError, load_policy
from egopipe.actions.egocentric import Egocentric
from egopipe.config.actions import ActionSettings
from egopipe.config.loading import load_config
from egopipe.sim.demonstrations import PeopleRecordings
from egopipe.sim.registry import read_source
from tests.support.converting import convert
from tests.support.projects import Project

EGO = Path(__file__).parents[2] / "config/ego.yaml"
PEOPLE = "sim:metaworld?by=people&tasks=push,drawer-open&episodes=1"


def test_only_a_suite_with_a_stand_in_has_people(tmp_path):
    assert read_source(PEOPLE).options == {}
    with pytest.raises(InputError, match="robot or people"):
        read_source("sim:metaworld?by=person")
    with pytest.raises(InputError, match="no stand-in"):
        PeopleRecordings("sim:pusht?by=people", tmp_path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("people")


@pytest.mark.long
def test_the_recorded_palm_lies_on_the_drawn_hand_whatever_the_world_frame(root):
    store = convert(PEOPLE, {"images.size": None}, root / "results")
    files = sorted(root.glob("results/**/*.hdf5"))
    assert (len(files), store.manifest.about["format"], store.manifest.generated) == (2, "EgoDex", True)
    with h5py.File(files[0]) as file:
        assert set(file) == {"transforms", "camera"}
    hands = Egocentric(ActionSettings(convention="egocentric"), 15, 8)
    for episode in store.episodes:
        rows = list(range(len(episode) // 2, len(episode), 4))
        palms = hands.from_origin(episode.state[rows], episode.action[rows, None]).position[:, 0, :, 0]
        x, y, depth = store.intrinsics(episode.id)["video"] @ palms
        for frame, column, row in zip(episode.frames("video", rows), x / depth, y / depth, strict=True):
            red, green, blue = frame[int(row), int(column)].astype(float)
            assert red > 110 and (green / red, blue / red) == pytest.approx(
                (0.74, 0.6), abs=0.12
            )  # highlights are paler
    first, second = (episode.state[0, :3] for episode in store.episodes)
    assert np.linalg.norm(first - second) > 0.3

    written = [file.stat().st_mtime_ns for file in files]
    files[0].with_suffix(".mp4").unlink()
    PeopleRecordings(PEOPLE, files[0].parents[3]).generate()
    assert [file.stat().st_mtime_ns == then for file, then in zip(files, written, strict=True)] == [
        False,
        True,
    ]


@pytest.mark.long
def test_init_and_inspect_call_it_a_stand_in(root):
    project = Project(root)
    assert "stand-in" in project.say("init", root, "--source", PEOPLE)
    assert list(load_config([project.config], []).config.datasets) == ["stand_in_people"]
    assert "stand-in" in project.say("inspect", "--dataset", "stand_in_people")


@pytest.mark.long
def test_the_ab_test_judges_the_robots_tasks_and_reports_the_peoples_apart(root):
    project = Project(root)
    project.config.parent.mkdir(exist_ok=True)
    project.config.write_text(EGO.read_text())
    project.edit("datasets.robot.source", "sim:metaworld?tasks=push&episodes=1")
    project.edit("datasets.stand_in_people.source", PEOPLE)
    project.edit("runs.with_people.train", {"steps": 3, "batch_size": 8})
    project.edit("runs.with_people.rollout", {"env": "metaworld", "episodes": 1, "max_steps": 8})
    project.edit("abtests.people.seeds", 1)
    said = project.say("abtest", "--name", "people", "--threads", "1")
    assert "stand_in_people is trained as robot" in said
    tasks = json.loads((root / "results/abtests/people/result.json").read_text())["simulation"]["tasks"]
    assert {task: sorted(rates) for task, rates in tasks.items()} == {
        "push": ["a", "b"],
        "drawer-open": ["b"],
    }

    policy = load_policy(root / "results/abtests/people/b/seed-0/model.ckpt")
    seen = {"state": np.zeros(4), "images": {"corner2": np.full((480, 480, 3), 99, np.uint8)}}
    assert policy.infer(seen | {"prompt": "pull the drawer open"})["actions"].shape == (32, 4)


def test_the_config_gives_both_arms_the_same_training():
    test = load_config([EGO], []).config.abtests["people"]
    assert (list(test.a), test.b, test.seeds) == (["datasets"], {}, 3)


def test_the_benchmark_compares_the_configs_own_run_with_others_of_as_many_steps():
    run = load_config([EGO, EGO.parents[1] / "benchmarks/people.yaml"], []).config.run
    ours, same = run("with_people"), run("co_trained")
    assert same.model_copy(update={"rollout": ours.rollout}) == ours
    assert run("transported").model_copy(update={"model": same.model}) == same
    assert run("pretrained").train.steps + run("fine_tuned").train.steps == same.train.steps
