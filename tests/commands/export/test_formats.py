"""What an export holds, and what is refused. tests/peers has LeRobot itself run one."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from egopipe import load_policy
from egopipe.models.pi05.model import Pi05
from egopipe.models.pi05.settings import Pi05Settings
from egopipe.models.pi05.weights import fetch_assets, load_weights
from egopipe.policy.model_file import read_model_file
from tests.support import plain_policy as plain
from tests.support.exports import export_file, read
from tests.support.models import ALOHA_ACTIONS, make_robot, random_noise, random_observation, write_model
from tests.support.pi05 import random_batch, sentencepiece_model

TARGETS = ["openpi", "lerobot"]
PLAIN = {"horizon": 6}
CROPPED = {"crops": {"top": {"edges": [0, 0, 0.5, 0.5], "whole": [16, 16]}}}
DELTAS = PLAIN | {"delta": "0-5,7-12"}


def imported(folder, robot, tokenizer):
    """As a run with `model.weights: DIR` starts."""
    settings = Pi05Settings(weights=str(folder), tokenizer=tokenizer, sampling_steps=3)
    model = Pi05(settings, [robot.embodiment], fetch_assets(settings))
    load_weights(settings, model)
    return model


def with_a_parked_joint(robot):
    def parked(summary):
        figures = {name: figure.copy() for name, figure in summary.statistics.items()}
        for name, figure in figures.items():
            figure[3] = 0 if name == "std" else 0.25
        return replace(summary, **figures)

    stats = replace(robot.stats, state=parked(robot.stats.state), actions=parked(robot.stats.actions))
    return replace(robot, stats=stats)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("flags", "key", "said"),
    [
        ((), "ema", "Weights: the moving average"),
        (("--ema",), "ema", "Weights: the moving average"),
        (("--no-ema",), "state_dict", "Weights: the last step's"),
    ],
)
def test_importing_an_export_gives_the_chosen_weights(target, flags, key, said, tmp_path, capsys):
    robot = make_robot(actions=DELTAS)
    file = write_model(tmp_path / "model.ckpt", [robot], ema=True)
    out = export_file(file, target, "--nonstandard", *flags)
    expected = torch.load(file, weights_only=True)[key]
    torch.testing.assert_close(dict(imported(out, robot, "bytes").state_dict()), expected, rtol=0, atol=0)
    record, printed = read(out / "egopipe_export.json"), capsys.readouterr().err
    assert record["ema"] == (key == "ema")
    assert said in printed
    assert "cannot run" in printed and "model.size is tiny" in printed
    assert len(record["nonstandard"]) == 2


@pytest.mark.parametrize("target", TARGETS)
def test_adapters_are_merged_and_the_tokenizer_travels_along(target, published):
    robot = make_robot(actions=PLAIN)
    file = published(robot, mode="lora")
    stored = torch.load(file, weights_only=True)
    stored["state_dict"]["prefix.table"] = stored["state_dict"][
        "prefix.table"
    ].bfloat16()  # as a GPU keeps it
    torch.save(stored, file)
    out = export_file(file, target)
    trained = read_model_file(file).model().float()
    batch = random_batch(trained, robot.embodiment)
    merged = imported(out, robot, tokenizer=str(out))
    torch.testing.assert_close(batch.actions(merged), batch.actions(trained), rtol=1e-4, atol=1e-4)
    assert {each.dtype for each in load_file(out / "model.safetensors").values()} == {torch.float32}


@pytest.mark.parametrize("mode", ["quantile", "zscore", "minmax"])
def test_openpis_quantile_formula_gives_trainings_values_in_every_mode(mode, published):
    robot = with_a_parked_joint(make_robot(normalization=mode))
    out = export_file(published(robot), "openpi")
    written = read(out / "assets/egopipe_arm/norm_stats.json")["norm_stats"]
    values = random_noise((5, 14))
    state, actions = robot.normalizer.state(values), robot.normalizer.unnormalize_actions(values)
    np.testing.assert_allclose(plain.normalized(values, written["state"]), state, atol=1e-6)
    np.testing.assert_allclose(plain.unnormalized(values, written["actions"]), actions, atol=1e-6)
    assert written["state"]["q99"][3] - written["state"]["q01"][3] > 0.1


@pytest.mark.parametrize(
    ("actions", "settings", "asset_id"),
    [
        ({}, {}, "trossen"),
        ({"horizon": 49}, {}, "egopipe_arm"),
        ({"delta": None}, {}, "egopipe_arm"),
        ({"convention": "none"}, {}, "egopipe_arm"),
        ({}, {"state_in_prompt": False}, "egopipe_arm"),
        ({}, {"cameras": {"base": "cam_high"}}, "egopipe_arm"),
        ({}, {"size": "tiny"}, "egopipe_arm"),
    ],
)
def test_openpis_own_aloha_config_finds_only_a_model_that_fits_it(actions, settings, asset_id, published):
    robot = make_robot(actions=ALOHA_ACTIONS | {"horizon": 50} | actions)
    out = export_file(published(robot, sampling_steps=10, **settings), "openpi", "--nonstandard")
    assert [path.parent.name for path in out.glob("assets/*/norm_stats.json")] == [asset_id]


def test_the_printed_command_has_the_task_and_the_folder_as_they_are(published, capsys):
    task = "-uncap Bob's $(pen) DIR"
    robot = make_robot(actions=ALOHA_ACTIONS | {"horizon": 50}, tasks=[task])
    out = export_file(published(robot, sampling_steps=10), "openpi", "--nonstandard")
    (command,) = re.findall("uv run .*", capsys.readouterr().err)
    assert shlex.split(command)[3:] == [
        f"--default-prompt={task}",
        "policy:checkpoint",
        "--policy.config=pi05_aloha_pen_uncap",
        f"--policy.dir={out.absolute()}",
    ]


def test_a_cotrained_model_is_exported_as_one_robot(published, capsys):
    other = make_robot("other", PLAIN, state_dim=3, action_dim=2, cameras={"eye": (30, 40)})
    file = published(make_robot(), other)
    export_file(file, "lerobot", status=2)
    assert "--robot" in capsys.readouterr().err
    config = read(export_file(file, "lerobot", "--robot=other") / "config.json")
    assert {key: each["shape"] for key, each in config["input_features"].items()} == {
        "observation.images.eye": [3, 30, 40],
        "observation.state": [3],
    }


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "model.size is tiny, not base"),
        ({}, "tokenizer is bytes"),
        ({"tokenizer": "own.model", "assets": {"tokenizer.model": sentencepiece_model()}}, "320 tokens"),
    ],
)
def test_a_nonstandard_model_needs_the_flag(target, settings, reason, tmp_path, capsys):
    file = write_model(tmp_path / "model.ckpt", [make_robot(actions=PLAIN)], **settings)
    assert not export_file(file, target, status=2).exists()
    assert reason in capsys.readouterr().err
    record = read(export_file(file, target, "--nonstandard") / "egopipe_export.json")
    assert reason in " ".join(record["nonstandard"])


@pytest.mark.parametrize(
    ("refusing", "robot", "settings", "reason"),
    [
        (TARGETS, {"actions": PLAIN, "per_step": True}, {}, "differ from step to step"),
        (TARGETS, {"actions": PLAIN | {"convention": "relative_pose"}}, {}, "relative_pose, and"),
        (TARGETS, {"actions": PLAIN | {"convention": "egocentric"}, "state_dim": 21}, {}, "egocentric"),
        (TARGETS, {"actions": PLAIN, "cameras": {}}, {}, "reads no camera"),
        (TARGETS, {"actions": PLAIN, "cameras": {"top": (8, 8)}, "intake": CROPPED}, {}, "images.crop"),
        (["openpi"], {"actions": PLAIN, "action_dim": 40}, {}, "40 dimensions"),
        (TARGETS, {"actions": PLAIN}, {"standardize_images": True}, "scales frames to"),
        (["lerobot"], {}, {}, "gripper formula"),
        (["lerobot"], {"actions": PLAIN, "cameras": {"top": (8, 8), "wrist": (6, 8)}}, {}, "differ in size"),
        (["lerobot"], {"actions": PLAIN}, {"state_in_prompt": False}, "always writes the state"),
        (["lerobot"], {"actions": PLAIN, "state_dim": 0}, {}, "has no state"),
        (["lerobot"], {"actions": DELTAS, "state_dim": 13}, {}, "at least as wide"),
        ([], {"actions": PLAIN}, {"mask_padded_steps": True, "mask_padded_dims": True}, None),
    ],
)
def test_what_a_target_cannot_represent_is_refused_even_with_the_flag(
    refusing, robot, settings, reason, published, capsys
):
    file = published(make_robot(**robot), **settings)
    for target in TARGETS:
        out = export_file(file, target, "--nonstandard", status=2 if target in refusing else 0)
        assert out.exists() == (target not in refusing)
        assert out.exists() or reason in capsys.readouterr().err


def test_hpt_is_refused(tmp_path, capsys):
    export_file(write_model(tmp_path / "model.ckpt", name="hpt"), "openpi", "--nonstandard", status=2)
    assert "has no hpt model" in capsys.readouterr().err


@pytest.mark.long
def test_transformers_gives_the_same_actions_from_the_openpi_folder_alone(tmp_path):
    from tests.support.pi05_peer import load_peer, plain_prompt

    robot = with_a_parked_joint(make_robot(normalization="zscore"))
    file = write_model(tmp_path / "model.ckpt", [robot], mode="lora", ema=True)
    out = export_file(file, "openpi", "--nonstandard")
    observation, noise = random_observation(robot), random_noise((6, 32))

    config = read(out / "config.json")
    stats = read(out / "assets" / config["asset_id"] / "norm_stats.json")["norm_stats"]
    model = read_model_file(file).model()  # for its sizes
    peer = load_peer(model, out, config["action_horizon"])
    assert config["adapt_to_pi"]
    state = plain.aloha_state(observation["state"])
    slots = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
    images = [plain.on_black_square(observation["images"][config["cameras"][slot]]) for slot in slots]
    text = plain_prompt(observation["prompt"], plain.normalized(state, stats["state"]))
    ids = torch.tensor([[len(model.prefix.table)] * 3 * model.size.vision.tokens + text])
    sampled = peer.sample_actions(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        pixel_values=2 * torch.stack([plain.as_unit_tensor(image) for image in images])[None] - 1,
        pixel_attention_mask=torch.ones(1, 3, dtype=torch.bool),
        noise=torch.from_numpy(noise)[None],
        num_steps=config["num_steps"],
    )
    actions = plain.unnormalized(sampled[0, :, : config["robot_action_dim"]].numpy(), stats["actions"])
    delta = np.flatnonzero(config["delta_action_mask"])
    actions[:, delta] += state[delta]

    expected = load_policy(file, device="cpu").infer(observation, noise)["actions"]
    np.testing.assert_allclose(plain.aloha_command(actions), expected, atol=1e-4)
