"""The action settings that `init` derives."""

import numpy as np
import pytest

from egopipe.config.datasets import DatasetConfig
from egopipe.data.checks.examine import Checker
from egopipe.data.proposal import propose_actions
from egopipe.data.sources.episode import Table
from tests.support.numbered import read
from tests.support.poses import somewhere, write_eva, write_person, write_umi

ARM = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
ALOHA = tuple(f"{side}_{joint}" for side in ("left", "right") for joint in ARM)


def joints(width, length=200):
    """Return the positions from 0 to 1, and those a frame later."""
    waves = 0.5 + 0.5 * np.sin(np.arange(length + 1)[:, None] / 15 + np.arange(width))
    return waves[:-1], waves[1:]


def proposed(*tables):
    """Return the proposal's values, after checking that the dataset's checks agree with them."""
    numbered = [(str(number), table) for number, table in enumerate(tables)]
    values = {key: choice.value for key, choice in propose_actions(numbered).items()}
    checker = Checker(DatasetConfig(source="unused", actions=values))
    for each in numbered:
        checker.add(*each)
    assert [each.text for each in checker.action_findings() if not each.is_note] == []
    return values


def table(state, action, state_names=None, action_names=None, fps=30):
    state = None if state is None else state.astype(np.float32)
    return Table(
        len(action), fps, state, action.astype(np.float32), state_names=state_names, action_names=action_names
    )


def test_only_targets_of_joints_are_relative():
    now, later = joints(4)
    assert proposed(table(now, later))["delta"] == "0-3"
    assert proposed(table(now, np.column_stack([later[:, :3], (later - now)[:, 3]])))["delta"] == "0-2"
    assert proposed(table(now, later - now))["delta"] is None
    assert proposed(table(now, np.column_stack([later[:, 0], (later - now)[:, 1:]])))["delta"] is None
    assert proposed(table(now, 57.3 * later))["delta"] is None
    assert proposed(table(None, later))["delta"] is None


def test_joints_pair_by_name_a_parked_one_counts_and_a_gripper_stays_absolute():
    now, later = joints(4)
    now[:, 2] = later[:, 2] = 0.3
    names = ("pan", "lift", "roll", "gripper")
    assert proposed(table(now[:, ::-1], later, names[::-1], names)) == {"horizon": 48, "delta": "0-2"}
    renamed = proposed(table(now, later, ("a", "b", "c", "d"), names))
    assert (renamed["delta"], renamed["delta_from"]) == ("0-2", "position")


def test_an_angle_that_wraps_is_wrapped():
    now, later = (
        np.column_stack([each[:, 0], (2 + 2 * each[:, 1] + np.pi) % (2 * np.pi) - np.pi])
        for each in joints(2, 600)
    )
    assert proposed(table(now, later))["wrap"] == {"action[1]": "radians"}


def test_aloha_gets_its_convention_only_if_its_grippers_fit():
    now, later = joints(14)
    assert proposed(table(now, later, ALOHA, ALOHA)) == {
        "horizon": 48,
        "convention": "aloha",
        "delta": "0-5,7-12",
    }
    assert "convention" not in proposed(table(100 * now, 100 * later, ALOHA, ALOHA))
    assert "convention" not in proposed(table(now, later))


@pytest.mark.parametrize(
    ("fps", "length", "horizon"), [(10, 200, 16), (50, 400, 50), (80, 64, 32), (3, 30, 8)]
)
def test_the_horizon_follows_the_rate_and_the_episodes_length(fps, length, horizon):
    assert proposed(table(*joints(2, length), fps=fps))["horizon"] == horizon


@pytest.mark.parametrize(
    ("write", "convention"),
    [
        (lambda folder: write_umi(folder, [5]), "relative_pose"),
        (lambda folder: write_person(folder, 0, 5, somewhere(0)), "egocentric"),
        (
            lambda folder: write_eva(
                folder, 0, 5, {"right": np.eye(4)}, extrinsics={"right": np.eye(4).tolist()}
            ),
            "camera_frame",
        ),
    ],
)
def test_poses_get_their_convention(tmp_path, write, convention):
    episodes = read(write(tmp_path / "a.zarr"), tables_only=True).episodes
    assert proposed(*(each.table() for each in episodes))["convention"] == convention
