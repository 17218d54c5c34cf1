"""egopipe's models in `lerobot-rollout` and `lerobot-eval`, which find the plug-in by themselves."""

import json
import re
import shlex
from contextlib import chdir
from itertools import chain, repeat
from unittest.mock import MagicMock, patch

import gymnasium
import numpy as np
import pytest
import torch

from egopipe import load_policy
from egopipe.base.errors import EgopipeError, InputError
from egopipe.config.yaml_text import parse_yaml
from tests.support.files import ROOT
from tests.support.lerobot import TASKS
from tests.support.lerobot_policies import JOINTS, SMALL, moment
from tests.support.models import make_robot, write_model
from tests.support.projects import Project
from tests.support.rollouts import plain_episode, toy_robot, write_toy_model
from tests.support.standinarm import TICKS

ANY_STEP = {"action_step": [1e6] * 6}
GUESSED_RATE = ANY_STEP | {"fps_is_guessed": True}


def so101(**fields):
    own = {
        "actions": {"horizon": 4, "delta": "0-4"},
        "cameras": {"top": (48, 64), "wrist": (48, 64)},
        "state_names": JOINTS,
        "action_names": JOINTS,
        "fps": 30,
        "recorded": ANY_STEP,
    }
    return make_robot(state_dim=6, action_dim=6, **own | fields)


def exported(file):
    Project(file.parent).say("export", f"--checkpoint={file}", "--format=lerobot-plugin", "--out=out")
    return f"--policy.path={file.parent / 'out'}"


def drive(tool, *arguments):
    tool("lerobot-rollout", "--robot.type=stand_in_arm", "--return_to_initial_position=false", *arguments)


def as_observation(seen, top="top"):
    return {"state": [seen[joint] for joint in JOINTS], "images": {"top": seen[top], "wrist": seen["wrist"]}}


def assert_played_as_egopipe_would(file, execute, top="top"):
    policy, observations = load_policy(file, device="cpu"), [as_observation(seen, top) for seen, _ in TICKS]
    assert len(TICKS) == 6
    chunks = [policy.infer(policy.with_past(observations[: tick + 1])) for tick in range(0, 6, execute)]
    expected = np.concatenate([chunk["actions"][:execute] for chunk in chunks])[:6]
    np.testing.assert_array_equal([[action[joint] for joint in JOINTS] for _, action in TICKS], expected)


def test_rollout_drives_an_arm_whose_joints_are_in_another_order_with_hpt(tool, tmp_path):
    file = write_model(tmp_path / "model.ckpt", [so101()], name="hpt")
    renamed = json.dumps({"observation.images.front": "observation.images.top"})
    drive(tool, exported(file), "--robot.camera=front", f"--rename_map={renamed}")
    assert_played_as_egopipe_would(file, execute=4, top="front")


def test_a_cropped_model_takes_the_arms_whole_frames(tool, tmp_path):
    crops = {"top": {"edges": [0.5, 0, 1, 0.5], "whole": [48, 64]}}
    robot = so101(cameras={"top": (24, 32), "wrist": (48, 64)}, intake={"crops": crops})
    file = write_toy_model(tmp_path / "model.ckpt", robot)
    drive(tool, exported(file))
    assert_played_as_egopipe_would(file, execute=4)


