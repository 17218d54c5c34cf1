"""A fault of the machine stops a conversion, even one that skips bad episodes."""

import errno
import os
import tempfile

import av
import h5py
import pytest
import zarr

from egopipe.data.sources.formats.bags import mcap
from egopipe.data.sources.limits import MachineFault
from tests.support.bags import write_steady
from tests.support.converting import convert
from tests.support.formats import write_aloha, write_replay, write_video
from tests.support.numbered import numbered_frames

SKIP = {"on_bad_episode": "skip"}
# How to write two episodes, and a function through which they are read.
FORMATS = {
    "hdf5": (
        lambda at: [write_aloha(at / f"episode_{n}.hdf5", n, 4) for n in (0, 1)],
        h5py.Dataset,
        "__getitem__",
    ),
    "zarr": (lambda at: write_replay(at / "a.zarr", [4, 4]), zarr.Array, "__getitem__"),
    "video": (
        lambda at: [write_video(at / f"{n}.mp4", numbered_frames(0, n, 4)) for n in (0, 1)],
        av,
        "open",
    ),
    "bag": (lambda at: [write_steady(at / f"run_{n}", n) for n in (0, 1)], mcap.McapFile, "messages"),
}


@pytest.mark.parametrize("number", [errno.EMFILE, errno.EIO, None])
@pytest.mark.parametrize("kind", FORMATS)
def test_no_episode_is_skipped_for_it(tmp_path, monkeypatch, kind, number):
    write, owner, name = FORMATS[kind]
    (source := tmp_path / "source").mkdir()
    write(source)
    real, calls = getattr(owner, name), []

    def failing_once(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            raise OSError(number, os.strerror(number)) if number else MemoryError()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing_once)
    with pytest.raises(MachineFault, match="machine"):
        convert(source, SKIP, threads=1)
    assert len(convert(source, SKIP).episodes) == 2


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    write_steady(tmp_path / "bags" / "packed", compression="FILE")
    write_steady(tmp_path / "bags" / "plain")
    with monkeypatch.context() as patch, pytest.raises(MachineFault, match="TMPDIR"):
        patch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
        convert(tmp_path / "bags", SKIP)
    assert len(convert(tmp_path / "bags", SKIP).episodes) == 2
