"""An ONNX export acts as `infer` does, and the client guards it as a server would."""

import json
import logging
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.commands.export.onnx.arrays import Traced
from egopipe.images import crop_box, rotate_and_flip, rotated_size
from egopipe.models.prompts import pack_prompts
from egopipe.policy.observations import expected_by
from egopipe_client import Client, ClientError, Refused, Unsafe
from egopipe_client.local import LocalPolicy, is_folder
from tests.support.clients import answered
from tests.support.exports import export_file, read
from tests.support.files import ROOT
from tests.support.models import ALOHA_ACTIONS, make_robot, random_noise, random_observation, write_model
from tests.support.rollouts import toy_robot, write_toy_model

TASKS = ["close the jar", "open the jar"]
EDGES = [0.1, 0.2, 0.7, 0.9]
WRAPS = {
    "state[0]": {"unit": "radians", "around": 3.0},
    "action[0]": {"unit": "radians"},
    **{f"state[{n}]": {"unit": "quaternion", "around": [1, 0, 0, 0]} for n in range(1, 5)},
}
MOVES = {"convention": "camera_frame", "extrinsics": "x5Dec13_2", "relative": True, "horizon": 3}
SPACES = {  # the actions' settings, and the widths of the state and the action
    "wraps": ({"horizon": 3, "delta": "0", "wrap": WRAPS}, 6, 2),
    "aloha": (ALOHA_ACTIONS | {"gripper_range": [0.1, 0.8]}, 14, 14),
    "no state": ({"horizon": 3}, 0, 2),
    "one gripper": ({"convention": "relative_pose", "horizon": 3}, 8, 8),
    "two grippers": ({"convention": "relative_pose", "horizon": 3, "rotation": "6d"}, 14, 14),
    "camera": ({"convention": "camera_frame", "extrinsics": "x5Dec13_2", "window": 3, "horizon": 3}, 16, 16),
    "hands": ({"convention": "egocentric", "window": 3, "horizon": 3}, 21, 14),
    "stretched": ({"convention": "egocentric", "window": 5, "stride": 2, "horizon": 4}, 15, 8),
    "moves": (MOVES | {"gripper_range": [1, -1]}, 16, 16),
    "steps": (MOVES | {"step_size": 0.01}, 8, 8),
    "turning steps": (MOVES | {"step_size": [0.05, 0.5]}, 3, 14),
}
EDITED = {
    "cameras": {"front": (14, 12), "wrist": (8, 12)},
    "roles": {"front": "scene", "wrist": "wrist"},
    "history": (-1, 0),
    "tasks": TASKS,
    "per_step": True,
    "joint_order": {"state": [1, 2, 0, 3, 4, 5], "action": [1, 0]},
    "intake": {
        "names": {"top": "front"},
        "views": {"front": [90, "horizontal"], "wrist": [270, "vertical"]},
        "crops": {"front": {"edges": EDGES, "whole": [60, 60]}},
        "state_width": 7,
        "state_kept": [6, 0, 1, 2, 3, 5],
    },
    "recorded": {"state_range": [[-1, 1]] * 6, "action_range": [[-99, 99]] * 2, "action_step": [9, 9]},
}
SMALL = {"image_size": 16, "channels": 4, "keypoints": 2, "width": 32, "depth": 1, "sampling_steps": 2}


def robot_of(space, **fields):
    return make_robot("arm", *SPACES[space], **{"cameras": {"front": (8, 8)}} | fields)


def sent(seed, **changes):
    """Return what the edited robot sends. The crop is one colour, which no filter rounds otherwise."""
    random = np.random.default_rng(seed)
    upright = random.integers(0, 256, (60, 60, 3), np.uint8)
    upright[12:54, 6:42] = random.integers(30, 256, 3)
    images = {"top": np.rot90(upright[:, ::-1]), "wrist": random.integers(0, 256, (12, 8, 3), np.uint8)}
    return {"state": random.uniform(-1, 1, 7), "images": images, "prompt": TASKS[seed % 2]} | changes


def with_past(observation):
    return observation | {"past": [sent(9)]}


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.ptp(expected))


def assert_acts_alike(file, folder, observations, **options):
    policy, local = load_policy(file, device="cpu", **options), LocalPolicy(folder)
    for observation in observations:  # each draws its own noise, from the same seed
        expected, found = policy.infer(observation), local.infer(observation)
        assert_close(found["actions"], expected["actions"])
        assert [text[:40] for text in found["warnings"]] == [text[:40] for text in expected["warnings"]]


