import gc
import resource
import shutil
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import simplejpeg
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe import InputError, WindowLoader, open_store
from egopipe.data.loaders import columns
from egopipe.data.store import StoredEpisode
from egopipe.data.store.manifest import Manifest, write_manifest
from egopipe.data.store.shards import Shard
from tests.support.stores import random_episodes, write_store

LENGTHS = [7, 1, 12, 5]


@pytest.fixture(scope="module")
def recorded():
    robot = random_episodes(LENGTHS, cameras=("top", "wrist"))
    robot[2] = replace(robot[2], tasks=("grasp", "放下"), task_index=np.arange(12) // 6)
    return [robot, random_episodes([9, 4], seed=1, tasks=("wave",))]


@pytest.fixture(scope="module")
def stores(recorded, tmp_path_factory):
    return [write_store(tmp_path_factory.mktemp("store"), episodes) for episodes in recorded]


@pytest.fixture
def store(stores):
    return stores[0]


def drawn(batches):
    keys = ("store", "episode", "frame")
    return [sample for batch in batches for sample in zip(*(batch[k].tolist() for k in keys), strict=True)]


def plain_window(rows, frame, offsets):
    if offsets is None:
        return rows[frame]
    return np.stack([rows[min(max(frame + offset, 0), len(rows) - 1)] for offset in offsets])


def assert_plain(batch, recorded, offsets):
    for sample, (store, position, frame) in enumerate(drawn([batch])):
        episode = recorded[store][position]
        for key in ("state", "action"):
            expected = plain_window(getattr(episode, key), frame, offsets.get(key))
            np.testing.assert_array_equal(batch[key][sample], expected, strict=True)
        for camera, images in batch["images"].items():
            rows = episode.images.get(camera, np.zeros_like(episode.images["top"]))
            expected = plain_window(rows, frame, offsets.get(camera, offsets.get("images")))
            np.testing.assert_array_equal(images[sample], expected, strict=True)
            assert batch["present"][camera][sample] == (camera in episode.images)
        for key, steps in offsets.items():
            assert batch[f"{key}_is_pad"][sample].tolist() == [
                not 0 <= frame + s < len(episode) for s in steps
            ]
        task = 0 if episode.task_index is None else episode.task_index[frame]
        assert batch["task"][sample] == episode.tasks[task]
    assert {key for key in batch if key.endswith("_is_pad")} == {f"{key}_is_pad" for key in offsets}


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("egopipe-loader")]


@settings(max_examples=40)
@given(
    offsets=st.dictionaries(
        st.sampled_from(["state", "action", "images", "wrist"]),
        st.lists(st.integers(-15, 15), min_size=1, max_size=4),
    ),
    batch_size=st.integers(1, 45),
    seed=st.integers(0, 2**70),
    threads=st.integers(1, 4),
    weights=st.sampled_from([None, [1, 2]]),
)
def test_batches_equal_plain_indexing(stores, recorded, offsets, batch_size, seed, threads, weights):
    for batch in WindowLoader(stores, batch_size, offsets, seed, threads, weights=weights, steps=2):
        assert_plain(batch, recorded, offsets)


def test_jpeg_frames_equal_what_zarr_python_reads(tmp_path):
    store = write_store(tmp_path, random_episodes([6], frame_shape=(16, 24)), codec="jpeg")
    shard = store.episodes[0].record.cameras["top"].shard
    array = zarr.open_array((tmp_path / store.episodes[0].record.path / shard).parent, mode="r")[:]
    (batch,) = WindowLoader(tmp_path, 6)
    expected = [simplejpeg.decode_jpeg(array[frame]) for frame in batch["frame"]]
    np.testing.assert_array_equal(batch["images"]["top"], expected)


