"""A rollout refuses an environment whose joints are in another order or unit than the recordings'."""

from pathlib import Path

import numpy as np
import pytest

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.aloha import Aloha
from egopipe.sim.simulator import Simulator
from egopipe.sim.wiring import EnvSpec, PolicySpec, wire
from egopipe.stages.rollout.joints import require_one_order
from egopipe.stages.rollout.run import play_model
from egopipe.stages.rollout.step import workers_for
from tests.support.rollouts import TOY, toy_robot, write_toy_model

X, Y = np.random.default_rng(TOY["seed"]).random(2)  # where the toy environment starts


def policy(state_names, action_names, **intake):
    widths = len(state_names), len(action_names)
    return PolicySpec(
        "arm", {}, *widths, 10, ActionSettings(), False, None, intake, state_names, action_names
    )


def checked(recorded, env, settings):
    require_one_order(recorded, env, wiring := wire(recorded, env, settings), settings)
    return wiring


@pytest.mark.parametrize(
    ("recorded", "key"),
    [
        (policy(["x.pos", "y.pos"], ["push_x", "push_y"]), None),
        (policy(["motor_0", "motor_1"], ["a", "b"]), None),
        (policy(["y"], ["a", "b"], state_width=2, state_kept=[1]), None),
        (policy(["y", "x"], ["a", "b"], state_width=2, state_kept=[1, 0]), None),
        (policy(["y.pos", "x.pos"], ["push_x", "push_y"]), "arm.state"),
        (policy(["x", "y"], ["pushY", "pushX"]), "arm.action"),
    ],
)
def test_joints_are_compared_by_name(recorded, key):
    settings = RolloutSettings(**TOY | {"env": "tests.support.toy_env:NamedSwirl-v0"})
    env = Simulator(settings).configure(settings)
    if key:
        with pytest.raises(InputError, match=f"another order.*{key}"):
            checked(recorded, env, settings)
    else:
        assert checked(recorded, env, settings).state == ("x", "y")


def test_alohas_arms_may_not_change_sides():
    env = EnvSpec({"agent_pos": (14,)}, 14, 10, 300, "", False, {}, dimension_names=Aloha.dimension_names)
    names = [name.replace("_", ".", 1) for name in Aloha.dimension_names["action"]]
    settings = RolloutSettings(env="aloha_insertion")
    assert checked(policy(names, names), env, settings).state == ["agent_pos"]
    with pytest.raises(InputError, match=r"right\.waist at 7"):
        checked(policy(names[7:] + names[:7], names), env, settings)


def played(whole, start, **keys):
    recorded = {"state_range": [whole] * 2, "state_start": [[float(each)] * 2 for each in start]}
    model = write_toy_model(Path("model.ckpt"), toy_robot(recorded=recorded))
    settings = RolloutSettings(**TOY | {"episodes": 1} | keys)
    with workers_for(settings, 1) as workers:
        return play_model("toy", model, settings, "cpu", workers).played


@pytest.mark.setting("runs.*.rollout.on_warning")
def test_a_first_state_far_outside_the_range_is_refused_unless_it_is_meant(capsys):
    millimetres = [600, 800], [1000 * X, 1000 * Y]
    with pytest.raises(InputError, match=r"metres.*on_warning"):
        played(*millimetres)
    assert len(played(*millimetres, on_warning="log")) == 1 and "metres" in capsys.readouterr().err


def test_radians_are_refused_although_they_lie_within_the_range_of_degrees():
    with pytest.raises(InputError, match="radians"):
        played([-10, 60], np.degrees([X, Y]))
