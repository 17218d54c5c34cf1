"""`compact` with a text encoder takes a new prompt for the nearest of its tasks."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.models import prompts
from egopipe.models.compact.settings import CompactSettings
from tests.support.models import make_robot, random_noise, random_observation, write_model

MEANINGS = {"lift": 0, "raise": 0, "drop": 1, "pen": 2, "pencil": 2, "cup": 3, "sing": 4}


def write(folder, tasks, encoder):
    robot = make_robot(tasks=sorted(tasks), cameras={"top": (16, 16)})
    assets = CompactSettings(text_encoder=encoder).pretrained_parts().fetch_assets(robot.tasks)
    return write_model(folder / "model.ckpt", [robot], name="compact", assets=assets, text_encoder=encoder)


def act(policy, prompt):
    observation = random_observation(policy.robot) | {"prompt": prompt}
    return policy.infer(observation, random_noise(policy.noise_shape))["actions"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    """A model whose encoder gives words of one meaning the same vector. HPT's tests cover real encoders."""

    def encode(prompt):
        return torch.eye(5)[[MEANINGS[word] for word in prompt.split()]]

    real = prompts._TextEncoder
    monkeypatch.setattr(prompts, "_TextEncoder", lambda source: encode)
    path = write(tmp_path, ["lift pen", "drop pen", "lift cup"], "owner/encoder")
    return SimpleNamespace(path=path, real_encoder=real)


@pytest.mark.setting("runs.*.model.text_encoder")
def test_a_rewording_acts_as_its_task_and_says_so(file, capsys):
    policy = load_policy(file.path)
    np.testing.assert_array_equal(act(policy, "raise pencil"), act(policy, "lift pen"))
    assert not np.allclose(act(policy, "drop pencil"), act(policy, "lift pen"))
    assert "'drop pen'" in capsys.readouterr().err


def test_a_prompt_that_resembles_no_task_is_refused(file):
    with pytest.raises(InputError, match="'sing' resembles none"):
        act(load_policy(file.path), "sing")


def test_without_the_extra_only_a_new_prompt_is_refused(file, monkeypatch):
    expected = act(load_policy(file.path), "lift cup")
    monkeypatch.setattr(prompts, "_TextEncoder", file.real_encoder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    policy = load_policy(file.path)
    np.testing.assert_array_equal(act(policy, "lift cup"), expected)
    with pytest.raises(InputError, match=r"egopipe\[text\]"):
        act(policy, "raise cup")
