"""Compute which sample is at each position of an endless, seeded stream.

Everything follows from the position, so a loader can resume at any step and keeps no table of samples.
"""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

_ROUNDS = 8
_MAX_DENOMINATOR = 2**20  # leaves positions up to 2**43 exact in int64


def stream_key(seed: int, purpose: str) -> np.uint64:
    """Return the key of one random stream. Streams of different seeds or purposes are independent."""
    digest = hashlib.sha256(f"{seed}/{purpose}".encode()).digest()
    return np.uint64(int.from_bytes(digest[:8]))


def _scramble(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, in which each bit of a uint64 flips about half of the result's."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def _hash(numbers: np.ndarray, key: np.uint64) -> np.ndarray:
    return _scramble(_scramble(numbers.astype(np.uint64) + key) ^ key)


def uniform(positions: np.ndarray, key: np.uint64) -> np.ndarray:
    """Return a pseudo-random float in [0, 1) for each position."""
    return (_hash(positions, key) >> 11) / 2.0**53


def shuffled(positions: np.ndarray, size: int, key: np.uint64) -> np.ndarray:
    """Return each position's sample. Every `size` positions are a new permutation of `range(size)`."""
    epochs, samples = np.divmod(positions.astype(np.uint64), np.uint64(size))
    epoch_keys = _hash(epochs, key)
    side = math.isqrt(size - 1) + 1
    side += side % 2  # on an odd side, the network reaches only half of all permutations
    # The square holds a few more numbers than `size`. Permuting those again until they land inside
    # ("cycle walking") leaves a permutation of `range(size)`.
    outside = np.arange(len(samples))
    while len(outside):
        samples[outside] = _permute_square(samples[outside], side, epoch_keys[outside])
        outside = outside[samples[outside] >= size]
    return samples.astype(np.int64)


def _permute_square(numbers: np.ndarray, side: int, keys: np.ndarray) -> np.ndarray:
    """Apply a Feistel network, which permutes `range(side**2)` for any key."""
    left, right = np.divmod(numbers, np.uint64(side))
    for round_number in range(_ROUNDS):
        shift = _scramble(keys + right * _ROUNDS + round_number) >> 1
        left, right = right, (left + shift) % side
    return left * side + right


def mixed(
    positions: np.ndarray, sizes: Sequence[int], weights: Sequence[float], key: np.uint64
) -> np.ndarray:
    """Return each position's sample from a weighted mix of pools, numbered one pool after another.

    Pools take evenly spaced turns, so every batch has the right mix, and each pool has its own epochs.
    """
    samples = np.empty(len(positions), np.int64)
    slots, turns = np.arange(len(positions)), positions
    for pool, size in enumerate(sizes):
        if weights[pool] == 0:
            continue
        # This pool takes its fraction of the positions that earlier pools left: those at which floor(turn *
        # fraction) goes up. The rest are renumbered for the next pool.
        fraction = Fraction(weights[pool] / sum(weights[pool:])).limit_denominator(_MAX_DENOMINATOR)
        taken_before = turns * fraction.numerator // fraction.denominator
        takes = (turns + 1) * fraction.numerator // fraction.denominator > taken_before
        pool_key = key ^ np.uint64(pool)
        samples[slots[takes]] = sum(sizes[:pool]) + shuffled(taken_before[takes], size, pool_key)
        slots, turns = slots[~takes], (turns - taken_before)[~takes]
    return samples


class Runs:
    """Number the items of consecutive runs, such as the frames of episodes, without listing them."""

    def __init__(self, lengths: Sequence[int] | np.ndarray) -> None:
        self.starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)
        self.total = int(self.starts[-1])

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the run that holds each number, and its index within that run."""
        runs = np.searchsorted(self.starts, numbers, side="right") - 1
        return runs, numbers - self.starts[runs]
