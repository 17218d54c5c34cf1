"""docs/people.md, followed word for word on generated recordings, with a small model and a few steps."""

import json
import re
import shlex

import numpy as np
import pytest
import yaml

from egopipe import InputError, load_policy
from egopipe.config.layers import Layer, file_layer, merged
from tests.support.arms import SMALL as ARM
from tests.support.arms import SMALL_NAMES
from tests.support.clients import answered, patient
from tests.support.files import ROOT
from tests.support.projects import SMALL, Project
from tests.support.reaching import FRAMES, Reach, motion, pixel, write_recordings
from tests.support.serving import serving
from tests.support.training import crash

pytestmark = pytest.mark.long

MODEL = "results/compact/model.ckpt"
SHORT = {
    "runs": {"compact": {key: SMALL[key] for key in ("model", "train", "evaluate")}},
    "abtests": {"people": {"seeds": 1}},
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("people"))
    write_recordings(project.root)
    told = ""
    page = (ROOT / "docs/people.md").read_text()
    for language, text in re.findall(r"^```(sh|yaml)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "yaml":
            layers = file_layer(project.config), Layer("page", yaml.safe_load(text)), Layer("short", SHORT)
            project.config.write_text(yaml.safe_dump(merged(layers)))
            continue
        for program, *arguments in map(shlex.split, text.splitlines()):
            if program == "cd":
                project = Project(project.root / arguments[0])
            elif arguments[0] == "serve":
                with project.start(program, *arguments, "--port", 0) as server:
                    assert any(line.startswith("Ready on") for line in server.stdout)
            else:
                told += project.say(*arguments)
    assert "after 0.03 s, and its gripper after 0.03 s" in told  # the arm is one frame late
    return project


def seeing(observation):
    return {"state": observation["joints"], "images": {"top": observation["top"]}}


def test_the_viewer_draws_the_palm_and_its_next_moves(lab):
    page = (lab.root / "robot.html").read_text()
    paths = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])["moves"]["paths"]
    dot, ahead = (np.float64(re.findall(r"[-0-9.]+", paths[f"{kind} arm0"][0])) for kind in ("dot", "next"))
    joints = motion(0, FRAMES + 1)
    np.testing.assert_allclose([dot[:2], ahead[-2:]], [pixel(joints[0]), pixel(joints[-1])], atol=0.2)


def test_the_evaluation_and_the_ab_test_judge_the_robots_joints(lab):
    evaluation = json.loads((lab.root / "results/compact/eval.json").read_text())
    assert {name: each["joints"] for name, each in evaluation["datasets"].items()} == {"pick": SMALL_NAMES}
    result = json.loads((lab.root / "results/abtests/people/result.json").read_text())
    assert result["differences"] == {"datasets": {"a": {"pick": 1}, "b": {"pick": 0.5, "headset": 0.5}}}


def test_the_client_limits_each_joints_step_from_the_state_on(lab):
    environment = Reach()
    observation, _ = environment.reset(seed=50)
    played = [observation["joints"]]
    with serving(lab.root / MODEL) as url, patient(url, max_step=None, hold=None, on_warning="log") as client:
        for _ in range(8):
            played.append(client.step(seeing(observation)))
            answered(client)
            observation, *_ = environment.step(played[-1])
    recorded = np.abs(np.diff([motion(number, FRAMES + 1)[1:] for number in range(0, 10, 2)], axis=1))
    steps = np.abs(np.diff(played, axis=0)) / recorded.max(axis=(0, 1))
    assert 1 < steps.max() < 2.001


def test_the_model_file_needs_no_urdf_and_an_export_does_not_name_its_folder(lab, tmp_path):
    lab.say("export", "--run", "compact", "--format", "lerobot-plugin", "--out", tmp_path / "plugin")
    assert str(lab.root.parent).encode() not in (tmp_path / "plugin/model.ckpt").read_bytes()
    urdf = (lab.root.parent / "so101.urdf").rename(tmp_path / "moved")
    try:
        policy = load_policy(tmp_path / "plugin/model.ckpt", device="cpu")
        actions = policy.infer(seeing(Reach().reset(seed=50)[0]))["actions"]
    finally:
        urdf.rename(lab.root.parent / "so101.urdf")
    lower, upper = np.degrees([each[-1] for each in ARM]).T
    assert actions.shape == (30, 6) and ((lower <= actions[:, :5]) & (actions[:, :5] <= upper)).all()


