from contextlib import contextmanager

import jax
import numpy as np
import pytest
from hypothesis import given, settings

from egopipe.base.errors import InputError
from egopipe.config.actions import StatsSettings
from egopipe.data.stats import kernels
from egopipe.data.stats import samples as samples_module
from egopipe.data.stats.samples import Samples
from egopipe.data.stats.selection import Selection
from egopipe.data.stats.summarize import summarize
from tests.support.statistics import (
    any_episodes,
    assert_describes,
    assert_pooled,
    plain_chunks,
    random_tables,
    space_of,
)

HORIZON = 4
HARD_CASES = {
    "small variance around 100": lambda rng, n: 100 + rng.uniform(-1e-4, 1e-4, n),
    "heavy ties": lambda rng, n: rng.choice([-1, 0.1, 7], n, p=[0.01, 0.98, 0.01]),
    "signed zeros": lambda rng, n: rng.choice([-0.0, 0.0, -1e-30, 1e-30], n, p=[0.49, 0.49, 0.01, 0.01]),
    "a maximum that grows late": lambda rng, n: (
        rng.normal(size=n) * np.where(np.arange(n) > 0.98 * n, 1e6, 1)
    ),
    "an outlier first": lambda rng, n: np.where(np.arange(n), rng.normal(size=n), 1e9),
    "every magnitude": lambda rng, n: rng.choice([-1, 1], n) * 10 ** rng.uniform(-44, 37, n),
    "subnormal": lambda rng, n: rng.integers(-50, 99, n) * 1e-45,
    "constant": lambda rng, n: np.full(n, -0.3),
}


@contextmanager
def samples_of(episodes, **actions):
    state, action = episodes[0]
    with Samples(space_of(state.shape[1], action.shape[1], **{"horizon": HORIZON} | actions)) as samples:
        for number, tables in enumerate(episodes):
            samples.add(str(number), *tables)
        yield samples


def statistics(episodes, delta=None, block_size=64, threads=2, horizon=HORIZON, **stats):
    with samples_of(episodes, delta=delta, horizon=horizon) as samples:
        return summarize(
            samples, StatsSettings(**stats), jax.devices("cpu"), threads=threads, block_size=block_size
        )


def hard_episodes(case, seed, frames=1009):
    rng = np.random.default_rng(seed)
    columns = np.stack([HARD_CASES[case](rng, frames) for _ in range(6)], axis=1).astype(np.float32)
    return [tuple(np.hsplit(rows, 2)) for rows in np.split(columns, [1, 3, 400])]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_cases_match_numpy(case, seed):
    episodes = hard_episodes(case, seed)
    assert_pooled(statistics(episodes, delta=1), episodes, HORIZON, delta=[1])


@settings(max_examples=40)
@given(any_episodes())
def test_any_floats_match_numpy(episodes):
    assert_pooled(statistics(episodes, delta=0), episodes, HORIZON, delta=[0])


@pytest.mark.parametrize("block_size", [1, 64, None])
def test_block_size_and_order_do_not_matter(block_size):
    episodes = random_tables([1, 2, 97, 111])
    for order in episodes, episodes[::-1]:
        assert_pooled(statistics(order, block_size=block_size), episodes, HORIZON)


def test_threads_do_not_change_a_bit():
    episodes = random_tables([500, 509])
    assert statistics(episodes, threads=1).to_dict() == statistics(episodes, threads=5).to_dict()


@pytest.mark.setting("datasets.*.stats.per_step")
@pytest.mark.parametrize("horizon", [HORIZON, 30, 700], ids=["two passes", "three passes", "four passes"])
def test_each_step_can_have_its_own_statistics(horizon):
    episodes = random_tables([40, 61])
    stats = statistics(episodes, delta=0, horizon=horizon, per_step=True)
    assert_describes(
        stats.actions, np.concatenate([plain_chunks(*tables, horizon, [0]) for tables in episodes])
    )
    assert_describes(stats.state, np.concatenate([state for state, _ in episodes]))


def test_episode_lengths_cause_no_compilation():
    statistics(random_tables([64]))
    compiled = [kernel._cache_size() for kernel in (kernels.add_counts, kernels.column_sums)]
    statistics(random_tables([1, 5, 63, 65, 200]))
    assert [kernel._cache_size() for kernel in (kernels.add_counts, kernels.column_sums)] == compiled


def test_tables_that_spill_to_disk_give_the_same(monkeypatch):
    monkeypatch.setattr(samples_module, "_BYTES_IN_MEMORY", 1000)
    episodes = random_tables([30, 100, 7])
    assert_pooled(statistics(episodes), episodes, HORIZON)


def test_counters_are_wide_enough_for_any_count():
    selection = Selection(np.zeros(50, int), samples=10**8)
    assert np.iinfo(selection.histogram_type).max >= 50 * 10**8


@pytest.mark.setting("datasets.*.stats.fast")
@pytest.mark.parametrize("case", HARD_CASES)
def test_fast_keeps_to_its_stated_bound(case):
    episodes = hard_episodes(case, seed=2)
    exact, fast = statistics(episodes), statistics(episodes, fast=True)
    for truth, estimate in zip(exact.summaries.values(), fast.summaries.values(), strict=True):
        assert truth.quantile_error is None
        for name in "mean", "std", "min", "max":
            np.testing.assert_array_equal(estimate.statistics[name], truth.statistics[name])
        errors = np.abs([estimate.q01 - truth.q01, estimate.q99 - truth.q99])
        assert (errors <= estimate.quantile_error * (1 + 1e-9)).all()
        assert (estimate.quantile_error <= 0.002 * (truth.max - truth.min) + 1e-37).all()


def test_fast_has_a_wider_bound_for_many_statistics():
    episodes = random_tables([300])
    fast = statistics(episodes, horizon=100, per_step=True, fast=True).actions
    truth = np.quantile(plain_chunks(*episodes[0], 100).astype(np.float64), [0.01, 0.99], axis=0)
    assert (np.abs([fast.q01, fast.q99] - truth) <= fast.quantile_error * (1 + 1e-9)).all()
    assert (fast.quantile_error <= 0.008 * (fast.max - fast.min)).all()


@pytest.mark.parametrize(("fast", "passes"), [(True, 1), (False, 2)])
def test_the_number_of_passes(monkeypatch, fast, passes):
    calls, add_counts = [], kernels.add_counts
    monkeypatch.setattr(kernels, "add_counts", lambda *arguments: calls.append(1) or add_counts(*arguments))
    statistics(random_tables([3 * 64]), fast=fast)
    assert len(calls) == 3 * passes


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_is_named(value):
    episodes = random_tables([5, 9])
    episodes[1][1][7, 2] = value
    with pytest.raises(InputError, match=f"Episode 1 has {value}.*frame 7, dimension 2.*action"):
        statistics(episodes)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_deltas_that_overflow_are_refused():
    huge = np.full((5, 3), 3e38, np.float32)
    with pytest.raises(InputError, match="overflow"):
        statistics([(huge, -huge)], delta=0)
