import io
import json
import shutil

import numpy as np
import pytest
import zarr
from PIL import Image

from egopipe import InputError, open_store
from egopipe.base.hashes import FileDigests
from egopipe.data.store.verify import damage_in
from tests.support.files import flip_a_bit
from tests.support.stores import random_episodes, write_store


def shard_of(store, camera="top", episode=0):
    record = store.episodes[episode].record
    return store.path / record.path / record.cameras[camera].shard


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
def test_plain_zarr_reads_what_the_store_reads(tmp_path, codec):
    (recorded,) = random_episodes([5], tasks=("a", "b"), task_index=np.array([0, 0, 1, 1, 0]))
    (episode,) = write_store(tmp_path, [recorded], codec).episodes
    group = zarr.open_group(tmp_path / episode.record.path, mode="r")

    for name in ("state", "action", "task_index"):
        np.testing.assert_array_equal(group[name][:], getattr(recorded, name))
        np.testing.assert_array_equal(getattr(episode, name), getattr(recorded, name))
    frames = group["images/top"][:]
    if codec == "jpeg":
        frames = np.stack([Image.open(io.BytesIO(data)) for data in frames])
    else:
        np.testing.assert_array_equal(frames, recorded.images["top"])
    np.testing.assert_array_equal(episode.frames("top", [4, 0, -2]), frames[[4, 0, 3]])


def test_episodes_come_in_natural_order_whatever_their_names(tmp_path):
    episodes = random_episodes([2] * 4, cameras=("../up",))
    for episode, name in zip(episodes, ["ep10", "ep2", "../ep 1", "筆"], strict=True):
        episode.id = name
    store = write_store(tmp_path / "store", episodes)

    assert [episode.id for episode in store.episodes] == ["../ep 1", "ep2", "ep10", "筆"]
    assert [path.name for path in tmp_path.iterdir()] == ["store"]
    np.testing.assert_array_equal(store.episodes[0].frames("../up"), episodes[2].images["../up"])


@pytest.mark.parametrize("codec", ["raw", "jpeg"])
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda store: shard_of(store).unlink(), "missing"),
        (lambda store: shard_of(store).write_bytes(shard_of(store).read_bytes()[:-9]), "bytes where"),
        (lambda store: flip_a_bit(shard_of(store), at=20), "frame 0 fails its checksum"),
        (lambda store: shutil.copy(shard_of(store, episode=1), shard_of(store)), "were written|was written"),
    ],
)
def test_a_damaged_shard_is_an_error(tmp_path, codec, harm, cause):
    store = write_store(tmp_path, random_episodes([3, 3]), codec)
    harm(store)

    with pytest.raises(InputError, match=f"episode 0, camera top.*({cause}).*egopipe convert"):
        store.episodes[0].frames("top", [0])
    assert [len(damage_in(tmp_path, e.record, FileDigests())) for e in store.episodes] == [1, 0]


def test_a_damaged_column_is_an_error(tmp_path):
    (episode,) = write_store(tmp_path, random_episodes([3])).episodes
    flip_a_bit(tmp_path / episode.record.path / "action/c.0.0", at=20)
    with pytest.raises(InputError, match="fails its checksum"):
        _ = episode.action


def test_requests_for_what_is_not_there(tmp_path):
    (episode,) = write_store(tmp_path, random_episodes([3])).episodes
    with pytest.raises(InputError, match="Did you mean 'top'"):
        episode.frames("tpo", [0])
    with pytest.raises(IndexError, match="3 frames"):
        episode.frames("top", [3])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade egopipe"),
        (lambda manifest: manifest["episodes"][0].update(path="../elsewhere"), "out of the store"),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(tmp_path, edit, message):
    write_store(tmp_path, random_episodes([3]))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    edit(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        open_store(tmp_path)
