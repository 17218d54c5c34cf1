"""The proposed crop, on generated scenes in which it is known where things are."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, rotate, shift

from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.motion import (
    ChangedPixels,
    ChangesOutside,
    fixed_cameras,
    placed_outside,
    rows_to_see,
)

HEIGHT, WIDTH = 120, 160
TABLE = 128 + 500 * gaussian_filter(np.random.default_rng(0).uniform(-1, 1, (HEIGHT, WIDTH, 3)), (4, 4, 0))
ARM = [(60 + step, 40 + step // 2, 16) for step in range(0, 31, 5)]  # from (60, 40) to (106, 71)


def scene(*squares, table=TABLE):
    frame = table.copy()
    for left, top, side in squares:
        frame[top : top + side, left : left + side] = 20, 220, 30
    return frame


def crop_of(frames):
    first, *rest = (frame.clip(0, 255).round().astype(np.uint8) for frame in frames)
    motion = ChangedPixels(first)
    for frame in rest:
        motion.see(frame)
    return motion.crop()


def assert_just_holds(crop, left, top, right, bottom):
    margins = np.multiply(
        np.subtract(crop, np.divide([left, top, right, bottom], [WIDTH, HEIGHT] * 2)), [-1, -1, 1, 1]
    )
    assert (margins >= 0.03).all() and (margins <= 0.08).all(), margins


def test_the_crop_holds_what_moves_and_not_what_never_does():
    assert_just_holds(crop_of(scene(arm, (5, 5, 12)) for arm in ARM), 60, 40, 106, 71)


@pytest.mark.parametrize("when", [0, 3])
def test_a_tiny_marker_that_is_there_only_once_is_kept_even_in_the_reference(when):
    frames = [scene(arm, (20, 95, 2)) if number == when else scene(arm) for number, arm in enumerate(ARM)]
    assert_just_holds(crop_of(frames), 20, 40, 106, 97)


def test_noise_exposure_and_trembling_are_no_motion():
    random = np.random.default_rng(1)
    frames = [
        shift(scene(arm, (5, 5, 12)), [*random.uniform(-0.4, 0.4, 2), 0], order=1, mode="nearest")
        * random.uniform(0.85, 1.15, 3)
        + random.normal(0, 3, TABLE.shape)
        for arm in ARM
    ]
    assert_just_holds(crop_of(frames), 60, 40, 106, 71)


@pytest.mark.parametrize(
    "frames",
    [
        [scene(arm, table=np.roll(TABLE, 3 * number, axis=1)) for number, arm in enumerate(ARM)],
        [scene(), scene()],
        [scene((2, 2, 4)), scene((150, 110, 4))],
        [scene(ARM[0]), scene(ARM[1])[:100]],
    ],
    ids=["the camera moves", "nothing moves", "little would be gained", "another camera"],
)
def test_no_crop_is_proposed(frames):
    assert crop_of(frames) is None


def test_cameras_on_a_wrist_or_a_head_get_none():
    names = ["top", "overhead", "left_wrist", "cam_head", "ego_view", "lego_table", "cam2", "handle_view"]
    settings = DatasetConfig(source="a", camera_roles={"cam2": "wrist", "handle_view": "scene"})
    assert fixed_cameras(names, settings) == ["top", "overhead", "lego_table", "handle_view"]
    assert fixed_cameras(names, DatasetConfig(source="a", actions={"convention": "egocentric"})) == []


def test_every_episode_is_seen_at_both_ends_and_so_is_the_furthest_reach():
    states = np.zeros((1000, 200, 2))
    states[617, 141, 1], states[3, 77, 0] = 1, -1
    rows = rows_to_see((200, state) for state in states)
    assert all(each[0] == 0 and each[-1] == 199 and len(each) <= 4 for each in rows)
    assert 141 in rows[617] and 77 in rows[3]


def test_outside_a_crop_an_object_counts_and_noise_exposure_and_trembling_do_not():
    random = np.random.default_rng(2)

    def filmed(*squares):
        frame = shift(scene(*squares), [*random.uniform(-0.4, 0.4, 2), 0], order=1, mode="nearest")
        frame = frame * random.uniform(0.85, 1.15, 3) + random.normal(0, 3, TABLE.shape)
        return frame.clip(0, 255).round().astype(np.uint8)

    outside = ChangesOutside(filmed(ARM[0], (5, 5, 12)), (0.33, 0.29, 0.71, 0.64))
    for arm in ARM:
        outside.see(filmed(arm, (5, 5, 12)))
    assert outside.edges() is None
    outside.see(filmed(ARM[0], (5, 5, 12), (20, 95, 4)))
    assert_just_holds(outside.edges(), 20, 95, 24, 99)
    outside.see(filmed(ARM[0], (5, 5, 12)))
    assert outside.clearest == len(ARM)


@pytest.mark.parametrize(
    ("nudge", "degrees", "slope"),
    [((2.5, -4.3), 0, 0), ((0, 0), 2.4, 0), ((0, 0), 0, 0.3), ((-3, 2), -1.5, 0.2)],
)
def test_a_nudged_camera_and_other_daylight_move_nothing_and_hide_no_object(nudge, degrees, slope):
    furniture, crop = [(5, 5, 12), (130, 90, 20)], (0.33, 0.29, 0.71, 0.64)

    def next_day(*squares):
        frame = rotate(scene(ARM[-1], *furniture, *squares), degrees, reshape=False, order=1, mode="mirror")
        light = 0.85 + slope * np.linspace(-1, 1, WIDTH)[:, None]
        return (light * shift(frame, [*nudge, 0], order=1, mode="mirror")).clip(0, 255).astype(np.uint8)

    reference = scene(ARM[0], *furniture).clip(0, 255).astype(np.uint8)
    assert placed_outside(reference, next_day(), crop) is None
    left, top, right, bottom = placed_outside(reference, next_day((20, 95, 5)), crop)
    assert left < 22 / WIDTH < right < 0.25 and 0.65 < top < 97 / HEIGHT < bottom


def test_a_camera_that_has_moved_further_than_the_crops_margin_is_no_nudge():
    reference = scene((5, 5, 12), (130, 90, 20)).clip(0, 255).astype(np.uint8)
    assert placed_outside(reference, np.roll(reference, 15, axis=1), (0.33, 0.29, 0.71, 0.64))
