"""Test whether two augmentations change stored frames in the same way, in distribution.

The tests compare how image statistics change, such as brightness, hue, edges and centre of mass. Each is
tested twice: on single images, and as its spread within a batch, which exposes a random parameter that a
whole batch shares. Each test also gives an upper confidence bound on the distance between the distributions,
which says how large a difference could have gone unseen.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from egopipe.images import letterbox, to_unit_float
from egopipe.training.datasets import TrainingSet

ALPHA = 0.01  # the chance of any false alarm, over all tests together
BATCHES = 1000
_BATCH_SIZE = 4
_FRAMES_PER_CAMERA = 64
_PERCENTILES = np.linspace(0, 100, 51)

Augment: TypeAlias = Callable[[Mapping[str, Tensor], Mapping[str, Tensor], int], Mapping[str, Tensor]]
# A camera's name, and float32 (N, 3, H, W) frames of it.
Frames: TypeAlias = Sequence[tuple[str, Tensor]]


def stored_frames(sets: Sequence[TrainingSet], size: int | None, device: torch.device) -> Frames:
    """Load a batch of training frames of each camera, letterboxed to `size` if there is one."""
    frames = []
    for dataset in sets:
        (batch,) = dataset.loader(dataset.training_ids, batch_size=_FRAMES_PER_CAMERA, steps=1, threads=1)
        for camera, stored in batch["images"].items():
            if (present := batch["present"][camera]).any():
                latest = stored[present] if stored.ndim == 4 else stored[present, -1]
                images = to_unit_float(torch.from_numpy(latest).to(device)).permute(0, 3, 1, 2)
                frames.append((camera, (letterbox(images, size) if size else images).contiguous()))
    return frames


def compare_augmentation(
    a: Augment, b: Augment, frames: Frames, batches: int = BATCHES, seed: int = 0, alpha: float = ALPHA
) -> dict[str, Any]:
    """Compare by two-sample Kolmogorov-Smirnov tests, with Bonferroni's correction."""
    of_a, of_b = (_samples(arm, frames, batches, [seed, number]) for number, arm in enumerate((a, b)))
    level = alpha / len(of_a)
    # Each arm's distribution function is this near the true one (Dvoretzky, Kiefer and Wolfowitz).
    uncertainty = math.sqrt(math.log(4 / level) / (2 * batches))
    tests = []
    for (statistic, kind), sample in of_a.items():
        other = of_b[statistic, kind]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ks_2samp: Exact calculation unsuccessful")
            distance, p_value = map(float, stats.ks_2samp(sample, other))
        tests.append(
            {
                "statistic": statistic,
                "kind": kind,
                "distance": distance,
                "distance_bound": min(1.0, distance + 2 * uncertainty),
                "p_value": p_value,
                "corrected_p_value": min(1.0, p_value * len(of_a)),
                "differs": p_value < level,
                "percentiles": np.percentile([sample, other], _PERCENTILES, axis=1).T.tolist(),
            }
        )
    return {
        "differs": any(test["differs"] for test in tests),
        "alpha": alpha,
        "samples": batches,
        "critical_distance": math.sqrt(math.log(2 / level) / batches),
        "tests": tests,
    }


def _samples(
    augment: Augment, frames: Frames, batches: int, seed: Sequence[int]
) -> dict[tuple[str, str], np.ndarray]:
    """Take one value from each batch, whose images share an order of operations and are not independent."""
    rng, changes = np.random.default_rng(seed), []
    for _ in range(batches):
        camera, pool = frames[int(rng.integers(len(frames)))]
        batch = pool[rng.integers(len(pool), size=_BATCH_SIZE).tolist()]
        present = torch.ones(_BATCH_SIZE, dtype=torch.bool, device=batch.device)
        augmented = augment({camera: batch}, {camera: present}, int(rng.integers(2**32)))[camera]
        changes.append(image_changes(batch, augmented))
    samples = {}
    for statistic in changes[0]:
        values = torch.stack([each[statistic] for each in changes]).double().cpu().numpy()
        samples[statistic, "image"] = values[:, 0]
        # One draw for a whole batch leaves each image's distribution as it is, but not the batch's spread.
        samples[statistic, "spread"] = np.ptp(values, axis=1).round(6)
    return samples


_FLOOR = 0.01  # keeps the ratio of two nearly black images from being noise
# Two implementations round differently, and a rank test would take that for a difference.
_DECIMALS = 4


def image_changes(original: Tensor, augmented: Tensor) -> dict[str, Tensor]:
    """Measure how each statistic of each (B, 3, H, W) image changed, with 0 for no change.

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
    """Estimate the angle by which the pixels' colours turned, weighted by how colourful each is."""
    (x, y), (new_x, new_y) = _colour_plane(original), _colour_plane(augmented)
    return _mean(x * new_y - y * new_x) / (_mean(x * x + y * y) + _FLOOR**2)


def _colour_plane(images: Tensor) -> tuple[Tensor, Tensor]:
    red, green, blue = images.unbind(1)
    return red - (green + blue) / 2, 3**0.5 / 2 * (green - blue)


def _mean(planes: Tensor) -> Tensor:
    return planes.mean(dim=(1, 2))
