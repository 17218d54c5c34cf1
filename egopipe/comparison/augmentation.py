"""Whether two augmentations do the same to stored frames, in distribution."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from egopipe.comparison.image_changes import image_changes
from egopipe.images import letterbox, to_unit_float
from egopipe.training.datasets import TrainingSet

ALPHA = 0.01  # the chance of any false alarm, over all tests together
BATCHES = 1000
_BATCH_SIZE = 4
_FRAMES_PER_CAMERA = 64
_PERCENTILES = np.linspace(0, 100, 51)

Augment: TypeAlias = Callable[[Mapping[str, Tensor], Mapping[str, Tensor], int], Mapping[str, Tensor]]
Frames: TypeAlias = Sequence[tuple[str, Tensor]]  # a camera's name, and float32 (N, 3, H, W) frames of it


def stored_frames(sets: Sequence[TrainingSet], size: int | None, device: torch.device) -> Frames:
    """A batch of training frames of each camera, letterboxed to `size` if there is one."""
    frames = []
    for dataset in sets:
        (batch,) = dataset.loader(dataset.training_ids, batch_size=_FRAMES_PER_CAMERA, steps=1, threads=1)
        for camera, stored in batch["images"].items():
            if (present := batch["present"][camera]).any():
                images = to_unit_float(torch.from_numpy(stored[present]).to(device)).permute(0, 3, 1, 2)
                frames.append((camera, (letterbox(images, size) if size else images).contiguous()))
    return frames


def compare_augmentation(
    a: Augment, b: Augment, frames: Frames, batches: int = BATCHES, seed: int = 0, alpha: float = ALPHA
) -> dict[str, Any]:
    """Two-sample Kolmogorov-Smirnov tests, with Bonferroni's correction."""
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
    """One value from each batch: its images share the order of operations, so they are not independent."""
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
