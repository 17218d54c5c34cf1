"""The dimensions of each size of HPT."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StemSize:
    latents: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class TrunkSize:
    width: int
    depth: int
    heads: int
    action_tokens: int
    aligned_block: int  # the optimal-transport loss reads the output of the block with this index


@dataclass(frozen=True)
class HeadSize:
    width: int
    depth: int
    heads: int
    mlp_layers: int
    mlp_width: int
    starts_with_waves: bool = False  # initialize the steps' position embeddings with cosines, not zeros


@dataclass(frozen=True)
class HptSize:
    stem: StemSize
    trunk: TrunkSize
    head: HeadSize


SIZES = {
    "tiny": HptSize(
        StemSize(latents=4, heads=4, head_size=16),
        TrunkSize(width=64, depth=2, heads=4, action_tokens=8, aligned_block=0),
        HeadSize(width=96, depth=2, heads=4, mlp_layers=2, mlp_width=192, starts_with_waves=True),
    ),
    "default": HptSize(
        StemSize(latents=16, heads=8, head_size=64),
        TrunkSize(width=256, depth=16, heads=8, action_tokens=64, aligned_block=13),
        HeadSize(width=128, depth=6, heads=4, mlp_layers=4, mlp_width=512),
    ),
    "300m": HptSize(
        StemSize(latents=18, heads=10, head_size=140),
        TrunkSize(width=840, depth=23, heads=10, action_tokens=64, aligned_block=13),
        HeadSize(width=320, depth=6, heads=5, mlp_layers=5, mlp_width=1600),
    ),
}
