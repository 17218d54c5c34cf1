"""Small HPT models and batches for them."""

import numpy as np
import torch

from egopipe.models.hpt.settings import HptSettings
from egopipe.models.interface import Embodiment, Example, Observation
from egopipe.models.prompts import pack_prompts

ROBOT = Embodiment("robot.v2", ("left.wrist", "front"), state_dim=5, action_dim=4, horizon=6)
HUMAN = Embodiment("human", ("ego",), state_dim=3, action_dim=3, horizon=5)
PROMPTS = ("lift the pen", "__metadata__", "")


def text_assets(width):
    generator = torch.Generator().manual_seed(0)
    return pack_prompts(
        {text: torch.randn(4 - i, width, generator=generator) for i, text in enumerate(PROMPTS)}
    )


NARROW_TEXT, QWEN_TEXT = text_assets(12), text_assets(1024)


def make_model(embodiments=(ROBOT,), assets=NARROW_TEXT, **settings):
    torch.manual_seed(0)
    settings = HptSettings(**{"size": "tiny", **settings})
    return settings.build(embodiments, assets)


def make_example(model, embodiment=ROBOT, batch=3, present=None, prompts=PROMPTS, side=32, device="cpu"):
    """Return a random batch. `present` maps each camera to the samples that have it, by default all."""
    generator = torch.Generator().manual_seed(1)
    if present is None:
        present = {camera: [True] * batch for camera in embodiment.cameras}
    present = {camera: np.array(flags) for camera, flags in present.items()}
    state = torch.randn(batch, embodiment.state_dim, generator=generator)
    context = model.host_context(embodiment.name, (prompts * batch)[:batch], state.numpy(), present)
    observation = Observation(
        embodiment.name,
        {camera: torch.rand(batch, 3, side, side, generator=generator).to(device) for camera in present},
        state.to(device),
        {name: tensor.to(device) for name, tensor in context.items()},
    )
    return Example(
        observation,
        actions=torch.randn(batch, embodiment.horizon, embodiment.action_dim, generator=generator).to(device),
        action_is_pad=(torch.arange(embodiment.horizon) >= 4).expand(batch, -1).to(device),
        draws={
            "noise": torch.randn(batch, *model.noise_shape(embodiment.name), generator=generator).to(device),
            "time": torch.rand(batch, generator=generator).to(device),
        },
    )