def test_each_loop_is_the_next_epoch_with_every_frame_once(store):
    loader = WindowLoader(store, 4)
    first, second = list(loader), list(loader)
    every_frame = [(0, episode, frame) for episode, length in enumerate(LENGTHS) for frame in range(length)]
    assert [len(batch["frame"]) for batch in first] == [4] * 6 + [1]
    assert len(loader) == 7
    assert sorted(drawn(first)) == sorted(drawn(second)) == every_frame
    assert drawn(first) != drawn(second)
    loader.set_epoch(1)
    assert drawn(loader) == drawn(second)
    assert drawn(WindowLoader(store, 4, start_step=9)) == drawn(second[2:])


def test_steps_span_epochs_with_full_batches(store):
    batches = list(WindowLoader(store, 50, steps=3, cameras=[]))
    assert [len(batch["frame"]) for batch in batches] == [50] * 3
    assert set(Counter(drawn(batches)).values()) == {6}


@pytest.mark.parametrize("weights", [None, [3, 1]])
def test_order_depends_on_seed_and_step_alone(stores, weights):
    def order(**options):
        return [drawn([b]) for b in WindowLoader(stores, 6, weights=weights, **{"steps": 20} | options)]

    expected = order(threads=1)
    assert order(threads=5, offsets={"images": [-1, 0]}) == expected
    assert order(start_step=13) == expected[13:]
    ranks = [order(rank=rank, world_size=3) for rank in range(3)]
    assert [a + b + c for a, b, c in zip(*ranks, strict=True)] == expected
    assert order(seed=1) != expected
    far = 10**11
    assert order(start_step=far, steps=far + 2)[1:] == order(start_step=far + 1, steps=far + 2)


def test_every_rank_gets_a_part_of_the_last_batch(store):
    ranks = [list(WindowLoader(store, 8, rank=rank, world_size=4)) for rank in range(4)]
    assert [[len(batch["frame"]) for batch in batches] for batches in ranks] == [[2, 2, 2, 1]] * 4
    assert len({sample for batches in ranks for sample in drawn(batches)}) == sum(LENGTHS)


@pytest.mark.parametrize(("batch_size", "shares"), [(7, [2, 2, 3]), (2, [0, 1, 1])])
def test_uneven_ranks_share_the_same_global_batch(store, recorded, batch_size, shares):
    ranks = [WindowLoader(store, batch_size, steps=5, rank=r, world_size=3, uneven=True) for r in range(3)]
    for whole, *parts in zip(WindowLoader(store, batch_size, steps=5), *ranks, strict=True):
        assert [len(part["images"]["top"]) for part in parts] == shares
        assert drawn(parts) == drawn([whole])
        assert_plain(parts[2], recorded, {})


def test_weights_set_the_share_of_every_batch(stores):
    batches = list(WindowLoader(stores, 8, weights=[0.5, 1.5], steps=13))
    assert [np.bincount(batch["store"]).tolist() for batch in batches] == [[2, 6]] * 13
    assert {count for (store, *_), count in Counter(drawn(batches)).items() if store == 1} == {6}
    assert {store for store, *_ in drawn(WindowLoader(stores, 8, weights=[0, 1]))} == {1}


def test_episodes_and_keep_choose_the_samples(stores):
    def odd_frames(episode):
        return np.arange(len(episode)) % 2 == 1 if episode.id == "3" else None

    chosen = WindowLoader(stores[0], 3, episodes={"1", "3"}, keep=odd_frames)
    assert sorted(drawn(chosen)) == [(0, 1, 0), (0, 3, 1), (0, 3, 3)]
    for_each = WindowLoader(stores, 3, episodes=[["3"], ["0"]])
    assert {sample[:2] for sample in drawn(for_each)} == {(0, 3), (1, 0)}


def test_only_the_needed_frames_are_decoded_and_each_once(store, monkeypatch):
    decoded, decode = [], Shard.decode_into
    monkeypatch.setattr(Shard, "decode_into", lambda *args: (decoded.append(args[:2]), decode(*args)))
    (batch,) = WindowLoader(store, 25, {"images": [-2, -1, 0]}, cameras=["wrist"])
    assert list(batch["images"]) == ["wrist"]
    assert len(decoded) == sum(LENGTHS)


