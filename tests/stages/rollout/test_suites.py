"""Gymnasium environments as a suite, and the interval of a mean of tiers."""

import json
from pathlib import Path

import numpy as np
import pytest

from egopipe.cli import main
from egopipe.stages.rollout.intervals import weighted_rate
from tests.support.models import write_model
from tests.support.rollouts import TOY, toy_robot

CHORES = """
import gymnasium
from toy_env import Swirl

class Wipe(Swirl):
    task_description = "wipe the table"

class Fetch(Swirl):
    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], {"instruction": f"fetch cup {seed}"}

class Stack(Swirl):
    def get_language_instruction(self):
        return ["stack the cubes"]

for kind in Wipe, Fetch, Stack, Swirl:
    gymnasium.register(f"Chores/{kind.__name__}-v0", kind, max_episode_steps=4)
"""


@pytest.fixture
def roll_out(capsys):
    def run(status=0, env="chores:Chores/*-v0", **keys):
        sets = [f"--set={key}={json.dumps(value)}" for key, value in (TOY | {"episodes": 2} | keys).items()]
        with pytest.raises(SystemExit) as exited:
            main(["rollout", "--checkpoint=model.ckpt", "--out=out", "--threads=1", *sets, f"--env={env}"])
        printed = "".join(capsys.readouterr())
        assert exited.value.code == status, printed
        return printed if status else json.loads(Path("out/rollout.json").read_text())

    Path("chores.py").write_text(CHORES)
    write_model(Path("model.ckpt"), [toy_robot(tasks=["one task", "another"])])
    return run


def test_each_environment_gives_its_own_instruction(roll_out):
    result = roll_out(tasks={"easy": ["Wipe", "Fetch"], "hard": "Stack"})
    assert {name: (own["tier"], own["prompt"]) for name, own in result["tasks"].items()} == {
        "Wipe": ("easy", "wipe the table"),
        "Fetch": ("easy", "fetch cup 40"),
        "Stack": ("hard", "stack the cubes"),
    }
    (told,) = roll_out(env="toy_env:Swirl-v0", prompt="fetch cup 41", seed=41, episodes=1, max_steps=4)[
        "episodes"
    ]
    assert result["episodes"][3] == told | {"task": "Fetch"}
    assert result["episodes"][1]["score"] != told["score"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, ["rollout.tasks", "*"]),
        ({"env": "toy_env:Swirl-v0", "tasks": "Wipe"}, ["rollout.tasks", "*"]),
        ({"tasks": ["Wipe", "Mop"]}, ["Chores/Mop-v0"]),
        ({"tasks": ["Wipe", "Swirl"]}, ["Swirl", "rollout.prompts"]),
    ],
)
def test_mistakes_are_explained(roll_out, keys, words):
    printed = roll_out(status=2, **keys)
    assert all(word in printed for word in words)


def test_the_interval_of_a_mean_of_tiers_covers_the_truth():
    sizes, rates = np.array([280, 110, 60, 50]), np.array([0.95, 0.8, 0.85, 0.7])
    chances, weights = np.repeat(rates, sizes), np.repeat(1 / sizes, sizes)
    draws = np.random.default_rng(0).random((1000, len(chances))) < chances
    means, intervals = map(np.array, zip(*(weighted_rate(each, weights) for each in draws), strict=True))
    assert 0.92 < np.mean((intervals[:, 0] < rates.mean()) & (rates.mean() < intervals[:, 1])) < 0.98
    assert means.mean() == pytest.approx(rates.mean(), abs=0.003)
