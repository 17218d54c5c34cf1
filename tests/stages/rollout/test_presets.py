"""The presets, beside the simulators as their makers' `gymnasium.make` gives them."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import zarr

from egopipe import load_policy
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.simulator import RunningEpisode
from egopipe.sim.wiring import Wiring
from tests.support.models import make_robot, write_model
from tests.support.projects import Project
from tests.support.rollouts import plain_episode

PUSHT = RolloutSettings(env="pusht")
PUSHT_WIRING = Wiring(["agent_pos"], {"img": "pixels"}, 300, 10)


def whole_pusht(**options):
    return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos", **options)


def place(env, state):
    """The angle goes first, as when the demonstrations were recorded: turning the block moves its origin."""
    env = env.unwrapped
    env._setup()
    env.agent.position, env.block.angle = list(state[:2]), state[4]
    env.block.position = list(state[2:4])
    env.space.step(env.dt)


# Points that fill the T, about its own origin.
_GRID = np.stack(np.meshgrid(np.arange(-60, 60, 0.5), np.arange(0, 120, 0.5))).reshape(2, -1) + 0.25


def in_the_t(across, down):
    return (down >= 0) & (((abs(across) <= 60) & (down <= 30)) | ((abs(across) <= 15) & (down <= 120)))


def coverage_of(pose):
    """The share of the goal under the block, counted on a grid, without the simulator."""
    across, down = _GRID[:, in_the_t(*_GRID)]
    on_the_table = (across + 1j * down) * np.exp(1j * pose[2]) + complex(*pose[:2])
    on_the_goal = (on_the_table - (256 + 256j)) * np.exp(-1j * np.pi / 4)
    return in_the_t(on_the_goal.real, on_the_goal.imag).mean()


@pytest.mark.long
def test_replayed_demonstrations_reach_their_recorded_coverage(recordings):
    root = zarr.open_group(recordings / "pusht.zarr", mode="r")
    ends, states, actions = root["meta/episode_ends"][:], root["data/state"][:], root["data/action"][:]
    replayed, recorded = [], []
    for start, end in zip([0, *ends], ends, strict=False):
        episode = RunningEpisode(PUSHT, 0)
        place(episode.environment.env, states[start].astype(float))
        seen, frame = episode.observe(PUSHT_WIRING), root["data/img"][start]
        assert seen["state"] == pytest.approx(states[start, :2])
        assert np.abs(seen["images"]["img"] - frame).mean() < 1
        for action in actions[start : end - 1]:
            episode.step(action)
        replayed.append(0.95 * episode.outcome().score)
        recorded.append(max(map(coverage_of, np.unique(states[start:end, 2:], axis=0))))
    assert np.mean(recorded) > 0.8
    assert np.median(np.abs(np.subtract(replayed, recorded))) < 0.002
    assert np.mean(replayed) == pytest.approx(np.mean(recorded), abs=0.01)


@pytest.mark.parametrize(("offset", "succeeds"), [(0.5, True), (3, False)])
def test_success_is_coverage_above_95_percent_and_the_score_is_the_best_share_of_that(offset, succeeds):
    pose, episode = (256 + offset, 256, np.pi / 4), RunningEpisode(PUSHT, 0)
    place(episode.environment.env, (330, 180, *pose))
    goes_on = episode.step(np.array([330.0, 180.0]))
    while goes_on:  # it then pushes the block away
        goes_on = episode.step(np.array([200.0, 320.0]))
    score, steps = min(coverage_of(pose) / 0.95, 1), 1 if succeeds else 300
    expected = {"seed": 0, "score": pytest.approx(score, abs=0.005), "success": succeeds, "steps": steps}
    assert asdict(episode.outcome()) == expected
    assert succeeds or episode.environment.env.unwrapped._get_coverage() < 0.7


@pytest.mark.parametrize("size", [{}, {"observation_width": 128, "observation_height": 50}])
def test_pusht_shows_and_pays_what_the_whole_environment_does(size):
    episode, env = RunningEpisode(RolloutSettings(env="pusht", options=size), 7), whole_pusht(**size)
    env.reset(seed=7)
    place(episode.environment.env, start := (200, 150, 240, 240, 0.6))
    place(env, start)
    rewards = []
    for action in np.random.default_rng(0).uniform(150, 350, (30, 2)).astype(np.float32):
        observation, reward, *_ = env.step(action)
        assert episode.environment.step(action).reward == reward
        seen = episode.observe(PUSHT_WIRING)
        assert np.array_equal(seen["state"], observation["agent_pos"])
        assert np.array_equal(seen["images"]["img"], observation["pixels"])
        rewards.append(reward)
    assert 3 < len(set(rewards)) < 30  # the block both moved and lay still


@pytest.mark.slow
def test_pusht_scores_as_a_plain_loop_does(recordings, tmp_path):
    project = Project.create(tmp_path / "project")
    dataset = {"source": str(recordings / "pusht.zarr"), "fps": 10, "episodes": {"include": [0, 1, 2]}}
    project.edit("datasets.coded", dataset | {"actions": {"horizon": 16}})
    project.edit("runs.hpt.rollout", {"env": "pusht", "episodes": 3, "batch": 1, "max_steps": 60})
    assert "such as 'state[0:2]'" in project.run("egopipe", "rollout", "--run=hpt", status=2)
    project.edit("datasets.coded.state", ["state[0:2]"])
    assert project.call("rollout", "--run=hpt") == 0

    def see(observation, _env):
        return {"state": observation["agent_pos"], "images": {"img": observation["pixels"]}}

    result = json.loads((project.root / "results/hpt/rollout.json").read_text())
    for seed, episode in enumerate(result["episodes"], 100_000):
        policy = load_policy(project.root / "results/hpt/model.ckpt", seed=seed)
        _, _, infos = plain_episode(policy, whole_pusht(max_episode_steps=60), seed, see, execute=8)
        best = max(info["coverage"] for info in infos)
        assert episode == {"seed": seed, "score": min(best / 0.95, 1), "success": best > 0.95, "steps": 60}
    assert result["score"] > 0


ALOHA_BESIDE_THE_WHOLE = """
import gymnasium, numpy as np
from egopipe.config.rollout import RolloutSettings
from egopipe.sim.simulator import RunningEpisode
from egopipe.sim.wiring import Wiring

