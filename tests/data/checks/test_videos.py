"""What only the frames show: a video that belongs to another episode, and a brief event outside a crop."""

import re

import h5py
import numpy as np
import pytest

from egopipe.data.checks.videos import mismatches
from tests.support.converting import stop_of
from tests.support.motions import following, remedy_in, said_by, wave, write_demos


def filmed(path, side):
    """Return the frames of a soft spot that follows a path between -1 and 1."""
    places = np.linspace(-4, 4, side)
    across, down = (np.exp(-np.square(places - path[:, n, None])) for n in (0, 1))
    return np.uint8(40 + 200 * down[:, :, None, None] * across[:, None, :, None] * np.ones(3))


def record(folder, kind, paths, videos, unit=1):
    demos = [(*following(unit * path), video[:-1]) for path, video in zip(paths, videos, strict=True)]
    if kind == "robomimic":
        keys = ("obs/joint_pos", "actions", "obs/top_image")
        return write_demos(folder / "a.hdf5", [dict(zip(keys, each, strict=True)) for each in demos])
    (folder := folder / "source").mkdir()
    for number, demo in enumerate(demos):
        with h5py.File(folder / f"demo_{number}.hdf5", "w") as file:
            file["observations/qpos"], file["action"], file["observations/images/top"] = demo
    return folder


@pytest.mark.parametrize(
    ("kind", "count", "side", "unit", "shown"),
    [
        ("aloha", 12, 32, 1, {3: 7, 7: 3}),
        ("robomimic", 30, 48, 1000, {1: 2, 2: 10, 10: 1}),
        ("aloha", 12, 32, 57, {5: 4}),
        ("aloha", 12, 32, 1, {}),
    ],
)
def test_a_video_of_another_episode(tmp_path, kind, count, side, unit, shown):
    paths = [wave(number, 41, 2) for number in range(count)]
    videos = [filmed(paths[shown.get(number, number)], side) for number in range(count)]
    stop = stop_of(source := record(tmp_path, kind, paths, videos, unit))
    assert {int(a): int(b) for a, b in re.findall(r"demo_(\d+) shows demo_(\d+)", stop)} == shown
    assert stop_of(source, remedy_in(stop, "episodes") if shown else None) == ""


@pytest.mark.parametrize(("kind", "side", "row"), [("aloha", 48, 151), ("robomimic", 64, 437)])
def test_the_proposed_crop_keeps_what_shows_in_a_single_frame(tmp_path, kind, side, row):
    paths = [wave(number, 601, 2) / 2 for number in range(4)]
    videos = [filmed(each, side) for each in paths]
    videos[2][row, side // 2, 2:4] = 255
    printed = said_by("inspect", record(tmp_path, kind, paths, videos))
    ((left, top, right, bottom),) = remedy_in(printed, "images")["images"]["crop"].values()
    assert left <= 2 / side and 0.1 < top < 0.5 < bottom < 0.9 and right < 0.9


@pytest.mark.parametrize("count", [50, 300])
def test_a_camera_that_is_bumped_now_and_then_makes_no_video_wrong(count):
    for random in map(np.random.default_rng, range(6)):
        paths = random.uniform(-1.5, 1.5, (count, 1, 2)) * np.sin(np.linspace(0, np.pi, 12))[:, None]
        bumps = random.normal(0, 0.4, (count, 1, 2)) * (random.random((count, 1, 1)) < 0.15)
        views = np.array([filmed(each, 8).reshape(12, -1) for each in paths + bumps])
        assert mismatches(views, paths, [12] * count) == {}


def test_readings_that_are_lost_make_no_video_wrong():
    paths = np.array([wave(0, 12, 2) + wave(number, 12, 2) / 20 for number in range(1, 21)])
    views = np.array([filmed(each, 8).reshape(12, -1) for each in paths])
    paths[3, 2:9], paths[8, 4:6] = 0, 0
    assert mismatches(views, paths, [12] * 20) == {}