def test_a_model_keeps_its_history_and_its_cameras_recorded_names(tool, tmp_path):
    bare = [joint.removesuffix(".pos") for joint in JOINTS]
    robot = so101(state_names=None, action_names=bare, history=(-1, 0), intake={"names": {"front": "top"}})
    file = write_toy_model(tmp_path / "model.ckpt", robot, frames=2)
    policy = [exported(file), f"--policy.state_names={json.dumps(JOINTS)}"]
    drive(tool, *policy, "--policy.n_action_steps=3", "--robot.camera=front")
    assert_played_as_egopipe_would(file, execute=3, top="front")


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        (
            {"state_names": ["main_pan", *JOINTS[1:]]},
            [],
            "state has the joint 'main_pan'.*robot lacks",
        ),
        ({"action_names": None}, [], "no name of its own.*action"),
        ({}, [f"--robot.joints={json.dumps([*JOINTS, 'x.vel'])}"], "needs actions for x.vel"),
        ({}, ["--robot.camera=front"], "needs the camera 'top'"),
        ({"fps": 50}, [], "Give --fps=50"),
        ({"recorded": GUESSED_RATE}, [], "guess.*--policy.fps"),
        ({"recorded": GUESSED_RATE}, ["--policy.fps=15"], "Give --fps=15"),
        ({"recorded": ANY_STEP | {"state_range": [[0, 0.1]] * 6}}, [], "state is far outside the recorded"),
        ({"recorded": {}}, [], "--policy.max_step"),
        ({}, ["--policy.n_action_steps=5"], "Give 1 to 4"),
        ({}, ["--policy.on_warning=ignore"], "on_warning cannot be 'ignore'"),
    ],
)
def test_nothing_moves_if_the_robot_does_not_fit(tool, tmp_path, fields, arguments, message):
    TICKS.clear()
    with pytest.raises(EgopipeError, match=message):
        drive(tool, exported(write_toy_model(tmp_path / "model.ckpt", so101(**fields))), *arguments)
    assert TICKS == []


def test_a_stated_rate_replaces_a_guessed_one(tool, tmp_path):
    file = write_toy_model(tmp_path / "model.ckpt", so101(fps=50, recorded=GUESSED_RATE))
    drive(tool, exported(file), "--policy.fps=30")
    assert_played_as_egopipe_would(file, execute=4)


@pytest.mark.parametrize("engine", ["sync", "rtc"])
def test_no_tick_moves_a_joint_over_twice_its_largest_recorded_step(tool, tmp_path, capfd, engine):
    steps = [0.001 * (n + 1) for n in range(6)]
    robot = so101(actions={"horizon": 200}, recorded={"action_step": steps, "targets": [*range(6)]})
    drive(tool, exported(write_toy_model(tmp_path / "model.ckpt", robot)), f"--inference.type={engine}")
    moves = np.abs([[action[joint] - seen[joint] for joint in JOINTS] for seen, action in TICKS])
    np.testing.assert_allclose(moves.max(axis=0), 2 * np.array(steps), atol=1e-5)
    assert "step limit binds" in capfd.readouterr().err


def test_a_state_that_the_dataset_reordered_is_reordered_once(tool, tmp_path):
    kept = [1, 2, 0, 3, 4, 5]
    robot = so101(state_names=[JOINTS[n] for n in kept], intake={"state_width": 6, "state_kept": kept})
    file = write_toy_model(tmp_path / "model.ckpt", robot)
    drive(tool, exported(file))
    assert_played_as_egopipe_would(file, execute=4)


def test_a_warning_may_be_only_logged(tool, tmp_path, capfd):
    file = write_toy_model(
        tmp_path / "model.ckpt", so101(recorded=ANY_STEP | {"state_range": [[0, 0.1]] * 6})
    )
    drive(tool, exported(file), "--policy.on_warning=log")
    assert (len(TICKS), capfd.readouterr().err.count("state is far outside")) == (6, 1)


def test_the_background_engine_plays_whole_chunks_in_the_robots_order(tool, tmp_path):
    robot = so101(actions={"horizon": 200})
    file = write_toy_model(tmp_path / "model.ckpt", robot)
    drive(tool, exported(file), "--inference.type=rtc", "--inference.queue_threshold=0")
    chunk = load_policy(file, device="cpu").infer(as_observation(TICKS[0][0]))["actions"].tolist()
    played = [[action[joint] for joint in JOINTS] for _, action in TICKS]
    late = chunk.index(played[0])  # LeRobot skips the steps that passed meanwhile
    assert played == chunk[late : late + 6]


def test_the_background_engine_takes_a_trained_delay_from_the_export(tool, tmp_path):
    file = write_model(tmp_path / "model.ckpt", [so101(actions={"horizon": 80})], name="hpt", max_delay=30)
    chunking = ["--inference.rtc.mode=trained", "--inference.rtc.execution_horizon=30"]
    drive(tool, exported(file), "--inference.type=rtc", *chunking)
    chunk = load_policy(file, device="cpu").infer(as_observation(TICKS[0][0]))["actions"].tolist()
    assert [TICKS[0][1][joint] for joint in JOINTS] in chunk


