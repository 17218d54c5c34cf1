import h5py
import numpy as np
import pytest

from egopipe.base.errors import InputError
from tests.support import formats
from tests.support.converting import convert, dag_for, refusal_of
from tests.support.lerobot import write_lerobot
from tests.support.numbered import numbered_frames, read, shown, states


def table_of(source, **settings):
    return read(source, **settings).episodes[0].table()


def with_csv(root):
    formats.write_video(root / "a.mp4", numbered_frames(0, 0, 4))
    return formats.write_csv(root / "a.csv", 0, 4).parent


SOURCES = {
    "LeRobot": (lambda root: write_lerobot(root, [4], cameras=[]), "observation.state", "action"),
    "ALOHA": (lambda root: formats.write_aloha(root / "e.hdf5", 0, 4), "qpos", "action"),
    "robomimic": (lambda root: formats.write_robomimic(root / "e.hdf5", [4]), "object", "actions"),
    "EgoVerse": (
        lambda root: formats.write_egoverse(root / "a.zarr", 0, 4, block=4),
        "obs_head_pose",
        "left.obs_ee_pose",
    ),
    "replay buffer": (lambda root: formats.write_replay(root / "a.zarr", [4]), "state", "action"),
    "video": (with_csv, "state", "action"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_joins_slices_and_whole_columns_with_their_names(tmp_path, name):
    write, first, second = SOURCES[name]
    source = write(tmp_path)
    whole = table_of(source, state=[first], action=[second])
    cut = table_of(source, state=[f"{first}[-1:]", second, f"{first}[0:2]"], action=[f"{second}[1:]"])
    np.testing.assert_array_equal(cut.state, np.c_[whole.state[:, -1], whole.action, whole.state[:, :2]])
    np.testing.assert_array_equal(cut.action, whole.action[:, 1:])
    assert cut.state_names == (whole.state_names[-1], *whole.action_names, *whole.state_names[:2])
    assert cut.action_names == whole.action_names[1:]


@pytest.fixture
def buffer(tmp_path):
    return formats.write_replay(tmp_path / "push.zarr", [4, 3])


def test_slices_mean_what_they_do_in_python(buffer):
    forms = {
        ":": np.s_[:],
        "0:7": np.s_[:],
        " 2 : -2 ": np.s_[2:-2],
        "::3": np.s_[::3],
        "2::-1": np.s_[2::-1],
    }
    for text, part in forms.items():
        np.testing.assert_array_equal(
            table_of(buffer, state=[f"state[{text}]"]).state, states(0, 4, 7)[:, part]
        )


@pytest.mark.parametrize("part", ["0:8", "-8:", "7:", "3:3", "4:2", "::0", "7::-1"])
def test_an_empty_or_too_long_slice_is_refused_with_the_width(buffer, part):
    with pytest.raises(InputError, match="the column 'state' has 7 dimensions"):
        read(buffer, state=[f"state[{part}]"])


def test_other_mistakes_are_named(buffer):
    message = refusal_of(buffer, {"state": "stat[0:2]"})
    assert "no column 'stat'" in message and "'state'?" in message
    assert "some dimension twice" in refusal_of(buffer, {"state": ["state[0:2]", "state[1:3]"]})


def test_a_column_with_the_name_of_a_slice_wins(tmp_path):
    source = formats.write_aloha(tmp_path / "e.hdf5", 0, 4)
    with h5py.File(source, "a") as file:
        file["observations/qpos[0:2]"] = np.full((4, 1), 5.0)
    state = table_of(source, state=["qpos[0:2]", "qpos[0:1]"]).state
    np.testing.assert_array_equal(state, np.c_[np.full(4, 5), states(0, 4, 14)[:, 0]])


def test_an_episode_of_another_width_is_a_fault_even_if_it_is_the_first(tmp_path):
    files = [formats.write_aloha(tmp_path / f"source/{n}.hdf5", n, 2) for n in range(3)]
    with h5py.File(files[0], "a") as file:
        del file["action"]
        file["action"] = states(0, 2, 16)
    message = refusal_of(tmp_path / "source", {"action": "action[-1:]"})
    assert (
        "1 of 3 episodes" in message
        and "0.hdf5 have 16 dimensions" in message
        and "14 were expected" in message
    )


def test_what_is_cut_away_neither_faults_nor_moves(buffer):
    action = formats.zarr.open_array(buffer / "data/action")
    action[:3, 0], action[:, 1] = 0, np.nan
    episode = read(buffer, action=["action[:1]"], trim_idle=True).episodes[0]
    assert episode.table().length == len(shown(episode.cameras()["img"])) == 1
    assert convert(buffer, {"action": "action[:1]"}).manifest.about["action_columns"] == ["action[:1]"]


def test_the_store_follows_the_sliced_array(buffer):
    settings = {"state": "state[0:2]"}
    np.testing.assert_array_equal(convert(buffer, settings).episodes[1].state, states(1, 3, 7)[:, :2])
    formats.zarr.open_array(buffer / "data/state")[0] = 1
    assert not dag_for(buffer, buffer.parent / "results", settings).step("convert", "d").is_current()
