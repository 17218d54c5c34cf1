"""Prints the actions of a model file of each of LeRobot's policies. `write` first writes the files."""

import json
import sys
from pathlib import Path

import lerobot
import numpy as np
import torch

from egopipe import load_policy
from egopipe.config.runs import RunConfig
from egopipe.models.lerobot.weights import fetch_assets
from egopipe.policy.model_file import ModelFile, write_model_file
from tests.support.lerobot_policies import SMALL, model_section, moment, write_vlm
from tests.support.models import make_robot


def write(policy, file):
    vlm = write_vlm(Path("vlm")) if policy == "smolvla" else None
    settings = RunConfig(datasets="arm", model=model_section(policy, vlm))
    robot = make_robot(
        name="arm",
        state_dim=6,
        action_dim=6,
        cameras={"top": (48, 64), "wrist": (48, 64)},
        actions={"horizon": 7},
        **({"history": (-1, 0)} if policy == "diffusion" else {}),
    )
    torch.manual_seed(0)
    model = settings.model.build([robot.embodiment], fetch_assets(settings.model, []))
    weights = {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}
    content = ModelFile(settings, [robot], weights, {}, model.assets(), {"precision": "float32"})
    write_model_file(file, content)


def actions(name, file):
    policy = load_policy(file, device="cpu")
    moments = [moment(1, frame) for frame in range(len(policy.history))]
    past = [{"state": state, "images": images, "prompt": "lift the cube"} for state, images in moments]
    noise = None if name == "act" else np.random.default_rng(0).normal(size=policy.noise_shape).astype("f4")
    return policy.infer(policy.with_past(past), noise)["actions"].tolist()


found = {}
for name in SMALL:
    if sys.argv[1:] == ["write"]:
        write(name, Path(f"{name}.ckpt"))
    found[name] = actions(name, Path(f"{name}.ckpt"))
print(json.dumps({"lerobot": lerobot.__version__, "actions": found}))
