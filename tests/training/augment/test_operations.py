"""With fixed factors, each batched operation equals torchvision's."""

import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as reference

from egopipe.models.hpt.encoders import normalize
from egopipe.training.augment import colour, geometry
from egopipe.training.augment.transfer import send

FACTORS = {
    "brightness": np.float32([0.0, 0.7, 1.0, 1.3, 2.5]),
    "contrast": np.float32([1.4, 0.0, 0.6, 2.5, 1.0]),
    "saturation": np.float32([1.5, 2.5, 0.0, 1.0, 0.5]),
    "hue": np.float32([0.0, -0.5, 0.5, 0.05, -0.31]),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def frames(request):
    frames = torch.rand(5, 2, 3, 18, 28, generator=torch.Generator().manual_seed(0))
    # Greys, primaries and ties between channels are where formulae for hue break.
    frames[..., 0, :27] = torch.tensor(list(itertools.product([0, 0.5, 1], repeat=3))).T
    return frames.to(request.param)


def jittered(frames, operations):
    frames = frames.clone()
    for name, factors in operations:
        colour.change_(frames, name, send(factors, frames))
    return frames


def moved(frames, name, lines_of, draws):
    return geometry.OPERATIONS[name](frames, send(lines_of(np.array(draws), 18, 28), frames))


def plain_jitter(frames, factors):
    samples = list(frames)
    for name, values in factors.items():
        adjust = getattr(reference, f"adjust_{name}")
        samples = [adjust(sample, float(value)) for sample, value in zip(samples, values, strict=True)]
    return torch.stack(samples)


def test_jitter_equals_torchvision_alone_and_in_every_order(frames):
    for order in [*itertools.permutations(FACTORS, 1), *itertools.permutations(FACTORS)]:
        factors = {name: FACTORS[name] for name in order}
        assert_close(jittered(frames, factors.items()), plain_jitter(frames, factors), atol=1e-5, rtol=0)


@pytest.mark.parametrize("count", range(5))
def test_one_fixed_sequence_does_the_work_of_every_order(frames, count):
    for names in itertools.combinations(FACTORS, count):
        sequences = set()
        for order in itertools.permutations(names):
            factors = {name: FACTORS[name] for name in order}
            fixed = colour.in_fixed_order(factors)
            assert_close(jittered(frames, fixed), jittered(frames, factors.items()), atol=1e-6, rtol=0)
            sequences.add(tuple(name for name, _ in fixed))
        assert len(sequences) == 1


def test_resized_crop_equals_torchvision(frames):
    boxes = [(0, 0, 18, 28), (1, 2, 16, 25), (9, 0, 9, 28), (17, 27, 1, 1), (3, 20, 15, 8)]
    expected = [reference.resized_crop(frames[i], *box, size=[18, 28]) for i, box in enumerate(boxes)]
    assert_close(moved(frames, "crop", geometry.crop_lines, boxes), torch.stack(expected), atol=1e-5, rtol=0)


def test_rotation_equals_torchvision(frames):
    angles = [0.0, 5.0, -3.3, 90.0, 171.0]
    expected = [
        reference.rotate(frames[i], angle, InterpolationMode.BILINEAR) for i, angle in enumerate(angles)
    ]
    assert_close(
        moved(frames, "rotation", geometry.rotation_lines, angles), torch.stack(expected), atol=1e-5, rtol=0
    )


def test_a_shift_equals_torchvisions_crop_of_a_padded_frame(frames):
    offsets = [(0, 0), (3, -2), (-1, 4), (-20, 20), (5, 0)]
    padded = reference.pad(frames.flatten(1, 2), [20], padding_mode="edge").unflatten(1, (2, 3))
    expected = [
        reference.crop(padded[i], 20 + down, 20 + right, 18, 28) for i, (down, right) in enumerate(offsets)
    ]
    assert torch.equal(moved(frames, "shift", geometry.shift_lines, offsets), torch.stack(expected))


def test_normalization_equals_torchvision(frames):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    statistics = frames.new_tensor([mean, std])
    assert_close(normalize(frames, *statistics), reference.normalize(frames, mean, std))