@pytest.fixture(scope="module", autouse=True)
def _without_torchs_trace_log():
    """pytest would turn it on, which slows an export."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """The model file and the export of a `compact` whose dataset has every edit."""
    assets = {"tasks.json": json.dumps(TASKS[::-1]).encode()}
    file = tmp_path_factory.mktemp("onnx") / "model.ckpt"
    write_model(file, [robot_of("wraps", **EDITED)], name="compact", assets=assets, frames=2, **SMALL)
    return file, export_file(file, "onnx")


@pytest.mark.parametrize("space", SPACES)
def test_traced_arrays_encode_and_decode_as_numpy_does(space):
    robot, random, untaken = robot_of(space, per_step=True), np.random.default_rng(0), []
    state = random.standard_normal((4, robot.state_dim), np.float32)
    chunks = random.standard_normal((4, robot.actions.horizon, robot.space.model_action_dim), np.float32)
    traced = [Traced(torch.tensor(each), untaken) for each in (state, chunks)]
    np.testing.assert_allclose(robot.model_state(traced[0]).tensor, robot.model_state(state), atol=1e-4)
    assert_close(robot.recorded_actions(*traced).tensor, robot.recorded_actions(state, chunks))
    assert bool(untaken) == robot.space.convention.has_poses and not any(untaken)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", [None, "horizontal", "vertical"])
def test_the_guards_find_the_crop_in_a_frame_that_is_not_upright_yet(degrees, flip):
    intake = {"views": {"front": [degrees, flip]}, "crops": {"front": {"edges": EDGES, "whole": [20, 30]}}}
    frame = np.arange(600).reshape(*rotated_size(20, 30, degrees), 1)
    left, top, right, bottom = crop_box(EDGES, 20, 30)
    kept = rotate_and_flip(frame, degrees, flip)[top:bottom, left:right]
    left, top, right, bottom = expected_by(toy_robot(), ["front"], intake).cameras["front"].box
    assert sorted(frame[top:bottom, left:right].flat) == sorted(kept.flat)


def test_a_model_that_cannot_be_traced_is_refused_before_anything_is_written(tmp_path, capsys):
    out = export_file(write_model(tmp_path / "model.ckpt"), "onnx", status=2)
    assert "egopipe serve" in capsys.readouterr().err and not out.exists()


def test_the_client_tells_a_folder_from_a_server(tmp_path):
    assert all(map(is_folder, [tmp_path, "exports/arm", "./arm", "/mnt/12:00"]))
    assert not any(map(is_folder, ["ws://robot:8000/arm", "robot:8000", "robot"]))
    with pytest.raises(ClientError, match=r"policy\.json.*--format onnx"):
        Client(tmp_path)


@pytest.mark.slow
def test_the_graph_alone_takes_a_batch_as_the_robot_sends_it(edited):
    file, folder = edited
    policy, graph = load_policy(file, device="cpu"), onnxruntime.InferenceSession(folder / "policy.onnx")
    windows = [[sent(seed + 10), sent(seed)] for seed in range(3)]
    feed = {
        "state": np.float32([[each["state"] for each in window] for window in windows]),
        "images.front": np.array([[each["images"]["top"] for each in window] for window in windows]),
        "images.wrist": np.array([[each["images"]["wrist"] for each in window] for window in windows]),
        "noise": random_noise((3, 3, 2)),
        "task": np.array([read(folder / "policy.json")["tasks"].index(now["prompt"]) for _, now in windows]),
    }
    expected = policy.infer_batch([policy.with_past(window) for window in windows], feed["noise"])
    for state in feed["state"], feed["state"][..., [6, 0, 1, 2, 3, 5]]:
        (actions,) = graph.run(None, feed | {"state": state})
        assert_close(actions, expected)
    for wrong in [
        {"state": np.zeros((3, 2, 8), np.float32)},
        {"images.front": feed["images.wrist"]},
        {"images.wrist": feed["images.front"]},
    ]:
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            graph.run(None, feed | wrong)
    assert not any(str(ROOT).encode() in each.read_bytes() for each in folder.iterdir())


@pytest.mark.slow
def test_the_client_acts_warns_and_refuses_as_infer_does(edited):
    images = sent(0)["images"]
    dark_crop = images["top"].copy()
    dark_crop[6:42, 12:54] = 0
    larger = {name: np.full((3 * each.shape[0], 3 * each.shape[1], 3), 0.5) for name, each in images.items()}
    odd = [{"images": images | {"top": dark_crop}}, {"state": np.full(6, 50.0)}, {"images": larger}]
    assert_acts_alike(*edited, [with_past(each) for each in [sent(1), *(sent(0, **own) for own in odd)]])
    policy, local = load_policy(edited[0], device="cpu"), LocalPolicy(edited[1])
    assert "'front' is black" in local.infer(with_past(sent(0, **odd[0])))["warnings"][0]
    for wrong, cause in [
        ({"state": [0, 1]}, "shape"),
        ({"state": [np.nan] * 6}, "NaN"),
        ({"images": images | {"top": images["top"][:12, :14]}}, "cropped already"),
        ({"images": images | {"wrist": images["top"]}}, "another shape"),
        ({"prompt": "shake the jar"}, "the jar'"),
        ({"prompt": None}, "no prompt"),
    ]:
        for each, error in (policy, InputError), (local, Refused):
            with pytest.raises(error, match=cause):
                each.infer(with_past(sent(0, **wrong)))
    alone = sent(0, images={"top": images["top"]})
    with pytest.raises(Refused, match=r"'wrist'.*egopipe serve"):
        local.infer(alone | {"past": [alone]})


@pytest.mark.slow
def test_the_client_plays_a_folder_and_stops_at_a_frozen_camera(edited, monkeypatch):
    monkeypatch.setattr("egopipe_client.guards.guard._FROZEN_SECONDS", 0)
    policy = load_policy(edited[0], device="cpu")
    with Client(edited[1], fps=0.01, pace=False, execute=1, max_step=np.inf, hold="last") as client:
        assert_close(client.step(sent(0)), policy.infer(policy.with_past([sent(0)]))["actions"][0])
        with pytest.raises(Unsafe, match="frozen"):
            for tick in range(6):
                answered(client)
                client.step(sent(0, state=np.full(7, tick / 10)))
    with pytest.raises(ClientError, match="plain"):
        Client(edited[1], chunking="guided")


@pytest.mark.slow
def test_the_client_needs_no_torch_and_refuses_a_damaged_folder(edited, tmp_path):
    folder = shutil.copytree(edited[1], tmp_path / "copy")
    program = "import sys, egopipe_client as c; c.Client(sys.argv[1], hold='last'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program, folder], cwd=ROOT / "client", text=True)
    assert {"torch", "egopipe", "onnx", "onnxruntime"} & set(loaded.split()) == {"onnxruntime"}
    graph = bytearray((folder / "policy.onnx").read_bytes())
    graph[-99] ^= 1
    (folder / "policy.onnx").write_bytes(graph)
    with pytest.raises(ClientError, match=r"policy\.onnx is damaged"):
        Client(folder)
    (folder / "policy.json").write_text('{"format_version": 1}')
    with pytest.raises(ClientError, match=r"policy\.json is damaged"):
        Client(folder)


@pytest.mark.long
def test_the_client_keeps_to_the_recordings_start_rate_and_words(tmp_path):
    recorded = {"action_range": [[-99, 99]] * 2, "action_start": [[50, 50]] * 2, "fps_is_guessed": True}
    robot, tasks = (
        toy_robot(recorded=recorded, tasks=["close the jar\n", "open"]),
        b'["close the jar\\n", "open"]',
    )
    file = write_model(
        tmp_path / "model.ckpt", [robot], name="compact", assets={"tasks.json": tasks}, **SMALL
    )
    folder = export_file(file, "onnx")
    with pytest.raises(ClientError, match="guess"):
        Client(folder, hold="last")
    with Client(folder, fps=10, max_step=1, hold="last") as client:
        first = client.step(random_observation(robot) | {"prompt": robot.tasks[0]})
    np.testing.assert_allclose(first, [49, 49])


@pytest.mark.long
def test_a_graph_that_acts_otherwise_is_not_published(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("egopipe.commands.export.onnx.graph._tensor", lambda traced: _skewed(traced.tensor))
    file = write_toy_model(tmp_path / "model.ckpt", sampling_steps=1)
    export_file(file, "onnx", status=2)
    assert "actions differ" in capsys.readouterr().err and list(tmp_path.iterdir()) == [file]


def _skewed(tensor):
    return tensor * 1.01 if tensor.is_floating_point() else tensor


@pytest.mark.long
@pytest.mark.parametrize("space", ["aloha", "no state", "two grippers", "camera", "hands", "moves"])
def test_each_convention_reaches_the_graph(tmp_path, space):
    robot = robot_of(space)
    file = write_toy_model(tmp_path / "model.ckpt", robot, sampling_steps=1)
    folder, observations = export_file(file, "onnx"), [random_observation(robot, seed) for seed in range(3)]
    far = observations[0] | {"state": 1000 * observations[0]["state"]}
    assert_acts_alike(
        file, folder, [*observations, far] if space in ("two grippers", "moves") else observations
    )
    if robot.space.convention.has_poses:
        with pytest.raises(Refused, match="lost tracking"):
            LocalPolicy(folder).infer(far | {"state": np.full(robot.state_dim, 1e9)})


@pytest.mark.long
def test_hpt_exports_one_of_its_robots_with_prompts_of_any_length_and_a_hidden_state(tmp_path):
    arm = toy_robot(tasks=TASKS, cameras={"front": (12, 16)}, hides_state=True)
    robots = [replace(arm, name="other", hides_state=False), arm]
    assets = pack_prompts({task: torch.tensor(random_noise((3 + n, 8), n)) for n, task in enumerate(TASKS)})
    own = {"text_encoder": "absent", "heads": "shared", "action_slots": {"arm": [2, 0]}, "sampling_steps": 2}
    file = write_model(tmp_path / "model.ckpt", robots, name="hpt", ema=True, assets=assets, **own)
    folder = export_file(file, "onnx", "--robot=arm", "--no-ema")
    observations = [random_observation(arm, n) | {"prompt": task} for n, task in enumerate(TASKS)]
    assert_acts_alike(file, folder, observations, dataset="arm", ema=False)
