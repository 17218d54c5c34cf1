"""Small files that would expand beyond the limits, and names and texts that are not UTF-8."""

import lzma
import os
import shutil
import struct
import sys
import zipfile

import h5py
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from egopipe.base.errors import InputError
from egopipe.data.sources import limits
from egopipe.data.sources.io import parquet
from tests.support import formats
from tests.support.converting import convert
from tests.support.files import edit_json
from tests.support.lerobot import edit_tables, table_file, write_lerobot
from tests.support.numbered import assert_exact, assert_frames, fault_of, numbered_frames, read


@pytest.fixture
def video(tmp_path):
    return formats.write_video(tmp_path / "source/a.mp4", numbered_frames(0, 0, 2))


def write_many_rows(path, column):
    with pq.ParquetWriter(path, (part := pa.table({column: np.zeros(10**6, "i1")})).schema) as writer:
        for _ in range(11):
            writer.write_table(part)


def test_too_many_rows_in_parquet(video, tmp_path):
    write_many_rows(video.with_suffix(".parquet"), "action")
    text = fault_of(read(video).episodes[0])
    assert "11,000,000 rows" in text and "limit is 10,000,000" in text
    write_many_rows(table_file(write_lerobot(tmp_path / "lerobot", [2], cameras=[]), 0), "action")
    message = fault_of(read(tmp_path / "lerobot").episodes[0])
    assert "11,000,000 rows" in message and "limit is 10,000,000" in message


def test_a_repeated_text_counts_as_often_as_it_is_repeated(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(1000, "i4"), ["x" * 10_000])
    pq.write_table(
        pa.table({"task": texts, "action": range(1000)}), path := tmp_path / "a", store_schema=False
    )
    with parquet.opened(path) as file:
        assert parquet.read(file, ["task"], path, limit=10_100_000).num_rows == 1000
        assert parquet.read(file, ["action"], path, limit=2**20).num_rows == 1000
        with pytest.raises(InputError, match="and the limit is 1 MiB"):
            parquet.read(file, ["task"], path, limit=2**20)


def claim_size(archive, member, size):
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("rewrites the directory", "")
        file.getinfo(member).file_size = size


def test_members_of_archives(video, tmp_path):
    np.savez(video.with_suffix(".npz"), action=[1, 2], depth=[0, 0])
    claim_size(video.with_suffix(".npz"), "depth.npy", 2**31)
    assert read(video).episodes[0].table().length == 2, "a column that is not used does not count"
    assert "unpacks to 2,048 MiB" in fault_of(read(video, state=["depth"]).episodes[0])
    archive = formats.zipped(formats.write_replay(tmp_path / "b", [2]), tmp_path / "b.zip")
    claim_size(archive, "data/action/0.0", 2**31)
    with pytest.raises(InputError, match="unpacks to 2,048 MiB"):
        read(archive)


def test_lines_of_csv(video):
    video.with_suffix(".csv").write_text("action\n" + "1\n" * 2_000_000)
    message = fault_of(read(video).episodes[0])
    assert "2,000,001 lines" in message and "CSV is 2,000,000" in message


