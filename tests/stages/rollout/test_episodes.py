"""Batched episodes in worker processes, against a plain loop."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch import nn

from egopipe import InputError, PolicyModel, load_policy
from egopipe.config.rollout import RolloutSettings
from egopipe.policy import Policy
from egopipe.sim.wiring import wire
from egopipe.sim.workers import started_workers
from egopipe.stages.rollout.episodes import Played, jumps, play
from egopipe.stages.rollout.run import policy_spec
from tests.support.models import write_model
from tests.support.rollouts import TOY, plain_toy_episodes, toy_robot, write_toy_model


class Mixer(PolicyModel):
    """Every action depends on the noise, and on each frame and state of the history."""

    def __init__(self, frames):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(14 + frames * (2 + 192), 99), nn.GELU(), nn.Linear(99, 14))

    def cameras(self, embodiment):
        return ("front",)

    def noise_shape(self, embodiment):
        return (7, 2)

    def forward(self, examples):
        raise NotImplementedError

    def sample_actions(self, observation, noise):
        inputs = [each.flatten(1) for each in (noise, observation.state, observation.images["front"])]
        return self.layers(torch.cat(inputs, dim=1)).view_as(noise)


def mixer(history=None, seed=0):
    return Policy(Mixer(len(history or [0])), toy_robot(history=history), torch.device("cpu"), False, seed)


def played(policy, workers=1, **keys):
    settings = RolloutSettings(**TOY | keys)
    with started_workers(settings, workers) as started:
        env_spec, *_ = [worker.receive() for worker in started]
        episodes = play(policy, started, wire(policy_spec(policy), env_spec, settings), settings)
    return [asdict(each.outcome) for each in episodes]


@pytest.mark.setting("runs.*.rollout.execute", "runs.*.rollout.delay", "runs.*.rollout.state")
@pytest.mark.parametrize(
    ("execute", "delay", "history"),
    [(1, 0, None), (7, 0, None), (3, 2, None), (2, 5, (-1, 0)), (4, 0, (-9, -4, -1, 0)), (3, 3, (-2, 0))],
)
def test_episodes_are_those_of_a_plain_loop(execute, delay, history):
    expected = plain_toy_episodes(lambda seed: mixer(history, seed), execute=execute, delay=delay)
    assert played(mixer(history), execute=execute, delay=delay) == expected
    assert len({episode["steps"] for episode in expected}) > 2


@pytest.mark.long
@pytest.mark.setting("runs.*.rollout.seed", "runs.*.rollout.episodes", "runs.*.rollout.batch")
def test_an_episode_depends_neither_on_the_others_nor_on_the_workers(tmp_path):
    hpt = load_policy(write_model(tmp_path / "model.ckpt", [toy_robot()], name="hpt"))
    for policy in (mixer((-1, 0)), hpt):
        together = played(policy, batch=5, episodes=12)
        assert [episode["seed"] for episode in together] == list(range(40, 52))
        assert played(policy, workers=3, batch=5, seed=43, episodes=8) == together[3:11]
        assert played(policy, batch=5, seed=47, episodes=1) == [together[7]]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "write", [write_toy_model, lambda file: write_model(file, [toy_robot()], name="hpt")]
)
def test_workers_share_a_gpus_graphs(tmp_path, write):
    policy = load_policy(write(tmp_path / "model.ckpt"), device="cuda")
    assert played(policy, workers=3, batch=4, episodes=8) == played(policy, batch=4, episodes=8)
    assert policy.sampling.graphs


def test_a_batch_gives_each_episode_its_own_actions_and_noise():
    """Rows are computed one by one here, so that a batch has the plain loop's last bits."""
    policy = mixer((-1, 0))
    whole, sizes = policy.infer_batch, set()

    def row_by_row(observations, noise):
        sizes.add(len(observations))
        return np.concatenate(
            [whole([each], own[None]) for each, own in zip(observations, noise, strict=True)]
        )

    policy.infer_batch = row_by_row
    expected = plain_toy_episodes(lambda seed: mixer((-1, 0), seed), range(40, 51), delay=1)
    assert played(policy, workers=2, batch=4, episodes=11, delay=1) == expected
    assert sizes == {4}


