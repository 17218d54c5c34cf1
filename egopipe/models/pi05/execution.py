"""Helpers for mixed precision and activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from egopipe.models.regions import fusable


def _autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def to_stream_dtype(tokens: Tensor) -> Tensor:
    """Cast a residual stream to autocast's dtype, as openpi does, so that no layer casts it again."""
    if _autocasting(tokens.device):
        return tokens.to(torch.get_autocast_dtype(tokens.device.type))
    return tokens


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if _autocasting(device) else nullcontext()


class Float32Linear(nn.Linear):
    """A linear layer that stays in float32, since bfloat16's rounding would show in the robot's motion."""

    def forward(self, inputs: Tensor) -> Tensor:
        with without_autocast(inputs.device):
            return nn.functional.linear(inputs.float(), self.weight.float(), self.bias.float())


def run_block(block: nn.Module, *inputs: Any, recompute: bool) -> Any:
    """Call a block, with activation checkpointing if `recompute` is set and gradients are on."""
    if recompute and torch.is_grad_enabled():
        return checkpoint(block, *inputs, use_reentrant=False, preserve_rng_state=False)
    return fusable(block, *inputs)
