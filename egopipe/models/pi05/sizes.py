"""The dimensions of `micro`, `tiny`, `small` and the published `base`."""

from dataclasses import dataclass

PUBLISHED_VOCABULARY = 257_152
PUBLISHED_ACTION_WIDTH = 32


@dataclass(frozen=True)
class VisionSize:
    image: int
    patch: int
    width: int
    mlp: int
    depth: int
    heads: int

    @property
    def tokens(self) -> int:
        return (self.image // self.patch) ** 2


@dataclass(frozen=True)
class StreamSize:
    """The dimensions of the prefix or of the expert. All query heads share one key and value head."""

    width: int
    mlp: int
    depth: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class Pi05Size:
    """One size of pi0.5. The expert attends to the prefix by layer, so their depths and heads match."""

    vision: VisionSize
    prefix: StreamSize
    expert: StreamSize


SIZES = {
    "micro": Pi05Size(
        VisionSize(image=48, patch=16, width=96, mlp=96, depth=1, heads=2),
        prefix=StreamSize(width=64, mlp=64, depth=3, heads=2, head_size=32),
        expert=StreamSize(width=32, mlp=64, depth=3, heads=2, head_size=32),
    ),
    "tiny": Pi05Size(
        VisionSize(image=64, patch=16, width=64, mlp=128, depth=1, heads=2),
        prefix=StreamSize(width=64, mlp=128, depth=2, heads=2, head_size=32),
        expert=StreamSize(width=128, mlp=256, depth=2, heads=4, head_size=32),
    ),
    "small": Pi05Size(
        VisionSize(image=224, patch=28, width=256, mlp=1024, depth=4, heads=4),
        prefix=StreamSize(width=384, mlp=1536, depth=4, heads=6, head_size=64),
        expert=StreamSize(width=256, mlp=1024, depth=4, heads=6, head_size=64),
    ),
    "base": Pi05Size(
        VisionSize(image=224, patch=14, width=1152, mlp=4304, depth=27, heads=16),
        prefix=StreamSize(width=2048, mlp=16384, depth=18, heads=8, head_size=256),
        expert=StreamSize(width=1024, mlp=4096, depth=18, heads=8, head_size=256),
    ),
}
