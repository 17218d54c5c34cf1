"""The SigLIP vision tower, with its projection into the prefix."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models.pi05.execution import run_block, to_stream_dtype, without_autocast
from egopipe.models.pi05.sizes import VisionSize

NORM_EPSILON = 1e-6


class VisionBlock(nn.Module):
    def __init__(self, size: VisionSize) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width, eps=NORM_EPSILON)
        self.query = nn.Linear(size.width, size.width)
        self.key = nn.Linear(size.width, size.width)
        self.value = nn.Linear(size.width, size.width)
        self.output = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width, eps=NORM_EPSILON)
        self.up = nn.Linear(size.width, size.mlp)
        self.down = nn.Linear(size.mlp, size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.attention_norm(tokens).to(tokens.dtype)
        query, key, value = (
            projection(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.output(attended.transpose(1, 2).flatten(2))
        return tokens + self.down(functional.gelu(self.up(self.mlp_norm(tokens)), approximate="tanh"))


class VisionTower(nn.Module):
    def __init__(self, size: VisionSize, prefix_width: int, recompute: bool) -> None:
        super().__init__()
        self.recompute = recompute
        self.patches = nn.Conv2d(3, size.width, size.patch, stride=size.patch)
        self.positions = nn.Parameter(torch.empty(size.tokens, size.width))
        self.blocks = nn.ModuleList(VisionBlock(size) for _ in range(size.depth))
        self.norm = nn.LayerNorm(size.width, eps=NORM_EPSILON)
        self.projector = nn.Linear(size.width, prefix_width)
        nn.init.normal_(self.positions, std=0.5)

    def forward(self, images: Tensor) -> Tensor:
        """Map images (N, 3, side, side), scaled around 0, to tokens (N, patches, prefix width)."""
        tokens = to_stream_dtype(self._embed(images))
        for block in self.blocks:
            tokens = run_block(block, tokens, recompute=self.recompute)
        return self.projector(self.norm(tokens))

    def _embed(self, images: Tensor) -> Tensor:
        assert self.patches.bias is not None
        with without_autocast(images.device):
            weight, bias = self.patches.weight.float(), self.patches.bias.float()
            patches = functional.conv2d(images, weight, bias, self.patches.stride)
        # Contiguous, or the first block would be compiled for strides of its own.
        return patches.flatten(2).transpose(1, 2).contiguous() + self.positions
