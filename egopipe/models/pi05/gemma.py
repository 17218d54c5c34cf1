"""The Gemma layers that the prefix and the expert share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models.layers import attention_to_shared_keys, flash_attention_to_shared_keys
from egopipe.models.pi05.sizes import StreamSize

NORM_EPSILON = 1e-6
ROTARY_BASE = 10_000.0


class Placement(NamedTuple):
    """The positions and the attention mask of a stream's tokens, which all layers share."""

    cos: Tensor  # float32 (B or 1, tokens, 1, head_size / 2)
    sin: Tensor
    key_bias: Tensor  # (B, 1, 1, keys): minus infinity for padding, otherwise 0
    bounds: Tensor | None = None  # the same mask for FlashAttention, if that is to run


class KeysValues(NamedTuple):
    keys: Tensor  # (B, tokens, head_size), rotated
    values: Tensor


def place(positions: Tensor, key_is_pad: Tensor, head_size: int, dtype: torch.dtype) -> Placement:
    """Compute the rotary angles for `positions`, and the attention bias that masks padded keys."""
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32, device=positions.device) / head_size
    angles = positions[:, :, None, None] * (1 / ROTARY_BASE**exponents)
    key_bias = torch.zeros_like(key_is_pad, dtype=dtype).masked_fill(key_is_pad, -torch.inf)
    return Placement(angles.cos(), angles.sin(), key_bias[:, None, None, :])


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary position embeddings to (..., head_size), pairing a head's first half with its second."""
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def unit_rms(tokens: Tensor) -> Tensor:
    """Scale each token to a root mean square of 1, in float32."""
    return functional.rms_norm(tokens.float(), tokens.shape[-1:], eps=NORM_EPSILON)


class KeyValueProjection(nn.Module):
    def __init__(self, size: StreamSize) -> None:
        super().__init__()
        self.key = nn.Linear(size.width, size.head_size, bias=False)
        self.value = nn.Linear(size.width, size.head_size, bias=False)

    def forward(self, tokens: Tensor, placement: Placement) -> KeysValues:
        keys = rotate(self.key(tokens), placement.cos.squeeze(2), placement.sin.squeeze(2))
        return KeysValues(keys, self.value(tokens))


class Attention(nn.Module):
    def __init__(self, size: StreamSize) -> None:
        super().__init__()
        self.heads = size.heads
        self.query = nn.Linear(size.width, size.heads * size.head_size, bias=False)
        self.output = nn.Linear(size.heads * size.head_size, size.width, bias=False)

    def forward(self, tokens: Tensor, seen: KeysValues, placement: Placement) -> Tensor:
        queries = rotate(self.query(tokens).unflatten(2, (self.heads, -1)), placement.cos, placement.sin)
        if placement.bounds is not None:
            return self.output(flash_attention_to_shared_keys(queries, *seen, placement.bounds).flatten(2))
        return self.output(attention_to_shared_keys(queries, *seen, placement.key_bias).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, size: StreamSize) -> None:
        super().__init__()
        self.gate = nn.Linear(size.width, size.mlp, bias=False)
        self.up = nn.Linear(size.width, size.mlp, bias=False)
        self.down = nn.Linear(size.mlp, size.width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.down(functional.gelu(self.gate(tokens), approximate="tanh") * self.up(tokens))
