"""`init` with people's recordings and a robot's, and the checks of joints against their URDF."""

import re
from dataclasses import replace

import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from egopipe import InputError
from egopipe.actions import ActionSpace
from egopipe.config.actions import ActionSettings
from egopipe.config.datasets import DatasetConfig
from egopipe.config.layers import file_layer
from egopipe.config.loading import validated
from egopipe.config.people import taught_robots
from egopipe.config.urdf import UrdfSettings
from egopipe.data.checks.examine import Checker
from egopipe.data.proposal import CHECK, propose_actions
from egopipe.data.sources.episode import Table
from egopipe.data.step_proposal import propose_steps
from tests.support.arms import JAW, SMALL, SMALL_NAMES, urdf
from tests.support.models import make_robot, write_model
from tests.support.motions import remedy_in
from tests.support.people import Person, write_egodex
from tests.support.projects import Project
from tests.support.reaching import FRAMES, motion, palm, write_recordings, write_stepping

BOTH = "--source", "headset", "--source", "pick"


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    write_recordings(folder, 2, 2)
    return Project(folder)


def test_people_and_a_robot_get_one_run_and_its_ab_test(here, tmp_path):
    told = here.say("init", tmp_path, *BOTH, "--urdf", "so101.urdf")
    config = validated([file_layer(tmp_path / "config/config.yaml")])
    assert taught_robots(config.run("compact"), config.datasets) == {"headset": "pick"}
    assert (config.abtests["people"].a, config.abtests["people"].b) == ({"datasets": {"pick": 1}}, {})
    assert config.dataset("headset").action == ("right",) and config.dataset("pick").images.crop is None
    actions = config.dataset("pick").actions
    assert (actions.urdf.file, actions.urdf.unit) == (str(here.root / "so101.urdf"), "degrees")
    assert actions.gripper_range[0] == pytest.approx(5, abs=0.1) and actions.ticks == actions.horizon
    seen = np.linalg.inv([*actions.extrinsics["right"], (0, 0, 0, 1)]) @ palm(motion(0, FRAMES)[15])[:, 3]
    assert np.abs(seen[:2]).max() < seen[2] / 3  # the guessed camera has the gripper in view
    assert "actions.extrinsics" in told and "stop" not in told and "abtests/people" in told
    assert "`task`" not in told


@pytest.fixture
def stop(here, tmp_path, monkeypatch):
    """Returns what stops the training of a new project, given some settings."""

    def begin(*_):
        raise InputError("It trains.")

    monkeypatch.setattr("egopipe.stages.train.run.run_training", begin)
    here.say("init", tmp_path, *BOTH, "--urdf", "so101.urdf")
    return lambda *sets: Project(tmp_path).say(
        "train", "--run=compact", *(f"--set={each}" for each in sets), status=2
    )


def guesses_in(told):
    found = re.findall(r"guessed_calibration: actions\.(\S+)", told)
    assert bool(found) != ("It trains." in told), told
    return found


@pytest.mark.setting("datasets.*.guessed")
def test_a_guess_stops_training_with_people_until_it_is_changed_or_accepted(stop, tmp_path):
    assert guesses_in(stop()) == ["extrinsics", "urdf.unit", "gripper_range"]
    assert guesses_in(Project(tmp_path).say("abtest", "--name=people", status=2))  # before its first arm
    assert "guess" not in Project(tmp_path).say("convert", "--dataset=pick")
    assert not guesses_in(stop("datasets.pick.guessed=[]"))

    camera = "datasets.pick.actions.extrinsics={right: {at: [-0.05, 0, 0.5], looks_at: [0.25, 0, 0.1]}}"
    measured = camera, "datasets.pick.actions.gripper_range=[0, 100]"
    told = stop(*measured)
    assert guesses_in(told) == ["urdf.unit"]
    assert not guesses_in(stop(*measured, "datasets.pick.actions.urdf.unit=percent"))
    accept = f"datasets.pick.accept={remedy_in(told, 'accept')['accept']}"
    assert not guesses_in(stop(*measured, accept))
    assert "extrinsics" in guesses_in(stop(accept))


def test_a_robot_alone_trains_on_a_guess_unless_it_starts_from_people(stop, tmp_path):
    alone = "runs.compact.datasets=pick"
    assert not guesses_in(stop(alone))
    first = "runs.first={datasets: pick, model: {name: compact}}"
    assert not guesses_in(stop(alone, first, "runs.compact.init_from=results/first/model.ckpt"))
    own = validated([file_layer(tmp_path / "config/config.yaml")]).dataset("pick").actions.extrinsics
    for name, actions, state_dim, action_dim in (
        ("itself", {"convention": "camera_frame", "extrinsics": own}, 8, 8),
        ("people", {"convention": "egocentric"}, 21, 14),
    ):
        robot = make_robot(actions=actions, state_dim=state_dim, action_dim=action_dim)
        start = write_model(tmp_path / f"{name}.ckpt", [robot])
        assert bool(guesses_in(stop(alone, f"runs.compact.init_from={start}"))) == (name == "people")