@pytest.mark.setting("runs.*.rollout.cameras", "runs.*.rollout.options")
def test_only_the_frames_that_the_policy_reads_are_rendered(tmp_path):
    def see(observation, env):
        return {"state": np.r_[observation["x"], observation["y"]], "images": {"front": env.render()}}

    history, log = (-2, 0), tmp_path / "renders.txt"
    keys = {"cameras": {"front": "render"}, "options": {"renders_log": str(log)}, "execute": 5, "episodes": 1}
    expected = plain_toy_episodes(
        lambda seed: mixer(history, seed), [40], make={"render_mode": "rgb_array"}, see=see, execute=5
    )
    assert played(mixer(history), **keys) == expected
    read = [step for step in (0, 3, 5, 8, 10, 13, 15, 18, 20) if step < expected[0]["steps"]]
    assert len(read) > 3
    assert list(map(int, log.read_text().split())) == [0, *read]  # the first is the check


@pytest.mark.setting("runs.*.rollout.max_steps", "runs.*.rollout.score", "runs.*.rollout.success")
def test_the_limit_the_score_and_the_key_of_success():
    expected = plain_toy_episodes(
        lambda seed: mixer(seed=seed), range(40, 70), max, {"max_episode_steps": 10}
    )
    keys = {"episodes": 30, "max_steps": 10, "score": "max_reward", "options": {"says": "done"}}
    assert played(mixer(), success="done", **keys) == expected
    assert {episode["success"] for episode in expected} == {True, False}
    assert {episode["success"] for episode in played(mixer(), **keys)} == {None}


@pytest.mark.setting("runs.*.rollout.chunking")
@pytest.mark.parametrize("chunking", ["guided", "trained"])
def test_real_time_chunking_is_that_of_a_plain_loop(tmp_path, chunking):
    robot = toy_robot(actions={"horizon": 7, "delta": "0-1"})
    file = write_toy_model(tmp_path / "model.ckpt", robot, max_delay=2)
    expected, switched = (
        plain_toy_episodes(lambda seed: load_policy(file, device="cpu", seed=seed), delay=2, chunking=way)
        for way in (chunking, "plain")
    )
    assert played(load_policy(file, device="cpu"), delay=2, chunking=chunking, fade=7) == expected != switched


@pytest.mark.setting("runs.*.rollout.fade")
@pytest.mark.parametrize(("delay", "keys", "execute", "rows"), [(1, {}, 3, 1), (4, {"fade": 2}, 4, 6)])
def test_guidance_defaults_to_a_quarter_chunk_or_the_delay_and_no_fade(tmp_path, delay, keys, execute, rows):
    file = write_toy_model(tmp_path / "model.ckpt", toy_robot(actions={"horizon": 12, "delta": "0-1"}))

    def cutting(seed):
        policy = load_policy(file, device="cpu", seed=seed)
        infer = policy.infer
        policy.infer = lambda seen, previous, **rest: infer(seen, previous=previous[:rows], **rest)
        return policy

    how = {"delay": delay, "chunking": "guided"}
    expected = plain_toy_episodes(cutting, [40], execute=execute, **how)
    assert played(load_policy(file, device="cpu"), execute=None, episodes=1, **how, **keys) == expected


def test_a_chunking_that_the_model_lacks_is_refused():
    with pytest.raises(InputError, match="previous chunk"):
        played(mixer(), chunking="guided")


def test_jumps_are_measured_where_a_late_chunk_takes_over():
    actions = np.array([[0, 1, 2, 3, 13, 14, 15, 35]]).T * [0.6, 0.8]
    planned = np.full_like(actions, np.nan)
    planned[4] = actions[4] + [0, 7]
    found = jumps([Played(None, actions, planned)], execute=3, delay=1)
    assert found == pytest.approx({"at_switch": 15, "within_chunks": 1, "between_plans": 7})
