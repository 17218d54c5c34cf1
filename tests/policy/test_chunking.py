"""Real-time chunking, against the papers' formulae and openpi's transforms."""

import numpy as np
import pytest
import torch

from egopipe import InputError, load_policy
from egopipe.models import flow
from egopipe.models.interface import ActionPrefix, Example
from egopipe.policy.model_file import read_model_file
from egopipe.policy.observations import check_observation
from egopipe.policy.robot import pack_observation
from tests.support.models import random_noise, random_observation, write_model
from tests.support.rollouts import toy_robot, write_toy_model

ROBOT = toy_robot(actions={"horizon": 7, "delta": "0-1"}, per_step=True, normalization="zscore")
OBSERVATION = random_observation(ROBOT)
LEFT = np.random.default_rng(3).uniform(0, 1, (5, 2)).astype(np.float32)
# With random weights, guidance needs a network that predicts the velocity, as this loss makes compact do.
MODELS = {
    "compact": {"loss": "squared"},
    "pi05": {},
    "hpt": {"heads": "shared", "action_slots": {"arm": (3, 1)}},
}


def written(path, name, **settings):
    settings |= MODELS[name] | {"sampling_steps": 10}
    if name == "compact":
        return write_toy_model(path, ROBOT, **settings)
    return write_model(path, [ROBOT], name=name, **settings)


@pytest.fixture(scope="module", params=MODELS)
def file(request, tmp_path_factory):
    return written(tmp_path_factory.mktemp("chunking") / "model.ckpt", request.param, max_delay=3)


@pytest.fixture(scope="module")
def compact(tmp_path_factory):
    return load_policy(
        written(tmp_path_factory.mktemp("compact") / "m", "compact", max_delay=3), device="cpu"
    )


def test_guidance_is_the_papers_with_the_jacobian_written_out():
    random = np.random.default_rng(0)
    matrix, noise, wanted = random.normal(size=(4, 4)) / 4, random.normal(size=4), random.normal(size=4)
    weights, expected = np.array([1, 1, 0.3, 0]), noise
    for tau in np.arange(5) / 5:  # the paper's time, which runs from noise to data
        towards_data = -matrix @ expected
        error = weights * (wanted - (expected + (1 - tau) * towards_data))
        spread = (1 - tau) ** 2 / (tau**2 + (1 - tau) ** 2)
        strength = min(flow.STRONGEST_GUIDANCE, 5, (1 - tau) / (tau * spread) if tau else np.inf)
        expected = expected + (towards_data + strength * error @ (np.eye(4) - (1 - tau) * matrix)) / 5

    noise, wanted, weights = (torch.tensor(each).float().view(1, 4, 1) for each in (noise, wanted, weights))
    previous = ActionPrefix(wanted, weights[..., 0] == 1, weights)
    found = flow.sample(lambda noisy, _: torch.tensor(matrix).float() @ noisy, noise, 5, previous)
    np.testing.assert_allclose(found.flatten(), expected, atol=1e-5)


def test_training_gives_each_draw_its_prefix_clean_and_scores_only_the_rest():
    actions = torch.randn(40, 6, 2)
    draws = flow.draw(40, (6, 2), torch.Generator().manual_seed(0), count=2, max_delay=3)
    assert set(draws["delay"].flatten().tolist()) == {0, 1, 2, 3}
    losses = flow.matching_losses(
        lambda noisy, time, held: noisy.sum(1, True) + held.sum(1)[:, None, None], actions, draws
    )
    for sample, draw in np.ndindex(40, 2):
        delay, time, noise = (draws[key][sample, draw] for key in ("delay", "time", "noise"))
        clean = actions[sample]
        shown = torch.cat([clean[:delay], (time * noise + (1 - time) * clean)[delay:]])
        expected = (shown.sum(0) + delay - (noise - clean))[delay:].square().mean()
        torch.testing.assert_close(losses[sample, draw], expected)


def test_relative_actions_are_taken_from_the_new_state(compact, monkeypatch):
    shown = []
    monkeypatch.setattr(
        compact._model, "continue_actions", lambda _, noise, left: shown.append(left) or noise
    )
    compact.infer(OBSERVATION, previous=LEFT, delay=2, chunking="guided")
    statistics = ROBOT.stats.actions
    expected = (LEFT - OBSERVATION["state"] - statistics.mean[:5]) / (statistics.std[:5] + 1e-6)
    np.testing.assert_allclose(shown[0].actions[0, :5], expected, atol=1e-5)
    assert shown[0].held[0].tolist() == [True] * 2 + [False] * 5
    fading = [share * (np.exp(share) - 1) / (np.e - 1) for share in (0.75, 0.5, 0.25)]  # the paper's
    np.testing.assert_allclose(shown[0].weights[0, :, 0], [1, 1, *fading, 0, 0], atol=1e-6)


