"""HPT equals a plain version with no shortcuts: one sample at a time, on PyTorch's own attention module."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchvision.transforms.v2.functional import normalize

from egopipe.models.hpt.sizes import SIZES, HeadSize, HptSize, StemSize, TrunkSize
from tests.support.hpt import PROMPTS, ROBOT, make_example, make_model

# As in the size 300m, the head sizes of the stems and the trunk are not multiples of 8.
AWKWARD = HptSize(StemSize(3, 2, 7), TrunkSize(20, 3, 2, 4, 1), HeadSize(16, 2, 2, 3, 24))
PRESENCE = {
    "all": {"left.wrist": [True] * 3, "front": [True] * 3},
    "some": {"left.wrist": [True, False, False], "front": [True, True, False]},
    "one left out": {"front": [True] * 3},
    "one in no sample": {"left.wrist": [False] * 3, "front": [False, True, True]},
}


def table(length, width):
    def entry(position, channel):
        angle = position / 10000 ** (2 * (channel // 2) / width)
        return math.cos(angle) if channel % 2 else math.sin(angle)

    return torch.tensor(
        [[entry(position, channel) for channel in range(width)] for position in range(length)]
    )


def torch_attention(queries, keys, heads, inputs, output, extra=None):
    parameters = {
        "in_proj_weight": torch.cat([layer.weight for layer in inputs]),
        "in_proj_bias": torch.cat([layer.bias for layer in inputs]),
        "out_proj.weight": output.weight,
        "out_proj.bias": output.bias,
    }
    if extra is not None:
        parameters["bias_k"], parameters["bias_v"] = extra.chunk(2, dim=-1)
    module = nn.MultiheadAttention(queries.shape[-1], heads, add_bias_kv=extra is not None)
    return torch.func.functional_call(module, parameters, (queries, keys, keys))[0]


def plain_stem(stem, inputs):
    embedded = stem.embed[0](inputs + table(*inputs.shape))
    if len(stem.embed) > 1:
        embedded = stem.embed[2](F.silu(embedded))
    keys, values = stem.key_value(embedded).chunk(2, dim=-1)
    per_head = zip(
        *(part.chunk(2, dim=-1) for part in (stem.query(stem.latents[0]), keys, values)), strict=True
    )
    return stem.output(torch.cat([(q @ k.T / 7**0.5).softmax(-1) @ v for q, k, v in per_head], dim=-1))


def plain_camera(model, camera, frame):
    number = model.wirings[ROBOT.name].camera_stems[camera]
    encoder = model.encoders[number]
    features = encoder.backbone(normalize(frame[None], [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return plain_stem(model.camera_stems[number], encoder.projection(features[0]))


def plain_trunk(model, observation, present, row):
    places = table(4 + 4 * 3, 20).split([4, 3, 3, 3, 3])
    parts = {
        0: model.trunk.action_tokens[0],
        1: plain_stem(model.state_stems[0], observation.state[row, None]),
    }
    for place, camera in ((2, "left.wrist"), (3, "front")):
        if camera in present and present[camera][row]:
            parts[place] = plain_camera(model, camera, observation.images[camera][row])
    parts[4] = plain_stem(model.text_stem, model.prompts.stored[PROMPTS[row]].float())
    tokens = torch.cat([part + places[place] for place, part in parts.items()])
    for block in model.trunk.blocks:
        normed = block.attention_norm(tokens)
        inputs = [block.query_key_value]
        tokens = tokens + torch_attention(normed, normed, 2, inputs, block.output, block.extra_key_value)
        tokens = tokens + block.mlp[2](F.gelu(block.mlp[0](block.mlp_norm(tokens))))
    return tokens[:4]


def plain_velocity(head, noisy, time, condition):
    angles = 2 * math.pi * time / torch.tensor([0.004, 0.04, 0.4, 4.0])
    times = torch.cat([angles.sin(), angles.cos()]).repeat(len(noisy), 1)
    steps = torch.cat([head.action_in(noisy) + head.step_table, times], dim=1)
    for block in head.blocks:
        normed = block.self_norm(steps)
        steps = steps + torch_attention(normed, normed, 2, [block.query_key_value], block.self_output)
        narrow, key_value = block.cross_key_value
        inputs = [block.cross_query, key_value]
        steps = steps + torch_attention(
            block.cross_norm(steps), narrow(condition), 2, inputs, block.cross_output
        )
        first, second, third, last = block.mlp[::2]
        steps = steps + last(F.silu(third(F.silu(second(F.gelu(first(block.mlp_norm(steps))))))))
    return head.action_out(steps)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(SIZES, "tiny", AWKWARD)
    model = make_model(text_encoder="cached", sampling_steps=4)
    # Biases and the step table start at zero, and the latents nearly so, which would hide mistakes.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter) * (1 if "latents" in name else 0.05))
    return model


@pytest.mark.parametrize("present", PRESENCE.values(), ids=PRESENCE)
def test_losses_and_gradients_equal_the_plain_ones(model, present):
    example = make_example(model, present=present)
    expected = []
    for row, (actions, noise, time) in enumerate(
        zip(example.actions, example.draws["noise"], example.draws["time"], strict=True)
    ):
        condition = plain_trunk(model, example.observation, present, row)
        velocity = plain_velocity(model.heads[0], time * noise + (1 - time) * actions, time, condition)
        expected.append(F.mse_loss(velocity, noise - actions))
    (losses,), spanning = model([example])
    assert spanning is None
    assert_close(losses, torch.stack(expected), rtol=1e-4, atol=0)

    ours, plain = (
        torch.autograd.grad(sum(each), list(model.parameters()), materialize_grads=True)
        for each in (losses, expected)
    )
    assert_close(ours, plain, rtol=1e-3, atol=2e-3)


@pytest.mark.setting("runs.*.model.sampling_steps")
@torch.no_grad()
def test_sampling_equals_plain_euler_steps(model):
    example = make_example(model, present=PRESENCE["some"])
    sampled = model.sample_actions(example.observation, example.draws["noise"])
    for row, actions in enumerate(example.draws["noise"]):
        for time in (1.0, 0.75, 0.5, 0.25):
            condition = plain_trunk(model, example.observation, PRESENCE["some"], row)
            actions = actions - 0.25 * plain_velocity(model.heads[0], actions, time, condition)
        assert_close(sampled[row], actions, rtol=0, atol=1e-3)
