"""A faster sampler for the expert, which launches a third as many kernels.

With 50 tokens, launching a kernel costs more than its arithmetic. The Euler times are known in advance, so
each adaptive norm's scale becomes a norm weight, and its shift becomes the bias of the following matrix
product. The prefix's keys and values are laid out once for all steps.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models.pi05.execution import without_autocast
from egopipe.models.pi05.expert import AdaptiveRmsNorm, Expert, ExpertBlock
from egopipe.models.pi05.gemma import NORM_EPSILON, place
from egopipe.models.pi05.prefix import EncodedPrefix

_KEY_ALIGNMENT = 16


class _Branch(NamedTuple):
    """An adaptive norm fused with the linear layers after it. All but `weight` have a row for each step."""

    scale: Tensor
    weight: Tensor
    bias: Tensor
    gate: Tensor

    def project(self, tokens: Tensor, step: int) -> Tensor:
        normed = functional.rms_norm(tokens, tokens.shape[-1:], self.scale[step], NORM_EPSILON)
        return functional.linear(normed, self.weight, self.bias[step])


def _branch(norm: AdaptiveRmsNorm, layers: Sequence[nn.Linear], times: Tensor) -> _Branch:
    weight = torch.cat([layer.weight for layer in layers])
    for layer, rows in zip(layers, weight.split([layer.out_features for layer in layers]), strict=True):
        layer.weight.data = rows  # a view of the fused weight, so that no memory is doubled
    scale, shift, gate = norm.modulation(times).chunk(3, dim=1)
    return _Branch(1 + scale, weight, functional.linear(shift, weight), gate)


class LeanExpert:
    """Equals `flow.euler_sample` on an `Expert`, in its weights' dtype. The weights must not change
    afterwards."""

    @torch.no_grad()
    def __init__(self, expert: Expert, steps: int) -> None:
        self._expert, self._steps = expert, steps
        self._blocks = [cast(ExpertBlock, block) for block in expert.blocks]
        like = expert.norm.modulation.weight
        times = torch.tensor([1 - step / steps for step in range(steps)], device=like.device)
        times = expert.embed_time(times).to(like.dtype)
        self._branches = [
            (
                _branch(
                    block.attention_norm,
                    [block.attention.query, block.keys_values.key, block.keys_values.value],
                    times,
                ),
                _branch(block.mlp_norm, [block.mlp.gate, block.mlp.up], times),
            )
            for block in self._blocks
        ]
        scale, self._last_shift, _ = expert.norm.modulation(times).float().chunk(3, dim=1)
        self._last_scale = 1 + scale

    def sample(self, prefix: EncodedPrefix, noise: Tensor) -> Tensor:
        expert, actions = self._expert, noise
        with without_autocast(noise.device):
            attention = _Attention(prefix, noise.shape[1], expert.size.heads)
            for step in range(self._steps):
                tokens = expert.action_in(actions).to(attention.dtype)
                for layer, (block, (first, second)) in enumerate(
                    zip(self._blocks, self._branches, strict=True)
                ):
                    attended = attention(layer, first.project(tokens, step))
                    tokens.addcmul_(first.gate[step], block.attention.output(attended))
                    gate, up = second.project(tokens, step).chunk(2, dim=2)
                    hidden = functional.gelu(gate, approximate="tanh").mul_(up)
                    tokens.addcmul_(second.gate[step], block.mlp.down(hidden))
                scale = self._last_scale[step]
                normed = functional.rms_norm(tokens.float(), scale.shape, scale, NORM_EPSILON)
                actions = actions.sub(
                    expert.action_out(normed + self._last_shift[step]), alpha=1 / self._steps
                )
        return actions


class _Attention:
    """Attention from the actions to the prefix and themselves, by plain matrix products.

    Fused kernels would leave most of a GPU idle on so few queries.
    """

    def __init__(self, prefix: EncodedPrefix, horizon: int, heads: int) -> None:
        some_keys = prefix.layers[0].keys
        batch, length, size = some_keys.shape
        self.dtype, self._heads, self._own = some_keys.dtype, heads, slice(length, length + horizon)
        spare = -(length + horizon) % _KEY_ALIGNMENT  # masked keys that round the length up
        seen = torch.stack([each for layer in prefix.layers for each in layer]).unflatten(0, (-1, 2))
        self._seen = functional.pad(seen, (0, 0, 0, horizon + spare))  # (layers, 2, B, keys, head_size)
        self._queries = some_keys.new_empty(batch, horizon, heads, size)

        is_pad = functional.pad(functional.pad(prefix.is_pad, (0, horizon)), (0, spare), value=True)
        positions = prefix.lengths[:, None] + torch.arange(horizon, device=some_keys.device)
        cos, sin, key_bias = place(positions, is_pad, size, torch.float32)
        self._key_bias = key_bias[:, 0]
        # The value is treated as one more head, rotated by an angle of 0, so one kernel handles all.
        cos = functional.pad(cos.expand(-1, -1, heads + 1, -1), (0, 0, 0, 1), value=1.0)
        sin = functional.pad(sin.expand(-1, -1, heads + 1, -1), (0, 0, 0, 1))
        self._of_first, self._of_second = torch.stack([cos, sin], dim=3), torch.stack([-sin, cos], dim=3)

    def __call__(self, layer: int, projected: Tensor) -> Tensor:
        """Attend in one layer. `projected` holds each token's queries, key and value side by side."""
        first, second = projected.unflatten(2, (self._heads + 2, 2, -1)).split(1, dim=3)
        # Apply the rotary embedding, and write the results straight into the query and cache buffers.
        half_turned = first * self._of_first
        own = self._seen[layer, :, :, self._own].permute(1, 2, 0, 3)
        for heads, target in (slice(self._heads), self._queries), (slice(self._heads, None), own):
            torch.addcmul(
                half_turned[:, :, heads],
                second[:, :, heads],
                self._of_second[:, :, heads],
                out=target.unflatten(3, (2, -1)),
            )
        keys, values = self._seen[layer]
        products = _float32_product(self._queries.flatten(1, 2), keys.mT)
        scores = torch.add(self._key_bias, products, alpha=keys.shape[2] ** -0.5)
        return (scores.softmax(dim=2).to(self.dtype) @ values).view(*projected.shape[:2], -1)


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, torch.float32)
    return left.float() @ right.float()
