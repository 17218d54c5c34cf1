"""A project that a release made and filled goes on working, with nothing computed again."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch

from tests.release.projects import PROJECTS, STOPPED_AT, TWINS_CONFIG, keep_compact_as_it_was
from tests.support.once import built_once
from tests.support.projects import Project

pytestmark = pytest.mark.slow


@pytest.fixture
def made(release):
    return PROJECTS[release.name]


@pytest.fixture
def original(release, made, tmp_path_factory):
    """The project as the release left it. Today's code only ever gets copies."""
    return built_once(tmp_path_factory, f"project-{release.name}", lambda root: made.build(release, root))


@pytest.fixture
def upgraded(original, tmp_path):
    project = shutil.copytree(original, tmp_path / "project")
    for config in ("config/config.yaml", TWINS_CONFIG):
        keep_compact_as_it_was(project / config)
    return project


def finished_work(project):
    """Return a mark for each piece of finished work, which changes if it is computed again."""
    marks = [
        *project.glob("results/**/history/*/receipt.json"),
        *project.glob("results/data/*/episodes/**/*"),
    ]
    return {path.relative_to(project): path.stat().st_mtime_ns for path in marks if path.is_file()}


def test_status_calls_every_result_current(made, upgraded):
    printed = Project(upgraded).say("status")

    def is_current(step):
        stage, name = step.split()
        return re.search(rf"^\W*{stage}\W+{name}\s.*up to date", printed, re.MULTILINE)

    assert [step for step in made.outputs if not is_current(step)] == [], printed
    assert not is_current("evaluate hpt"), "it was never built"


def test_the_released_snakefile_has_nothing_to_do(today, made, original, upgraded):
    assert "Nothing to be done" in today.snakemake("all", *made.outputs.values(), cwd=upgraded)
    assert finished_work(upgraded) == finished_work(original)


def test_the_commands_open_every_result_and_compute_nothing(today, made, original, upgraded):
    options = {"convert": "--dataset", "normstats": "--dataset", "abtest": "--name", "sweep": "--name"}
    steps = [step.split() for step in made.outputs if not step.startswith("report")]
    commands = [f"{stage} {options.get(stage, '--run')} {name}" for stage, name in steps]
    checks = [f"verify --dataset {name}" for name in made.config["datasets"]]
    printed = today.script("commands.py", *checks, *commands, cwd=upgraded)

    assert all("4 episodes" in text for text in printed[: len(checks)])
    assert finished_work(upgraded) == finished_work(original)
    for output in made.outputs.values():
        assert (upgraded / output).read_bytes() == (original / output).read_bytes(), output


def test_stores_read_the_same_and_models_give_the_same_actions(today, made, upgraded):
    old = json.loads((upgraded / "readings.json").read_bytes())
    new = made.readings(today, upgraded)

    assert {name: len(episodes) for name, episodes in old["stores"].items()} == dict.fromkeys(
        made.config["datasets"], 4
    )
    assert new["stores"] == old["stores"]
    for run in made.config["runs"]:
        for case, actions in old["actions"][run].items():
            np.testing.assert_array_equal(new["actions"][run][case], actions, f"{run}, with {case}")


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_stopped_trainings_resume_and_end_as_the_release_did(today, made, original, upgraded):
    commands = [f"train --run {twin} --config {TWINS_CONFIG} --threads 1" for twin in made.twins]
    outputs = today.script("commands.py", *commands, cwd=upgraded)

    for run, twin, printed in zip(made.config["runs"], made.twins, outputs, strict=True):
        assert re.search(rf"resum\w+ from step {STOPPED_AT}", printed), printed
        (unfinished,) = original.glob(f"results/{twin}/history/*/")
        resumed, undisturbed = upgraded / "results" / twin, original / "results" / run
        # Steps that were taken again would have other times.
        times = [[row["step_s"] for row in metrics(folder)] for folder in (resumed, unfinished)]
        assert times[0][: STOPPED_AT + 1] == times[1], run
        assert [row["loss"] for row in metrics(resumed)] == [row["loss"] for row in metrics(undisturbed)], run
        new, old = (torch.load(each / "model.ckpt", weights_only=True) for each in (resumed, undisturbed))
        for part in ("state_dict", "ema"):
            assert old[part]
            torch.testing.assert_close(new[part], old[part], rtol=0, atol=0)


def test_trainings_are_listed_and_models_described(release, made, upgraded):
    project, model = Project(upgraded), made.outputs["train pi05"]
    states = {
        (each["run"], each["state"], each["step"]) for each in json.loads(project.say("runs", "--json"))
    }
    assert {(run, "published", each["train"]["steps"]) for run, each in made.config["runs"].items()} <= states
    assert {(twin, "stopped", STOPPED_AT) for twin in made.twins} <= states

    told = project.say("describe", model)
    assert re.search(r"episodes held out +1 ", told)
    if release.name == "0.1":
        assert re.search(r"source +not recorded", told)
        assert "Fill in datasets." in project.say("describe", model, "--as-config")
    else:
        assert "sample:aloha_pen" in project.say("describe", model, "--as-config")


@pytest.mark.parametrize("release", ["0.2"], indirect=True)
def test_a_rollout_that_is_repeated_plays_the_same_episodes(today, original, upgraded):
    today.script("commands.py", "rollout --run compact --force --threads 1", cwd=upgraded)

    assert finished_work(upgraded) != finished_work(original)
    new, old = (
        json.loads((each / "results/compact/rollout.json").read_bytes()) for each in (upgraded, original)
    )
    assert len(old["episodes"]) == 3
    assert new["episodes"] == old["episodes"]
