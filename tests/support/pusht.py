"""Diffusion Policy's Push-T recordings, from the test data or else from their authors."""

import hashlib
import os
import shutil
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import pytest
import zarr

from tests.support.files import ROOT

URL = "https://diffusion-policy.cs.columbia.edu/data/training/pusht.zip"
CACHE = ROOT / ".test-data"
IN_THE_ARCHIVE = "pusht/pusht_cchi_v7_replay.zarr"
IN_THE_TEST_DATA = "pusht_full.zarr.zip"
# The checksum covers the arrays and not the archive, so that it holds for any packing of them.
ARRAYS = ("meta/episode_ends", "data/action", "data/state", "data/img")
CHECKSUM = "bde2815945a158ef8b2a27a13ac3647d802b8ddbb73d722e574e99ff7727d7af"


def checksum_of(path):
    """Return the SHA-256 of the arrays' shapes and values."""
    store = zarr.storage.ZipStore(path, mode="r") if path.is_file() else path
    group, digest = zarr.open_group(store, mode="r"), hashlib.sha256()
    for name in ARRAYS:
        array = group[name]
        digest.update(f"{name} {array.shape}".encode())
        for start in range(0, array.shape[0], 1000):
            digest.update(array[start : start + 1000].astype("<f4", order="C", copy=False))
    return digest.hexdigest()


def verified(path, checksum, origin):
    if (found := checksum_of(path)) != checksum:
        pytest.fail(f"{origin} is not Push-T: its checksum is {found}, not {checksum}.", pytrace=False)
    return path


def pusht_recordings(url=URL, cache=CACHE, checksum=CHECKSUM):
    """Return the path of all 206 episodes. It fails the test if they cannot be had, and never skips it."""
    folder = os.environ.get("EGOPIPE_TEST_DATA")
    if folder and (given := Path(folder, IN_THE_TEST_DATA).resolve()).exists():
        return verified(given, checksum, given)

    cached = cache / Path(IN_THE_ARCHIVE).name
    if not cached.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            verified(download(url, Path(scratch), cached), checksum, url).rename(cached)
    return cached


def download(url, folder, destination):
    try:
        with urllib.request.urlopen(url, timeout=60) as response, (folder / "pusht.zip").open("wb") as file:
            shutil.copyfileobj(response, file)
        with zipfile.ZipFile(folder / "pusht.zip") as archive:
            archive.extractall(folder)
    except (OSError, zipfile.BadZipFile) as error:
        pytest.fail(
            f"The closed-loop test needs Push-T, and {url} did not give it: {error}\n"
            f"Get that file elsewhere and unpack its {IN_THE_ARCHIVE} as {destination}, or set "
            f"EGOPIPE_TEST_DATA to a folder that holds {IN_THE_TEST_DATA}.",
            pytrace=False,
        )
    return folder / IN_THE_ARCHIVE
