"""Other clients' requests, against models that were trained on datasets with their examples' columns."""

import json

import numpy as np
import pytest

from egopipe import InputError, load_policy
from egopipe.commands.serve.dialects import Dialects, parsed_renames
from tests.support.lerobot import edit_info, edit_tables, encoded, write_lerobot
from tests.support.models import make_robot, random_noise
from tests.support.projects import SMALL, Project
from tests.support.rollouts import write_toy_model
from tests.support.serving import ask, client, serving

RANDOM = np.random.default_rng(0)
A, B, C, D = RANDOM.integers(0, 256, (4, 16, 16, 3), np.uint8)
STATE = RANDOM.uniform(0.2, 0.8, 14)
ALOHA = {"cam_high": A, "cam_left_wrist": B, "cam_right_wrist": C}
DROID = {"exterior_image_1_left": A, "wrist_image_left": B}
DROID_STATE = {"joint_position": STATE[:7], "gripper_position": STATE[7:8]}
UR5_STATE = {"joints": STATE[:6], "gripper": STATE[6:7]}
TASK = {"prompt": "pick"}


def under(prefix, entries):
    return {prefix + key: value for key, value in entries.items()}


def channels_first(images):
    return {name: image.transpose(2, 0, 1) for name, image in images.items()}


# The dataset's state columns and cameras, the request, and the frames that the model should get.
EXAMPLES = {
    "aloha_real": (
        {"observation.state": STATE},
        under("observation.images.", ALOHA),
        {"state": STATE, "images": channels_first(ALOHA | {"cam_low": D})},
        ALOHA,
    ),
    "aloha_sim": (
        {"observation.state": STATE},
        ["observation.images.top"],
        {"state": STATE, "images": channels_first({"cam_high": A})},
        {"top": A},
    ),
    "libero": (
        {"state": STATE[:8]},
        ["image", "wrist_image"],
        under("observation/", {"image": A, "wrist_image": B, "state": STATE[:8]}) | TASK,
        {"image": A, "wrist_image": B},
    ),
    "droid": (
        DROID_STATE,
        [*DROID, "exterior_image_2_left"],
        under("observation/", DROID | dict(reversed(DROID_STATE.items()))) | TASK,
        DROID,
    ),
    "ur5": (
        UR5_STATE,
        ["image", "wrist_image"],
        UR5_STATE | {"base_rgb": A, "wrist_rgb": B} | TASK,
        {"image": A, "wrist_image": B},
    ),
}


def write_example(root, state, cameras):
    def fill(columns):
        rows = len(columns.pop("observation.state"))
        columns |= {key: list(RANDOM.uniform(0, 1, (rows, len(part)))) for key, part in state.items()}
        columns |= {
            key: [{"bytes": encoded(D + n, "PNG"), "path": None} for n in range(rows)] for key in cameras
        }
        columns["task_index"] = [0] * rows

    edit_tables(write_lerobot(root, (9, 8, 7), cameras=()), fill)
    features = {
        key: {"dtype": "float32", "shape": [len(part)], "names": [key]} for key, part in state.items()
    }
    edit_info(root, features=features | {key: {"dtype": "image", "shape": [16, 16, 3]} for key in cameras})
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "pick"}))
    return root


@pytest.mark.long
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("example", EXAMPLES)
def test_openpis_example_requests_work_unchanged(tmp_path, example):
    state, cameras, request, frames = EXAMPLES[example]
    project = Project.create(tmp_path)
    project.edit("datasets.coded.source", str(write_example(tmp_path / example, state, cameras)))
    project.edit("datasets.coded.task", "pick")  # the list of episodes still has the coded set's tasks
    project.edit("datasets.coded.state", None if example == "droid" else list(state))
    project.edit("runs.small", SMALL | {"train": {"steps": 2, "batch_size": 4, "eval_samples": 4}})
    project.say("train", "small")
    file = tmp_path / "results/small/model.ckpt"
    noise = random_noise((4, 3))
    with serving(file) as url, client(url) as connection:
        reply = ask(connection, request | {"noise": noise})
    own = {"state": np.concatenate(list(state.values())), "images": frames}
    np.testing.assert_array_equal(
        reply["actions"], load_policy(file, device="cpu").infer(own, noise)["actions"]
    )
    assert not [text for text in reply["warnings"] if "is missing" in text]