def test_differing_rates_are_refused_or_resampled(store, recorded, tmp_path):
    fast = random_episodes([30], fps=30.0)
    both = [store, write_store(tmp_path, fast)]
    with pytest.raises(InputError, match=r"10 Hz.*30 Hz.*fps=10"):
        WindowLoader(both, 4, {"action": range(3)})
    (batch,) = WindowLoader(both, 55, {"action": [-1, 0, 2]}, fps=10)
    for sample, (number, position, frame) in enumerate(drawn([batch])):
        episode, offsets = (fast[0], [-3, 0, 6]) if number else (recorded[0][position], [-1, 0, 2])
        np.testing.assert_array_equal(batch["action"][sample], plain_window(episode.action, frame, offsets))


def test_a_narrower_store_is_padded_and_says_its_width(store, tmp_path):
    narrow = replace(random_episodes([4], width=2)[0], state=None)
    (batch,) = WindowLoader([store, write_store(tmp_path, [narrow])], 29)
    is_narrow = batch["store"] == 1
    assert batch["action_dim"].tolist() == np.where(is_narrow, 2, 3).tolist()
    assert batch["state_dim"].tolist() == np.where(is_narrow, 0, 3).tolist()
    expected = np.pad(narrow.action, [(0, 0), (0, 1)])[batch["frame"][is_narrow]]
    np.testing.assert_array_equal(batch["action"][is_narrow], expected)


def test_frames_that_share_their_longest_side_are_centred_and_others_refused(store, tmp_path):
    (flat,) = random_episodes([3], frame_shape=(5, 12))
    (batch,) = WindowLoader([store, write_store(tmp_path / "flat", [flat])], 3, weights=[0, 1], steps=1)
    expected = np.pad(flat.images["top"], [(0, 0), (1, 2), (0, 0), (0, 0)])[batch["frame"]]
    np.testing.assert_array_equal(batch["images"]["top"], expected)
    small = write_store(tmp_path / "small", random_episodes([3], frame_shape=(6, 6)))
    with pytest.raises(InputError, match=r"6x6.*8x12.*images.size=6"):
        WindowLoader([store, small], 3)


def test_large_tables_are_read_from_the_store_as_batches_need_them(stores, recorded, monkeypatch):
    monkeypatch.setattr(columns, "LARGEST_IN_MEMORY", 100)
    offsets, read, column = {"action": [-2, 0, 3]}, [], StoredEpisode._column
    monkeypatch.setattr(StoredEpisode, "_column", lambda *each: read.append(each) or column(*each))
    loader = WindowLoader([each.path for each in stores], 38, offsets, steps=3, threads=1)
    assert not read
    for batch in loader:
        assert_plain(batch, recorded, offsets)
    assert len(read) == len(set(read)) > 0


@pytest.mark.parametrize("when", ["before", "during"])
def test_damage_to_a_large_table_is_named(store, tmp_path, monkeypatch, when):
    monkeypatch.setattr(columns, "LARGEST_IN_MEMORY", 100)
    copy = open_store(shutil.copytree(store.path, tmp_path / "store"))
    loader = WindowLoader(copy, 4)
    if when == "during":
        list(loader)
    table = copy.path / copy.episodes[0].record.path / "action/c.0.0"
    table.write_bytes(b"" if when == "during" else table.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"action/c\.0\.0 .* fails its checksum"):
        list(loader)


def test_a_view_of_a_batch_outlives_any_number_of_later_batches(store):
    import torch

    batches = iter(WindowLoader(store, 4, steps=80))
    held = [next(batches)["images"]["top"][1, 2:], torch.from_numpy(next(batches)["images"]["top"])[3]]
    copies = [np.array(view.tolist()) for view in held]
    addresses = {batch["images"]["top"].ctypes.data for batch in batches}
    assert len(addresses) < 20, "memory that was let go of should be used again"
    for view, copy in zip(held, copies, strict=True):
        np.testing.assert_array_equal(view, copy)


