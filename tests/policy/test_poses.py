"""A robot that is served poses: its world may lie anywhere, also while a chunk runs."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.linalg import inv
from scipy.spatial.transform import Rotation

from egopipe import load_policy
from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.base.errors import InputError
from egopipe.config.datasets import DatasetConfig
from egopipe.config.rollout import RolloutSettings
from egopipe.data.store import Store
from egopipe.policy.chunking import PlannedActions
from egopipe.policy.observations import CheckedObservation
from egopipe.policy.recorded import recorded_in
from egopipe.policy.safety import FrozenCameraDetector, Guard
from egopipe.sim.wiring import EnvSpec, _rate_fault, wire
from egopipe.stages.evaluate.other_data import refuse_a_misfit
from egopipe.stages.evaluate.scores import score
from egopipe.stages.rollout.run import policy_spec
from egopipe_client.motion import ActionLimiter
from tests.support.clients import answered, patient
from tests.support.held_out import ScriptedPolicy, run_with, split_set
from tests.support.models import make_robot, random_noise
from tests.support.poses import matrices, path, poses_in, rows_of, somewhere, written
from tests.support.rollouts import toy_robot, write_toy_model
from tests.support.serving import serving
from tests.support.stores import random_episodes

UMI = {"convention": "relative_pose", "horizon": 6, "stride": 3}
PATHS = [path(arm, 30) for arm in range(2)]
GREY = np.full((8, 8, 3), 99, np.uint8)


def robot_with(actions=UMI, width=14, **fields):
    own = {"state_dim": width, "action_dim": width, "fps": 60, "recorded": {"targets": [*range(width)]}}
    return toy_robot(actions=actions, **own | fields)


def seeing(state):
    return {"state": state, "images": {"front": GREY}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("umi") / "model.ckpt", robot_with(), max_delay=2)


@pytest.mark.parametrize("chunking", ["plain", "guided", "trained"])
def test_the_actions_move_with_the_robots_world(model, chunking):
    policy, noise = load_policy(model, device="cpu"), random_noise((6, 20))

    def planned(world):
        rows = rows_of([world @ each for each in PATHS], "vector")
        reply = policy.infer(seeing(rows[4]), noise, previous=rows[5:17:3], delay=2, chunking=chunking)
        return poses_in(reply["actions"], 2)

    np.testing.assert_allclose(planned(somewhere(1)), somewhere(1) @ planned(np.eye(4)), atol=2e-3)


def test_the_running_chunk_is_seen_from_where_the_gripper_is_now():
    robot, rows = robot_with(), rows_of(PATHS, "vector")
    previous = PlannedActions([rows[5:17:3]], 2, "guided").encoded(rows[4:5], robot).actions.numpy()
    seen = robot.normalizer.unnormalize_actions(previous)[0, :4, 10:19]
    np.testing.assert_allclose(seen, written(inv(PATHS[1][4]) @ PATHS[1][5:17:3], "6d"), atol=1e-5)
    assert not previous[0, 4:].any()


def test_the_client_ticks_once_for_each_stride_and_starts_from_the_state(model):
    state = rows_of(PATHS, "vector")[0]
    with serving(model) as url, patient(url, max_step=0.01, on_warning="log") as client:
        first = client.step(seeing(state))
        answered(client)
        assert (client.metadata["fps"], client.metadata["rotations"]) == (20, [[3, 4, 5], [10, 11, 12]])
    assert 0 < np.abs(poses_in([first], 2) - poses_in([state], 2)).max() < 0.02


def stretched(of_a_person):
    """Return a robot whose 5 frames become 9 steps, its states, and its actions, which move at one speed."""
    poses = matrices(
        np.arange(9)[:, None] * [0.01, 0, 0] + 0.3, Rotation.from_rotvec(np.outer(range(9), [0, 0, 0.1]))
    )
    rows = np.float32(np.column_stack([written(poses, "quaternion"), np.arange(9) / 10]))
    own = (
        {"convention": "egocentric"}
        if of_a_person
        else {"convention": "camera_frame", "extrinsics": {"left": somewhere(1).tolist()}}
    )
    states = (
        np.hstack([written(somewhere(1)[None], "quaternion").repeat(9, axis=0), rows])
        if of_a_person
        else rows
    )
    targets = [*range(states.shape[1])][-8:]
    actions = own | {"window": 5, "stride": 2, "horizon": 9}
    return robot_with(actions, 8, state_dim=states.shape[1], recorded={"targets": targets}), states, rows


@pytest.mark.parametrize("of_a_person", [False, True])
def test_a_stretched_chunk_comes_back_with_an_action_for_each_frame(of_a_person):
    robot, states, rows = stretched(of_a_person)
    chunk = robot.normalizer.actions(robot.space.encode_actions(states[:1], rows[None, 0:5:2]))
    np.testing.assert_allclose(robot.recorded_actions(states[:1], chunk)[0], rows[:5], atol=1e-5)
    # Three planned ticks give the model's first five steps, of which four lie within a delay of two.
    prefix = PlannedActions([rows[:3]], 2, "guided").encoded(states[:1], robot)
    np.testing.assert_allclose(prefix.actions[0, :5], chunk[0, :5], atol=1e-4)
    assert (int(prefix.held.sum()), bool(prefix.weights[0, 5:].any())) == (4, False)


@pytest.mark.parametrize("of_a_person", [False, True])
def test_the_client_and_a_simulator_play_a_stretched_chunk(tmp_path, of_a_person):
    robot, states, rows = stretched(of_a_person)
    file = write_toy_model(tmp_path / "model.ckpt", robot, max_delay=4)
    with serving(file) as url, patient(url, max_step=0.01, on_warning="log") as client:
        first = client.step(seeing(states[0]))
        answered(client)
        assert [client.metadata[key] for key in ("fps", "horizon", "max_delay")] == [60, 5, 2]
    assert 0 < np.abs(first - rows[0]).max() < 0.02
    env = EnvSpec({"state": states.shape[1:], "front": (8, 8, 3)}, 8, 60, 10, "return", False, {})
    spec = policy_spec(load_policy(file, device="cpu"))
    assert wire(spec, env, RolloutSettings(env="e", execute=3, delay=2, chunking="trained")).fps == 60
    with pytest.raises(InputError, match="the 5 actions"):
        wire(spec, env, RolloutSettings(env="e", execute=6))


@pytest.mark.parametrize("form", ["vector", "quaternion"])
def test_a_limit_on_each_step_does_not_spin_a_gripper_whose_rotation_is_spelt_anew(form):
    rows = rows_of(PATHS[:1], form)
    assert np.abs(np.diff(rows, axis=0)).max() > 1.5
    rotation = list(range(3, rows.shape[1] - 1))
    metadata = {"action_dim": rows.shape[1], "targets": None, "rotations": [rotation], "turns": []}
    motion = ActionLimiter(metadata, 0.2, "last")
    played = motion.simulate(rows[1:], rows[0], 0)
    np.testing.assert_allclose(poses_in(played, 1)[0], PATHS[0][1:], atol=1e-5)


def test_warnings_check_motions_and_grippers_and_not_the_place():
    robot, rows = robot_with(width=7), rows_of(PATHS[:1], "vector")
    chunks = robot.space.encode_actions(rows[:14], rows[np.arange(14)[:, None] + robot.space.offsets])
    summaries = (
        replace(summary, min=values.min(axis=0), max=values.max(axis=0))
        for summary, values in [(robot.stats.state, rows[:, 6:]), (robot.stats.actions, np.vstack(chunks))]
    )
    guard = Guard(replace(robot, stats=NormStats(*summaries)), ["front"])

    def warnings(state, actions):
        return " ".join(guard.warnings(CheckedObservation({"front": GREY}, np.float32(state), ""), actions))

    far = rows_of([somewhere(2) @ PATHS[0]], "vector")
    assert warnings(far[0], far[:18:3]) == ""
    assert "_relative' reaches" in warnings(far[0], rows[:18:3])
    in_millimetres = warnings(far[0] * np.array([1] * 6 + [1000]), far[:18:3])
    assert "'robot0_gripper' is 40" in in_millimetres and "in millimetres" in in_millimetres


def test_evaluating_and_the_history_go_by_the_stride(tmp_path):
    episodes = random_episodes((30, 30))
    for episode, poses in zip(episodes, PATHS, strict=True):
        episode.state = episode.action = rows_of([poses], "vector")
    dataset = split_set(tmp_path, episodes, {"1"}, **UMI)
    wider = ScriptedPolicy(dataset.robot, lambda state, _: state + np.array([0] * 6 + [0.5]))
    entry = score(wider, dataset, run_with())
    assert entry["joints"] == [f"robot0_{part}" for part in ("x", "y", "z", "angle", "gripper")]
    assert entry["seconds_ahead"] == pytest.approx(np.arange(6) * 0.3)
    assert entry["errors"]["policy"]["per_step"][0] == pytest.approx(0.5 / 5, abs=1e-4)
    pairs = [(t, t + ahead) for t in range(30) for ahead in range(0, 18, 3) if t + ahead < 30]
    turns = [np.trace(PATHS[1][now, :3, :3].T @ PATHS[1][then, :3, :3]) for now, then in pairs]
    angle = np.arccos(np.minimum(1, (np.array(turns) - 1) / 2)).mean()
    assert entry["errors"]["hold_still"]["per_joint"][3] == pytest.approx(angle, abs=1e-4)

    remembering = replace(dataset, robot=replace(dataset.robot, history=(-1, 0)))
    (batch,) = remembering.loader(["1"], batch_size=30, threads=1)
    np.testing.assert_array_equal(batch["state"][:, 0], episodes[1].state[np.maximum(0, batch["frame"] - 3)])


def test_a_still_image_is_frozen_only_if_the_pose_clearly_changes(monkeypatch):
    monkeypatch.setattr("egopipe.policy.guards.guard._FROZEN_SECONDS", 0)
    rows = rows_of(PATHS, "quaternion")

    def warnings(states):
        watch = FrozenCameraDetector(Guard(robot_with(width=16), ["front"]))
        return [text for state in states for text in watch.warnings(seeing(state))]

    assert warnings([rows[0], rows[0] + 1e-5, rows[0] * np.tile([1, 1, 1, -1, -1, -1, -1, 1], 2)]) == []
    assert "is frozen" in warnings(rows[:3])[0]


@pytest.mark.parametrize("rate", [60, None])
def test_a_simulator_must_state_the_rate_of_a_stride(rate):
    demand = SimpleNamespace(dataset="d", fps=20, actions=robot_with().actions)
    message = _rate_fault(demand, SimpleNamespace(fps=rate))
    assert "20 actions a second" in message and "recordings' 60" in message
    assert _rate_fault(demand, SimpleNamespace(fps=20)) is None


@pytest.mark.parametrize("told_by", [None, "the config", "an episode"])
def test_evaluating_on_another_rig_is_refused(tmp_path, told_by):
    eva = {"convention": "camera_frame", "extrinsics": "x5Dec13_2"}
    other = {"left": somewhere(1)[:3].tolist()}
    (episode,) = random_episodes((30,))
    episode.state = episode.action = rows_of(PATHS, "quaternion")
    dataset = split_set(tmp_path, [episode], (), **eva)
    marks = {"0": {"extrinsics": other}} if told_by == "an episode" else {}
    store = Store(dataset.store.path, dataset.store.manifest.model_copy(update={"about": {"marks": marks}}))
    actions = eva | {"extrinsics": other} if told_by == "the config" else eva
    trained = SimpleNamespace(robot=dataset.robot)
    with pytest.raises(InputError, match="other extrinsics") if told_by else nullcontext():
        refuse_a_misfit(trained, (), "later", DatasetConfig(source="unused", actions=actions), store)


@pytest.mark.parametrize(
    ("turn", "warns"),
    [
        (Rotation.from_matrix([[0, 0, 1], [-1, 0, 0], [0, -1, 0]]), True),  # EgoVerse's later converter
        (Rotation.from_euler("x", 180, degrees=True), True),
        (Rotation.from_euler("z", 40, degrees=True), False),
    ],
)
def test_a_gripper_must_start_in_the_recordings_axes(tmp_path, turn, warns):
    (episode,) = random_episodes((30,))
    episode.state = episode.action = rows_of(PATHS, "quaternion")
    dataset = split_set(tmp_path, [episode], (), convention="camera_frame", extrinsics="x5Dec13_2")
    robot = replace(dataset.robot, recorded=recorded_in(dataset.store, [episode.id], dataset.robot.space))
    state = np.array(episode.state[0])
    turned = turn * Rotation.from_quat(state[11:15], scalar_first=True)
    state[11:15] = -turned.as_quat(scalar_first=True)
    guard = Guard(robot, ())
    assert bool(guard.start_warnings(state)) == warns
    assert "far outside" in guard.state_warnings(state * np.tile([1000] * 3 + [1] * 5, 2))[0]


def test_a_robot_with_relative_moves_is_warned_where_its_hand_has_never_been():
    rows = np.float32(rows_of(PATHS, "quaternion"))
    moves = {"convention": "camera_frame", "relative": True, "horizon": 1}
    robot = make_robot(
        "arm", moves | {"extrinsics": dict.fromkeys(("left", "right"), np.eye(4).tolist())}, 16, 16
    )
    places = rows[:, [0, 1, 2, 7, 8, 9, 10, 15]]
    usual = Summary(places.mean(axis=0), places.std(axis=0), min=places.min(axis=0), max=places.max(axis=0))
    guard = Guard(replace(robot, stats=replace(robot.stats, state=usual), normalization="zscore"), ())
    assert not any(map(guard.state_warnings, rows))
    drifted = rows[0].copy()
    drifted[10] = rows[:, 10].min() - 2 * np.ptp(places, axis=0).max()
    (warning,) = guard.state_warnings(drifted)
    assert "'right_z' is" in warning and "left" not in warning


def test_displacements_are_never_held_like_positions_even_if_the_state_follows_them(tmp_path):
    (episode,) = random_episodes((30,))
    episode.state = episode.action = np.float32(random_noise((30, 4), 0))
    steps = {"convention": "camera_frame", "relative": True, "step_size": 0.01}
    dataset = split_set(tmp_path, [episode], (), **steps, extrinsics={"right": np.eye(4).tolist()})
    assert recorded_in(dataset.store, [episode.id], dataset.robot.space)["targets"] == [None] * 4