def translated(request, renames=(), state_dim=3, **fields):
    own = {
        "cameras": {"top": (16, 16), "wrist": (16, 16)},
        "state_names": ["pan.pos", "lift.pos", "grip.pos"],
    }
    robot = make_robot("arm", {"horizon": 2}, state_dim, 3, **own | fields)
    found = Dialects(robot, parsed_renames(renames)).observation(request)
    images = {name: np.asarray(image).tolist() for name, image in found.pop("images").items()}
    return {
        key: value.tolist() if key == "state" and hasattr(value, "tolist") else value
        for key, value in found.items()
    } | images


@pytest.mark.parametrize(
    ("request_", "options"),
    [
        ({"observation.state": [1, 2, 3], "observation.images.top": 7, "task": "go"}, {}),
        ({"grip.pos": 3, "pan.pos": 1, "lift.pos": 2, "top": 7, "task": "go"}, {}),
        (
            {"g": 3, "q": [1, 2], "images": {"front": 7, "depth": 0}, "say": "go", "stamp": 5},
            {"renames": ["q=state", "g=state", "front=top", "depth=", "stamp=", "say=prompt"]},
        ),
        ({"gripper": [3], "joints": [1, 2], "top": 7, "prompt": "go"}, {"state_names": None}),
        (
            {"b": [3], "a": [1, 2], "top": 7, "prompt": "go"},
            {"recorded": {"state_columns": ["observation.a", "observation.b"]}},
        ),
        (
            {"joint_position": [1, 2, 3], "gripper_position": [9], "top": 7, "prompt": "go"},
            {"state_names": [f"joint_position.{n}" for n in range(3)]},
        ),
    ],
)
def test_other_spellings_mean_the_same(request_, options):
    assert translated(request_, **options) == {"state": [1, 2, 3], "top": 7, "prompt": "go"}


def test_named_joints_are_not_chosen_twice_and_a_model_without_a_state_ignores_them():
    reordered = {"state_width": 3, "state_kept": [2, 0, 1]}
    assert translated({"pan.pos": 1, "lift.pos": 2, "grip.pos": 3}, intake=reordered) == {"state": [2, 3, 1]}
    assert translated(DROID_STATE, state_dim=0, state_names=None) == {}


@pytest.mark.parametrize(
    ("request_", "renames", "cause"),
    [
        ({"pan.pos": 1, "lift.pos": 2}, [], "do not make.*state: pan.pos, lift.pos, grip.pos"),
        ({"pan.pos": [1, 5], "lift.pos": 2, "grip.pos": 3}, [], r"pan.pos \(2\)"),
        ({"top": 1, "images": {"cam_high": 2}}, [], "gives 'top' twice"),
        ({"state": [1], "observation/state": [1]}, [], "gives 'state' twice"),
        ({"observation/tpo": 1}, [], "Did you mean 'top'.*--rename"),
        ({}, ["front=tpo"], "no 'tpo'.*'top'"),
        ({}, ["front"], "should be OLD=NEW"),
        ({}, ["a=top", "a=wrist"], "once for each"),
    ],
)
def test_what_is_in_doubt_is_refused(request_, renames, cause):
    with pytest.raises(InputError, match=cause):
        translated(request_, renames)


def test_a_client_is_told_the_size_before_turning_under_each_name():
    intake = {"names": {"old": "top"}, "views": {"top": [90, None]}}
    robot = make_robot(cameras={"top": (30, 40), "unread": (9, 9)}, intake=intake)
    sizes = Dialects(robot, {"mine": "top"}).image_sizes(["top"])
    assert sizes == dict.fromkeys(["top", "old", "mine", "cam_high"], (40, 30))


def test_the_metadata_lists_a_reordered_state_as_the_robot_sends_it(tmp_path):
    recorded = {"state_range": [[2, 3], [0, 1], [1, 2]], "targets": [0, None, 2]}
    intake = {"state_width": 3, "state_kept": [2, 0, 1]}
    robot = make_robot(
        "arm",
        {"horizon": 2},
        3,
        3,
        state_names=["c", "a", "b"],
        recorded=recorded,
        intake=intake,
    )
    with serving(write_toy_model(tmp_path / "model.ckpt", robot)) as url, client(url) as connection:
        found = [connection.metadata[key] for key in ("state_names", "state_range", "targets", "state_kept")]
    assert found == [["a", "b", "c"], [[0, 1], [1, 2], [2, 3]], [2, None, 1], None]
