"""Each policy beside LeRobot's own dataset, processors, `forward`, optimizer and sampling."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class

from benchmarks.lerobot_parity import differences
from egopipe.config.runs import RunConfig
from egopipe.models.lerobot.presets import PRESETS, REPLACED
from egopipe.training.schedule import learning_rate
from tests.support.lerobot_policies import LENGTHS
from tests.support.training import make_trainer

CASES = [
    ("act", []),
    ("act", ["use_vae=false", "chunk_size=11", "pre_norm=true"]),
    ("diffusion", []),
    ("diffusion", ["n_obs_steps=1", "prediction_type=sample", "noise_scheduler_type=DDIM"]),
    ("diffusion", ["n_obs_steps=3", "do_mask_loss_for_padding=true", "drop_n_last_frames=0"]),
    ("smolvla", []),
    ("smolvla", ["train_expert_only=false", "freeze_vision_encoder=false", "add_image_special_tokens=true"]),
]


def trainer_of(project, policy, settings=(), *others):
    return make_trainer(project, *(f"model.settings.{each}" for each in settings), *others, run=policy)


@pytest.mark.setting("runs.*.model.policy", "runs.*.model.settings")
@pytest.mark.parametrize(("policy", "settings"), CASES)
def test_loss_gradients_and_actions_equal_lerobots(arm, policy, settings):
    found = differences(trainer_of(arm, policy, settings, "train.batch_size=6"), arm.source)
    assert max(found.values()) < 1e-5, found


@pytest.mark.parametrize("policy", PRESETS)
def test_the_tables_of_settings_are_lerobots(policy):
    kind, preset = PreTrainedConfig.get_choice_class(policy), PRESETS[policy]
    assert {field.name for field in dataclasses.fields(kind)} - REPLACED.keys() == preset.names()
    defaults = {key: value for key, value in preset().model_dump().items() if value is not None}
    assert defaults == {key: getattr(kind, key) for key in defaults}
    assert (
        kind(device="cpu").normalization_mapping["ACTION"]
        == {"zscore": "MEAN_STD", "minmax": "MIN_MAX"}[preset.NORMALIZATION]
    )


@pytest.mark.parametrize("steps", [3000, 100_000])
@pytest.mark.parametrize(("policy", "tolerance"), [("act", 0), ("diffusion", 0.0021), ("smolvla", 0.032)])
def test_the_default_rates_follow_lerobots_schedule(policy, tolerance, steps):
    run = RunConfig(datasets="a", model={"name": "lerobot", "policy": policy}, train={"steps": steps})
    config = PreTrainedConfig.get_choice_class(policy)(device="cpu")
    optimizer = config.get_optimizer_preset().build([torch.zeros(1, requires_grad=True)])
    peak, preset = optimizer.param_groups[0]["lr"], config.get_scheduler_preset()
    share = preset.build(optimizer, steps).lr_lambdas[0] if preset else lambda _: 1
    gaps = [learning_rate(run.train, step) / peak - share(step) for step in range(0, steps, 7)]
    assert np.abs(gaps).max() <= tolerance


@pytest.mark.parametrize("policy", PRESETS)
def test_updates_equal_those_of_lerobots_optimizer(arm, policy):
    rates = ["optimizer_lr=1e-3", "optimizer_weight_decay=0.1"] + ["optimizer_lr_backbone=3e-4"] * (
        policy == "act"
    )
    trainer = trainer_of(arm, policy, rates, "train.warmup_steps=0", "train.final_lr_share=1")
    ours = trainer.model.policy
    theirs = get_policy_class(policy)(trainer.model.config)
    theirs.load_state_dict(ours.state_dict())
    preset = theirs.config.get_optimizer_preset()
    optimizer = preset.build(theirs.get_optim_params())
    with closing(trainer.inputs(0, 2)) as inputs:
        for step, batch in enumerate(inputs):
            trainer.backward(step, batch)
            for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
                assert (own.grad is not None) == own.requires_grad  # or several ranks would fall out of step
                other.grad = own.grad.clone() if own.requires_grad else None
            trainer.optimizer.clip()
            trainer.optimizer.update(step)
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), preset.grad_clip_norm)
            optimizer.step()
    torch.testing.assert_close(
        dict(ours.named_parameters()), dict(theirs.named_parameters()), rtol=0, atol=2e-6
    )


def test_diffusion_policy_starts_no_sample_in_an_episodes_last_frames(arm):
    (dataset,) = trainer_of(arm, "diffusion").sets
    (batch,) = dataset.training_loader(["0"], batch_size=LENGTHS[0] - 7, steps=1)
    assert sorted(batch["frame"]) == list(range(LENGTHS[0] - 7))
