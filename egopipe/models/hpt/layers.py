"""Initialization, position embeddings and attention, shared by HPT's stems, trunk and heads."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from egopipe.models.layers import attention

_FUSED_HEAD_MULTIPLE = 8


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    """Make a linear layer with Xavier-uniform weights and a zero bias."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def learned_tokens(count: int, width: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(1, count, width), std=std))


@cache  # never dropped, since a CUDA graph may read it
def positions(length: int, width: int, device: torch.device) -> Tensor:
    """Return float32 sinusoidal embeddings (length, width): sines in even channels, cosines in odd ones."""
    channel = torch.arange(width, device=device)
    angles = torch.arange(length, device=device)[:, None] / 10000 ** (channel // 2 * 2 / width)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos())


def attend(
    queries: Tensor,
    keys_values: Tensor,
    heads: int,
    visible: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from queries (B, Q, width) to keys and values (B, K, 2 * width). `visible` (B, K) masks keys."""
    head_size = queries.shape[-1] // heads
    queries = queries.unflatten(-1, (heads, head_size))
    keys_values = keys_values.unflatten(-1, (2, heads, head_size))
    # Fused kernels refuse head sizes such as 84. Zeros add nothing to any score, and come out as zeros.
    if padding := -head_size % _FUSED_HEAD_MULTIPLE:
        queries, keys_values = pad(queries, (0, padding)), pad(keys_values, (0, padding))
    keys, values = keys_values.unbind(2)
    mixed = attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        mask=None if visible is None else visible[:, None, None, :],
        dropout=dropout,
        scale=head_size**-0.5,
    ).transpose(1, 2)
    return (mixed[..., :head_size] if padding else mixed).flatten(2)
