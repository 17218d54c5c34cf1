"""`init_from` from one body to another, judged by what the new model computes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from egopipe import load_policy
from egopipe.base.errors import InputError
from egopipe.config.runs import RunConfig
from egopipe.models.interface import Observation
from egopipe.policy.model_file import read_model_file
from egopipe.training.initial_model import load_starting_weights, random_model
from tests.support.models import make_robot, write_model
from tests.support.people import Person, write_egodex
from tests.support.poses import somewhere, write_eva
from tests.support.projects import SMALL, Project

MODELS = {
    "compact": {"name": "compact", "width": 128, "depth": 1, "channels": 6, "keypoints": 3, "frames": 2},
    "hpt": {"name": "hpt", "size": "tiny"},
}
ASSETS = {"tasks.json": b'["uncap the pen"]'}
POSE = ("x", "y", "z", "qw", "qx", "qy", "qz", "gripper")
SIZE = (32, 32)
each_model = pytest.mark.parametrize("name", MODELS)


def hands(*sides):
    return [f"{side}.{part}" for side in sides for part in POSE]


def person(*sides):
    actions, names = {"convention": "egocentric", "horizon": 3}, hands(*sides)
    fields = {"action_names": names, "state_names": hands("head")[:7] + names, "cameras": {"video": SIZE}}
    return make_robot("people", actions, 7 + len(names), len(names), **fields)


def gripper(*sides, cameras=("top",)):
    actions = {"convention": "camera_frame", "horizon": 3}
    names = hands(*sides)
    fields = {"action_names": names, "state_names": names, "cameras": dict.fromkeys(cameras, SIZE)}
    actions["extrinsics"] = {side: np.eye(4).tolist() for side in sides}
    return make_robot("robot", actions, len(names), len(names), **fields)


def arm(name, joints, horizon=3, cameras=("top",)):
    fields = {"action_names": joints, "state_names": joints, "cameras": dict.fromkeys(cameras, SIZE)}
    return make_robot(name, {"horizon": horizon}, len(joints), len(joints), **fields)


def started(tmp_path, name, before, after, **changes):
    """Return the starting model, a run's model before it takes those weights, and that model afterwards."""
    settings = MODELS[name] | {"sampling_steps": 1}
    file = write_model(tmp_path / "start.ckpt", before, assets=ASSETS, **settings)
    run = RunConfig(datasets=[each.name for each in after], model=settings | changes, init_from=str(file))
    fresh, model = (random_model(run, after, ASSETS, torch.device("cpu")).eval() for _ in range(2))
    load_starting_weights(run, model, after)
    return read_model_file(file).model(), fresh, model


@torch.no_grad()
def actions(model, robot, state, noise):
    """Return the model's chunk for fixed pictures, given a state (frames, D) and noise (3, D)."""
    frames = torch.rand(1, 2, 3, *SIZE, generator=torch.Generator().manual_seed(0))
    has_history = hasattr(model, "ends")
    images = dict.fromkeys(robot.cameras, frames if has_history else frames[:, 0])
    state = state[None] if has_history else state[:1]
    context = model.host_context(robot.name, ["uncap the pen"], np.zeros((1, 0)), {})
    return model.sample_actions(Observation(robot.name, images, state, context), noise[None])[0]


def inputs(width):
    return torch.randn(5, width, generator=torch.Generator().manual_seed(1)).split([2, 3])


