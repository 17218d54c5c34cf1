"""The convention that recorded poses should get, and those that do not fit them."""

import numpy as np
import pytest

from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import Checker, examine_store
from egopipe.data.sources.episode import Table
from egopipe.data.store import Store
from tests.support.motions import remedy_in
from tests.support.numbered import read
from tests.support.poses import path, rows_of, somewhere, write_eva, write_person, write_umi
from tests.support.stores import random_episodes, write_store

CAMERAS = {"left": somewhere(1), "right": somewhere(2)}


def tables_of(source):
    return [episode.table() for episode in read(source, tables_only=True).episodes]


def warnings_for(tables, with_notes=False, **settings):
    checker = Checker(DatasetConfig(source="unused", **settings))
    for number, table in enumerate(tables):
        checker.add(str(number), table)
    return [each.text for each in checker.action_findings() if with_notes or not each.is_note]


def eva(folder, cameras=CAMERAS):
    extrinsics = {side: each.tolist() for side, each in cameras.items()}
    return write_eva(folder, 0, 5, cameras, extrinsics=extrinsics)


@pytest.mark.parametrize(
    ("write", "convention"),
    [
        (lambda folder: write_umi(folder, [5]), "relative_pose"),
        (lambda folder: write_person(folder, 0, 5, somewhere(0)), "egocentric"),
        (lambda folder: write_eva(folder, 0, 5, {"right": np.eye(4)}), "camera_frame"),
        (eva, "camera_frame"),
    ],
)
def test_poses_as_recorded_get_a_warning_whose_remedy_ends_it(tmp_path, write, convention):
    tables = tables_of(write(tmp_path / "a.zarr"))
    (warning,) = [text for text in warnings_for(tables, with_notes=True) if "convention:" in text]
    remedy = remedy_in(warning, "actions")
    assert remedy["actions"]["convention"] == convention
    assert warnings_for(tables, **remedy) == []


def test_episodes_that_record_another_camera_are_named(tmp_path):
    eva(tmp_path / "a.zarr")
    eva(tmp_path / "b.zarr", CAMERAS | {"right": somewhere(3)})
    extrinsics = {side: each.tolist() for side, each in CAMERAS.items()}
    actions = {"convention": "camera_frame", "extrinsics": extrinsics}
    (warning,) = warnings_for(tables_of(tmp_path), actions=actions)
    assert remedy_in(warning, "episodes") == {"episodes": {"exclude": ["1"]}}
    np.testing.assert_allclose(
        remedy_in(warning, "extrinsics")["extrinsics"]["right"], somewhere(3)[:3], atol=1e-4
    )


def test_euler_angles_and_steps_are_no_poses_to_reach():
    rows, actions = rows_of([path(0, 30)], "vector"), {"convention": "relative_pose"}
    names = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")
    (warning,) = warnings_for([Table(30, 10, rows, rows, state_names=names)], actions=actions)
    assert "roll, pitch, yaw" in warning and "rotation" in warning
    (warning,) = warnings_for([Table(29, 10, rows[:-1], np.diff(rows, axis=0))], actions=actions)
    assert "probably a step" in warning
    assert warnings_for([Table(29, 10, rows[:-1], rows[1:])], actions=actions) == []


def test_episodes_without_extrinsics_are_named_among_those_of_another_rig(tmp_path):
    eva(tmp_path / "a.zarr")
    write_eva(tmp_path / "b.zarr", 1, 5, CAMERAS)
    tables = tables_of(tmp_path)
    actions = {"convention": "camera_frame", "extrinsics": tables[0].extrinsics}
    (warning,) = warnings_for(tables, actions=actions)
    assert remedy_in(warning, "episodes") == {"episodes": {"exclude": ["1"]}}
    assert warnings_for(tables[1:], actions=actions) == []


@pytest.mark.parametrize("actions", [{}, {"convention": "camera_frame", "extrinsics": "x5Dec13_2"}])
def test_a_released_store_does_not_vouch_for_egoverses_own_rig(tmp_path, actions):
    (table,), (episode,) = tables_of(eva(tmp_path / "a.zarr")), random_episodes((5,))
    episode.state, episode.action = table.state, table.action
    store = write_store(tmp_path / "store", [episode])

    def told(about):
        names = {"state_names": table.state_names, "action_names": table.action_names}
        manifest = store.manifest.model_copy(update=names | {"about": about})
        _, found = examine_store(Store(store.path, manifest), DatasetConfig(source="unused", actions=actions))
        return " ".join(each.text for each in found)

    assert "egopipe inspect" in told({}) and "record no extrinsics" not in told({})
    assert "egopipe inspect" not in told({"marks": {}})
