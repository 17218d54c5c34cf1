from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

from egopipe.images import letterbox, resize, stored_size, to_unit_float, video_frame_to_rgb

LEVELS = np.arange(256, dtype=np.uint8)
EXACT = np.array([float(Fraction(level, 255)) for level in range(256)]).astype(np.float32)


def test_every_level_of_an_array_becomes_the_nearest_float32():
    floats = to_unit_float(LEVELS)
    assert floats.dtype == np.float32
    assert np.array_equal(floats, EXACT)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_level_of_a_tensor_becomes_the_nearest_float32(device):
    floats = to_unit_float(torch.from_numpy(LEVELS).to(device))
    assert (floats.dtype, floats.device.type) == (torch.float32, device)
    assert np.array_equal(floats.cpu().numpy(), EXACT)


def test_frames_that_are_already_float_are_not_divided_again():
    with pytest.raises(TypeError, match="float32"):
        to_unit_float(EXACT)


@pytest.mark.parametrize(
    ("source", "size", "stored"),
    [
        ((480, 640), 224, (168, 224)),
        ((640, 360), 224, (224, 126)),
        ((96, 128), 224, (96, 128)),
        ((480, 640), None, (480, 640)),
        ((2, 4000), 100, (1, 100)),
    ],
)
def test_stored_size_keeps_the_aspect_and_never_enlarges(source, size, stored):
    assert stored_size(*source, size) == stored


@pytest.mark.parametrize(("source", "target"), [((480, 640), (168, 224)), ((135, 241), (55, 99))])
def test_resize_is_antialiased_bilinear_like_pillow(source, target):
    noise = np.random.default_rng(0).integers(64, 192, (*source, 3), np.uint8)
    error = resize(noise, *target).astype(float) - Image.fromarray(noise).resize(target[::-1], Image.BILINEAR)
    assert abs(error.mean()) < 0.2
    assert np.abs(error).mean() < 1  # sampling without a wide filter is off by about 17


def test_resize_takes_views_and_read_only_arrays():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
    view = pixels[::-1, :, ::-1]
    view.flags.writeable = False
    assert np.array_equal(resize(view, 20, 30), resize(view.copy(), 20, 30))


def flat_frame(rgb, colorspace, color_range):
    red_weight, blue_weight = (0.2126, 0.0722) if colorspace == 1 else (0.299, 0.114)
    luma = np.dot(rgb, (red_weight, 1 - red_weight - blue_weight, blue_weight))
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)])
    if color_range != 2:
        luma, chroma = 16 + luma * 219 / 255, chroma * 224 / 255
    levels = np.rint([luma, *(128 + chroma)]).astype(np.uint8)
    planes = np.repeat(levels, [64 * 64, 32 * 32, 32 * 32]).reshape(96, 64)
    frame = pytest.importorskip("av").VideoFrame.from_ndarray(planes, format="yuv420p")
    frame.colorspace, frame.color_range = colorspace, color_range
    return frame


@pytest.mark.parametrize(("side", "tolerance"), [(32, 1), (64, 3)])
def test_each_frame_is_converted_by_its_own_matrix_and_range(side, tolerance):
    for tags in [(1, 1), (5, 1), (1, 2), (5, 2), (2, 0), (6, 2), (1, 0)]:
        converted = video_frame_to_rgb(flat_frame((200, 60, 40), *tags), side, side)
        assert np.abs(converted.astype(int) - (200, 60, 40)).max() <= tolerance, tags


def test_scaling_video_has_no_colour_bias():
    colours = np.random.default_rng(0).integers(30, 220, (100, 3))
    converted = [video_frame_to_rgb(flat_frame(rgb, 2, 1), 32, 32).mean(axis=(0, 1)) for rgb in colours]
    assert np.abs((converted - colours).mean(axis=0)).max() < 0.25


def test_letterbox_only_pads_a_frame_that_fits_with_the_odd_row_below():
    images = torch.rand(2, 3, 5, 8) + 0.1
    boxed = letterbox(images, 8)
    assert torch.equal(boxed[:, :, 1:6], images)
    assert boxed.shape == (2, 3, 8, 8)
    assert not boxed[:, :, [0, 6, 7]].any()


def test_letterbox_scales_as_openpi_does():
    boxed = letterbox(torch.ones(1, 3, 360, 640), 224)
    assert torch.allclose(boxed[0, 0, :, 0], torch.tensor([0.0] * 49 + [1.0] * 126 + [0.0] * 49))
