import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from egopipe import InputError, LeRobotView
from tests.support.stores import random_episodes, write_store

TOP = "observation.images.top"


@pytest.fixture(scope="module")
def recorded():
    episodes = random_episodes([6, 1, 9], cameras=("top", "wrist"))
    episodes[2] = replace(episodes[2], tasks=("b task", "a task"), task_index=np.arange(9) // 5)
    return episodes


@pytest.fixture(scope="module")
def store(recorded, tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("store"), recorded, action_names=("x", "y", "z"))


def plain_columns(recorded, position):
    episode, frames = recorded[position], np.arange(len(recorded[position]))
    images = {
        f"observation.images.{camera}": (pixels.transpose(0, 3, 1, 2) / 255).astype(np.float32)
        for camera, pixels in episode.images.items()
    }
    return images | {
        "observation.state": episode.state,
        "action": episode.action,
        "timestamp": (frames / 10).astype(np.float32),
        "frame_index": frames,
        "episode_index": np.full_like(frames, position),
        "index": frames + sum(map(len, recorded[:position])),
        "task_index": 1 - frames // 5 if position == 2 else 0 * frames,
    }


@settings(max_examples=25)
@given(
    offsets=st.dictionaries(
        st.sampled_from(["observation.state", "action", "timestamp", TOP]),
        st.lists(st.integers(-10, 10), min_size=1, max_size=3),
    ),
    episodes=st.sets(st.integers(0, 2), min_size=1),
)
def test_items_equal_plain_indexing(store, recorded, offsets, episodes):
    seconds = {key: [offset / 10 for offset in steps] for key, steps in offsets.items()}
    view = LeRobotView(store, seconds, episodes=episodes)
    places = [(position, frame) for position in sorted(episodes) for frame in range(len(recorded[position]))]
    for place, (item, (position, frame)) in enumerate(zip(view, places, strict=True)):
        columns, length = plain_columns(recorded, position), len(recorded[position])
        expected = {key: column[frame] for key, column in columns.items()}
        for key, steps in offsets.items():
            window = columns[key][[min(max(frame + step, 0), length - 1) for step in steps]]
            expected[key] = window[0] if key == TOP and len(steps) == 1 else window
            expected[f"{key}_is_pad"] = np.array([not 0 <= frame + step < length for step in steps])
        assert item.pop("task") == ["a task", "b task"][expected["task_index"]]
        assert item.keys() == expected.keys()
        for key, value in expected.items():
            np.testing.assert_array_equal(item[key].numpy(), value, strict=True)
        assert view.absolute_to_relative_idx[int(item["index"])] == place


def test_cameras_can_be_renamed_kept_as_uint8_and_transformed(store, recorded):
    view = LeRobotView(
        store.path, cameras={"wrist": "observation.image"}, return_uint8=True, image_transforms=torch.flipud
    )
    assert view.meta.camera_keys == ["observation.image"]
    assert view.features["observation.image"]["shape"] == (8, 12, 3)
    assert view.features["action"] == {"dtype": "float32", "shape": (3,), "names": ["x", "y", "z"]}
    expected = recorded[2].images["wrist"][-1].transpose(2, 0, 1)[::-1]
    np.testing.assert_array_equal(view[-1]["observation.image"].numpy(), expected, strict=True)


def test_changing_an_item_changes_no_other(store, recorded):
    view = LeRobotView(store)
    view[0]["action"].zero_()
    np.testing.assert_array_equal(view[0]["action"], recorded[0].action[0])


def test_statistics_equal_numpy_over_all_frames(store, recorded):
    stats = LeRobotView(store, image_stats_frames=None).meta.stats
    actions = np.concatenate([episode.action for episode in recorded]).astype(np.float64)
    pixels = np.concatenate([episode.images["top"] for episode in recorded]).reshape(-1, 3) / 255
    for key, rows, shape, method in (
        ("action", actions, (3,), "linear"),
        (TOP, pixels, (3, 1, 1), "inverted_cdf"),
    ):
        expected = {name: getattr(rows, name)(axis=0) for name in ("min", "max", "mean", "std")}
        expected |= {
            f"q{q:02}": np.quantile(rows, q / 100, axis=0, method=method) for q in (1, 10, 50, 90, 99)
        }
        assert stats[key].pop("count").tolist() == [16]
        assert stats[key].keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(stats[key][name], values.reshape(shape), rtol=1e-6, strict=True)
    assert LeRobotView(store, image_stats_frames=4).meta.stats[TOP]["count"].tolist() == [4]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_it_works_in_dataloader_workers_after_use_in_the_parent(store, start_method):
    view = LeRobotView(store, {TOP: [-0.1, 0.0]})
    expected = default_collate(list(view))
    (batch,) = DataLoader(view, len(view), num_workers=1, multiprocessing_context=start_method)
    assert batch.pop("task") == expected.pop("task")
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_large_columns_are_mapped_from_a_file_without_a_name(store, monkeypatch):
    in_memory, before = LeRobotView(store), sorted(store.path.iterdir())
    monkeypatch.setattr("egopipe.data.loaders.columns.LARGEST_IN_MEMORY", 100)
    mapped = LeRobotView(store)
    assert isinstance(mapped._columns.vectors["action"].base, np.memmap)
    assert mapped[7]["action"].tolist() == in_memory[7]["action"].tolist()
    assert sorted(store.path.iterdir()) == before


def test_a_pickle_carries_no_columns(store, recorded):
    assert recorded[0].action.tobytes() not in pickle.dumps(LeRobotView(store))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delta_timestamps": {"action": [0.05]}}, "multiples of 1/10 s"),
        ({"delta_timestamps": {"observation.image.top": [0]}}, f"Did you mean '{TOP}'"),
        ({"episodes": [3]}, "from 0 to 2"),
        ({"cameras": {"top": "a", "wrist": "a"}}, "same key"),
    ],
)
def test_mistakes_are_refused(store, options, message):
    with pytest.raises(InputError, match=message):
        LeRobotView(store, **options)


def test_what_lerobot_cannot_express_is_refused(recorded, tmp_path):
    partly = write_store(tmp_path / "partly", [*random_episodes([2]), recorded[2]])
    with pytest.raises(InputError, match="no camera wrist in episode 0"):
        LeRobotView(partly)
    assert LeRobotView(partly, episodes=[1]).meta.stats["observation.images.wrist"]["count"] == [9]
    with pytest.raises(InputError, match="rates differ"):
        LeRobotView(write_store(tmp_path / "rates", [recorded[0], replace(recorded[1], fps=30.0)]))