def test_the_background_engine_refuses_a_model_with_a_history(tool, tmp_path):
    file = write_toy_model(tmp_path / "model.ckpt", so101(history=(-1, 0)), frames=2)
    with pytest.raises(ValueError, match=r"inference\.type=sync"):
        drive(tool, exported(file), "--inference.type=rtc")


def test_nothing_moves_under_a_later_lerobot_whose_hooks_are_unknown(tool, tmp_path):
    TICKS.clear()
    policy = exported(write_toy_model(tmp_path / "model.ckpt", so101()))
    later = patch("lerobot_policy_egopipe.wiring.version", lambda _: "0.70.0")
    with later, pytest.raises(InputError, match=r"0\.70\.0 is installed"):
        drive(tool, policy)
    assert TICKS == []


def test_a_warning_ends_the_background_engines_rollout(tool, tmp_path, capfd):
    file = write_toy_model(tmp_path / "model.ckpt", so101(actions={"horizon": 200}))
    verdicts = chain([[], ["A passing fault."]], repeat([]))
    with patch("egopipe.policy.safety.Guard.warnings", lambda *_: next(verdicts)), pytest.raises(SystemExit):
        drive(
            tool,
            exported(file),
            "--inference.type=rtc",
            "--inference.queue_threshold=200",
            "--robot.ticks=150",
        )
    assert len(TICKS) < 150
    assert "A passing fault." in capfd.readouterr().err


def test_a_chunk_continues_from_what_lerobot_has_left_of_the_last(tmp_path):
    from lerobot.policies.factory import get_policy_class

    import lerobot_policy_egopipe

    file = write_toy_model(tmp_path / "model.ckpt", so101(actions={"horizon": 8}))
    config = lerobot_policy_egopipe.EgopipeConfig(model=str(file), chunking="guided", device="cpu")
    policy, order = get_policy_class("egopipe")(config), [2, 0, 5, 1, 3, 4]
    policy.meet_robot(JOINTS, [JOINTS[n] for n in order], 30)
    state, images = moment(0, 0)
    batch = {
        f"observation.images.{name}": torch.from_numpy(each).permute(2, 0, 1)[None] / 255
        for name, each in images.items()
    }
    left = np.random.default_rng(0).random((3, 6), np.float32)
    padded = torch.from_numpy(np.pad(left[:, order], ((0, 7), (0, 0)), "edge"))
    with torch.inference_mode():
        (found,) = policy.predict_action_chunk(
            batch | {"observation.state": torch.from_numpy(state)[None]}, 2, padded
        )
    expected = load_policy(file, device="cpu").infer(
        {"state": state, "images": images}, previous=left, delay=2
    )
    np.testing.assert_array_equal(found, expected["actions"][:, order])


def test_a_stretched_chunk_has_an_action_for_each_frame(tmp_path):
    robot = make_robot(actions={"convention": "egocentric", "horizon": 6}, state_dim=21, action_dim=14)
    file = write_toy_model(tmp_path / "model.ckpt", robot)
    arguments = ["export", f"--checkpoint={file}", "--format=lerobot-plugin", "--out=out"]
    Project(tmp_path).say(*arguments)
    from lerobot.policies.factory import get_policy_class

    from lerobot_policy_egopipe import EgopipeConfig

    with pytest.raises(InputError, match="1 to 30"):
        get_policy_class("egopipe")(EgopipeConfig(model=str(file), device="cpu", n_action_steps=31))


