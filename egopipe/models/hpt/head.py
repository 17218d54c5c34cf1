"""The flow-matching head: a transformer over the steps of a noisy action chunk."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from egopipe.models import flow
from egopipe.models.hpt.layers import attend, linear
from egopipe.models.hpt.sizes import HeadSize, HptSize
from egopipe.models.regions import fusable


class HeadBlock(nn.Module):
    """Self-attention, attention to the trunk's action tokens, and an MLP."""

    def __init__(self, size: HeadSize, trunk_width: int, dropout: float) -> None:
        super().__init__()
        width = size.width
        self.heads, self.dropout = size.heads, dropout
        self.self_norm = nn.LayerNorm(width)
        self.query_key_value = linear(width, 3 * width)
        self.self_output = linear(width, width)
        self.cross_norm = nn.LayerNorm(width)
        self.cross_query = linear(width, width)
        self.cross_key_value = nn.Sequential(linear(trunk_width, width), linear(width, 2 * width))
        self.cross_output = linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(linear(width, size.mlp_width), nn.GELU())
        for _ in range(size.mlp_layers - 1):
            self.mlp.extend([linear(size.mlp_width, size.mlp_width), nn.SiLU()])
        self.mlp.append(linear(size.mlp_width, width))

    def forward(self, steps: Tensor, condition: Tensor) -> Tensor:
        return self.refine(steps, self.cross_key_value(condition))

    def refine(self, steps: Tensor, cross_keys_values: Tensor) -> Tensor:
        """Run the block on a condition that `cross_key_value` has already projected."""
        width, dropout = steps.shape[-1], self.dropout if self.training else 0.0
        queries, keys_values = self.query_key_value(self.self_norm(steps)).split([width, 2 * width], dim=-1)
        steps = steps + self.self_output(attend(queries, keys_values, self.heads, dropout=dropout))
        queries = self.cross_query(self.cross_norm(steps))
        steps = steps + self.cross_output(attend(queries, cross_keys_values, self.heads, dropout=dropout))
        return steps + self.mlp(self.mlp_norm(steps))


class FlowHead(nn.Module):
    def __init__(self, action_dim: int, horizon: int, size: HptSize, dropout: float) -> None:
        super().__init__()
        self.action_dim = action_dim
        half = size.head.width // 2
        self.action_in = linear(action_dim, half)
        start = _slow_waves if size.head.starts_with_waves else torch.zeros
        self.step_table = nn.Parameter(start(horizon, half))
        self.blocks = nn.ModuleList(
            HeadBlock(size.head, size.trunk.width, dropout) for _ in range(size.head.depth)
        )
        self.action_out = linear(size.head.width, action_dim)

    def forward(
        self, noisy_actions: Tensor, time: Tensor, condition: Tensor, held: Tensor | None = None
    ) -> Tensor:
        """Predict the velocity at `noisy_actions`, conditioned on the trunk's action tokens."""
        steps = self._embed(noisy_actions, time, held, self._frequencies())
        for block in self.blocks:
            steps = block(steps, condition)
        return self.action_out(steps)

    def conditioned_on(self, condition: Tensor) -> flow.Velocity:
        """Return the velocity function for sampling. It projects `condition` once for all Euler steps."""
        keys_values = [cast(HeadBlock, block).cross_key_value(condition) for block in self.blocks]
        frequencies = self._frequencies()

        def velocity_at(noisy_actions: Tensor, time: Tensor, held: Tensor | None = None) -> Tensor:
            return fusable(FlowHead._velocity, self, noisy_actions, time, held, frequencies, keys_values)

        return velocity_at

    def _velocity(
        self, noisy: Tensor, time: Tensor, held: Tensor | None, frequencies: Tensor, keys_values: list[Tensor]
    ) -> Tensor:
        steps = self._embed(noisy, time, held, frequencies)
        for block, projected in zip(self.blocks, keys_values, strict=True):
            steps = cast(HeadBlock, block).refine(steps, projected)
        return self.action_out(steps)

    def _frequencies(self) -> Tensor:
        return flow.time_frequencies(self.step_table.shape[1], self.step_table.device)

    def _embed(self, noisy_actions: Tensor, time: Tensor, held: Tensor | None, frequencies: Tensor) -> Tensor:
        actions = self.action_in(noisy_actions) + self.step_table[: noisy_actions.shape[1]]
        times = flow.waves_at(time, frequencies)[:, None].expand_as(actions)
        if held is not None:  # a given action is at time 0
            times = torch.where(held[:, :, None], flow.waves_at(time.new_zeros(1), frequencies), times)
        return torch.cat([actions, times], dim=-1)


def _slow_waves(steps: int, width: int) -> Tensor:
    """Return random low-frequency cosines (steps, width), as initial position embeddings.

    From zeros, a short run would not learn to tell a chunk's steps apart.
    """
    # Not linspace, which can ignore the default device once transformers has loaded a model.
    angles = torch.arange(steps)[:, None] * (1.5 * math.pi / steps) * torch.randn(width)
    return torch.cos(angles + 2 * math.pi * torch.rand(width))
