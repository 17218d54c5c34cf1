"""What an augmentation did to each image, as a few numbers."""

import torch
from torch import Tensor

_FLOOR = 0.01  # keeps the ratio of two nearly black images from being noise
# Two implementations round differently, and a rank test would take that for a difference.
_DECIMALS = 4


def image_changes(original: Tensor, augmented: Tensor) -> dict[str, Tensor]:
    """For each statistic, a value per image of (B, 3, H, W) that is 0 if the image did not change.

    The statistics themselves vary far more between frames than between two augmentations.
    """
    before, after = _statistics(original), _statistics(augmented)
    changes = {name: torch.log((after[name] + _FLOOR) / (before[name] + _FLOOR)) for name in before}
    changes["hue"] = _hue_turn(original, augmented)
    changes["pixel distance"] = (augmented - original).abs().mean(dim=(1, 2, 3))
    return {name: values.round(decimals=_DECIMALS) for name, values in changes.items()}


def _statistics(images: Tensor) -> dict[str, Tensor]:
    red, green, blue = images.unbind(1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    brightness = _mean(grey)
    height, width = grey.shape[1:]
    across, down = (torch.linspace(0, 1, size, device=grey.device) for size in (width, height))
    return {
        "brightness": brightness,
        "contrast": grey.std(dim=(1, 2)),
        "saturation": _mean(images.amax(dim=1) - images.amin(dim=1)),
        "red": _mean(red),
        "green": _mean(green),
        "blue": _mean(blue),
        "highlights": _mean(grey.square().square()).sqrt().sqrt(),
        "edges": _mean(grey.diff(dim=1).abs()) + _mean(grey.diff(dim=2).abs()),
        "centre x": _mean(grey * across) / (brightness + _FLOOR),
        "centre y": _mean(grey * down[:, None]) / (brightness + _FLOOR),
    }


def _hue_turn(original: Tensor, augmented: Tensor) -> Tensor:
    """Roughly the angle between each pixel's colour before and after, weighted by how colourful it is."""
    (x, y), (new_x, new_y) = _colour_plane(original), _colour_plane(augmented)
    return _mean(x * new_y - y * new_x) / (_mean(x * x + y * y) + _FLOOR**2)


def _colour_plane(images: Tensor) -> tuple[Tensor, Tensor]:
    red, green, blue = images.unbind(1)
    return red - (green + blue) / 2, 3**0.5 / 2 * (green - blue)


def _mean(planes: Tensor) -> Tensor:
    return planes.mean(dim=(1, 2))
