"""The language model, which turns images and text into the keys and values that the expert reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from egopipe.models.layers import padding_bounds
from egopipe.models.pi05.execution import run_block, to_stream_dtype
from egopipe.models.pi05.gemma import (
    Attention,
    GatedMlp,
    KeysValues,
    KeyValueProjection,
    Placement,
    place,
    unit_rms,
)
from egopipe.models.pi05.sizes import StreamSize
from egopipe.models.token_rows import TokenRows


@dataclass(frozen=True)
class EncodedPrefix:
    """The keys and values of each layer of the prefix: its KV cache."""

    layers: list[KeysValues]
    lengths: Tensor  # (B,): each sample's tokens before the padding
    is_pad: Tensor  # bool (B, tokens)

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "EncodedPrefix":
        """Return a copy with `change` applied to every tensor."""
        layers = [KeysValues(*map(change, layer)) for layer in self.layers]
        return EncodedPrefix(layers, change(self.lengths), change(self.is_pad))


class RmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return (unit_rms(tokens) * (1 + self.weight.float())).to(tokens.dtype)


class PrefixBlock(nn.Module):
    def __init__(self, size: StreamSize) -> None:
        super().__init__()
        self.attention_norm = RmsNorm(size.width)
        self.keys_values = KeyValueProjection(size)
        self.attention = Attention(size)
        self.mlp_norm = RmsNorm(size.width)
        self.mlp = GatedMlp(size)

    def forward(self, tokens: Tensor, placement: Placement) -> tuple[Tensor, KeysValues]:
        normed = self.attention_norm(tokens)
        seen = self.keys_values(normed, placement)
        tokens = tokens + self.attention(normed, seen, placement)
        return tokens + self.mlp(self.mlp_norm(tokens)), seen


class LastPrefixBlock(nn.Module):
    """The last layer, which computes only keys and values, since nothing reads its output."""

    def __init__(self, size: StreamSize) -> None:
        super().__init__()
        self.attention_norm = RmsNorm(size.width)
        self.keys_values = KeyValueProjection(size)

    def forward(self, tokens: Tensor, placement: Placement) -> KeysValues:
        return self.keys_values(self.attention_norm(tokens), placement)


class Prefix(nn.Module):
    def __init__(self, size: StreamSize, vocabulary: int, recompute: bool) -> None:
        super().__init__()
        self.size, self.recompute = size, recompute
        self.table = nn.Parameter(torch.empty(vocabulary, size.width))
        self.rows: TokenRows | None = None
        self.blocks = nn.ModuleList(PrefixBlock(size) for _ in range(size.depth - 1))
        self.last_block = LastPrefixBlock(size)
        nn.init.normal_(self.table, std=size.width**-0.5)

    def forward(
        self, ids: Tensor, lengths: Tensor, image_tokens: Tensor, image_places: Tensor, flash: bool = False
    ) -> EncodedPrefix:
        """Encode right-padded `ids`, with `image_tokens` inserted at the flat indices `image_places`."""
        if self.rows and self.training:
            embedded = self.rows.embed(ids.flatten())
        else:
            embedded = nn.functional.embedding(ids.flatten(), self.table)
        text = to_stream_dtype(embedded * math.sqrt(self.size.width))
        tokens = text.index_copy(0, image_places, image_tokens.flatten(0, 1)).unflatten(0, ids.shape)
        positions = torch.arange(ids.shape[1], device=ids.device)[None]
        is_pad = positions >= lengths[:, None]
        placement = place(positions, is_pad, self.size.head_size, tokens.dtype)
        if flash:
            placement = placement._replace(bounds=padding_bounds(lengths, ids.shape[1]))
        layers = []
        for block in self.blocks:
            tokens, seen = run_block(block, tokens, placement, recompute=self.recompute)
            layers.append(seen)
        return EncodedPrefix([*layers, self.last_block(tokens, placement)], lengths, is_pad)