@pytest.mark.parametrize(("factor", "is_guessed"), [(1, True), (4, False), (np.pi / 180, False)])
def test_the_unit_is_a_guess_only_if_it_could_be_percent(here, factor, is_guessed):
    path = np.float32(motion(0, FRAMES + 1) * factor)
    table = Table(FRAMES, 30, path[:-1], path[1:], state_names=SMALL_NAMES, action_names=SMALL_NAMES)
    chosen = propose_actions([("0", table)], UrdfSettings(file=str(here.root / "so101.urdf")))
    assert chosen["urdf"].reason.startswith(CHECK) == is_guessed


def test_tasks_in_other_words_get_a_warning(here, tmp_path):
    write_egodex(tmp_path / "headset/0.hdf5", Person(0, 20), llm_description="Reach for the green cube.")
    assert "`task`" in here.say(
        "init", tmp_path / "lab", "--source", tmp_path / "headset", "--source", "pick"
    )


def test_without_a_urdf_it_says_that_joints_do_not_line_up(here, tmp_path):
    told = here.say("init", tmp_path, *BOTH)
    assert "--urdf" in told and "displacements" in told
    config = yaml.safe_load((tmp_path / "config/config.yaml").read_text())
    assert config["runs"]["compact"]["datasets"] == {"pick": 1, "headset": 1}


@pytest.mark.parametrize(("turns", "guesses"), [(False, ["extrinsics"]), (True, ["extrinsics", "step_size"])])
def test_a_robot_that_takes_displacements_is_lined_up_by_its_measured_steps(here, tmp_path, turns, guesses):
    source, lab = write_stepping(tmp_path / "steps", 0.025, turns), tmp_path / "lab"
    assert "do not line up" not in here.say("init", lab, "--source", "headset", "--source", source)
    config = validated([file_layer(lab / "config/config.yaml")])
    assert taught_robots(config.run("compact"), config.datasets) == {"headset": "steps"}
    assert config.dataset("steps").actions.step_size == (0.025, 0.25)[: 1 + turns]
    assert guesses_in(Project(lab).say("train", "--run=compact", status=2)) == guesses


def test_steps_are_left_as_they_are_without_people_or_in_millimetres(here, tmp_path):
    for unit, people in (1, ()), (1000, ("--source", "headset")):
        source, lab = write_stepping(tmp_path / f"{unit}/steps", 0.025, unit=unit), tmp_path / f"lab{unit}"
        assert ("do not line up" in here.say("init", lab, "--source", source, *people)) == bool(people)
        assert not validated([file_layer(lab / "config/config.yaml")]).dataset("steps").actions.relative


@pytest.mark.parametrize(
    ("names", "is_a_hand"),
    [
        (["ee.x", "ee.y", "ee.z", "gripper"], True),
        ([f"robot0_eef_pos[{n}]" for n in range(3)] + ["gripper"], True),
        (["shoulder", "elbow", "wrist", "gripper"], False),
        ([f"joint_{n}" for n in range(4)], False),
    ],
)
def test_the_velocities_of_named_joints_are_not_taken_for_a_hands_steps(names, is_a_hand):
    state = np.float32(np.sin(np.arange(41)[:, None] / (5, 6, 7, 8)))
    table = Table(40, 30, state[:-1], np.diff(state, axis=0), ("",), state_names=tuple(names))
    assert bool(propose_steps([table])) == is_a_hand


def reaching_out(width=4, **names):
    """Return the table of a hand that moves away from its base, by steps in metres."""
    state = np.float32(0.2 + np.outer(1 - np.cos(np.linspace(0, np.pi, 61)), 0.1 / np.arange(1, width + 1)))
    return Table(60, 30, state[:-1], np.diff(state, axis=0), ("",), **names)


def test_targets_in_millimetres_are_not_taken_for_steps():
    table = reaching_out()
    assert propose_steps([table])["step_size"].value == 1
    assert not propose_steps([replace(table, action=1000 * (table.state + table.action))])


@pytest.mark.parametrize(
    ("state", "action", "is_a_hand"),
    [
        ("hand_x hand_y hand_z gripper_opening", "delta_x delta_y delta_z gripper_effort", True),
        ("x y z finger_joint", "world_vector.0 world_vector.1 world_vector.2 open", True),
        ("", "joint_0 joint_1 joint_2 gripper", False),
        ("", "dx dy dz dyaw", False),
        ("x y z qw", "", False),
        ("ee_pos.0 ee_pos.1 ee_pos.2 joint_states.6", "", False),
    ],
)
def test_names_that_show_joints_or_no_gripper_rule_steps_out(state, action, is_a_hand):
    table = reaching_out(state_names=tuple(state.split()) or None, action_names=tuple(action.split()) or None)
    assert bool(propose_steps([table])) == is_a_hand


