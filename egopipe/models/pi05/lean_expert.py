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
from egopipe.models.regions import fusable

_KEY_ALIGNMENT = 16


class _Branch(NamedTuple):
    """An adaptive norm fused with the linear layers after it. All but `weight` have a row for each step."""

    scale: Tensor
    weight: Tensor
    bias: Tensor
    gate: Tensor

    def at(self, step: int) -> "_Branch":
        return _Branch(self.scale[step], self.weight, self.bias[step], self.gate[step])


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
            caches, layout = _lay_out(prefix, noise.shape[1], expert.size.heads)
            for step in range(self._steps):
                branches = [(first.at(step), second.at(step)) for first, second in self._branches]
                scales = [first.scale for first, _ in branches]
                tokens = expert.action_in(actions).to(caches.dtype)
                normed = _normed(tokens, scales[0])
                for layer in zip(self._blocks, branches, [*scales[1:], scales[0]], caches, strict=True):
                    tokens, normed = fusable(_run_block, tokens, normed, layout, *layer)
                normed = _normed(tokens.float(), self._last_scale[step]) + self._last_shift[step]
                actions = actions.sub(expert.action_out(normed), alpha=1 / self._steps)
        return actions


class _Layout(NamedTuple):
    """What the attention of all layers and steps shares."""

    own_start: int  # where the actions' keys and values go in a cache
    key_bias: Tensor
    of_first: Tensor  # what the rotary embedding multiplies each half of a head by
    of_second: Tensor


def _lay_out(prefix: EncodedPrefix, horizon: int, heads: int) -> tuple[Tensor, _Layout]:
    """Return the caches (layers, 2, B, keys, head_size), with room for the actions, and their layout."""
    _, length, size = prefix.layers[0].keys.shape
    spare = -(length + horizon) % _KEY_ALIGNMENT  # masked keys that round the length up
    seen = torch.stack([each for layer in prefix.layers for each in layer]).unflatten(0, (-1, 2))
    is_pad = functional.pad(functional.pad(prefix.is_pad, (0, horizon)), (0, spare), value=True)
    positions = prefix.lengths[:, None] + torch.arange(horizon, device=seen.device)
    cos, sin, key_bias, _ = place(positions, is_pad, size, torch.float32)
    # The value is treated as one more head, rotated by an angle of 0, so one kernel handles all.
    cos = functional.pad(cos.expand(-1, -1, heads + 1, -1), (0, 0, 0, 1), value=1.0)
    sin = functional.pad(sin.expand(-1, -1, heads + 1, -1), (0, 0, 0, 1))
    layout = _Layout(length, key_bias[:, 0], torch.stack([cos, sin], dim=3), torch.stack([-sin, cos], dim=3))
    return functional.pad(seen, (0, 0, 0, horizon + spare)), layout


def _run_block(
    tokens: Tensor,
    normed: Tensor,
    layout: _Layout,
    block: ExpertBlock,
    branches: tuple[_Branch, _Branch],
    next_scale: Tensor,
    cache: Tensor,
) -> tuple[Tensor, Tensor]:
    """Run one block at one step. It ends with the next block's norm, which then fuses with its last sum."""
    first, second = branches
    attended = _attend(functional.linear(normed, first.weight, first.bias), cache, layout)
    tokens = torch.addcmul(tokens, first.gate, block.attention.output(attended))
    gate, up = functional.linear(_normed(tokens, second.scale), second.weight, second.bias).chunk(2, dim=2)
    hidden = functional.gelu(gate, approximate="tanh").mul_(up)
    tokens = torch.addcmul(tokens, second.gate, block.mlp.down(hidden))
    return tokens, _normed(tokens, next_scale)


def _normed(tokens: Tensor, scale: Tensor) -> Tensor:
    return functional.rms_norm(tokens, scale.shape, scale, NORM_EPSILON)


def _attend(projected: Tensor, cache: Tensor, layout: _Layout) -> Tensor:
    """Attend from the actions to the prefix and themselves, by plain matrix products.

    Fused kernels would leave most of a GPU idle on so few queries. `projected` holds each token's queries,
    key and value side by side.
    """
    batch, horizon, _ = projected.shape
    size = cache.shape[3]
    first, second = projected.unflatten(2, (-1, 2, size // 2)).split(1, dim=3)
    heads = first.shape[2] - 2
    queries = projected.new_empty(batch, horizon, heads, size)
    own = cache.narrow(2, layout.own_start, horizon).permute(1, 2, 0, 3)
    # Apply the rotary embedding, and write the results straight into the queries and the cache.
    half_turned = first * layout.of_first
    for part, target in (slice(heads), queries), (slice(heads, None), own):
        terms = half_turned[:, :, part], second[:, :, part], layout.of_second[:, :, part]
        if torch.compiler.is_compiling():  # which takes no strided `out`, and fuses the copy
            target.copy_(torch.addcmul(*terms).flatten(3))
        else:
            torch.addcmul(*terms, out=target.unflatten(3, (2, -1)))
    products = _float32_product(queries.flatten(1, 2), cache[0].mT)
    scores = torch.add(layout.key_bias, products, alpha=size**-0.5)
    return (scores.softmax(dim=2).to(cache.dtype) @ cache[1]).view(batch, horizon, -1)


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, torch.float32)
    return left.float() @ right.float()