def test_numbers_in_hdf5(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("action", (10**6, 101), "i1", compression="gzip")
    assert "101,000,000 numbers" in fault_of(read(tmp_path).episodes[0])


def test_chunks_of_zarr(tmp_path):
    buffer = formats.write_replay(tmp_path / "b", [2], camera=None)
    edit_json(buffer / "data/action/.zarray", chunks=[7, 10**9])
    assert "1 GiB a chunk" in fault_of(read(buffer).episodes[0])


def test_the_image_codecs_extra_is_named(tmp_path, monkeypatch):
    buffer = formats.write_replay(tmp_path / "b", [2], chunk=1)
    edit_json(buffer / "data/img/.zarray", compressor={"id": "imagecodecs_jpegxl"})
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(limits.NotInstalled, match=r"egopipe\[umi\]"):
        fault_of(read(buffer).episodes[0])


@pytest.mark.parametrize("suffix", [".npz", ".parquet"])
def test_latin_1_names_and_tasks_in_bytes(video, tmp_path, suffix):
    columns = {"action": [1.0, 2.0], "task": ["öffne".encode()] * 2}
    if suffix == ".npz":
        np.savez(video.with_suffix(suffix), **columns)
    else:
        pq.write_table(pa.table(columns), video.with_suffix(suffix))
    folder = tmp_path / "named" / os.fsdecode("gießen".encode("latin-1"))
    shutil.copytree(video.parent, folder)
    (folder / "stray.csv").write_text("named in a warning")
    (episode,) = convert(folder.parent).episodes
    assert (episode.id, episode.label, episode.tasks) == ("gießen/a", "gießen", ("öffne",))


CODECS = [numcodecs.Zstd(), numcodecs.GZip(), numcodecs.Zlib(), numcodecs.BZ2(), numcodecs.LZMA(preset=0)]
RAW_LZMA = numcodecs.LZMA(lzma.FORMAT_RAW, filters=[{"id": lzma.FILTER_LZMA2, "preset": 0}])
CODECS += [numcodecs.Blosc(), numcodecs.LZ4(), RAW_LZMA]


@pytest.mark.parametrize("codec", CODECS, ids=lambda codec: codec.codec_id)
def test_a_zarr_chunk_that_holds_more_than_it_states(tmp_path, codec):
    buffer = formats.write_replay(tmp_path / "b", [2], codec=codec)
    assert_frames(read(buffer).episodes[0], 0, range(2))
    (buffer / "data/img/0.0.0.0").write_bytes(codec.encode(bytes(65 * 2**20)))
    assert "and the limit is 64 MiB" in fault_of(read(buffer).episodes[0])


@pytest.mark.parametrize(("codec", "side"), [("jpeg", 256), ("jpegxl", 256), ("jpeg2k", 10_000)])
def test_an_image_chunk_that_holds_more_than_it_states(tmp_path, codec, side):
    encode = getattr(pytest.importorskip("imagecodecs"), f"{codec}_encode")
    buffer = formats.write_replay(tmp_path / "b", [2], chunk=1)
    edit_json(buffer / "data/img/.zarray", compressor={"id": f"imagecodecs_{codec}"})
    for number, pixels in enumerate(numbered_frames(0, 0, 2)):
        (buffer / f"data/img/{number}.0.0.0").write_bytes(encode(pixels))
    assert_frames(read(buffer).episodes[0], 0, range(2))
    data = bytearray(encode(np.zeros((256, 256, 3), np.uint8)))
    if codec == "jpeg2k":
        struct.pack_into(">II", data, data.index(b"\xff\x4f\xff\x51") + 8, side, side)
    (buffer / "data/img/1.0.0.0").write_bytes(data)
    with pytest.raises(InputError, match=r"limit is 64 MiB|buffer is smaller|too small"):
        list(read(buffer).episodes[0].cameras()["img"].frames())


@pytest.mark.parametrize("compression", ["gzip", "lzf", "szip"])
def test_an_hdf5_chunk_that_holds_more_than_it_states(tmp_path, monkeypatch, compression):
    monkeypatch.setattr(limits, "MAX_READ_BYTES", 2**16)
    values = np.random.default_rng(0).integers(0, 4, (64, 64)).astype("f4")
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.create_dataset("action", data=values, chunks=values.shape, compression=compression)
    np.testing.assert_array_equal(read(tmp_path).episodes[0].table().action, values)
    with h5py.File(tmp_path / "a.hdf5", "a") as file:
        large = file.create_dataset("x", data=np.zeros(2**19, "f4"), chunks=2**19, compression=compression)
        file["action"].id.write_direct_chunk((0, 0), large.id.read_direct_chunk((0,))[1])
    assert "unpacks to" in fault_of(read(tmp_path).episodes[0])


@pytest.mark.parametrize("chunk", [25, 60])
def test_a_chunk_of_many_episodes_is_unpacked_once(tmp_path, monkeypatch, chunk):
    source, reads = read(formats.write_replay(tmp_path / "b", [4] * 15, chunk=chunk)), []
    real = zarr.Array.__getitem__
    monkeypatch.setattr(zarr.Array, "__getitem__", lambda *given: reads.append(given) or real(*given))
    assert_exact(source, [4] * 15, 7)
    assert len(reads) <= 8 + 3 * -(-60 // chunk), "the first episode's 8, and one for each array's chunk"


def test_the_same_in_zarr_3(tmp_path):
    episode = formats.write_egoverse(tmp_path / "a.zarr", 0, 2, sharded=False)
    (episode / "obs_head_pose/c/0/0").write_bytes(numcodecs.Zstd().encode(bytes(65 * 2**20)))
    assert "and the limit is 64 MiB" in fault_of(read(episode).episodes[0])


def test_one_row_that_lists_a_text_many_times(tmp_path):
    texts = pa.DictionaryArray.from_arrays(np.zeros(2000, "i4"), ["x" * 10_000])
    table = pa.table({"tasks": pa.ListArray.from_arrays([0, 2000], texts)})
    pq.write_table(table, path := tmp_path / "a", store_schema=False)
    with parquet.opened(path) as file, pytest.raises(InputError, match="and the limit is 1 MiB"):
        parquet.read(file, ["tasks"], path, limit=2**20)


def test_a_rate_beyond_all_counting(video):
    formats.write_video(video, numbered_frames(0, 0, 30), fps=10)
    assert "the limit is 10,000,000" in fault_of(read(video, fps=1e308).episodes[0])


def test_lerobot_tasks_as_windows_saves_them(tmp_path):
    tasks = write_lerobot(tmp_path, [2, 2], cameras=[]) / "meta/tasks.jsonl"
    text = tasks.read_text(encoding="utf-8")
    for encoding in ("cp1252", "utf-16", "utf-8-sig"):
        tasks.write_text(text, encoding=encoding)
        assert read(tmp_path).episodes[1].table().tasks == ("ouvre la boîte",)


def test_times_beyond_all_clocks_are_explained(video):
    formats.write_video(video, numbered_frames(0, 0, 3), fps=10)
    np.savez(video.with_suffix(".npz"), action=[1, 2], timestamp=[0, 1e308])
    assert "does not rise at row 2" in fault_of(read(video).episodes[0])


def test_a_column_with_a_field_named_bytes_is_not_always_a_camera(tmp_path):
    edit_tables(write_lerobot(tmp_path, [2], cameras=[]), lambda table: table.update(net=[{"bytes": 5}] * 2))
    assert read(tmp_path).left_out == ["net (column)"]


def test_a_column_that_a_table_has_twice(tmp_path):
    table = pq.read_table(path := table_file(write_lerobot(tmp_path, [2], cameras=[]), 0))
    pq.write_table(table.append_column("action", table["action"]), path)
    assert "has several columns named 'action'" in fault_of(read(tmp_path).episodes[0])
