"""`images.crop`: the store, the policy and the simulator all take the same part of a whole frame."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from egopipe import InputError, load_policy, open_store
from egopipe.commands.serve.dialects import Dialects
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import DatasetConfig, ImageSettings
from egopipe.config.rollout import RolloutSettings
from egopipe.policy.observations import check_observation
from egopipe.sim.suite import View
from egopipe.sim.wiring import EnvSpec, PolicySpec, wire
from egopipe.stages.evaluate.other_data import _misfits
from egopipe_client.observations import Shrinker
from tests.support.coded import coded_frames, coded_state
from tests.support.lerobot import write_lerobot
from tests.support.projects import SMALL, Project
from tests.support.rollouts import toy_robot, write_toy_model

EDGES = [0.25, 0.125, 1, 0.625]


@pytest.fixture(scope="module")
def cropped(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("cropped"))
    write_lerobot(project.source, (6, 5), image_format="PNG")
    project.config.parent.mkdir()
    project.config.write_text("{}")
    images = {"crop": {"top": EDGES}, "codec": "raw"}
    dataset = {"images": images, "turn_cameras": {"top": 90}, "actions": {"horizon": 3}}
    project.edit("datasets.coded", {"source": "recordings/coded", **dataset})
    project.edit("datasets.coded.accept", ["frozen_camera"])  # the crop hides the stripe that always changes
    project.edit("runs.small", SMALL)
    project.say("train", "--run", "small")
    return project


@pytest.fixture(scope="module")
def policy(cropped):
    return load_policy(cropped.root / "results/small/model.ckpt", device="cpu")


def seen(robot, top):
    given = {"state": coded_state(0, [3])[0], "images": {"top": top}}
    return check_observation(given, replace(robot, history=None), ["top"], "").frames["top"]


@pytest.mark.long
@pytest.mark.setting("datasets.*.images.crop")
def test_the_store_and_the_policy_take_the_same_part_of_the_upright_frame(cropped, policy):
    whole = coded_frames(0, 0, [3])[0]
    upright = np.rot90(whole, -1)
    height, width = upright.shape[:2]
    expected = upright[height // 8 : 5 * height // 8, width // 4 :]
    episode = open_store(cropped.root / "results/data/coded").episodes[0]
    np.testing.assert_array_equal(episode.frames("top", [3])[0], expected)
    np.testing.assert_array_equal(episode.frames("wrist", [3]), coded_frames(1, 0, [3]))
    np.testing.assert_array_equal(seen(policy.robot, whole), expected)
    assert policy.robot.sent_size("top") == whole.shape[:2]


@pytest.mark.long
@pytest.mark.parametrize(
    ("side", "cause"), [(64, "cropped already"), (120, "cropped already"), (90, "too small"), (160, None)]
)
def test_a_frame_that_was_cropped_already_is_refused_even_in_the_same_shape(policy, side, cause):
    intake = {"crops": {"top": {"edges": [0.5, 0, 1, 0.5], "whole": [240, 240]}}}
    robot = replace(policy.robot, cameras={"top": (64, 64)}, intake=intake)
    frame = np.zeros((side, side, 3), np.uint8)
    frame[: side // 2, side // 2 :] = 200
    if cause:
        with pytest.raises(InputError, match=rf"{cause}.*whole image.*240 pixels high"):
            seen(robot, frame)
    else:
        np.testing.assert_array_equal(seen(robot, frame), np.full((64, 64, 3), 200))


@pytest.mark.long
def test_a_client_shrinks_a_frame_no_further_than_the_crop_allows(policy):
    intake = {"crops": {"top": {"edges": [0.5, 0, 1, 0.5], "whole": [240, 240]}}}
    robot = replace(policy.robot, cameras={"top": (64, 64)}, intake=intake)
    shrink = Shrinker(Dialects(robot, {}).image_sizes(["top"]))
    frame = np.random.default_rng(0).integers(0, 256, (240, 240, 3), np.uint8)
    np.testing.assert_array_equal(
        seen(robot, shrink({"images": {"top": frame}})["images"]["top"]), seen(robot, frame)
    )


def test_a_release_that_cannot_crop_or_hide_the_state_sees_a_newer_model_file(tmp_path):
    file = write_toy_model(tmp_path / "model.ckpt", toy_robot())
    assert torch.load(file, weights_only=True)["format_version"] > 2


@pytest.mark.long
def test_a_store_with_another_crop_does_not_fit_the_model(cropped, policy):
    store = open_store(cropped.root / "results/data/coded")
    assert not list(_misfits(policy.robot, ["top"], store))
    (misfit,) = _misfits(replace(policy.robot, intake=None), ["top"], store)
    assert "images.crop" in misfit


def test_a_simulator_renders_only_the_crop():
    intake = {"crops": {"top": {"edges": [0.25, 0.5, 0.75, 0.75], "whole": [200, 400]}}}
    demand = PolicySpec("d", {"top": (25, 100)}, 0, 2, 10, ActionSettings(), False, intake=intake)
    env = EnvSpec({"top": (100, 200, 3)}, 2, 10, 9, "return", False, {}, renders_views=True)
    assert wire(demand, env, RolloutSettings(env="pusht")).views == {"top": View(50, 50, 150, 75, 25, 100)}


@pytest.mark.parametrize("crop", [None, [0, 0, 1, 1], {}, {"top": [0, 0, 1, 1], "side": None}])
def test_no_crop_is_in_no_fingerprint(crop):
    dataset = DatasetConfig(source="a", images={"crop": crop})
    assert dataset.conversion_settings()["images"] == {"size": 224, "codec": None, "quality": 95}
    assert dataset.camera_edits() == {}


@pytest.mark.parametrize(
    ("crop", "cause"),
    [
        ([100, 50, 400, 300], "not pixels"),
        ([0.1, 0.9, 0.2, 0.8], "left, top, right, bottom"),
        ({"top": [0.1, 0.9]}, "left, top, right, bottom"),
        ([0, 0, float("nan"), 1], "fractions"),
        (True, "left, top, right, bottom"),
    ],
)
def test_a_crop_that_is_no_rectangle_is_refused(crop, cause):
    with pytest.raises(ValidationError, match=cause):
        ImageSettings(crop=crop)
