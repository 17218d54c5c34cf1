import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from egopipe.data.loaders.order import Runs, mixed, shuffled, stream_key, uniform

KEY = stream_key(0, "test")


@settings(max_examples=50)
@given(size=st.integers(1, 3000), epoch=st.integers(0, 10**9), seed=st.integers())
def test_every_epoch_is_a_permutation(size, epoch, seed):
    samples = shuffled(epoch * size + np.arange(size), size, stream_key(seed, "test"))
    assert sorted(samples) == list(range(size))


def test_all_orders_of_a_tiny_set_are_equally_likely():
    orders = shuffled(np.arange(5 * 24_000), 5, KEY).reshape(-1, 5)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 0.001


def test_neighbours_in_the_stream_are_unrelated_even_in_a_huge_set():
    size = 10**12
    samples = np.stack([shuffled(np.arange(5000), size, stream_key(seed, "test")) for seed in range(20)])
    assert len(np.unique(samples)) == samples.size
    assert stats.kstest(samples.ravel() / size, "uniform").pvalue > 0.001
    assert stats.kstest(np.diff(samples).ravel() % size / size, "uniform").pvalue > 0.001


def test_seed_and_epoch_do_not_stand_in_for_each_other():
    second_epoch = shuffled(np.arange(100, 200), 100, stream_key(0, "test"))
    assert (second_epoch != shuffled(np.arange(100), 100, stream_key(1, "test"))).mean() > 0.9


def test_uniform_draws_are_uniform():
    assert stats.kstest(uniform(np.arange(20_000), KEY), "uniform").pvalue > 0.001


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 40), st.floats(0.01, 100)), min_size=1, max_size=5))
def test_pools_get_their_shares_and_each_goes_through_its_own_epochs(pools):
    sizes, weights = zip(*pools, strict=True)
    samples = mixed(np.arange(2000), sizes, weights, KEY)
    pool_of, place = Runs(sizes).locate(samples)
    for pool, size in enumerate(sizes):
        assert abs((pool_of == pool).sum() - 2000 * weights[pool] / sum(weights)) <= len(pools)
        assert np.ptp(np.bincount(place[pool_of == pool], minlength=size)) <= 1
    np.testing.assert_array_equal(mixed(np.arange(777, 800), sizes, weights, KEY), samples[777:800])