def test_guidance_brings_the_models_own_actions_nearer(file, monkeypatch):
    monkeypatch.setattr("egopipe.policy.chunking.PlannedActions.write_into", lambda *_: None)
    policy = load_policy(file, device="cpu")
    noise = random_noise(policy.noise_shape)
    free = policy.infer(OBSERVATION, noise)["actions"]
    left = free[:5] + 0.1
    with torch.inference_mode():  # a caller's, which must not stop the backward passes
        guided = policy.infer(OBSERVATION, noise, previous=left, delay=2, chunking="guided")["actions"]
    assert np.abs(guided[:2] - left[:2]).mean() < 0.05
    assert all(each.grad is None for each in policy._model.parameters())


@pytest.mark.parametrize("chunking", ["guided", "trained"])
def test_a_chunk_starts_with_what_runs_and_its_rest_follows_from_that(file, chunking):
    policy = load_policy(file, device="cpu")
    noise = random_noise(policy.noise_shape)
    first, other, fresh = (
        policy.infer(OBSERVATION, noise, previous=left, delay=2, chunking=chunking)["actions"]
        for left in (LEFT, LEFT + 0.5, [])
    )
    np.testing.assert_array_equal(first[:2], LEFT[:2])
    assert np.abs(first - other)[2:].max() > 1e-3
    np.testing.assert_allclose(fresh, policy.infer(OBSERVATION, noise)["actions"], atol=1e-4)


@pytest.mark.parametrize("name", ["pi05", "hpt"])
def test_a_given_action_is_at_time_zero(tmp_path, name):
    policy, found = load_policy(written(tmp_path / "model.ckpt", name, max_delay=3), device="cpu"), []

    def compare(velocity_at, noise, *_):
        held = torch.tensor([[True] * 7, [False] * 7])
        found.extend([velocity_at(noise, torch.tensor([0.7, 0.4]), held=held)])
        found.extend([velocity_at(noise, torch.tensor([0, 0.4]))])
        return noise

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flow, "sample", compare)
        policy.infer_batch([OBSERVATION] * 2)
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-5)


@pytest.mark.setting("runs.*.model.max_delay")
def test_max_delay_keeps_the_noise_of_given_actions_out_of_the_loss(file):
    model = read_model_file(file).model()
    seen = check_observation(OBSERVATION, ROBOT, ["front"], None)
    frames, present = {"front": seen.frames["front"][None]}, {"front": np.ones(1, bool)}
    state = ROBOT.model_state(seen.state[None])
    packed = pack_observation(model, ROBOT, frames, present, state, [seen.prompt])
    draws = model.draw("arm", 1, torch.Generator().manual_seed(0))
    draws["delay"].fill_(2)

    def loss(changed_steps):
        noise = draws["noise"].clone()
        noise[..., changed_steps, :] += 1
        actions, is_pad = torch.ones(1, 7, 2), torch.zeros(1, 7, dtype=torch.bool)
        return model([Example(packed.unpack(model.image_size), actions, is_pad, draws | {"noise": noise})])[
            0
        ][0]

    assert loss([]) == loss([0, 1]) != loss([2])
    loss([]).backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)


def test_the_trained_form_is_the_default_as_far_as_it_reaches(compact):
    noise = random_noise((7, 2))
    for delay, chunking in (3, "trained"), (4, "guided"):
        chosen, named = (
            compact.infer(OBSERVATION, noise, previous=LEFT, delay=delay, chunking=way)["actions"]
            for way in (None, chunking)
        )
        np.testing.assert_array_equal(chosen, named)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"previous": LEFT[:, :1]}, r"shape \(5, 1\)"),
        ({"previous": LEFT[0]}, r"shape \(2,\)"),
        ({"previous": np.zeros((8, 2))}, "1 to 7 rows"),
        ({"previous": LEFT, "delay": 6}, "6 to 7 rows"),
        ({"previous": LEFT * np.nan}, "NaN"),
        ({"previous": LEFT, "delay": 7}, "from 0 to 6"),
        ({"previous": LEFT, "delay": 0.1}, "number of steps"),
        ({"delay": 2}, "needs `previous`"),
        ({"previous": LEFT, "chunking": "guide"}, "Did you mean 'guided'"),
        ({"previous": LEFT, "delay": 4, "chunking": "trained"}, "max_delay of 4 or more"),
    ],
)
def test_a_bad_previous_chunk_is_refused(compact, keys, cause):
    with pytest.raises(InputError, match=cause):
        compact.infer(OBSERVATION, **keys)


def test_a_delay_as_long_as_the_chunk_is_refused(tmp_path):
    with pytest.raises(InputError, match="nothing to predict of the 7"):
        write_toy_model(tmp_path / "model.ckpt", max_delay=7)
