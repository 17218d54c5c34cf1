"""A small `model.ckpt` with random weights, written without training, and observations for it."""

import numpy as np
import torch

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.config.actions import ActionSettings
from egopipe.config.runs import RunConfig
from egopipe.policy.model_file import ModelFile, write_model_file
from egopipe.policy.robot import Robot
from tests.support.pi05 import random_like

ALOHA_CAMERAS = dict.fromkeys(("cam_high", "cam_left_wrist", "cam_right_wrist"), (48, 64))
ALOHA_ACTIONS = {"horizon": 6, "delta": "0-5,7-12", "convention": "aloha"}


def random_summary(shape, seed):
    """Return statistics that all differ, in every dimension, so that using the wrong one shows."""
    random = np.random.default_rng(seed)
    mean, std = random.uniform(-0.5, 0.5, shape), random.uniform(0.3, 0.6, shape)
    below, above = random.uniform(1.5, 2.5, (2, *shape)) * std
    return Summary(mean, std, mean - below, mean + above, mean - 1.3 * below, mean + 1.2 * above)


def make_robot(name="arm", actions=ALOHA_ACTIONS, state_dim=14, action_dim=14, per_step=False, **fields):
    settings = ActionSettings(**actions)
    space = ActionSpace(settings, state_dim, action_dim)
    steps = (settings.horizon,) if per_step else ()
    stats = NormStats(
        random_summary((space.model_state_dim,), len(name)) if state_dim else None,
        random_summary((*steps, space.model_action_dim), list(name.encode())),
    )
    defaults = {
        "cameras": ALOHA_CAMERAS,
        "sometimes_absent": [],
        "state_names": None,
        "action_names": None,
        "fps": 50.0,
        "tasks": ["uncap the pen"],
        "generated": True,
        "stats": stats,
        "normalization": "quantile",
    }
    return Robot(name=name, state_dim=state_dim, action_dim=action_dim, actions=settings, **defaults | fields)


def write_model(path, robots=None, *, name="pi05", ema=False, assets=None, **model_settings):
    """Write a model file with random weights.

    `model_settings` are keys of the run's `model` section. With `ema`, the average is other weights.
    """
    robots = robots or [make_robot()]
    size = {} if name == "compact" else {"size": "tiny"}
    model_section = {"name": name, **size, "sampling_steps": 3, **model_settings}
    settings = RunConfig(datasets=[robot.name for robot in robots], model=model_section)
    torch.manual_seed(0)
    model = settings.model.build([robot.embodiment for robot in robots], assets or {})
    weights = {key: random_like(key, each) for key, each in model.named_parameters()}
    trained = [key for key, each in model.named_parameters() if each.requires_grad]
    average = {key: random_like(key, weights[key]) for key in trained} if ema else {}
    state_dict = {key: each.detach() for key, each in (model.state_dict() | weights).items()}
    content = ModelFile(settings, robots, state_dict, average, model.assets(), {"precision": "float32"})
    write_model_file(path, content)
    return path


def random_observation(robot, seed=0):
    """Return a random observation, with frames at their stored size."""
    random = np.random.default_rng(seed)
    images = {name: random.integers(0, 256, (*size, 3), np.uint8) for name, size in robot.cameras.items()}
    state = random.uniform(0.1, 0.9, robot.state_dim).astype(np.float32)
    return {"state": state, "images": images, "prompt": robot.tasks[0]}


def random_noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
