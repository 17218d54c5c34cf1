"""The config of LeRobot's policies, which is checked without LeRobot. tests/lerobot has the rest."""

import subprocess
import sys

import numpy as np
import pytest

from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.layers import Layer, assignment_layer
from egopipe.config.loading import validated
from egopipe.config.models import model_actions
from egopipe.training.datasets import TrainingSet
from egopipe.training.schedule import learning_rate
from tests.support.models import make_robot


def run_of(policy="act", *assignments, **settings):
    run = {"datasets": "arm", "model": {"name": "lerobot", "policy": policy, "settings": settings}}
    file = Layer("config.yaml", {"datasets": {"arm": {"source": "arm"}}, "runs": {"r": run}})
    return validated([file, *(assignment_layer(f"runs.r.{each}") for each in assignments)]).runs["r"]


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (
            "act",
            {"dim_modle": 8},
            "runs.r.model.settings.dim_modle:.*no such setting.*'dim_model'",
        ),
        ("diffusion", {"dim_model": 8}, "settings.dim_model: there is no such setting"),
        ("act", {"use_amp": True}, "use_amp.*train.precision"),
        ("act", {"n_obs_steps": 2}, "settings.n_obs_steps:.*equal to 1"),
        ("act", {"optimizer_lr": "fast"}, "settings.optimizer_lr:.*valid number"),
        ("diffusion", {"horizon": 2, "n_obs_steps": 3}, "cannot be below n_obs_steps"),
        ("diffusion", {"kernel_size": 4}, "kernel_size: it should be odd"),
        ("smolvla", {"use_cache": False}, "use_cache: it should be True"),
        ("difusion", {}, "Did you mean 'diffusion'"),
        ("pi05", {}, "Set model.name to pi05"),
        ("tdmpc", {}, "learns from rewards"),
    ],
)
def test_a_mistake_is_named_when_the_config_is_read(policy, settings, message):
    with pytest.raises(InputError, match=message):
        run_of(policy, **settings)


def test_diffusion_policy_needs_actions_within_the_range_that_it_clips_to():
    with pytest.raises(InputError, match="clips its actions"):
        run_of("diffusion", "normalization=zscore")
    assert run_of("diffusion", "normalization=zscore", clip_sample=False).normalization == "zscore"


def test_train_wins_over_lerobots_settings_and_those_over_its_defaults():
    rates = [run_of(), run_of(optimizer_lr=3e-5), run_of("act", "train.lr=2e-4", optimizer_lr=3e-5)]
    assert [run.train.lr for run in rates] == [1e-5, 3e-5, 2e-4]


def test_another_model_inherits_only_the_keys_that_it_has():
    assert run_of("act", "model.name=compact", dim_model=8).train.optimizer == "muon"
    assert run_of("act", "model={name: hpt, size: tiny}", "model.name=pi05").model.size == "tiny"
    with pytest.raises(InputError, match=r"model\.polcy: there is no such setting"):
        run_of("act", "model.polcy=act", "model.name=compact")
    other = run_of("act", "model.policy=diffusion", dim_model=8, vision_backbone="resnet34")
    assert other.model.settings == {"vision_backbone": "resnet34"}


@pytest.mark.parametrize(
    ("asked", "falls"), [("steps=100", False), ("schedule=wsd", True), ("final_lr_share=0", True)]
)
def test_acts_rate_falls_only_if_that_is_asked_for(asked, falls):
    train = run_of("act", f"train.{asked}").train
    assert (learning_rate(train, train.steps - 1) < train.lr / 5) == falls


@pytest.mark.parametrize(
    ("policy", "settings", "actions", "expected"),
    [
        ("act", {}, {"horizon": 50}, 50),
        ("act", {"chunk_size": 100}, {"horizon": 50}, 100),
        ("act", {"chunk_size": 20}, {"horizon": 50, "delta": "0-1"}, 20),
        ("diffusion", {}, {"horizon": 50}, 47),
        ("diffusion", {}, {"horizon": 47}, 47),
        ("diffusion", {}, {"horizon": 2}, 7),
        ("diffusion", {"horizon": 16, "n_obs_steps": 3}, {"horizon": 50}, 14),
        ("diffusion", {}, {"horizon": 16, "convention": "relative_pose", "stride": 3}, 15),
    ],
)
def test_the_chunks_length(policy, settings, actions, expected):
    assert (
        model_actions(run_of(policy, **settings).model, "arm", ActionSettings(**actions), False).horizon
        == expected
    )


@pytest.mark.parametrize(
    ("actions", "per_step", "length"),
    [({"delta": "0-1"}, False, 60), ({}, True, 40), ({"convention": "egocentric"}, False, 40)],
)
def test_a_chunk_that_the_statistics_do_not_cover_is_refused(actions, per_step, length):
    with pytest.raises(InputError, match=f"Set datasets.arm.actions.horizon to {length}"):
        model_actions(run_of(chunk_size=length).model, "arm", ActionSettings(**actions), per_step)


def test_past_actions_are_relative_to_the_present_state():
    robot = make_robot(
        actions={"horizon": 3, "delta": "0"},
        state_dim=2,
        action_dim=2,
        normalization="zscore",
        history=(-2, -1, 0),
    )
    random = np.random.default_rng(0)
    batch = {"state": random.random((4, 3, 2)), "action": random.random((4, 5, 2))}
    batch["action_is_pad"] = random.random((4, 5)) < 0.5
    actions, is_pad = TrainingSet(None, robot, 1.0, (), (), past_actions=2).targets(batch)
    relative = batch["action"] - batch["state"][:, -1:] * [1, 0]
    np.testing.assert_allclose(
        actions, (relative - robot.stats.actions.mean) / robot.stats.actions.std, atol=1e-4
    )
    np.testing.assert_array_equal(is_pad, batch["action_is_pad"])


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, ["timm/resnet18.tv_in1k"]),
        (
            {"vision_backbone": "resnet50", "pretrained_backbone_weights": "DEFAULT"},
            ["timm/resnet50.tv2_in1k"],
        ),
        ({"pretrained_backbone_weights": None}, []),
    ],
)
def test_what_is_downloaded(settings, names):
    assert run_of(**settings).model.pretrained_parts().hub_names() == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vision_backbone": "resnet34"}, "names no weights of resnet34"),
        ({"use_group_norm": True}, "ruins it"),
    ],
)
def test_weights_that_cannot_fit_the_resnet_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        run_of("diffusion", **settings).model.pretrained_parts().hub_names()


def test_without_the_extra_the_install_command_is_named(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot", None)
    project.edit("runs.act", {"datasets": "coded", "model": {"name": "lerobot", "policy": "act"}})
    assert "pip install 'egopipe[lerobot]'" in project.say("train", "--run", "act", status=2)


def test_reading_the_config_imports_no_torch():
    code = "import sys, egopipe.models.lerobot.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
