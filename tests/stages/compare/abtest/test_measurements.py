from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egopipe.base.errors import InputError
from egopipe.stages.compare.abtest import measure
from egopipe.stages.compare.abtest import measure as step_time
from egopipe.stages.compare.abtest.action_error import shared_episodes
from egopipe.stages.compare.abtest.arms import ArmConfigs
from egopipe.stages.compare.abtest.measure import FirstStep, compare_steps, first_step, repeatable
from egopipe.stages.compare.abtest.summary import conclusion
from egopipe.training.trainer import Trainer
from egopipe.training.world import World, choose_device
from tests.support.held_out import ScriptedPolicy, run_with, split_set
from tests.support.stores import random_episodes
from tests.support.training import make_trainer


def step_of(project, *settings, device="cpu"):
    given = make_trainer(project, *settings, run="hpt")
    return first_step(Trainer(repeatable(given.run), given.sets, World(choose_device(device))))


def test_real_steps_agree_if_only_the_arithmetic_differs(project):
    plain = step_of(project, "model.dropout=0.5")
    split = step_of(project, "model.dropout=0.5", "train.accumulate=2", "train.precision=bfloat16")
    assert compare_steps(plain, split)["agrees"]
    assert not compare_steps(plain, step_of(project, "augment.brightness=0.5"))["agrees"]


@pytest.mark.parametrize("is_faulty", [False, True])
def test_another_precision_is_checked_in_that_precision(project, monkeypatch, is_faulty):
    trainers = {"a": make_trainer(project), "b": make_trainer(project, "train.precision=bfloat16")}
    arms = ArmConfigs({arm: each.run for arm, each in trainers.items()}, config=None)
    if is_faulty:
        monkeypatch.setattr("egopipe.models.pi05.expert.to_stream_dtype", spoilt_in_bfloat16)
    sets, worlds = ({arm: getattr(each, key) for arm, each in trainers.items()} for key in ("sets", "world"))
    found = measure._numerics(arms, sets, worlds)
    assert (found["agrees"], found["precisions"]) == (not is_faulty, ["float32", "bfloat16"])
    assert found["relative_loss_difference"] > 0


def spoilt_in_bfloat16(tokens):
    return -tokens.bfloat16() if torch.is_autocast_enabled("cpu") else tokens


@pytest.mark.gpu
def test_a_compiled_step_agrees_on_a_gpu(project):
    steps = [step_of(project, f"train.compile.enabled={on}", device="cuda") for on in ("false", "true")]
    assert compare_steps(*steps)["agrees"]


@pytest.mark.parametrize(
    ("loss", "gradients", "agrees", "figures"),
    [
        (2.0, {"w": [3, 0], "v": [4]}, True, (0, 1, 1)),
        (2.002, {"w": [3, 0], "v": [4]}, False, (0.001, 1, 1)),
        (2.0, {"w": [0, 3], "v": [4]}, False, (0, 16 / 25, 1)),
        (2.0, {"w": [6, 0], "v": [8]}, False, (0, 1, 2)),
        (2.0, {"w": [3, 0]}, False, (0, 3 / 5, 3 / 5)),
        (np.nan, {"w": [np.nan, 0], "v": [4]}, False, (None, None, None)),
    ],
)
def test_each_way_for_a_step_to_differ(loss, gradients, agrees, figures):
    def step(loss, gradients):
        return FirstStep(loss, {name: torch.tensor(values).float() for name, values in gradients.items()})

    found = compare_steps(step(2.0, {"w": [3, 0], "v": [4]}), step(loss, gradients))
    keys = "relative_loss_difference", "gradient_cosine", "gradient_norm_ratio"
    assert (found["agrees"], tuple(found[key] for key in keys)) == (agrees, pytest.approx(figures))


class Machine:
    """A clock that its trainers move. It gets slower with each step, and a first step takes a minute."""

    def __init__(self, room_for):
        self.now, self.steps, self.room_for, self.stepping = 0.0, [], room_for, set()

    def trainer(self, arm, seconds):
        def inputs(start, stop):
            self.stepping.add(arm)
            try:
                yield from range(start, stop)
            finally:
                self.stepping.remove(arm)

        def step(number, batch):
            assert batch == number
            if len(self.stepping) > self.room_for:
                raise torch.OutOfMemoryError
            self.steps.append(arm)
            self.now += seconds * (1 + len(self.steps) / 500) if number else 60

        def timed(numbers, inputs):
            rows = []
            for number in numbers:
                started = self.now
                step(number, next(inputs))
                rows.append({"step_s": self.now - started})
            return rows

        return lambda: SimpleNamespace(inputs=inputs, timed=timed)

    def compare(self):
        return step_time.compare_step_times({"a": self.trainer("a", 0.1), "b": self.trainer("b", 0.05)})


def test_taking_turns_cancels_drift_and_leaves_out_the_first_step():
    machine = Machine(room_for=2)
    found = machine.compare()
    assert found["ratio"]["mean"] == pytest.approx(0.5, rel=0.002)
    assert found["step_ms"]["a"] == pytest.approx(110, abs=1)
    assert "".join(arm for arm, _ in groupby(machine.steps)) == "abababa"


def test_arms_that_do_not_fit_together_are_timed_apart():
    found = Machine(room_for=1).compare()
    assert not found["alternated"]
    assert found["ratio"]["mean"] == pytest.approx(0.55, abs=0.02)


def test_action_error_covers_what_both_arms_hold_out_and_predict(tmp_path):
    episodes = random_episodes((6, 6, 6))
    long = split_set(tmp_path / "long", episodes, {"0", "1"}, "long", horizon=4)
    short = split_set(tmp_path / "short", episodes, {"1", "2"}, "short", horizon=2)
    unrelated = split_set(tmp_path / "other", random_episodes((6, 6, 6), seed=1), {"0", "1"}, "other")
    (shared,) = shared_episodes([long], [unrelated, short])
    assert (shared.episode_ids, shared.frames) == (["1"], 2)

    action = episodes[1].action
    held = np.concatenate([action[:1], action[:-1]])  # the state is unrelated, so the last action is held
    expected = abs(np.concatenate([action, action[1:]])).mean()
    for arm, dataset in shared.sets.items():
        error, still = shared.errors(arm, ScriptedPolicy(dataset.robot, lambda *_: 0), run_with())
        assert error == pytest.approx(expected)
        assert still == pytest.approx(abs(np.concatenate([action - held, action[1:] - held[:-1]])).mean())
    with pytest.raises(InputError, match="no episode in common"):
        shared_episodes([long], [unrelated])


@pytest.mark.parametrize(
    ("still", "finding"), [(53, "neither arm beats"), (270, "a does not beat"), (300, "both arms beat")]
)
def test_a_verdict_on_action_error_is_set_against_holding_still(still, finding):
    result = {
        "verdict": "better",
        "margin": 0.05,
        "metric": "action_error",
        "ratio": {"mean": 0.83, "low": 0.8, "high": 0.86},
        "seeds": [{"a": 298, "b": 247}] * 3,
        "action_error": {"hold_still": still},
    }
    assert conclusion(result).endswith(f"Holding still has an error of {still}, which {finding}.")
