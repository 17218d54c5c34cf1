"""The warnings of a request that is unlike the recordings."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from egopipe import load_policy
from egopipe.policy.guards.ranges import Limits
from egopipe.policy.observations import CheckedObservation
from egopipe.policy.recorded import recorded_in
from egopipe.policy.safety import FrozenCameraDetector, Guard
from tests.support.converting import convert
from tests.support.lerobot import edit_tables, write_lerobot
from tests.support.models import make_robot, random_observation, write_model
from tests.support.rollouts import write_toy_model
from tests.support.serving import ask, client, serving

JOINTS = ["pan", "lift", "elbow", "gripper"]
DEGREES = np.array([[-60, 50], [-100, 20], [30, 95], [5, 40]])
POSE = np.array([10, -70, 80, 20])
TICKS = 2048 + DEGREES * 4096 / 360
GREY = np.full((8, 8, 3), 99, np.uint8)


def arm(ranges=DEGREES, actions=None, recorded=None, **fields):
    ranges = np.asarray(ranges).tolist()
    recorded = {"state_range": ranges, "action_range": ranges, **(recorded or {})}
    named = {"state_names": JOINTS, "action_names": JOINTS, "cameras": {"top": (8, 8), "wrist": (8, 8)}}
    return make_robot("arm", actions or {"horizon": 3}, 4, 4, recorded=recorded, **named | fields)


def warnings(robot, state=POSE, actions=None, frames=None):
    seen = CheckedObservation(frames or {"top": GREY, "wrist": GREY}, np.float32(state), "")
    middle = np.mean(robot.recorded["action_range"], axis=1)[None]
    return Guard(robot, list(robot.cameras)).warnings(seen, middle if actions is None else np.array(actions))


@pytest.mark.parametrize(
    ("ranges", "state", "guess"),
    [
        (TICKS, POSE, "in degrees where the recordings are in servo ticks."),
        (DEGREES, 2048 + POSE * 4096 / 360, "in servo ticks where the recordings are in degrees."),
        (np.radians(DEGREES), POSE, "in degrees where the recordings are in radians"),
        (DEGREES, np.radians(POSE), "in radians where the recordings are in degrees"),
        ([[0.3, 0.6]] * 4, [450] * 4, "in millimetres where the recordings are in metres."),
        ([*DEGREES[:3], [0, 1]], [*POSE[:3], 80], "in percent where the recordings are in fractions of 1"),
    ],
)
def test_other_units_are_guessed(ranges, state, guess):
    (text,) = warnings(arm(ranges), state)
    assert guess in text


def test_only_a_joint_that_is_far_outside_is_named_and_no_unit_is_made_up():
    assert warnings(arm(), [70, -70, 80, 20]) == []
    assert warnings(arm(), [10, -70, -60, 20]) == [
        "The state is far outside the recorded range: 'elbow' is -60 (recorded 30 to 95). Check its units, "
        "the order of its joints and the robot's calibration."
    ]
    (text,) = warnings(arm(), actions=[POSE, [10, 300, 80, 20]])
    assert text.startswith(
        "The actions are far outside the recorded range: 'lift' reaches 300 (recorded -100"
    )


def test_a_parked_joint_may_lie_a_little_elsewhere_and_a_wrapped_one_anywhere():
    assert warnings(arm([*DEGREES[:3], [17, 17]])) == []
    assert (
        warnings(
            arm(actions={"horizon": 3, "wrap": {"state[0]": {"unit": "degrees", "around": 0}}}),
            [730, *POSE[1:]],
        )
        == []
    )


def test_cameras_are_checked_against_what_training_had():
    dark = {"top": GREY // 9, "wrist": GREY}
    assert "'top' is black" in warnings(arm(), frames=dark)[0]
    assert "'wrist' is missing" in warnings(arm(), frames={"top": GREY})[0]
    assert warnings(arm(recorded={"often_black": ["top"]}), frames=dark) == []
    assert warnings(arm(sometimes_absent=["wrist"]), frames={"top": GREY}) == []


@pytest.mark.parametrize(
    ("motion", "seconds", "frozen"), [(0.01, 0.3, []), (10, 0.3, [2, 3]), (10, 0.02, [])]
)
def test_an_image_is_frozen_only_if_it_stays_while_the_robot_moves(monkeypatch, motion, seconds, frozen):
    clock = (seconds * (n // 2) for n in range(12))  # it is read once for each camera
    monkeypatch.setattr("egopipe.policy.guards.guard.time", SimpleNamespace(monotonic=clock.__next__))
    watch = FrozenCameraDetector(Guard(arm(), ["top", "wrist"]))
    found = [
        list(
            watch.warnings({"state": POSE + motion * n, "images": {"top": GREY + n // 4, "wrist": GREY + n}})
        )
        for n in range(6)
    ]
    assert [number for number, texts in enumerate(found) if texts] == frozen
    assert all("'top' is frozen" in text for texts in found for text in texts)


def test_a_robot_whose_joints_all_wrap_is_seen_to_move():
    wrap = {f"state[{n}]": {"unit": "degrees", "around": 0} for n in range(4)}
    guard = Guard(arm(actions={"horizon": 3, "wrap": wrap}), ["top"])
    assert guard.has_moved(POSE, POSE + 20) and not guard.has_moved(POSE, POSE + 0.1)


@pytest.mark.parametrize(
    ("strict", "on_warning", "gets"),
    [
        (None, None, "an error"),
        (None, "stop", "warnings"),
        (None, "log", "actions"),
        (True, "log", "an error"),
        (False, None, "actions"),
    ],
)
def test_a_request_with_a_warning_gets_actions_only_if_someone_asked_for_that(
    tmp_path, capsys, monkeypatch, strict, on_warning, gets
):
    monkeypatch.setattr("egopipe.policy.guards.guard._FROZEN_SECONDS", 0)
    robot = arm(TICKS, recorded={"action_range": [[-1e6, 1e6]] * 4})
    sound = random_observation(robot) | {"state": TICKS.mean(axis=1)}
    sound |= {"on_warning": on_warning} if on_warning else {}
    with serving(write_toy_model(tmp_path / "model.ckpt", robot), strict=strict) as url, client(url) as first:
        replies = [ask(first, sound | {"state": POSE + n}) for n in range(2)]
        assert capsys.readouterr().err.count("The state is far outside") == 1
        with client(url) as second:  # the same images a third time, but from another robot
            assert ask(second, sound)["actions"].shape == (3, 4)
        assert "'top' is frozen" in str(ask(first, sound))
    for reply in replies:
        assert "It may be in degrees" in (reply if gets == "an error" else reply["warnings"][0])
        assert (isinstance(reply, dict) and "actions" in reply) == (gets == "actions")
    assert (first.metadata["state_names"], first.metadata["state_range"]) == (JOINTS, TICKS.tolist())


def test_a_training_records_the_ranges_of_its_own_episodes(small):
    small.say("train", "small")
    policy = load_policy(small.root / "results/small/model.ckpt", device="cpu")
    episodes = [each for each in convert(small.source).episodes if each.id != "1"]
    for what in "state", "action":
        rows = np.concatenate([getattr(each, what) for each in episodes])
        np.testing.assert_array_equal(policy.robot.recorded[f"{what}_range"], np.c_[rows.min(0), rows.max(0)])
    found = policy.infer(random_observation(policy.robot) | {"state": [0, 500, 0]})["warnings"]
    assert "'frame' is 500 (recorded 0 to 8)" in found[0]


def test_a_velocity_is_no_target(tmp_path):
    def move(columns):
        state = np.array(columns["observation.state"])
        columns["action"] = list(np.c_[state[:, 0] + 0.01, np.cos(state[:, 1]), state[:, 2]])

    edit_tables(source := write_lerobot(tmp_path / "source"), move)
    space = make_robot(actions={"horizon": 2}, state_dim=3, action_dim=3).space
    assert recorded_in(convert(source), ["0", "1", "2"], space)["targets"] == [0, None, 2]


def test_an_earlier_model_file_gets_its_ranges_from_its_statistics(tmp_path):
    file = write_model(tmp_path / "model.ckpt", [make_robot()])
    stored = torch.load(file, weights_only=True)
    del stored["robots"][0]["recorded"]
    torch.save(stored | {"format_version": 1}, file)
    robot = load_policy(file).robot
    state, actions = (np.array(robot.recorded[key]) for key in ("state_range", "action_range"))
    joints, stats = [*range(6), *range(7, 13)], robot.stats
    signs = np.where(np.isin(np.arange(14), [1, 2, 8, 9]), -1, 1)[:, None]
    for found, expected in (
        (state, np.c_[stats.state.min, stats.state.max]),
        (actions, np.c_[stats.state.min + stats.actions.min, stats.state.max + stats.actions.max]),
    ):
        np.testing.assert_allclose(found[joints], np.sort(signs * expected)[joints], atol=1e-6)


@pytest.mark.long
@pytest.mark.parametrize("name", ["g1_v30", "agilex_v21", "pusht.zarr"])
def test_no_held_out_frame_of_real_recordings_gets_a_warning(recordings, tmp_path, name):
    """Each episode is held out in turn. The AgileX set has only one, which tries its cameras."""
    seen = {"state": ["state[0:2]"]} if name == "pusht.zarr" else {}
    store = convert(recordings / name, {"images.size": 96} | seen, tmp_path)
    robot = make_robot("real", {"horizon": 8}, store.state_dim, store.action_dim, cameras=store.frame_sizes())
    for episode in store.episodes:
        others = [each.id for each in store.episodes if each is not episode] or [episode.id]
        guard = Guard(replace(robot, recorded=recorded_in(store, others, robot.space)), store.cameras)
        watch, actions = FrozenCameraDetector(guard), episode.action
        films = {camera: episode.frames(camera) for camera in store.cameras}
        for number, state in enumerate(episode.state):
            frames = {camera: film[number] for camera, film in films.items()}
            assert guard.warnings(CheckedObservation(frames, state, ""), actions[number : number + 8]) == []
            assert list(watch.warnings({"state": state, "images": frames})) == []


def test_a_gripper_among_joints_in_degrees_has_a_margin_of_its_own():
    limits = Limits(
        {"of": "state", "ends": [[-90, 90]] * 4 + [[0, 1], [3, 3.001]], "names": [], "turning": []}
    )
    assert (limits.excess(np.array([0, 0, 0, 0, 10, 13])) > 1).tolist() == [False] * 4 + [True, False]
