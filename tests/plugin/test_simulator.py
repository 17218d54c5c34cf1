"""Another package's suite of tasks, rolled out beside a plain loop."""

import json
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from scipy import stats

from egopipe import InputError, Setup, load_policy
from egopipe.base.hashes import FileDigests
from egopipe.cli import main
from egopipe.config.rollout import RolloutSettings
from egopipe.sim import registry
from egopipe.stages.rollout.step import rollout_recipe
from tests.support.models import make_robot, write_model

KNOWN = {"left": "drive to the left", "right": "go right", "end": "drive to the end"}
SEEDS = range(10)


@pytest.fixture
def roll_out(plugin, tmp_path, monkeypatch, capsys):
    def run(status=0, **keys):
        keys = {"episodes": len(SEEDS), "seed": 0, "execute": 2, "batch": 1} | keys
        sets = [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
        with pytest.raises(SystemExit) as exited:
            main(["rollout", "--checkpoint=model.ckpt", "--out=out", "--env=rail", "--threads=1", *sets])
        printed = "".join(capsys.readouterr())
        assert exited.value.code == status, printed
        return printed if status else json.loads(Path("out/rollout.json").read_text())

    monkeypatch.chdir(tmp_path)
    own = {"cameras": {"eye": (16, 16)}, "fps": 10, "tasks": sorted(KNOWN.values())}
    write_model(Path("model.ckpt"), [make_robot("cart", {"horizon": 2}, 1, 1, **own)])
    return run


def plain_episode(task, seed, prompt):
    from egopipe_toy.simulator import Rail

    policy, rail, rewards = load_policy("model.ckpt", seed=seed), Rail(Setup(task)), []
    rail.reset(seed)
    for step in range(12):
        if step % 2 == 0:
            seen = {"state": rail.read("place"), "images": {"eye": rail.read("eye")}, "prompt": prompt}
            chunk = policy.infer(seen)["actions"]
        last = rail.step(chunk[step % 2])
        rewards.append(last.reward)
        if last.success:
            break
    score = pytest.approx(sum(rewards), abs=1e-4)
    return {"task": task, "seed": seed, "score": score, "success": last.success, "steps": len(rewards)}


def test_it_is_reported_by_task_and_by_tier_in_the_words_that_the_model_knows(roll_out):
    result = roll_out()
    expected = {task: [plain_episode(task, seed, text) for seed in SEEDS] for task, text in KNOWN.items()}
    assert result["episodes"] == [each for own in expected.values() for each in own]
    assert {task: own["prompt"] for task, own in result["tasks"].items()} == KNOWN

    rates = {task: np.mean([each["success"] for each in own]) for task, own in expected.items()}
    assert {task: own["success_rate"] for task, own in result["tasks"].items()} == rates
    easy = (rates["left"] + rates["right"]) / 2
    assert easy != rates["end"]  # or the mean of tiers would be that of tasks
    assert result["tier_mean"] == pytest.approx((easy + rates["end"]) / 2)
    wilson = stats.binomtest(round(20 * easy), 20).proportion_ci(method="wilson")
    assert result["tiers"]["easy"]["success_interval"] == pytest.approx(list(wilson))

    page = BeautifulSoup(Path("out/rollout.html").read_text(), "html.parser")
    shown = [video["id"] for video in page.select("figure video")]
    assert set(shown) == {task for task in KNOWN if rates[task] < 1}
    assert [rates[task] for task in shown] == sorted(rate for rate in rates.values() if rate < 1)
    assert not any(expected[task][seed]["success"] for task, seed in result["shown"].items())
    assert not page.select("figure .warning")


@pytest.mark.setting("runs.*.rollout.tasks", "runs.*.rollout.prompts")
def test_some_tasks_run_under_other_words(roll_out):
    result = roll_out(episodes=1, tasks=["hard", "left"], prompts={"end": "all the way", "right": "unused"})
    assert result["episodes"] == [
        plain_episode("left", 0, KNOWN["left"]),
        plain_episode("end", 0, "all the way"),
    ]
    assert result["episodes"][1] != plain_episode("end", 0, KNOWN["end"])


def test_an_episode_does_not_depend_on_the_other_tasks(roll_out):
    together = roll_out(episodes=3, batch=4)["episodes"]
    assert roll_out(episodes=3, batch=4, tasks="right")["episodes"] == together[3:6]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"tasks": "lefft"}, ["tasks", "'left'"]),
        ({"tasks": []}, ["tasks", "at least one"]),
        ({"tasks": {"a": "left", "b": "easy"}}, ["rollout.tasks", "two tiers"]),
        ({"prompt": "go"}, ["rollout.prompts"]),
        ({"prompts": {"ends": "go"}}, ["rollout.prompts", "'end'"]),
    ],
)
def test_mistakes_are_explained(roll_out, keys, words):
    printed = roll_out(status=2, **keys)
    assert all(word in printed for word in words)


def test_its_version_and_its_instructions_are_in_the_recipe(plugin, monkeypatch):
    from dataclasses import replace

    from egopipe_toy import simulator

    def recipe():
        return rollout_recipe(RolloutSettings(env="rail"), "model", FileDigests())

    before = recipe()
    assert before.settings["simulator's version"] == "1.0"
    first, *others = simulator.RAIL.tasks
    monkeypatch.setattr(
        simulator, "RAIL", replace(simulator.RAIL, tasks=[replace(first, instruction="x"), *others])
    )
    assert recipe().fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("name", "target", "cause"),
    [("pusht", "egopipe_toy.simulator:RAIL", "Both"), ("odd", "egopipe_toy.simulator:Rail", "egopipe.Suite")],
)
def test_a_faulty_package_is_named(install, name, target, cause):
    install("faulty", {"egopipe.envs": {name: target}})
    with pytest.raises(InputError, match=cause) as caught:
        registry.suite_of(RolloutSettings(env=name))
    assert "faulty" in str(caught.value)
