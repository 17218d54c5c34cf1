"""The method for large sets, on small ones."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from egopipe.base.errors import InputError
from egopipe.data.stats import brackets, differences, summarize
from tests.data.stats.test_exactness import HARD_CASES, HORIZON, hard_episodes, samples_of, statistics
from tests.support.statistics import any_episodes, assert_describes, assert_pooled, random_tables


@pytest.fixture(autouse=True, scope="module")
def every_set_is_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summarize, "VALUES_WORTH_A_SAMPLE", 0)
        yield


@pytest.fixture
def second_tries(monkeypatch):
    calls, run_passes = [], summarize._run_passes
    monkeypatch.setattr(summarize, "_run_passes", lambda *each: calls.append(1) or run_passes(*each))
    return calls


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_match_numpy(case, second_tries):
    episodes = hard_episodes(case, seed=0)
    assert_pooled(statistics(episodes, delta=1), episodes, HORIZON, delta=[1])
    assert len(second_tries) == (case in ("subnormal", "signed zeros"))


@pytest.mark.parametrize("kind", ["smooth", "stairs", "noise"])
def test_brackets_with_both_edges_inside_the_data(kind, second_tries):
    rng, horizon = np.random.default_rng(0), 27
    waves = np.sin(np.arange(40_000)[:, None] * rng.uniform(0.001, 0.01, 6))
    rows = {"smooth": waves, "stairs": (100 * waves).round(), "noise": rng.normal(size=waves.shape)}[kind]
    episodes = [tuple(np.hsplit(each, 2)) for each in np.split(rows.astype(np.float32), [1, 20, 9000])]
    stats = statistics(episodes, delta=0, horizon=horizon, block_size=4096)
    chunks = []
    for state, action in episodes:
        steps = np.minimum(np.arange(len(action))[:, None] + np.arange(horizon), len(action) - 1)
        chunks.append(action[steps] - state[:, None] * np.float32([1, 0, 0]))
    assert_describes(stats.actions, np.concatenate(chunks).reshape(-1, 3))
    assert_describes(stats.state, np.concatenate([state for state, _ in episodes]))
    assert not second_tries


@settings(max_examples=30)
@given(any_episodes())
def test_any_floats_match_numpy(episodes):
    assert_pooled(statistics(episodes, delta=0), episodes, HORIZON, delta=[0])


@pytest.mark.parametrize("shift", [-0.5, 0.5])
def test_a_sample_that_misleads_costs_a_second_try_and_no_digit(monkeypatch, second_tries, shift):
    edges_from = brackets.edges_from
    monkeypatch.setattr(brackets, "edges_from", lambda sample: edges_from(sample) + np.float32(4 * shift))
    episodes = random_tables([500, 509])
    assert_pooled(statistics(episodes, delta=0), episodes, HORIZON, delta=[0])
    assert second_tries


def test_brackets_that_keep_too_much_are_given_up(monkeypatch, second_tries):
    monkeypatch.setattr(differences, "_MOST_KEPT", 10)
    episodes = random_tables([500])
    assert_pooled(statistics(episodes), episodes, HORIZON)
    assert second_tries


@pytest.mark.parametrize(
    ("actions", "passes"),
    [
        ({"convention": "aloha", "delta": "0-5,7-12"}, 0),
        ({"delta": "0,1", "delta_from": {"0": "3"}, "wrap": {"2": {"unit": "radians", "around": 3}}}, 0),
        ({"delta": 0, "wrap": {"0": "radians"}}, 1),
    ],
)
def test_it_describes_the_chunks_that_training_makes(actions, passes, second_tries):
    episodes = [(2 * state, 2 * action) for state, action in random_tables([40, 61], width=14)]
    with samples_of(episodes, **actions) as samples:
        rows = samples.encode(next(samples.blocks(101)))
        stats = summarize.summarize(samples, summarize.StatsSettings(), jax.devices("cpu"), block_size=64)
    assert_describes(stats.state, rows[:, :14])
    assert_describes(stats.actions, rows[:, 14:].reshape(-1, 14))
    assert len(second_tries) == passes


def test_recordings_without_a_state(second_tries):
    episodes = [(state[:, :0], action) for state, action in random_tables([300])]
    stats = statistics(episodes, horizon=1)
    assert_describes(stats.actions, episodes[0][1])
    assert stats.state is None and not second_tries


def test_threads_do_not_change_a_bit():
    episodes = random_tables([500, 509])
    assert statistics(episodes, threads=1).to_dict() == statistics(episodes, threads=5).to_dict()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_deltas_that_overflow_are_refused():
    huge = np.full((5, 3), 3e38, np.float32)
    with pytest.raises(InputError, match="overflow"):
        statistics([(huge, -huge)], delta=0)
