"""The rollout of a run: its place in the DAG, in Snakemake and in an A/B test."""

import json

import numpy as np
import pytest
import torch
from scipy import stats

from egopipe import load_policy
from egopipe.config.loading import load_config
from egopipe.stages.compare.abtest import measure
from egopipe.stages.table import open_dag
from tests.support.projects import rules_in
from tests.support.rollouts import add_toy_env, plain_toy_episodes, see_toy
from tests.support.stand_ins import StandInProject

SECTION = {
    "env": "toy_env:Swirl-v0",
    "state": ["x", "y"],
    "cameras": {"top": "pixels/front"},
    "episodes": 4,
    "execute": 1,
    "batch": 1,
}
TRAINING = {"steps": 2, "batch_size": 2, "eval_samples": 2}
PAGE = "results/base/rollout.html"


def with_rollout(project):
    add_toy_env(project.root)
    project.edit("datasets.d.fps", 10)
    project.edit("runs.base.rollout", SECTION)
    return project


@pytest.fixture
def real(tmp_path):
    """The stand-in project's tiny recordings, with the real stages."""
    with pytest.MonkeyPatch.context() as patch:
        project = StandInProject(tmp_path / "project", patch)
    assert project.call("init") in (0, 2)
    project.edit("runs.base.train", TRAINING)
    return with_rollout(project)


def plain(model, seeds, delay=0):
    def see(*seen):
        observation = see_toy(*seen)
        return observation | {"images": {"top": observation["images"]["front"]}}

    return plain_toy_episodes(
        lambda seed: load_policy(model, seed=seed), seeds, see=see, execute=1, delay=delay
    )


def test_the_section_adds_a_step_and_changes_no_other(cheap, monkeypatch):
    def fingerprints():
        dag = open_dag(load_config([]))
        return {step.label: step.recipe.fingerprint for step in dag.all_steps()}

    monkeypatch.chdir(cheap.root)
    cheap.edit("datasets.d.fps", 10)
    cheap.edit("abtests.t", {"run": "base", "b": {"train.lr": 2}})
    cheap.say("train", "--run=base")
    assert "has no `rollout` section" in cheap.say("rollout", "--run=base", status=2)
    before = fingerprints()
    after = with_rollout(cheap) and fingerprints()
    assert after.pop("rollout base")
    assert after == before
    assert [label for label in cheap.states() if "rollout" in label] == ["rollout base"]


def test_a_null_option_is_an_option(cheap, monkeypatch):
    monkeypatch.chdir(with_rollout(cheap).root)
    fingerprints = {
        open_dag(load_config([], [f"runs.base.rollout.options={options}"]))
        .step("rollout", "base")
        .recipe.fingerprint
        for options in ("{}", "{fault: null}", "{fault: {}}")
    }
    assert len(fingerprints) == 3
    cheap.edit("abtests.t", {"run": "base", "metric": "score", "b": {"rollout.options": {"fault": None}}})
    assert "differ in rollout.options" in cheap.say("abtest", "--name=t", status=2)


def test_a_misfit_is_found_before_training(cheap):
    with_rollout(cheap)
    assert "base fits toy_env:Swirl-v0" in cheap.say("rollout", "--run=base", "--check")
    assert "more than the 2 actions" in cheap.say("rollout", "--run=base", "--execute=3", status=2)
    assert "Did you mean 'd'" in cheap.say("rollout", "--run=base", "--robot=dd", status=2)
    assert "no environment" in cheap.say("rollout", "--run=tuned", "--env=Swirl-v9", status=2)
    cheap.edit("datasets.d.fps", 50)
    assert "50 frames a second" in cheap.say("rollout", "--run=base", status=2)
    assert cheap.built == []


@pytest.mark.long
def test_snakemake_checks_then_trains_then_rolls_out(real):
    real.edit("runs.base.rollout.delay", 2)
    failed = real.snakemake(target=PAGE, status=1)
    assert "more than the 2 actions" in failed
    assert "train" not in rules_in(failed)

    real.edit("runs.base.rollout.delay", 1)
    real.snakemake(target=PAGE)
    model = real.root / "results/base/model.ckpt"
    assert real.read("base/rollout.json")["episodes"] == plain(model, range(100_000, 100_004), delay=1)
    assert "rollout" not in torch.load(model)["settings"]
    assert "Nothing to be done" in real.snakemake(target=PAGE)
    real.edit("runs.base.rollout.delay", 0)
    assert rules_in(real.snakemake("--dry-run", target=PAGE)) == {"rollout_check", "rollout"}
    assert real.states()["rollout base"] == "stale: rollout.delay: 1 -> 0"


@pytest.mark.long
@pytest.mark.setting("abtests.*.metric")
def test_an_abtest_of_two_stores_by_rollouts(real, monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 2)
    for name, codec in (("d", "raw"), ("jpeg", "jpeg")):
        dataset = {"source": "recordings/coded", "fps": 10, "actions": {"horizon": 2}, "holdout": 0}
        real.edit(f"datasets.{name}", dataset | {"images": {"codec": codec}})
    test = {"run": "base", "seeds": 3, "metric": "score", "b": {"datasets": "jpeg", "rollout.delay": 1}}
    real.edit("abtests.t", test)
    printed, folder = real.say("abtest", "--name=t", "--threads=1"), real.root / "results/abtests/t"
    result = real.read("abtests/t/result.json")
    assert result["differences"]["datasets.*.images.codec"] == {"a": "raw", "b": "jpeg"}

    scores = np.zeros((2, 3))
    for (delay, seed), _ in np.ndenumerate(scores):
        starts = range(100_000 + 4 * seed, 100_004 + 4 * seed)
        episodes = plain(folder / f"{'ab'[delay]}/seed-{seed}/model.ckpt", starts, delay)
        scores[delay, seed] = np.mean([episode["score"] for episode in episodes])
    assert np.array([[row[arm] for row in result["seeds"]] for arm in "ab"]) == pytest.approx(scores)
    student = stats.ttest_rel(scores[1], scores[0]).confidence_interval()
    assert (
        result["difference"]["low"]
        <= student.low + 1e-9
        < student.high - 1e-9
        <= result["difference"]["high"]
    )
    for text in printed, (folder / "report.html").read_text():
        assert "counts training seeds, not episodes" in text

    before = real.finished_work()
    real.edit("abtests.t.metric", "success_rate")
    real.say("abtest", "--name=t", "--threads=1")
    rates = [row["b"] for row in real.read("abtests/t/result.json")["seeds"]]
    assert rates == [
        json.loads((folder / f"b/seed-{n}/rollout.json").read_text())["success_rate"] for n in range(3)
    ]
    assert len(real.finished_work().items() - before.items()) == 1
    assert "seed-" not in real.say("clean")

    real.edit("abtests.t.a", {"train.lr": 1e30})
    assert "a diverged with 3" in real.say("abtest", "--name=t", "--threads=1")
