"""torchvision's colour operations, with a separate factor for each sample.

Frames are float32 (B, T, 3, H, W) in [0, 1] and factors are (B, 1, 1, 1, 1). The operations work in place,
because memory traffic limits their speed. They use no matrix product, which autocast would round.
"""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor


def change_(frames: Tensor, name: str, factors: Tensor, compiled: bool = False) -> None:
    """Apply one operation, with its (B,) factors."""
    (_compiled(name) if compiled else OPERATIONS[name])(frames, factors.view(-1, 1, 1, 1, 1))


def in_fixed_order(factors: Mapping[str, np.ndarray]) -> list[tuple[str, np.ndarray]]:
    """Return operations that do what these do in their order, and whose names do not depend on that order.

    A CUDA graph always runs the same kernels. This sequence contains every order, and the operations that
    are not wanted get a factor of 1, which changes nothing. The costly change of hue occurs only once.
    """
    blends = [name for name in OPERATIONS if name in factors and name != "hue"]
    count = len(blends)
    every_order = (blends * count)[: count * (count - 1) + 1]
    wanted, operations = list(factors), []
    for name in [*every_order, "hue", *every_order] if "hue" in factors else every_order:
        if wanted and wanted[0] == name:
            operations.append((name, factors[wanted.pop(0)]))
        else:
            operations.append((name, np.ones_like(factors[name])))
    return operations


@cache
def _compiled(name: str) -> Callable[[Tensor, Tensor], None]:
    """Compile one operation. They are compiled separately, since their order changes from step to step."""
    return torch.compile(OPERATIONS[name])


def _grey(frames: Tensor) -> Tensor:
    red, green, blue = frames.split(1, dim=-3)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend_(frames: Tensor, pivot: Tensor, factor: Tensor) -> None:
    """Set `frames` to factor * frames + (1 - factor) * pivot."""
    frames.mul_(factor).add_(pivot.mul_(1 - factor)).clamp_(0, 1)


def _brightness_(frames: Tensor, factor: Tensor) -> None:
    frames.mul_(factor).clamp_(0, 1)


def _contrast_(frames: Tensor, factor: Tensor) -> None:
    _blend_(frames, _grey(frames.mean(dim=(-2, -1), keepdim=True)), factor)


def _saturation_(frames: Tensor, factor: Tensor) -> None:
    _blend_(frames, _grey(frames), factor)


def _hue_(frames: Tensor, turn: Tensor) -> None:
    """Rotate the hue without converting to HSV: a pixel's highest and lowest channel values do not change.

    Hue is measured in sixths of the wheel, from -3 to 3, with red at 0, green at 2 and blue at -2.
    """
    red, green, blue = frames.split(1, dim=-3)
    lowest = torch.minimum(red, green).clamp_(max=blue)
    chroma = torch.maximum(red, green).clamp_(min=blue).sub_(lowest)
    # Along either half of the wheel one channel changes at a time, so their changes add up to the distance.
    from_red = (green - red).add_(blue).sub_(lowest).div_(chroma.clamp(min=1e-12)).add_(1)
    hue = from_red.copysign_(green - blue)

    primaries = torch.arange(0, 6, 2, device=frames.device).view(3, 1, 1)
    offset = (6 * turn - primaries + 3).remainder_(6).sub_(3)
    from_opposite = torch.add(hue, offset, out=frames).abs_().sub_(3).abs_()
    # A channel is lowest within one sixth of its opposite colour, and highest from two sixths on.
    from_opposite.sub_(1).clamp_(0, 1).mul_(chroma).add_(lowest)


OPERATIONS: dict[str, Callable[[Tensor, Tensor], None]] = {
    "brightness": _brightness_,
    "contrast": _contrast_,
    "saturation": _saturation_,
    "hue": _hue_,
}
