"""The closed-loop test gets its recordings or fails. A server on loopback stands in for their authors'."""

import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import zarr

from tests.support.pusht import ARRAYS, IN_THE_ARCHIVE, IN_THE_TEST_DATA, checksum_of, pusht_recordings


def publish(folder, last_value):
    """Write a small `pusht.zip` into the folder, and return the checksum of its arrays."""
    recordings = folder / "content" / IN_THE_ARCHIVE
    group = zarr.open_group(recordings, mode="w", zarr_format=2)
    for name in ARRAYS:
        group.create_array(name, data=np.array([1, 2, last_value if name == ARRAYS[-1] else 3], "f4"))
    shutil.make_archive(folder / "pusht", "zip", folder / "content")
    return checksum_of(recordings)


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    monkeypatch.delenv("EGOPIPE_TEST_DATA", raising=False)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield partial(
            pusht_recordings, f"http://127.0.0.1:{server.server_port}/pusht.zip", tmp_path / "cache"
        )
        server.shutdown()


def test_a_download_is_cached(fetch, tmp_path):
    checksum = publish(tmp_path, 7)
    first = fetch(checksum)
    (tmp_path / "pusht.zip").unlink()
    assert fetch(checksum) == first
    assert zarr.open_group(first, mode="r")["data/img"][:].tolist() == [1, 2, 7]


def test_other_recordings_are_refused_and_not_cached(fetch, tmp_path):
    checksum = publish(tmp_path, 7)
    publish(tmp_path, 8)
    with pytest.raises(pytest.fail.Exception, match="checksum"):
        fetch(checksum)
    assert list((tmp_path / "cache").iterdir()) == []


def test_the_test_data_spares_the_download_and_without_either_the_test_fails(fetch, tmp_path, monkeypatch):
    checksum = publish(tmp_path, 7)
    (tmp_path / "pusht.zip").unlink()
    monkeypatch.setenv("EGOPIPE_TEST_DATA", str(tmp_path))
    with pytest.raises(pytest.fail.Exception, match=r"(?s)404.*EGOPIPE_TEST_DATA"):
        fetch(checksum)

    given = tmp_path / IN_THE_TEST_DATA
    shutil.make_archive(given.with_suffix(""), "zip", tmp_path / "content" / IN_THE_ARCHIVE)
    assert fetch(checksum) == given
