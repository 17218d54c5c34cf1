"""EgoDex's files, against the poses from which they were made."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.transform import Rotation

from egopipe.actions import ActionSpace
from egopipe.base.errors import InputError
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import ReadSettings
from egopipe.data.proposal import propose_actions
from egopipe.data.sources import registry
from egopipe.data.sources.opening import checked_table, open_source
from egopipe.layout import Layout
from egopipe.stages.convert import legacy
from tests.support.converting import convert, dag_for, stop_of, warnings_of
from tests.support.people import Person, write_egodex
from tests.support.poses import poses_in, somewhere, written

EGOCENTRIC = {"actions": {"convention": "egocentric", "horizon": 3, "window": 3}}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "egodex"


def opened(source, **settings):
    return open_source(str(source), ReadSettings(**settings), Layout(source.parent / "results"))


def table_of(source, **settings):
    return checked_table(opened(source, **settings).episodes[0])


def space_for(table, **settings):
    actions = ActionSettings(**{"horizon": 3, "window": 3, "convention": "egocentric"} | settings)
    return ActionSpace(
        actions, table.state.shape[1], table.action.shape[1], table.state_names, table.action_names
    )


def test_video_poses_and_grasps_are_stored_together(source):
    people = [write_egodex(source / f"stack_cups/{n}.hdf5", Person(n), fps=20) for n in range(2)]
    store = convert(source)
    assert store.manifest.about["format"] == "EgoDex" and store.cameras == ("video",)
    assert store.manifest.state_names[3] == "head.qw" and store.manifest.action_names[15] == "right.gripper"
    for number, (episode, person) in enumerate(zip(store.episodes, people, strict=True)):
        assert (episode.id, episode.label, episode.fps) == (f"stack_cups/{number}", "stack_cups", 20)
        assert episode.tasks == ("Stack the cups.",)
        np.testing.assert_allclose(poses_in(episode.state[:, :8], 1)[0], person.head, atol=1e-5)
        np.testing.assert_allclose(poses_in(episode.action, 2), list(person.palms.values()), atol=1e-4)
        np.testing.assert_array_equal(episode.state[:, 7:], episode.action)
        grasp = np.interp(person.gaps, (0.02, 0.1), (0, 1))
        np.testing.assert_allclose(episode.action[:, [7, 15]].T, [grasp, grasp], atol=1e-4)
        assert np.abs(episode.frames("video") - np.float32(person.images())).mean() < 1
    assert "egocentric" in stop_of(source) and not stop_of(source, EGOCENTRIC)
    assert propose_actions([("0", table_of(source))])["convention"].value == "egocentric"


def test_a_hand_lines_up_with_a_gripper_that_moves_alike(source):
    person = write_egodex(source / "0.hdf5", Person(0))
    table, camera = table_of(source, action=["right"]), somewhere(5)
    hand = space_for(table)
    chunk = hand.encode_actions(table.state[4:5], table.action[None, 4:7])

    seen = np.linalg.inv(person.head[4]) @ person.palms["right"][4:7]
    np.testing.assert_allclose(chunk[0, :, :6], written(seen, "euler"), atol=1e-4)
    commands = np.column_stack([written(camera @ seen, "quaternion"), table.action[4:7, 7]])
    settings = ActionSettings(
        convention="camera_frame", horizon=3, window=3, extrinsics={"right": camera.tolist()}
    )
    arm = ActionSpace(settings, 8, 8)
    np.testing.assert_allclose(chunk, arm.encode_actions(commands[:1], commands[None]), atol=1e-4)
    assert hand.names(None, table.action_names) == arm.names(None, None)
    back = hand.decode_actions(table.state[4:5], chunk)[0]
    np.testing.assert_allclose(poses_in(back, 1)[0], person.palms["right"][4:7], atol=1e-4)
    np.testing.assert_array_equal(back[:, 7], table.action[4:7, 7])


@pytest.mark.parametrize(
    ("key", "value", "is_lost"),
    [
        ("confidences/rightHand", 0.3, True),
        ("confidences/leftHand", np.nan, True),
        ("confidences/rightThumbTip", 0, True),
        ("confidences/rightThumbTip", 0.1, False),
        ("transforms/leftIndexFingerTip", np.nan, True),
        ("transforms/rightHand", 0, True),
        ("transforms/camera", np.nan, True),
    ],
)
def test_no_sample_holds_a_pose_that_was_not_tracked(source, key, value, is_lost):
    person = Person(0)
    values = np.ones(12) if key.startswith("conf") else person.joints()[key.partition("/")[2]].copy()
    values[6] = value
    write_egodex(source / "0.hdf5", person, {key: values})
    table = table_of(source)
    unusable = np.flatnonzero(~space_for(table).usable_frames(table.state, table.action)).tolist()
    assert unusable == ([] if not is_lost else [6] if "camera" in key else [4, 5, 6])
    assert any("lost" in text for text in table.warnings) == is_lost


def test_files_without_confidences_count_as_tracked(source):
    person = Person(0)
    write_egodex(source / "0.hdf5", person, {f"confidences/{name}": None for name in person.joints()})
    table = table_of(source)
    assert space_for(table).usable_frames(table.state, table.action).all()


def test_a_hand_that_is_never_tracked_is_left_out(source):
    person = write_egodex(source / "0.hdf5", Person(0), {"confidences/leftHand": np.zeros(12)})
    table = table_of(source)
    np.testing.assert_allclose(poses_in(table.action, 1)[0], person.palms["right"], atol=1e-4)
    assert (
        table.state_names[7] == "right.x" and space_for(table).usable_frames(table.state, table.action).all()
    )

    write_egodex(source / "1.hdf5", Person(1))
    table = table_of(source)
    assert table.action.shape[1] == 16 and "`action: [right]`" in " ".join(table.warnings)
    assert table_of(source, episodes={"include": ["0"]}).action.shape[1] == 8


def test_one_hand_is_not_imitated_while_the_other_works(source):
    write_egodex(source / "0.hdf5", Person(0, reaches=(0.002, 0.08)))
    assert not stop_of(source, {"action": ["right"], **EGOCENTRIC})
    assert "right hand does the work" in stop_of(source, {"action": ["left"], **EGOCENTRIC})


@pytest.mark.parametrize(
    ("attributes", "task"),
    [
        ({"which_llm_description": "1"}, "Add it."),
        ({"which_llm_description": "2"}, "Remove it."),
        ({"which_llm_description": 2}, "Remove it."),
        ({"which_llm_description": np.bytes_("2"), "llm_description2": np.bytes_("Ôte".encode())}, "Ôte"),
        ({"which_llm_description": "2", "llm_type": "reset"}, "Add it."),
        ({"which_llm_description": "2", "llm_description2": "None"}, "add remove lid"),
        ({}, "add remove lid"),
        ({"llm_description": "None", "llm_description2": "None", "description": "Shut it."}, "Shut it."),
        (
            {"llm_type": "reset", "llm_description": "Description unavailable.", "task": "pour_tea"},
            "pour tea",
        ),
    ],
)
def test_the_description_is_that_of_the_direction_shown(source, caplog, attributes, task):
    both = {"llm_type": "reversible", "llm_description": "Add it.", "llm_description2": "Remove it."}
    write_egodex(source / "add_remove_lid/0.hdf5", Person(0, 2), **both | attributes)
    assert table_of(source).tasks == (task,) and not caplog.records


def test_resampling_goes_by_the_videos_rate_also_for_the_tables_alone(source):
    person = write_egodex(source / "0.hdf5", Person(0), fps=20)
    layout = Layout(source.parent / "results")
    (episode,) = open_source(str(source), ReadSettings(resample=10), layout, tables_only=True).episodes
    np.testing.assert_allclose(poses_in(episode.table().action, 2)[1], person.palms["right"][::2], atol=1e-4)


def test_a_camera_with_arkits_axes_stops_training(source):
    person = Person(0)
    write_egodex(source / "0.hdf5", person, {"transforms/camera": person.head @ np.diag([1, -1, -1, 1])})
    assert "behind the camera" in stop_of(source, EGOCENTRIC)


def test_without_knuckles_the_wrist_is_read_and_training_stops(source):
    person = write_egodex(source / "0.hdf5", Person(0), {"transforms/rightRingFingerKnuckle": None})
    wrist = poses_in(table_of(source, action=["right"]).action, 1)[0]
    np.testing.assert_allclose(wrist, person.joints()["rightHand"], atol=1e-5)
    assert "knuckles" in stop_of(source, EGOCENTRIC)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"transforms/camera": Person(0).head.transpose(0, 2, 1)}, "Transpose"),
        ({"transforms/camera": Person(0).head @ np.diag([1, 1, -1, 1])}, "transforms/camera"),
        ({"transforms/leftThumbTip": Person(0).head[1:]}, r"leftThumbTip.*\(11, 4, 4\)"),
        ({"confidences/leftHand": np.ones((12, 2))}, "confidences/leftHand"),
    ],
)
def test_arrays_that_are_no_poses_are_refused(source, arrays, cause):
    write_egodex(source / "0.hdf5", Person(0), arrays)
    with pytest.raises(InputError, match=cause) as caught:
        table_of(source)
    assert "0.hdf5" in str(caught.value)


def test_a_damaged_episode_is_skipped_alone(source):
    for number in range(3):
        write_egodex(source / f"{number}.hdf5", Person(number, 4))
    (source / "0.hdf5").write_bytes(b"cut short")
    (source / "2.mp4").unlink()
    assert [each.id for each in convert(source, {"on_bad_episode": "skip"}).episodes] == ["1"]


def test_the_files_own_arrays_and_the_videos_alone_can_still_be_read(source):
    person = write_egodex(source / "0.hdf5", Person(0))
    raw = table_of(source, state=["transforms/camera"], action=["transforms/camera"])
    np.testing.assert_allclose(raw.state, person.head.reshape(12, 16), atol=1e-6)
    assert opened(source, state=[], action=[]).format == "plain video"
    assert opened(source / "0.hdf5").episodes[0].cameras().keys() == {"video"}
    assert table_of(source, action=["right[0:7]"], state=["head", "right[0:7]"]).state.shape == (12, 14)
    with pytest.raises(InputError, match="'right'"):
        opened(source, action=["rihgt"])


@pytest.mark.parametrize(("settings", "stays"), [({}, False), ({"state": [], "action": []}, True)])
def test_an_older_store_is_stale_only_if_it_overlooked_the_poses(source, monkeypatch, settings, stays):
    write_egodex(source / "0.hdf5", Person(0, 4))
    with monkeypatch.context() as older:
        older.setattr(registry, "_BUILT_IN", [each for each in registry._BUILT_IN if "EGODEX" not in each])
        older.setattr(legacy, "_READERS", {"readers": 2})
        assert convert(source, settings).state_dim is None
    with dag_for(source, source.parent / "results", settings) as dag:
        assert dag.step("convert", "d").is_current() == stays
    assert convert(source, settings).state_dim == (None if stays else 23)


def write_pose_table(source, person, order=("qw", "qx", "qy", "qz")):
    """Write a video beside a CSV file of the head's and the right hand's poses."""
    write_egodex(source / "0.hdf5", person)
    (source / "0.hdf5").unlink()
    columns = {"Right_gripper": person.gaps}
    for owner, poses in (("Right", person.palms["right"]), ("Head", person.head)):
        quaternion = dict(
            zip(("qx", "qy", "qz", "qw"), Rotation.from_matrix(poses[:, :3, :3]).as_quat().T, strict=True)
        )
        columns |= {f"{owner}_{axis}": poses[:, n, 3] for n, axis in enumerate("xyz")}
        columns |= {f"{owner}_{part}": quaternion[part] for part in order}
    rows = (",".join(map(json.dumps, row)) for row in np.transpose(list(columns.values())).tolist())
    (source / "0.csv").write_text("\n".join([",".join(columns), *rows]))


def test_a_video_beside_a_table_of_poses_is_a_person_too(source):
    write_pose_table(source, person := Person(0), order=("qx", "qy", "qz", "qw"))
    store = convert(source)
    (episode,) = store.episodes
    np.testing.assert_allclose(poses_in(episode.state[:, :8], 1)[0], person.head, atol=1e-5)
    np.testing.assert_allclose(poses_in(episode.action, 1)[0], person.palms["right"], atol=1e-5)
    np.testing.assert_allclose(episode.action[:, 7], person.gaps, atol=1e-6)
    assert store.manifest.action_names[3] == "right.qw" and "lost" not in warnings_of(store)
    assert "egocentric" in stop_of(source) and not stop_of(source, EGOCENTRIC)

    as_listed = [f"Right_{part}" for part in ("x", "y", "z", "qx", "qy", "qz", "qw")]
    stop = stop_of(source, {"state": ["Head", *as_listed], "action": as_listed, **EGOCENTRIC})
    assert "begin with w" in stop and "Head_qw" in stop


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_tables_fingertips_give_the_grasp_and_its_gaps_are_lost_tracking(source, kind):
    write_pose_table(source, person := Person(0))
    table = pd.read_csv(source / "0.csv").drop(columns="Right_gripper")
    (source / "0.csv").unlink()
    for finger, joint in ("thumb", "rightThumbTip"), ("index", "rightIndexFingerTip"):
        table[[f"Right_{finger}_{axis}" for axis in "xyz"]] = person.joints()[joint][:, :3, 3]
    table.loc[3, "Right_qw"] = table.loc[7, "Right_thumb_x"] = np.nan
    getattr(table, f"to_{kind}")(source / f"0.{kind}", index=False)
    store = convert(source)
    action, tracked = store.episodes[0].action, ~np.isin(np.arange(12), (3, 7))
    assert store.manifest.action_names[7:] == ("right.gripper",) and "lost" in warnings_of(store)
    assert not action[~tracked].any()
    np.testing.assert_allclose(poses_in(action[tracked], 1)[0], person.palms["right"][tracked], atol=1e-5)
    np.testing.assert_allclose(
        action[tracked, 7], np.interp(person.gaps, (0.02, 0.1), (0, 1))[tracked], atol=1e-5
    )


def test_a_table_whose_head_faces_away_stops_training(source):
    person = Person(0)
    person.head = person.head @ np.diag([1, -1, -1, 1])
    write_pose_table(source, person)
    assert "behind the camera" in stop_of(source, EGOCENTRIC)
