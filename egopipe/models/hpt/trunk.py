"""The trunk that all embodiments share, and the stems that turn each input into its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from egopipe.models.hpt.layers import attend, learned_tokens, linear, positions
from egopipe.models.hpt.sizes import HptSize
from egopipe.models.regions import fusable


class StemOutput(NamedTuple):
    tokens: Tensor  # (B, latents, width), or no rows if no sample has this input
    present: Tensor | None = None  # bool (B,), unless every sample has this input


class TrunkBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.query_key_value = linear(width, 3 * width)
        self.extra_key_value = learned_tokens(1, 2 * width, std=width**-0.5)
        self.output = linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(linear(width, 4 * width), nn.GELU(), linear(4 * width, width))

    def forward(
        self, tokens: Tensor, visible: Tensor | None, gates: Tensor | None, keep: int | None
    ) -> Tensor:
        """Return the first `keep` tokens, or all. `gates` (2, B, 1, 1) scales each sample's two branches."""
        batch, _, width = tokens.shape
        projected = self.query_key_value(self.attention_norm(tokens))
        queries, keys_values = projected.split([width, 2 * width], dim=-1)
        extra = self.extra_key_value.to(keys_values.dtype).expand(batch, -1, -1)
        if keep is not None:
            tokens, queries = tokens[:, :keep], queries[:, :keep]
        branch = self.output(attend(queries, torch.cat([keys_values, extra], dim=1), self.heads, visible))
        tokens = tokens + branch if gates is None else tokens.addcmul(branch, gates[0])
        branch = self.mlp(self.mlp_norm(tokens))
        return tokens + branch if gates is None else tokens.addcmul(branch, gates[1])


class Trunk(nn.Module):
    def __init__(self, size: HptSize, stochastic_depth: float) -> None:
        super().__init__()
        self.size, self.latents, self.stochastic_depth = size.trunk, size.stem.latents, stochastic_depth
        self.action_tokens = learned_tokens(self.size.action_tokens, self.size.width)
        self.blocks = nn.ModuleList(
            TrunkBlock(self.size.width, self.size.heads) for _ in range(self.size.depth)
        )

    def forward(self, stems: Sequence[StemOutput], batch: int) -> tuple[Tensor, Tensor]:
        """Return the action tokens after the last block, and after the block that optimal transport
        aligns."""
        tokens, visible = self._sequence(stems, batch), self._visible(stems, batch)
        count = self.size.action_tokens
        for index, (block, gates) in enumerate(zip(self.blocks, self._gates(batch), strict=True)):
            # Nothing reads the last block's other tokens.
            tokens = fusable(block, tokens, visible, gates, count if index == self.size.depth - 1 else None)
            if index == self.size.aligned_block:
                aligned = tokens[:, :count]
        return tokens, aligned

    def _sequence(self, stems: Sequence[StemOutput], batch: int) -> Tensor:
        """Concatenate the action tokens and each stem's tokens, with position embeddings added."""
        # An input keeps its positions when an earlier one is absent, so that no sample depends on its batch.
        lengths = [self.size.action_tokens] + [self.latents] * len(stems)
        first, *tables = positions(sum(lengths), self.size.width, self.action_tokens.device).split(lengths)
        parts = []
        for (tokens, _), table in zip(stems, tables, strict=True):
            if tokens.shape[0] > 0:
                parts.append(tokens + table)
            else:
                first = (
                    first + tokens.sum()
                )  # adds zero, so that every rank has gradients for the same weights
        return torch.cat([(self.action_tokens + first).expand(batch, -1, -1), *parts], dim=1)

    def _visible(self, stems: Sequence[StemOutput], batch: int) -> Tensor | None:
        """Return the attention mask, or None if no sample lacks an input, which allows the fastest
        kernels."""
        presence = [stem.present for stem in stems if stem.tokens.shape[0] > 0]
        if all(present is None for present in presence):
            return None
        everyone = self.action_tokens.new_ones(batch, dtype=torch.bool)
        per_stem = torch.stack([everyone if present is None else present for present in presence], dim=1)
        per_token = per_stem[:, :, None].expand(-1, -1, self.latents).flatten(1)
        return pad(per_token, (self.size.action_tokens, 1), value=True)

    def _gates(self, batch: int) -> Sequence[Tensor | None]:
        """Draw each block's stochastic-depth factors.

        They are drawn outside the blocks, so that blocks with different rates share one compiled graph.
        """
        depth, device = self.size.depth, self.action_tokens.device
        if not (self.training and self.stochastic_depth):
            return [None] * depth
        survival = torch.linspace(1, 1 - self.stochastic_depth, depth, device=device).view(-1, 1, 1, 1, 1)
        return ((torch.rand(depth, 2, batch, 1, 1, device=device) < survival) / survival).unbind()


class Stem(nn.Module):
    """Pools an input into a fixed number of tokens, by one cross-attention from learned latents.

    It has no residual, norm or feed-forward layer.
    """

    def __init__(self, input_width: int, size: HptSize, dropout: float, mlp: bool = True) -> None:
        super().__init__()
        width, inner = size.trunk.width, size.stem.heads * size.stem.head_size
        self.heads, self.dropout = size.stem.heads, dropout
        self.embed = nn.Sequential(linear(input_width, width))
        if mlp:
            self.embed.extend([nn.SiLU(), linear(width, width)])
        self.latents = learned_tokens(size.stem.latents, width)
        self.query = linear(width, inner, bias=False)
        self.key_value = linear(width, 2 * inner, bias=False)
        self.output = linear(inner, width)

    def forward(self, inputs: Tensor, visible: Tensor | None = None) -> Tensor:
        batch, length, width = inputs.shape
        keys_values = self.key_value(self.embed(inputs + positions(length, width, inputs.device)))
        queries = self.query(self.latents).expand(batch, -1, -1)
        if not batch:  # which not every fused kernel accepts
            return self.output(queries + keys_values.sum())
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(queries, keys_values, self.heads, visible, dropout))
