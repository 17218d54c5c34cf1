"""Choosing within a checkpoint, and refusing one that is damaged or foreign."""

import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from egopipe import InputError, load_policy
from tests.support.files import flip_a_bit
from tests.support.models import make_robot, random_observation, write_model
from tests.support.rollouts import write_toy_model


@pytest.fixture
def file(tmp_path):
    return write_model(tmp_path / "a model.ckpt", ema=True)


def actions(file, **options):
    policy = load_policy(file, device="cpu", **options)
    return policy.infer(random_observation(policy.robot))["actions"]


def edited(file, change):
    stored = torch.load(file, weights_only=True)
    change(stored)
    copy = file.with_name("edited.ckpt")
    torch.save(stored, copy)
    return copy


def test_the_seed_decides_the_noise(file):
    np.testing.assert_array_equal(actions(file, seed=3), actions(file, seed=3))
    assert not np.allclose(actions(file, seed=3), actions(file, seed=4))


def test_ema_chooses_the_weights(file):
    only_average = edited(file, lambda stored: stored.update(state_dict=stored["ema"], ema={}))
    np.testing.assert_array_equal(actions(file), actions(only_average))
    only_last = edited(file, lambda stored: stored.update(ema={}))
    np.testing.assert_array_equal(actions(file, ema=False), actions(only_last))
    assert not np.allclose(actions(file), actions(file, ema=False))


@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_a_cotrained_model_acts_as_the_named_dataset(name, tmp_path):
    hands = {"horizon": 6, "convention": "egocentric"}
    human = make_robot("human", hands, state_dim=21, cameras={"ego": (36, 64)})
    file = write_model(tmp_path / "model.ckpt", [make_robot(), human], name=name)
    poses = actions(file, dataset="human").reshape(30, 2, 7)  # an action for each of the window's frames
    np.testing.assert_allclose(np.linalg.norm(poses[..., 3:], axis=-1), 1, atol=1e-5)
    assert load_policy(file, dataset="arm").cameras == tuple(make_robot().cameras)
    with pytest.raises(InputError, match="several datasets: arm, human"):
        load_policy(file)
    with pytest.raises(InputError, match="Did you mean 'human'"):
        load_policy(file, dataset="humans")


def test_a_model_that_reads_no_prompt_and_no_state_needs_neither(tmp_path):
    robot = make_robot(actions={"horizon": 4}, state_dim=0, action_dim=2, tasks=["push", "pull"])
    policy = load_policy(write_model(tmp_path / "model.ckpt", [robot], name="hpt"))
    assert policy.infer({"images": random_observation(robot)["images"]})["actions"].shape == (4, 2)


def flip_a_weight(file):
    with zipfile.ZipFile(file) as archive:
        largest = max(archive.infolist(), key=lambda entry: entry.file_size)
    flip_a_bit(file, at=largest.header_offset + largest.file_size // 2)


def foreign_zip(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (os.remove, "No such file"),
        (lambda file: os.truncate(file, 0), "cut short"),
        (lambda file: os.truncate(file, file.stat().st_size // 2), "cut short"),
        (flip_a_weight, "fails its checksum"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1"), "not a model file"),
        (lambda file: save_file({"weight": torch.ones(2)}, file), "not a model file"),
        (foreign_zip, "not a model file"),
        (lambda file: torch.save({"state_dict": {}, "epoch": 3}, file), "egopipe did not write it"),
        (lambda file: torch.save(torch.ones(2), file), "egopipe did not write it"),
        (lambda file: torch.save(torch.nn.Linear(1, 1), file), "holds Python objects"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(file, damage, message):
    damage(file)
    with pytest.raises(InputError, match=message) as caught:
        load_policy(file)
    assert file.name in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(format_version=99), "Upgrade egopipe"),
        (lambda stored: stored.pop("robots"), "not a whole egopipe model"),
        (lambda stored: stored["state_dict"].pop("prefix.table"), "do not fit.*prefix.table"),
        (lambda stored: stored["state_dict"].update(extra=torch.ones(1)), "do not fit.*extra"),
        (lambda stored: stored["settings"]["model"].update(size="small"), "do not fit"),
        (lambda stored: stored["settings"]["model"].update(tokenizer="x"), "do not fit.*tokenizer"),
    ],
)
def test_an_inconsistent_checkpoint_is_refused(file, change, message):
    with pytest.raises(InputError, match=message):
        load_policy(edited(file, change), ema=False)


def test_the_state_that_training_resumes_from_is_told_apart(tmp_path):
    folder = tmp_path / "checkpoints/step-000000003"
    folder.mkdir(parents=True)
    save_file({"weight@0": torch.ones(2)}, folder / "rank0-0.safetensors")
    for path in (folder.parent, folder, folder / "rank0-0.safetensors"):
        with pytest.raises(InputError, match="an unfinished training resumes from"):
            load_policy(path)

    foreign = tmp_path / "outputs/checkpoints/last/pretrained_model"
    foreign.mkdir(parents=True)
    with pytest.raises(InputError, match="Is a directory"):
        load_policy(foreign)


def test_a_model_that_was_trained_past_todays_limits_opens(file):
    def as_released(stored):
        stored["settings"]["train"] |= {"timeout_minutes": 1e9, "threads": 2000, "eval_samples": 10**9}

    np.testing.assert_array_equal(actions(edited(file, as_released)), actions(file))


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        ("robots.0.cameras", {"front": (20_000, 20_000)}, "20,000 for a side"),
        ("robots.0.cameras", {"front": (0, 8)}, "0 for a side"),
        ("robots.0.cameras", dict.fromkeys("abcde", (8000, 8000)), "320,000,000 for the pixels"),
        ("robots.0.intake", {"crops": {"front": {"edges": [0, 0, 1, 1], "whole": [8, 10**6]}}}, "a side"),
        ("robots.0.intake", {"state_width": 10**10, "state_kept": [0, 1]}, "whole state"),
        ("robots.0.state_dim", 10**9, "state's width"),
        ("robots.0.action_dim", 10**9, "action's width"),
        ("robots.0.actions.horizon", 10**9, "horizon"),
        ("robots.0.history", [-(10**9), 0], "offset"),
        ("robots.0.fps", float("nan"), "frame rate"),
        ("settings.model.sampling_steps", 10**9, "sampling_steps"),
        ("assets.big", torch.zeros(1, dtype=torch.uint8).expand(10**11), "bytes of big"),
    ],
)
def test_a_size_that_no_training_could_have_had_is_refused(tmp_path, place, value, named):
    file = write_toy_model(tmp_path / "model.ckpt")
    holder = stored = torch.load(file, weights_only=True)
    *keys, last = place.split(".")
    for key in keys:
        holder = holder[int(key) if key.isdigit() else key]
    holder[last] = value
    torch.save(stored, file)
    with pytest.raises(InputError, match=f"model.ckpt states .*{named}"):
        load_policy(file)


def test_an_archive_that_unpacks_to_more_than_its_size_is_refused(tmp_path):
    file = write_toy_model(tmp_path / "model.ckpt")
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data/999", bytes(10**7))
    with pytest.raises(InputError, match="unpacks to 10,"):
        load_policy(file)
