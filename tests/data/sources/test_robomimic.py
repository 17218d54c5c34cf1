import json

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egopipe.base.errors import InputError
from tests.support.files import truncate
from tests.support.formats import write_robomimic
from tests.support.numbered import assert_exact, digests, fault_of, read


@pytest.fixture
def file(tmp_path):
    return write_robomimic(tmp_path / "lift.hdf5", [3, 4, 5])


@settings(max_examples=6)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.sampled_from([None, "gzip"]))
def test_every_row_and_frame_is_exact(tmp_path_factory, lengths, compression):
    file = write_robomimic(tmp_path_factory.mktemp("robomimic") / "lift.hdf5", lengths, compression)
    assert_exact(read(file), lengths, 9)


def test_demos_go_by_number(tmp_path):
    assert_exact(read(write_robomimic(tmp_path / "lift.hdf5", [2] * 11)), [2] * 11, 9)


def test_what_is_chosen_is_said(file):
    with h5py.File(file, "a") as root:
        root["data/demo_1"].attrs["ep_meta"] = json.dumps({"lang": "lift the cube"})
    source = read(file)
    assert (source.format, source.episodes[0].table().fps) == ("robomimic HDF5", 25)
    assert [episode.table().tasks for episode in source.episodes] == [(), ("lift the cube",), ()]
    assert list(source.episodes[0].cameras()) == ["agentview_image"]
    assert "obs/agentview_depth (depth)" in source.left_out


def test_without_cameras_the_objects_join_the_state(file):
    with h5py.File(file, "a") as root:
        for demo in root["data"].values():
            del demo["obs/agentview_image"]
    assert read(file).episodes[0].table().state.shape == (3, 18)


def test_other_names_and_an_upside_down_mark(file):
    with h5py.File(file, "a") as root:
        root["data"].attrs.clear()
        root["data"].attrs["macros_image_convention"] = "opengl"
        root["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open it"})
        for demo in root["data"].values():
            for part in ("eef_pos", "eef_quat", "gripper_qpos"):
                demo.move(f"obs/robot0_{part}", f"obs/{part}")
    source = read(file)
    assert source.state_columns == ("obs/eef_pos", "obs/eef_quat", "obs/gripper_qpos")
    assert source.episodes[0].table().tasks == ("open it",)
    assert "upside down" in source.warnings[0] and "20 is assumed" in source.notes[0]


def test_a_file_without_observations_says_how_to_get_them(file):
    with h5py.File(file, "a") as root:
        for demo in root["data"].values():
            del demo["obs"]
    source = read(file)
    assert source.episodes[0].table().state is None and "dataset_states_to_obs.py" in source.warnings[0]


def test_more_demos_change_no_id_or_digest(file):
    before = [(episode.id, digests(episode)) for episode in read(file.parent).episodes]
    write_robomimic(file, [3, 4, 5, 6])
    write_robomimic(file.with_name("square.hdf5"), [2])
    after = [(episode.id, digests(episode)) for episode in read(file.parent).episodes]
    assert after[:3] == before and [name for name, _ in after[3:]] == ["lift/demo_3", "square/demo_0"]


def test_faults_stay_with_their_demo_or_file(file):
    truncate(write_robomimic(file.with_name("can.hdf5"), [2]))
    with h5py.File(file, "a") as root:
        del root["data/demo_0/actions"], root["data/demo_1"]
        root["data/demo_1"] = h5py.ExternalLink("can.hdf5", "/data/demo_0")
    cut, lacking, linked, sound = read(file.parent).episodes
    assert "can.hdf5" in fault_of(cut) and "truncated" in fault_of(cut)
    assert "links to another file" in fault_of(linked)
    assert "lacks 'actions' for episode lift/demo_0" in fault_of(lacking)
    assert sound.table().length == 5


def test_a_file_that_only_links_to_another_is_refused(file):
    with h5py.File(file.with_name("link.hdf5"), "w") as root:
        root["data"] = h5py.ExternalLink(file.name, "/data")
    assert "links to another file" in fault_of(read(file.with_name("link.hdf5")).episodes[0])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"fps": 10}, "fps is set to 10, but .* records 25"),
        ({"color_order": "bgr"}, "color_order does not apply"),
    ],
)
def test_settings_that_cannot_apply_are_refused(file, setting, message):
    with pytest.raises(InputError, match=message):
        read(file, **setting)