def test_a_left_arms_steps_get_the_camera_of_that_side():
    names = tuple(f"left.{part}" for part in ("x", "y", "z", "roll", "pitch", "yaw", "gripper"))
    chosen = propose_steps([reaching_out(7, state_names=names, action_names=names)])
    settings = ActionSettings(**{key: each.value for key, each in chosen.items()})
    assert ActionSpace(settings, 7, 7, names, names).names(names, names)[0][0] == "left_x"


def test_steps_in_metres_are_guessed_to_turn_in_radians():
    assert propose_steps([reaching_out(7)])["step_size"].value == [1, 1]


@pytest.mark.parametrize(("degrees", "is_lined_up"), [(10, True), (45, False)])
def test_steps_along_other_axes_than_the_states_are_not_lined_up(degrees, is_lined_up):
    angles = np.arange(201)[:, None] / 5
    state = np.float32(0.2 * np.hstack([np.cos(angles), np.sin(angles), np.ones((201, 2))]))
    action = np.diff(state, axis=0)
    action[:, :3] = Rotation.from_euler("z", degrees, degrees=True).apply(action[:, :3])
    assert bool(propose_steps([Table(200, 30, state[:-1], action, ("",))])) == is_lined_up


def test_joints_of_other_names_are_given_on_the_command_line(here, tmp_path):
    numbered = [(str(number), *rest) for number, (_, *rest) in enumerate(SMALL, 1)]
    (tmp_path / "arm.urdf").write_text(urdf((numbered, JAW)))
    command = "init", tmp_path, "--source", "pick", "--urdf", tmp_path / "arm.urdf"
    assert "--joints" in here.say(*command, status=2)
    here.say(*command, "--joints", "1,2,3,4,5,gripper")
    written = yaml.safe_load((tmp_path / "config/config.yaml").read_text())["datasets"]["pick"]["actions"]
    assert written["urdf"] == {"file": "arm.urdf", "joints": [*"12345", "gripper"], "unit": "degrees"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--source", "pick", "--source", "pick"), "parent folder"),
        (("--source", "headset", "--urdf", "so101.urdf"), "records joints"),
        (("--source", "pick", "--urdf", "absent.urdf"), "absent.urdf"),
        (("--urdf", "so101.urdf"), "--source"),
    ],
)
def test_sources_that_do_not_go_together_write_nothing(here, tmp_path, options, cause):
    assert cause in here.say("init", tmp_path / "new", *options, status=2)
    assert not (tmp_path / "new/config").exists()


@pytest.mark.parametrize(
    ("change", "keys", "subjects"),
    [
        (lambda rows: rows, {}, []),
        (lambda rows: rows, {"unit": "radians"}, ["unit"]),
        (lambda rows: rows * [*np.radians([1] * 5), 1], {}, ["unit"]),
        (lambda rows: rows + np.array([0, 180, 0, 0, 0, 0]), {}, ["limits"]),
        (lambda rows: rows * [1, 1, 1, 1, 1, 0.0004], {}, ["gripper range"]),
        (lambda rows: rows * [1, 1, 1, 1, 1, 40], {}, ["gripper range"]),
        (lambda rows: np.stack([rows[0], rows[1] - rows[0] * [1, 1, 1, 1, 1, 0]]), {}, ["steps"]),
    ],
)
def test_joints_that_do_not_fit_the_urdf_stop_training(here, change, keys, subjects):
    actions = {"convention": "camera_frame", "extrinsics": {"right": np.eye(4).tolist()}}
    actions["urdf"] = {"file": str(here.root / "so101.urdf"), "unit": "degrees"} | keys
    checker = Checker(DatasetConfig(source="unused", actions=actions | {"gripper_range": (0, 100)}))
    path = motion(0, FRAMES + 1)
    state, action = np.float32(change(np.stack([path[:-1], path[1:]])))
    checker.add("0", Table(FRAMES, 30, state, action, state_names=SMALL_NAMES, action_names=SMALL_NAMES))
    assert [each.subject for each in checker.action_findings() if each.kind] == subjects


@pytest.mark.parametrize(("episodes", "share"), [(1, 1), (9, 3), (30, 7)])
def test_peoples_share_follows_their_frames_within_limits_and_the_light_varies(tmp_path, episodes, share):
    write_recordings(tmp_path, 2, episodes)
    Project(tmp_path).say("init", tmp_path / "lab", *BOTH, "--urdf", "so101.urdf")
    run = validated([file_layer(tmp_path / "lab/config/config.yaml")]).run("compact")
    assert run.datasets == {"pick": 1, "headset": share}
    assert run.augment.brightness == 0.3