@pytest.mark.parametrize("model", [("--run", "compact"), ("--checkpoint", MODEL)])
def test_onnx_is_refused(lab, model):
    told = lab.say("export", *model, "--format", "onnx", "--out", "graph", status=2)
    assert "actions.urdf" in told and not (lab.root / "graph").exists()


def test_a_rollout_plays_joints(lab):
    rollout = "rollout={env: 'tests.support.reaching:Reach-v0', episodes: 2}"
    lab.say("rollout", "--run", "compact", "--set", rollout)
    assert len(json.loads((lab.root / "results/compact/rollout.json").read_text())["episodes"]) == 2


def test_an_ab_test_with_people_in_both_arms_judges_the_robot(lab):
    test = "abtests.shares={run: compact, seeds: 1, a: {datasets: {pick: 1, headset: 3}}}"
    lab.say("abtest", "--name", "shares", "--set", test)
    result = json.loads((lab.root / "results/abtests/shares/result.json").read_text())
    assert [each["dataset"] for each in result["action_error"]["taken_on"]] == ["pick"]


def test_the_people_are_no_body_to_act_as_or_to_evaluate(lab):
    with pytest.raises(InputError, match=r"as a robot.*pick"):
        load_policy(lab.root / MODEL, dataset="headset")
    before = (lab.root / MODEL).read_bytes()
    told = lab.say("evaluate", "--run", "compact", "--set", "datasets.pick.holdout=0", status=2)
    assert "datasets.pick.holdout" in told and (lab.root / MODEL).read_bytes() == before


def another(name, **keys):
    """Return the options for another run on both datasets."""
    run = SMALL | {"datasets": {"pick": 1, "headset": 1}} | keys
    return "--run", name, "--set", f"runs.{name}={json.dumps(run)}"


def test_describe_and_compare_tell_the_people_from_the_robot(lab):
    config = yaml.safe_load(lab.say("describe", MODEL, "--as-config"))
    assert config["datasets"].keys() == {"headset", "pick"}
    lab.say("compare", MODEL, "results/abtests/people/a/seed-0/model.ckpt", "--out", "compared")
    assert "pick" in (lab.root / "compared/compare.json").read_text()


def test_a_stopped_training_gives_a_snapshot_of_the_robot(lab, mishaps):
    options = another("stopped", train=SMALL["train"] | {"save_every": 2})
    mishaps[4] = crash
    lab.say("train", *options, status=1)
    lab.say("snapshot", *options)
    (file,) = lab.root.glob("results/stopped/snapshots/*.ckpt")
    assert load_policy(file).robot.name == "pick"


@pytest.mark.parametrize("model", ["hpt", "pi05"])
def test_a_larger_model_learns_from_both_and_gives_joints(lab, model):
    train = {"steps": 1, "batch_size": 2, "eval_samples": 1}
    lab.say("train", *another(model, model={"name": model, "size": "tiny"}, train=train))
    policy = load_policy(lab.root / f"results/{model}/model.ckpt")
    assert policy.infer(seeing(Reach().reset(seed=50)[0]))["actions"].shape == (30, 6)


def test_a_round_of_attempts_joins_the_robots_episodes(lab):
    improve = {"env": "tests.support.reaching:Reach-v0", "episodes": 2}
    told = lab.say("improve", *another("better", init_from=MODEL, improve=improve))
    assert "pick: Of 2 attempts" in told and "headset is trained as pick" in told


def test_a_changed_urdf_makes_the_model_stale(lab):
    urdf = lab.root.parent / "so101.urdf"
    text = urdf.read_text()
    assert "urdf" not in lab.say("status")
    urdf.write_text(text.replace("0.113", "0.12"))
    told = lab.say("status")
    urdf.write_text(text)
    assert "urdf" in told