def test_leaving_a_loop_ends_its_threads(store):
    gc.collect()
    loader = WindowLoader(store, 4, threads=3, steps=1000)
    for _ in loader:
        assert loader_threads()
        break
    assert not loader_threads()
    with pytest.raises(ZeroDivisionError):
        for _ in loader:
            raise ZeroDivisionError
    assert not loader_threads()


def test_a_damaged_frame_is_reported_in_its_turn(tmp_path):
    store = write_store(tmp_path, random_episodes([3, 9]))
    good = drawn(WindowLoader(store, 1))
    record = store.episodes[1].record
    with (tmp_path / record.path / record.cameras["top"].shard).open("r+b") as shard:
        shard.seek(4 * (8 * 12 * 3 + 4))
        shard.write(b"damage")
    batches, turn = iter(WindowLoader(store, 1)), good.index((0, 1, 4))
    assert drawn(islice(batches, turn)) == good[:turn]
    with pytest.raises(InputError, match=r"episode 1, camera top.*frame 4"):
        next(batches)
    assert not loader_threads()


def test_transform_runs_on_a_loader_thread_and_its_errors_arrive(store):
    names = WindowLoader(store, 9, transform=lambda batch: threading.current_thread().name)
    assert [name.startswith("egopipe-loader") for name in names] == [True] * 3
    with pytest.raises(KeyError, match="missing"):
        list(WindowLoader(store, 9, transform=lambda batch: batch["missing"]))


def test_three_thousand_episodes_fit_under_a_low_limit_on_open_files(tmp_path):
    (record,) = write_store(tmp_path, random_episodes([1])).manifest.episodes
    copies = [record.model_copy(update={"id": str(number)}) for number in range(3000)]
    write_manifest(tmp_path / "manifest.json", Manifest(episodes=copies))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert len(set(drawn(WindowLoader(open_store(tmp_path), 100)))) == 3000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_it_needs_neither_torch_nor_pyav_and_lets_python_exit_in_mid_loop(store):
    script = (
        "import sys, egopipe; batches = iter(egopipe.WindowLoader(sys.argv[1], 2, steps=999)); next(batches);"
        "print(sorted({'torch', 'av', 'zarr', 'jax', 'multiprocessing'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, store.path], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"[]", b"")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": {"actions": [0]}}, "Did you mean 'action'"),
        ({"offsets": {"action": [0.0, 0.1]}}, "whole frames"),
        ({"offsets": {"action": 50}}, r"range\(50\)"),
        ({"offsets": {"action": []}}, "whole frames"),
        ({"offsets": {"wrist": [0]}, "cameras": ["top"]}, "does not load"),
        ({"cameras": ["wirst"]}, "Did you mean 'wrist'"),
        ({"episodes": ["17"]}, "no episode '17'"),
        ({"episodes": []}, "no episode to load"),
        ({"episodes": [["0"], ["1"]]}, "2 lists.*1 stores"),
        ({"keep": lambda episode: np.zeros(len(episode), bool)}, "leaves no frame"),
        ({"keep": lambda episode: np.arange(len(episode))}, "one bool.*its 7"),
        ({"weights": [1, 1]}, "each of the 1 stores"),
        ({"weights": [float("nan")]}, "none negative"),
        ({"world_size": 3}, "multiple of 3"),
        ({"rank": 2, "world_size": 2}, "world_size must be"),
        ({"uneven": True}, "with `steps`"),
        ({"threads": 0}, "threads must be"),
        ({"fps": 0}, "fps must be"),
    ],
)
def test_mistakes_are_refused_at_once(store, options, message):
    with pytest.raises(InputError, match=message):
        WindowLoader(store, 4, **options)
