"""torchvision's colour operations, with a separate factor for each sample.

Frames are float32 (B, T, 3, H, W) in [0, 1] and factors are (B, 1, 1, 1, 1). The operations work in place,
because memory traffic limits their speed. They use no matrix product, which autocast would round.
"""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np
import torch
from torch import Tensor

from egopipe.training.augment.transfer import send


def jitter_(frames: Tensor, factors: Mapping[str, np.ndarray], compiled: bool = False) -> Tensor:
    """Apply the named operations in the order given, each with its (B,) factors."""
    if factors:
        on_device = send(np.stack(list(factors.values())), frames).view(len(factors), -1, 1, 1, 1, 1)
        for name, factor in zip(factors, on_device.unbind(), strict=True):
            (_compiled(name) if compiled else OPERATIONS[name])(frames, factor)
    return frames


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
