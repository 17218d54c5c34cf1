"""A store's intrinsics, against where a spot really lies in its frames."""

import numpy as np
import pytest

from egopipe.config.intrinsics import checked_intrinsics
from tests.support.converting import convert, refusal_of
from tests.support.formats import write_egoverse
from tests.support.people import CX, CY, FX, FY, Person, write_egodex

MATRIX = [[FX, 0, CX], [0, FY, CY], [0, 0, 1]]


def assert_finds_the_spot(store, person):
    ((camera, matrix),) = store.intrinsics("0").items()
    for frame, image in enumerate(store.episodes[0].frames(camera)):
        weights = np.where(image[..., 0] > 25, image[..., 0], 0)
        spot = [np.average(axis, weights=weights) for axis in np.indices(weights.shape)[::-1]]
        x, y, depth = matrix @ (np.linalg.inv(person.head[frame]) @ person.palms["right"][frame])[:3, 3]
        np.testing.assert_allclose([x / depth, y / depth], spot, atol=0.15)


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"images": {"size": 50}},
        {"turn_cameras": {"video": 90}, "images": {"size": 60, "crop": [0.1, 0.27, 0.93, 0.9]}},
        {"turn_cameras": {"video": 180}, "flip_cameras": {"video": "vertical"}},
        {
            "rename_cameras": {"video": "eye"},
            "turn_cameras": {"eye": 270},
            "flip_cameras": {"eye": "horizontal"},
        },
    ],
)
def test_intrinsics_follow_every_edit_of_the_frames(tmp_path, edits):
    person = write_egodex(tmp_path / "source/0.hdf5", Person(0, 4))
    assert_finds_the_spot(convert(tmp_path / "source", edits), person)


@pytest.mark.setting("datasets.*.intrinsics", "datasets.*.recordings.intrinsics")
def test_the_setting_wins_and_changes_nothing_that_training_reads(tmp_path):
    source = tmp_path / "source"
    person = write_egodex(source / "0.hdf5", Person(0, 4), {"camera/intrinsic": np.eye(3)})
    edits = {"turn_cameras": {"video": 90}}
    before = convert(source, edits).manifest
    store = convert(source, {"intrinsics": {"video": [FX, FY, CX, CY]}, **edits})
    assert_finds_the_spot(store, person)
    assert store.manifest.episodes == before.episodes
    assert store.manifest.frames_fingerprint == before.frames_fingerprint
    assert "intrinsics: 'vidoe'" in refusal_of(source, {"intrinsics": {"vidoe": MATRIX}})

    write_egodex(tmp_path / "other/0.hdf5", Person(1, 4), {"camera/intrinsic": None})
    sources = {"source": [str(source), str(tmp_path / "other")]}
    merged = convert(source, sources | {"recordings": {"source": {"intrinsics": {"video": MATRIX}}}})
    np.testing.assert_allclose(merged.intrinsics("source/0")["video"], MATRIX, atol=1e-6)
    assert merged.intrinsics("other/0") == {}


def test_egodexs_published_intrinsics_fit_a_smaller_copy_of_its_video(tmp_path):
    published = [[735, 0, 960], [0, 735, 540], [0, 0, 1]]
    write_egodex(tmp_path / "source/0.hdf5", Person(0, 2), {"camera/intrinsic": published})
    centre = np.array([960.5, 540.5]) / 15 - 0.5
    expected = [[49, 0, centre[0]], [0, 49, centre[1]], [0, 0, 1]]
    np.testing.assert_allclose(convert(tmp_path / "source").intrinsics("0")["video"], expected, atol=1e-5)


def test_egoverse_records_them_with_a_column_of_zeros(tmp_path):
    recorded = {"front_1": [[*row, 0] for row in MATRIX]}
    write_egoverse(tmp_path / "source/a.zarr", 0, 3, block=3, intrinsics=recorded)
    write_egoverse(tmp_path / "source/b.zarr", 1, 3, block=3, intrinsics={"front_1": "unknown"})
    store = convert(tmp_path / "source")
    np.testing.assert_allclose(store.intrinsics("a")["front_1"], MATRIX, atol=1e-6)
    assert store.intrinsics("b") == {} and "intrinsics" in str(store.manifest.about["warnings"])


@pytest.mark.parametrize(
    "given", [[1, 2, 3], [0, 1, 2, 3], [1, 1, float("nan"), 1], "1234", np.transpose(MATRIX).tolist(), 7]
)
def test_what_is_no_pinhole_is_refused(given):
    with pytest.raises(ValueError, match="fx, fy, cx, cy"):
        checked_intrinsics({"top": given})
