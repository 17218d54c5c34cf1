"""A policy takes what the robot sends, and edits it as `convert` edited the recordings."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from egopipe import InputError, load_policy, open_store
from egopipe.config.actions import ActionSettings
from egopipe.config.rollout import RolloutSettings
from egopipe.policy.input_transform import InputTransform
from egopipe.policy.observations import AS_STORED, check_observation
from egopipe.sim.wiring import EnvSpec, PolicySpec, wire
from egopipe.stages.evaluate.other_data import turned_otherwise
from tests.support.coded import coded_frames, coded_state
from tests.support.lerobot import write_lerobot
from tests.support.projects import SMALL, Project

EDITS = {
    "state": ["wave", "frame"],
    "rename_cameras": {"top": "front"},
    "turn_cameras": {"front": 90},
    "flip_cameras": {"wrist": "vertical"},
    "actions": {"horizon": 3, "delta": ["wave"]},
}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("edited"))
    write_lerobot(project.source, (6, 5), image_format="PNG")
    project.config.parent.mkdir()
    project.config.write_text("{}")
    project.edit("datasets.coded", {"source": "recordings/coded", **EDITS})
    project.edit("runs.small", SMALL)
    project.say("normstats", "--dataset", "coded")
    project.say("train", "--run", "small")
    return project


@pytest.fixture
def policy(edited):
    return load_policy(edited.root / "results/small/model.ckpt", device="cpu")


def as_sent(frame=3):
    images = {name: coded_frames(number, 0, [frame])[0] for number, name in enumerate(("top", "wrist"))}
    return {"state": coded_state(0, [frame])[0], "images": images, "prompt": "pick the cube"}


def test_an_observation_is_renamed_turned_and_cut(project):
    policy = load_policy(project.root / "results/pi05/model.ckpt", device="cpu")
    intake = InputTransform(
        names={"front": "top"}, views={"top": [180, None]}, state_width=4, state_kept=[3, 1, 0]
    )
    stored = as_sent()
    episode, frame, wave = stored["state"]
    images = {"front": stored["images"]["top"][::-1, ::-1], "wrist": stored["images"]["wrist"]}
    sent = stored | {"state": [wave, frame, 9, episode], "images": images}
    expected, found = (
        check_observation(given, replace(policy.robot, intake=edits), policy.cameras, None)
        for given, edits in ((stored, None), (sent, intake))
    )
    np.testing.assert_equal(vars(found), vars(expected))


@pytest.mark.long
def test_the_robots_own_observation_gives_what_the_stored_one_does(edited, policy):
    episode = open_store(edited.root / "results/data/coded").episodes[0]
    images = {name: episode.frames(name, [3])[0] for name in episode.cameras}
    stored = as_sent() | {"state": episode.state[3], "images": images, AS_STORED: True}
    renamed = as_sent() | {"state": episode.state[3]}
    renamed["images"]["front"] = renamed["images"].pop("top")
    seen, sample = [], policy._model.sample_actions
    policy._model.sample_actions = lambda shown, noise: seen.append(shown) or sample(shown, noise)
    noise = np.zeros(policy.noise_shape)
    expected, *others = (
        policy.infer(policy.with_past([each]), noise) for each in (stored, as_sent(), renamed)
    )
    for shown, answer in zip(seen[1:], others, strict=True):
        torch.testing.assert_close(shown.images, seen[0].images, rtol=0, atol=0)
        np.testing.assert_array_equal(answer["actions"], expected["actions"])


@pytest.mark.long
def test_what_is_in_doubt_is_refused(policy):
    twice = as_sent()
    twice["images"]["front"] = twice["images"]["top"]
    with pytest.raises(InputError, match="the camera 'front' twice"):
        policy.infer(policy.with_past([twice]))
    with pytest.raises(InputError, match=r"whole state, \(3,\)"):
        policy.infer(policy.with_past([as_sent() | {"state": np.zeros(4)}]))


@pytest.mark.long
def test_stored_frames_are_not_turned_twice(edited):
    # Turned again, the frames would have another shape than the model's, and be refused.
    assert "eval.html are ready" in edited.say("evaluate", "--run", "small")


def test_a_model_is_stale_if_it_would_edit_otherwise_although_the_store_is_the_same(cheap):
    cheap.edit("datasets.d.source", ["recordings/coded"])
    cheap.edit("datasets.d.recordings", {"coded": {"turn_cameras": {"top": 180}}})
    cheap.say("train", "--run", "base")
    cheap.edit("datasets.d.recordings", None)
    cheap.edit("datasets.d.turn_cameras", {"top": 180})
    assert "3 episodes are already" in cheap.say("convert", "--dataset", "d")
    state = cheap.states()["train base"]
    assert "camera_edits" in state and "the frames" not in state


def test_a_simulator_is_wired_as_the_robot_was():
    intake = InputTransform(
        names={"a": "b", "b": "a"}, views={"b": [90, None]}, state_width=5, state_kept=[0, 1]
    )
    demand = PolicySpec("d", {"a": (8, 16), "b": (16, 8)}, 2, 2, 10, ActionSettings(), False, intake=intake)
    offer = EnvSpec({"state": (5,), "pixels/a": (8, 16, 3), "pixels/b": (8, 16, 3)}, 2, 10, 9, "", False, {})
    assert wire(demand, offer, RolloutSettings(env="any")).cameras == {"a": "pixels/a", "b": "pixels/b"}


def test_a_test_set_that_is_not_turned_as_the_model_is_gets_named(project):
    robot = load_policy(project.root / "results/pi05/model.ckpt", device="cpu").robot
    robot = replace(robot, intake=InputTransform(views={"top": [180, None]}))
    alike = {"rename_cameras": {"high": "top"}, "turn_cameras": {"high": 180}, "flip_cameras": None}
    assert [turned_otherwise(robot, ["top", "wrist"], edits) for edits in ({}, alike)] == [["top"], []]
