"""How HPT's parameters start, and its fixed table of positions."""

from functools import lru_cache

import torch
from torch import Tensor, nn


def linear(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def learned_tokens(count: int, width: int, std: float = 0.02) -> nn.Parameter:
    return nn.Parameter(nn.init.normal_(torch.empty(1, count, width), std=std))


@lru_cache(maxsize=256)
def positions(length: int, width: int, device: torch.device) -> Tensor:
    """Float32 (length, width): sines in the even channels and cosines in the odd ones."""
    channel = torch.arange(width, device=device)
    angles = torch.arange(length, device=device)[:, None] / 10000 ** (channel // 2 * 2 / width)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos())
