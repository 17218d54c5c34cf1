"""Work that is done for each episode must not go through what all episodes share."""

import h5py
import numpy as np

from egopipe.data.sources.formats.lerobot import dataset
from tests.support.lerobot import TASKS, write_lerobot
from tests.support.numbered import read


def test_an_episode_looks_up_its_tasks_without_listing_all(tmp_path, monkeypatch):
    class LookupOnly(dict):
        __iter__ = keys = items = values = None

    read_tasks = dataset.read_tasks
    monkeypatch.setattr(dataset, "read_tasks", lambda *given: LookupOnly(read_tasks(*given)))
    episodes = read(write_lerobot(tmp_path, [2, 2], cameras=[])).episodes
    assert tuple(episode.table().tasks[0] for episode in episodes) == TASKS


def test_a_file_is_walked_once_for_all_its_soft_links(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["shared"] = np.ones((2, 3))
        for number in range(4):
            file[f"data/demo_{number}/actions"] = h5py.SoftLink("/shared")
    walks, walk = [], h5py.Group.visititems_links
    monkeypatch.setattr(h5py.Group, "visititems_links", lambda *given: (walks.append(1), walk(*given))[1])
    assert [episode.table().action.sum() for episode in read(tmp_path).episodes] == [6] * 4
    assert len(walks) == 1
