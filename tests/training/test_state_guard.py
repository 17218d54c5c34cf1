"""`train.state` hides the state from any model, and `auto` knows when to."""

from types import SimpleNamespace

import numpy as np
import pytest

from egopipe import InputError, load_policy
from egopipe.training.state_guard import hides_state
from tests.support.models import make_robot, random_noise, random_observation, write_model
from tests.support.training import make_trainer


class Episode(SimpleNamespace):
    def __len__(self):
        return len(self.state)


def recordings(kind):
    """An arm of three joints that lags behind its commands, and a gripper that is told its opening."""
    random, episodes = np.random.default_rng(0), []
    for number in range(10):
        speeds = np.repeat(random.normal(size=(8, 3)), 10, axis=0)
        targets = random.normal(size=3) + np.cumsum(speeds, axis=0) / 20
        state = np.vstack([targets[:1]] * 2 + [targets[:-2]])
        gripper = (np.arange(80) > 40)[:, None]
        arm = {"steps": speeds, "targets": targets, "targets in other units": 100 - 57 * targets[:, ::-1]}[
            kind
        ]
        episodes.append(
            Episode(id=str(number), state=np.hstack([state, gripper]), action=np.hstack([arm, gripper]))
        )
    return SimpleNamespace(episodes=episodes), {each.id for each in episodes}


def arm(**fields):
    return make_robot(**{"actions": {}, "state_dim": 4, "action_dim": 4, "cameras": {"top": (8, 8)}} | fields)


@pytest.mark.parametrize(
    ("kind", "fields", "hidden"),
    [
        ("steps", {}, True),
        ("targets", {}, False),
        ("targets in other units", {}, False),
        ("steps", {"actions": {"delta": "0-2"}}, False),
        ("steps", {"cameras": {}}, False),
        ("steps", {"cameras": {"wrist": (8, 8)}}, False),
        ("steps", {"sometimes_absent": ["top"]}, False),
    ],
)
def test_auto_hides_the_state_only_where_the_policy_can_do_without(kind, fields, hidden):
    assert hides_state("auto", arm(**fields), *recordings(kind)) is hidden
    assert not hides_state("shown", arm(**fields), *recordings(kind))


def test_steps_towards_a_goal_are_no_targets_though_the_place_predicts_them():
    random, episodes = np.random.default_rng(0), []
    for number in range(10):
        state, goal, speed, rows = np.full(4, 3.0), random.normal(0, 1.2, 4), np.zeros(4), []
        for _ in range(40):
            rows.append((state, goal - state))
            speed = 0.6 * speed + 0.03 * (goal - state)
            state = state + speed + random.normal(0, 0.04, 4)
        states, actions = map(np.array, zip(*rows, strict=True))
        episodes.append(Episode(id=str(number), state=states, action=actions))
    assert hides_state("auto", arm(), SimpleNamespace(episodes=episodes), {each.id for each in episodes})


@pytest.mark.parametrize("sensor", ["wrist_force.z", "/ft/wrench.2", "tactile_left"])
def test_auto_hides_no_sense_of_touch_unasked(sensor):
    robot = arm(state_names=("x", "y", "z", sensor))
    with pytest.raises(InputError, match=f"{sensor}.*state: shown.*state: hidden"):
        hides_state("auto", robot, *recordings("steps"))
    assert hides_state("hidden", robot, *recordings("steps"))
    assert not hides_state("auto", robot, *recordings("targets"))
    assert hides_state("auto", arm(state_names=("x", "y", "z", "reinforced_jaw")), *recordings("steps"))


def test_a_model_is_never_left_blind():
    with pytest.raises(InputError, match=r"train\.state.*no camera"):
        hides_state("hidden", arm(cameras={}), *recordings("steps"))


@pytest.mark.setting("runs.*.train.state")
def test_training_gets_no_state_and_the_model_file_says_so(project):
    for choice in ("shown", "hidden"):
        trainer = make_trainer(project, f"train.state={choice}")
        (example,) = trainer.first_examples()
        assert bool(example.observation.state.any()) is (choice == "shown")
        assert trainer.sets[0].robot.hides_state is (choice == "hidden")


@pytest.mark.parametrize("name", ["compact", "pi05", "hpt"])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_hidden_state_still_anchors_relative_actions_and_does_nothing_else(tmp_path, name, hidden):
    robot = arm(actions={"horizon": 4, "delta": "0-3"}, hides_state=hidden)
    assets = {"tasks.json": b'["uncap the pen"]'} if name == "compact" else {}
    policy = load_policy(write_model(tmp_path / "model.ckpt", [robot], name=name, assets=assets))
    observation, noise = random_observation(robot), random_noise(policy.noise_shape)
    here, there = (
        policy.infer(observation | {"state": observation["state"] + step}, noise)["actions"]
        for step in (0, 0.5)
    )
    assert np.allclose(there - here, 0.5, atol=1e-5) is hidden