@pytest.mark.parametrize("is_exported", [True, False])
def test_eval_scores_push_t_as_a_plain_loop_does(tool, tmp_path, is_exported):
    import gym_pusht  # noqa: F401
    from lerobot.sim.local_vector_env import LocalVectorEnv

    robot = toy_robot(cameras={"image": (96, 96)}, actions={"horizon": 6, "delta": "0-1"}, recorded={})
    file = write_toy_model(tmp_path / "model.ckpt", robot, temperature=0)
    environment = ["--env.type=pusht", "--env.episode_length=7", "--eval.use_async_envs=false"]
    episodes = ["--eval.n_episodes=2", "--eval.batch_size=2", "--seed=5", f"--output_dir={tmp_path / 'eval'}"]
    played, step = [], LocalVectorEnv.step
    with patch.object(LocalVectorEnv, "step", lambda env, each: played.append(each) or step(env, each)):
        policy = [exported(file)] if is_exported else ["--policy.type=egopipe", f"--policy.model={file}"]
        tool("lerobot-eval", *policy, *environment, *episodes)

    scores = []
    for row, seed in enumerate((5, 6)):
        env = gymnasium.make("gym_pusht/PushT-v0", obs_type="pixels_agent_pos", max_episode_steps=7)
        actions, rewards, _ = plain_episode(
            load_policy(file, device="cpu"),
            env,
            seed,
            lambda seen, _: {"state": seen["agent_pos"], "images": {"image": seen["pixels"]}},
            execute=6,
        )
        np.testing.assert_allclose(np.array(played)[:, row], actions, atol=1e-3)
        scores.append(max(rewards))
    result = json.loads((tmp_path / "eval/eval_info.json").read_text())
    assert result["overall"]["avg_max_reward"] == pytest.approx(np.mean(scores), abs=1e-4)


def test_the_documented_commands_lead_from_recordings_to_an_so101_that_moves(
    tool, arm, tmp_path, monkeypatch
):
    """LeRobot's own class for the arm runs, on a stand-in bus and cameras. The training is cut short."""
    page = (ROOT / "docs/so101.md").read_text()
    commands = [
        shlex.split(line, comments=True)
        for block in re.findall(r"```text\n(.*?)```", page, re.DOTALL)
        for line in block.replace("\\\n", " ").splitlines()
    ]
    arm.source.rename(tmp_path / "pick")
    monkeypatch.setattr("lerobot.robots.robot.HF_LEROBOT_CALIBRATION", tmp_path)
    state, images = moment(0, 0)
    bus = MagicMock(motors=dict.fromkeys(joint.removesuffix(".pos") for joint in JOINTS), is_connected=False)
    bus.connect.side_effect = lambda: setattr(bus, "is_connected", True)
    bus.sync_read.side_effect = lambda *_, **__: dict(zip(bus.motors, state.tolist(), strict=True))

    def cameras(configs):
        made = {name: MagicMock(use_rgb=True, use_depth=False, height=480, width=640) for name in configs}
        for name, camera in made.items():
            camera.read_latest.return_value = images[name].repeat(10, 0).repeat(10, 1)
        return made

    monkeypatch.setattr("lerobot.robots.so_follower.so_follower.SerialMotorsBus", lambda **_: bus)
    monkeypatch.setattr("lerobot.robots.so_follower.so_follower.make_cameras_from_configs", cameras)
    project, moves = Project(tmp_path), []
    for program, *arguments in commands:
        if program == "egopipe":
            project.say(*arguments)
        elif program == "cd":
            project = Project(tmp_path / arguments[0])
            (written,) = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
            project.edit("runs.act", parse_yaml(written, "so101.md")["runs"]["act"])
            project.edit("runs.act.model.settings", SMALL["act"])
            project.edit("runs.act.train", {"steps": 1, "batch_size": 2, "eval_samples": 2})
            project.edit("runs.act.evaluate.samples", 2)
        elif program == "lerobot-rollout":
            bus.is_connected = False
            bus.sync_write.reset_mock()
            with chdir(project.root):
                tool(program, *arguments, "--duration=0.01", "--return_to_initial_position=false")
            moves.append(bus.sync_write.call_args_list[0].args)
    policy = load_policy(project.root / "results/act/model.ckpt", device="cpu")
    first = policy.infer({"state": state, "images": images, "prompt": TASKS[0]})["actions"][0]
    ((register, goal),), recorded = moves, policy.robot.recorded
    assert register == "Goal_Position"
    steps = np.array(recorded["action_step"])
    loosely = np.clip(state + np.transpose(recorded["action_lead"]), *np.transpose(recorded["action_range"]))
    low, high = np.where([each is None for each in recorded["targets"]], loosely, state)
    expected = np.clip(np.clip(first, low - 2 * steps, high + 2 * steps), state - 10, state + 10)
    np.testing.assert_allclose([goal[motor] for motor in bus.motors], expected, atol=0.1)