episode = RunningEpisode(RolloutSettings(env="aloha_insertion"), 5)
env = gymnasium.make("gym_aloha/AlohaInsertion-v0", obs_type="pixels_agent_pos", disable_env_checker=True)
action = env.reset(seed=5)[0]["agent_pos"] + 0.2
for _ in range(2):
    episode.step(action)
    observation, *_ = env.step(action)
seen = episode.observe(Wiring(["agent_pos"], {"top": "pixels/top"}, 300, 50))
assert np.array_equal(seen["state"], observation["agent_pos"])
assert np.abs(seen["images"]["top"].astype(int) - observation["pixels"]["top"]).mean() < 0.01
assert seen["images"]["top"].std() > 10
"""


@pytest.mark.long
def test_aloha(monkeypatch):
    """MuJoCo chooses its renderer once, so each part has a process of its own."""
    pytest.importorskip("gym_aloha", reason="it needs the sim extra")
    monkeypatch.setenv("MUJOCO_GL", "egl")
    subprocess.run([sys.executable, "-c", ALOHA_BESIDE_THE_WHOLE], check=True)

    write_model(Path("model.ckpt"), [make_robot(cameras={"top": (48, 64)})], name="hpt")
    command = ["rollout", "--checkpoint=model.ckpt", "--env=aloha_transfer_cube", "--out=out", "--execute=5"]
    command += ["--episodes=2", "--set=max_steps=10", "--threads=1"]
    here = Project(Path.cwd())
    assert "cannot render with MUJOCO_GL=none" in here.run(
        "egopipe", *command, env={"MUJOCO_GL": "none"}, status=2
    )
    assert here.call(*command) == 0
    result = json.loads(Path("out/rollout.json").read_text())
    assert [each["steps"] for each in result["episodes"]] == [10, 10]
    assert (result["settings"]["cameras"], result["success_rate"]) == ({"top": "pixels/top"}, 0)
    shown = json.loads(Path("out/rollout.json").read_text())["shown"]
    assert Path("out/rollout.html").read_text().count("data:video/webm") == len(set(shown.values()))