@each_model
def test_one_arm_acts_as_the_persons_hand_of_its_side_did(tmp_path, capsys, monkeypatch, name):
    # HPT adds a constant to each state dimension by its place, which the hands do not share.
    monkeypatch.setattr("egopipe.models.hpt.trunk.positions", lambda n, width, _: torch.zeros(n, width))
    people, robot = person("left", "right"), gripper("right")
    start, _, model = started(tmp_path, name, [people], [robot])
    state, noise = inputs(7)
    both = actions(start, people, *(torch.cat([torch.zeros_like(each), each], 1) for each in (state, noise)))
    torch.testing.assert_close(actions(model, robot, state, noise), both[:, 7:], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(both[:, :7], both[:, 7:], atol=1e-2)
    said = " ".join(capsys.readouterr().err.split())
    assert "the encoder of top (from video)" in said and "Nothing starts anew" in said


@each_model
def test_a_robot_takes_its_own_weights_from_a_co_trained_model(tmp_path, name):
    first, second = arm("first", ["a", "b", "c"]), arm("second", ["a", "b", "c"])
    for after in ([second], [second, first]):
        start, _, model = started(tmp_path, name, [first, second], after)
        for robot in after:
            torch.testing.assert_close(actions(model, robot, *inputs(3)), actions(start, robot, *inputs(3)))
    assert not torch.allclose(actions(start, first, *inputs(3)), actions(start, second, *inputs(3)))


@each_model
def test_hands_in_another_order_go_by_name(tmp_path, name):
    start, _, model = started(tmp_path, name, [person("right", "left")], [gripper("left", "right")])
    key = next(key for key in model.state_dict() if key.endswith(("actions_out.bias", "action_out.bias")))
    before, after = (each.state_dict()[key].reshape(-1, 2, 7) for each in (start, model))
    torch.testing.assert_close(after, before.flip(1))


@pytest.mark.parametrize(
    ("robot", "is_kept"), [(gripper("left"), True), (arm("robot", [f"motor_{n}" for n in range(7)]), False)]
)
def test_a_right_hand_serves_a_left_gripper_but_not_as_many_joints(tmp_path, robot, is_kept):
    start, fresh, model = started(tmp_path, "compact", [person("right")], [robot])
    assert torch.equal(model.ends[0].actions_out.bias, (start if is_kept else fresh).ends[0].actions_out.bias)


@each_model
def test_joints_start_anew_and_the_encoders_and_trunk_are_kept(tmp_path, capsys, name):
    robot = arm("robot", ["waist", "elbow", "wrist"], horizon=4, cameras=("top", "wrist"))
    start, fresh, model = started(tmp_path, name, [person("right")], [robot])
    before, initial, after = (each.state_dict() for each in (start, fresh, model))
    for key, weight in after.items():
        if "_out." in key:
            assert torch.equal(weight, initial[key]), key
        elif key.startswith(("trunk", "blocks", "heads.0.blocks")) or "encoders." in key:
            assert torch.equal(weight, before[key.replace("encoders.1.", "encoders.0.")]), key
    kept, anew = " ".join(capsys.readouterr().err.split()).split("Starting anew")
    assert "the trunk" in kept and "encoder of wrist (from video)" in kept and "outputs" not in kept
    assert "action's waist, elbow, wrist" in anew and "after the first 3" in anew


@each_model
def test_cameras_keep_their_encoders_by_name_and_then_by_role(tmp_path, name):
    before = arm("a", ["x"], cameras=("left_wrist", "side", "top"))
    after = arm("b", ["x", "y"], cameras=("front", "hand", "side"))
    start, _, model = started(tmp_path, name, [before], [after])

    def encoder(model, robot, camera):
        if name == "hpt":
            return model.encoders[model.wirings[robot.name].camera_stems[camera]].state_dict()
        return model.ends[0].encoders[list(robot.cameras).index(camera)].state_dict()

    for now, was in {"front": "top", "hand": "left_wrist", "side": "side"}.items():
        torch.testing.assert_close(encoder(model, after, now), encoder(start, before, was))


def test_a_start_without_cameras_leaves_the_encoders_as_they_were(tmp_path, capsys):
    blind = replace(arm("a", ["x"]), cameras={})
    _, fresh, model = started(tmp_path, "hpt", [blind], [arm("b", ["x"])])
    torch.testing.assert_close(model.encoders.state_dict(), fresh.encoders.state_dict())
    assert "anew: the encoder of top" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("changes", [{"width": 64}, {"keypoints": 4}, {"depth": 2}, {"vision_depth": 4}])
def test_another_network_is_still_refused(tmp_path, changes):
    with pytest.raises(InputError, match=r"does not fit.*`model` settings"):
        started(tmp_path, "compact", [person("left", "right")], [gripper("right")], **changes)


@pytest.mark.long
def test_a_model_of_egodexs_people_is_fine_tuned_on_a_robot(tmp_path):
    cameras = {"left": somewhere(1), "right": somewhere(2)}
    rig = {side: each.tolist() for side, each in cameras.items()}
    for number in range(2):
        write_egodex(
            tmp_path / f"people/{number}.hdf5", Person(number), {"confidences/rightHand": np.arange(12) != 5}
        )
        write_eva(tmp_path / f"robot/{number}.zarr", number, 12, cameras, extrinsics=rig)
    chunks = {"window": 3, "horizon": 3}
    datasets = {
        "people": {"source": "people", "action": ["right"], "actions": chunks | {"convention": "egocentric"}},
        "robot": {"source": "robot", "actions": chunks | {"convention": "camera_frame", "extrinsics": rig}},
    }
    runs = {name: SMALL | {"datasets": name} for name in datasets}
    runs["robot"]["init_from"] = "results/people/model.ckpt"
    project = Project(tmp_path)
    project.config.parent.mkdir()
    project.config.write_text(json.dumps({"datasets": datasets, "runs": runs}))
    said = " ".join(project.say("train", "robot").split())
    assert "robot keeps, from people" in said and "the action's left_x" in said
    assert load_policy(tmp_path / "results/robot/model.ckpt").robot.action_dim == 16
    project.say("evaluate", "--run", "people")
    assert '"right_gripper"' in (tmp_path / "results/people/eval.json").read_text()
    project.say("show", "--dataset", "people", "--run", "people")
    (page,) = (tmp_path / "results/people").rglob("show/people/*.html")
    assert "predicted arm0" in page.read_text()
