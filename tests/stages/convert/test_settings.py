import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import simplejpeg
import zarr
from PIL import Image

from egopipe.data.sources.edits.idling import idle_frames
from egopipe.data.sources.episode import Table
from tests.support.coded import assert_exact, code, coded_frames, read_code
from tests.support.converting import convert, refusal_of
from tests.support.lerobot import edit_table, table_file, write_lerobot


@pytest.fixture
def source(tmp_path):
    return write_lerobot(tmp_path / "source", {2: 4, 10: 5, 1: 8}, cameras=["top"], image_format="PNG")


def ids(store):
    return [episode.id for episode in store.episodes]


def stored_jpegs(store):
    group = zarr.open_group(store.path / store.episodes[0].record.path, mode="r")
    return list(group["images/top"][:])


@pytest.mark.setting("datasets.*.images.size")
def test_size_shrinks_and_never_enlarges(source):
    shapes = [
        convert(source, {"images.size": size}).episodes[0].frames("top").shape for size in (32, 500, None)
    ]
    assert shapes == [(8, 16, 32, 3), (8, 32, 64, 3), (8, 32, 64, 3)]


@pytest.mark.setting("datasets.*.images.codec", "datasets.*.images.quality")
def test_codec_and_quality(source):
    assert convert(source).episodes[0].record.cameras["top"].codec == "raw"
    errors = []
    for quality in (20, 95):
        store = convert(source, {"images.codec": "jpeg", "images.quality": quality})
        errors.append(
            np.abs(store.episodes[0].frames("top").astype(int) - coded_frames(0, 1, range(8))).mean()
        )
    assert errors[0] > 2 * errors[1]


@pytest.mark.filterwarnings("ignore:The data type")
def test_jpeg_is_copied_at_its_own_size_and_has_full_chroma_when_scaled(tmp_path):
    source = write_lerobot(tmp_path / "source", [3], cameras=["top"], image_format="JPEG")
    cells = pq.read_table(table_file(source, 0))["observation.images.top"].to_pylist()
    assert stored_jpegs(convert(source)) == [cell["bytes"] for cell in cells]
    scaled = stored_jpegs(convert(source, {"images.size": 32}))[0]
    assert simplejpeg.decode_jpeg_header(scaled) == (16, 32, "YCbCr", "444")
    raw = convert(source, {"images.codec": "raw"}).episodes[0].frames("top", [0])[0]
    assert np.array_equal(raw, Image.open(io.BytesIO(cells[0]["bytes"])))


def test_a_jpeg_that_would_fail_in_training_is_not_copied(tmp_path):
    source = write_lerobot(tmp_path / "source", [3], cameras=["top"], image_format="JPEG")

    def cut_the_scan(columns):
        cell = columns["observation.images.top"][1]
        cell["bytes"] = cell["bytes"][:-20] + cell["bytes"][-2:]

    edit_table(table_file(source, 0), cut_the_scan)
    message = refusal_of(source)
    assert "Frame 1 of camera top" in message and f"{table_file(source, 0)} is a damaged JPEG" in message


@pytest.mark.setting("datasets.*.episodes.include", "datasets.*.episodes.exclude")
def test_episodes_are_chosen_by_id_and_come_in_natural_order(source):
    assert ids(convert(source)) == ["1", "2", "10"]
    assert ids(convert(source, {"episodes.include": [10, 2]})) == ["2", "10"]
    table_file(source, 2).write_bytes(b"damaged, but excluded")
    assert ids(convert(source, {"episodes.exclude": 2})) == ["1", "10"]
    message = refusal_of(source, {"episodes.exclude": [100]})
    assert "no episode '100'" in message and "'10'?" in message
    assert "leave no episode" in refusal_of(source, {"episodes.include": [1], "episodes.exclude": [1]})


@pytest.mark.setting("datasets.*.task")
def test_task_replaces_the_sources(source):
    edit_table(table_file(source, 2), lambda columns: columns.update(task_index=[0, 1, 0, 99]))
    store = convert(source, {"task": "fold it"})
    assert {episode.tasks for episode in store.episodes} == {("fold it",)}
    assert not store.episodes[1].task_index.any()


@pytest.mark.setting("datasets.*.trim_idle")
def test_trim_idle_drops_rows_and_frames_alike(source):
    edit_table(table_file(source, 1), lambda c: c.update(action=[c["action"][0]] * 3 + c["action"][3:]))
    assert len(convert(source).episodes[0]) == 8
    store = convert(source, {"trim_idle": True})
    assert_exact(store.episodes[0], ["top"], frames=range(3, 8))
    assert read_code(store.episodes[1].frames("top")[0]) == code(0, 2, 0)
    assert store.manifest.about["notes"] == ["trim_idle drops 3 frames from 1 of the episodes."]


NOISE = np.random.default_rng(0).normal(0, 1e-3, 300)
RAMP = np.r_[np.zeros(40), np.arange(1, 261) / 260]


@pytest.mark.parametrize(
    ("dimensions", "idle"),
    [
        ([RAMP], 40),
        ([RAMP, NOISE], 40),
        ([RAMP, 1000.0 * (np.arange(300) > 200)], 40),
        ([RAMP, np.arange(300) >= 20], 20),
        ([np.arange(300)], 0),
        ([np.ones(300)], 0),
    ],
    ids=["gentle start", "parked noisy joint", "other units", "gripper first", "no idling", "never moves"],
)
def test_what_counts_as_idle(dimensions, idle):
    assert idle_frames(Table(300, 30, None, np.stack(dimensions, axis=1).astype(np.float32))) == idle
