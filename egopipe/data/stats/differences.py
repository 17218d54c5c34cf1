"""A fast path for pooled statistics of chunks that are an action minus an origin.

It takes one pass, and never builds most of the chunks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from egopipe.actions.joints import Joints
from egopipe.base import console
from egopipe.data.stats import brackets, kernels
from egopipe.data.stats.passes import Moments, Workers, in_order
from egopipe.data.stats.samples import Samples
from egopipe.data.stats.selection import interpolated, wanted_ranks

Statistics = tuple[Moments, np.ndarray]  # with q01 and q99, as (2, D)

# Limits on memory, counted in float32 values.
_MOST_DRAWN = 16_000_000
_MOST_KEPT = 100_000_000
_KEPT_FOR_A_TALLY = 100
_MOST_BUILT = 1 << 20  # the chunks of one dimension of a block
_MOST_DIMENSIONS, _MOST_STEPS = 128, 256  # beyond which blocks become too short to gain
# A device may flush subnormal numbers to zero. Next to a value of this size, that changes no digit of a sum.
_SMALLEST_SAFE_SIZE = 1e-15


@dataclass(frozen=True)
class _Block:
    """Rows of several episodes.

    Each is followed by the rows that its last chunks reach, which are not frames.
    """

    state: np.ndarray  # (size, state_dim)
    action: np.ndarray  # (size + horizon - 1, action_dim)
    is_frame: np.ndarray


@dataclass(frozen=True)
class _Estimate:
    """What a random sample says about the data: a pivot, and brackets for the quantiles."""

    pivot: np.ndarray  # near each median, so that sums keep a small variance around a large mean
    edges: np.ndarray


@dataclass(frozen=True)
class _BlockResult:
    """One block's sums of deviations and squared deviations, its extremes, and its tallies."""

    sums: np.ndarray  # (2, D)
    ends: np.ndarray  # (2, D)
    tallies: list[list[brackets.Tally]]  # for each dimension and quantile


def applies_to(samples: Samples) -> bool:
    """Return whether this path can be used: for modest joint chunks, with every frame a sample."""
    space, convention = samples.space, samples.space.convention
    fits = space.state_dim + space.action_dim <= _MOST_DIMENSIONS and space.horizon <= _MOST_STEPS
    return (
        fits
        and isinstance(convention, Joints)
        and convention.subtracts_only
        and len(samples) == samples.frames
    )


def pooled_statistics(samples: Samples, workers: Workers) -> list[Statistics] | None:
    """Return the statistics of the state, if there is one, and of the actions.

    Return None if this path cannot give exact results within its memory, so that the caller uses the general
    one.
    """
    size = min(workers.block_size, _MOST_BUILT // samples.space.horizon)
    estimates = _estimates(samples, size)
    found: list[list[_BlockResult]] = []
    kept = 0
    jobs = (
        partial(_process_block, samples, block, estimates, workers, number)
        for number, block in enumerate(_blocks(samples, size))
    )
    with console.progress("Statistics", len(samples), "samples") as advance:
        for frames, parts in in_order(jobs, max(workers.threads, len(workers.devices))):
            found.append(parts)
            kept += sum(
                each.inside.size + _KEPT_FOR_A_TALLY
                for part in parts
                for pair in part.tallies
                for each in pair
            )
            if kept > _MOST_KEPT:
                return None
            advance(frames)
    counts = [len(samples), len(samples) * samples.space.horizon][-len(estimates) :]
    statistics = list(map(_statistics, zip(*found, strict=True), estimates, counts))
    return [each for each in statistics if each] if all(statistics) else None


def _blocks(samples: Samples, size: int) -> Iterator[_Block]:
    """Pack the episodes into blocks of `size` rows."""
    space, ahead = samples.space, samples.space.horizon - 1
    block, filled = None, 0
    for state, action in samples.tables():
        start = 0
        while start < len(action):
            if block is None:
                rows = state[:1].repeat(size, axis=0), np.zeros((size + ahead, space.action_dim), np.float32)
                block, filled = _Block(*rows, np.zeros(size, bool)), 0
            frames = min(len(action) - start, size - filled)
            block.state[filled : filled + frames] = state[start : start + frames]
            block.is_frame[filled : filled + frames] = True
            reached = action[start : start + frames + ahead]
            block.action[filled : filled + len(reached)] = reached
            block.action[filled + len(reached) : filled + frames + ahead] = action[-1]
            start, filled = start + frames, filled + frames + ahead
            if filled >= size:
                yield block
                block = None
    if block is not None:
        yield block


def _terms(samples: Samples, state: np.ndarray, action: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the rows and origins of the state and the action, with dimensions first.

    A state is treated as a chunk of one step, with an origin of zero.
    """
    convention = samples.space.convention
    assert isinstance(convention, Joints)
    states = convention.encode_state(state)
    pairs = [(states, np.zeros_like(states))] if states.shape[1] else []
    pairs.append(convention.terms(state, action))
    return [(np.ascontiguousarray(rows.T), np.ascontiguousarray(origins.T)) for rows, origins in pairs]


def _estimates(samples: Samples, block_size: int) -> list[_Estimate]:
    """Estimate the medians and bracket the quantiles, from randomly drawn chunk values."""
    generator, horizon = np.random.default_rng(0), samples.space.horizon
    # This many draws take about as much memory as the values that their brackets keep.
    draws = (len(samples) * horizon) ** (2 / 3)
    fraction = min(draws, _MOST_DRAWN / (samples.space.state_dim + samples.space.action_dim)) / len(samples)
    states, actions = [], []
    for block in _blocks(samples, block_size):
        frames = np.flatnonzero(block.is_frame)
        drawn = generator.choice(frames, math.ceil(fraction * len(frames)))
        states.append(block.state[drawn])
        actions.append(block.action[drawn + generator.integers(horizon, size=len(drawn))])
    estimates = []
    for rows, origins in _terms(samples, np.concatenate(states), np.concatenate(actions)):
        sample = np.sort(rows - origins, axis=1)
        pivot = sample[:, sample.shape[1] // 2].astype(np.float64)
        estimates.append(_Estimate(pivot, brackets.edges_from(sample)))
    return estimates


def _process_block(
    samples: Samples, block: _Block, estimates: list[_Estimate], workers: Workers, number: int
) -> tuple[int, list[_BlockResult]]:
    """Return a block's number of frames, and its results for the state and the action."""
    parts, device = [], workers.devices[number % len(workers.devices)]
    for (rows, origins), estimate in zip(_terms(samples, block.state, block.action), estimates, strict=True):
        with jax.enable_x64():  # this applies to the current thread only
            arguments = jax.device_put((rows, origins, block.is_frame, estimate.pivot), device)
            *sums, least, greatest = map(np.asarray, workers.run(kernels.window_statistics, *arguments))
        # Rounding preserves order, so a chunk's extremes are its window's extremes minus the origin.
        origins = np.where(block.is_frame, origins, np.float32(np.nan))
        least, greatest = least - origins, greatest - origins
        tallies = [
            [brackets.tally(rows[each], origins[each], least[each], greatest[each], edges) for edges in both]
            for each, both in enumerate(estimate.edges)
        ]
        ends = np.stack([np.fmin.reduce(least, axis=1), np.fmax.reduce(greatest, axis=1)])
        parts.append(_BlockResult(np.stack(sums), ends, tallies))
    return int(block.is_frame.sum()), parts


def _statistics(blocks: tuple[_BlockResult, ...], estimate: _Estimate, count: int) -> Statistics | None:
    """Merge the blocks' results.

    Return None if a bracket missed, or if the values are too large or too small.
    """
    ends = np.array([block.ends for block in blocks], np.float64)
    size = np.abs(ends).max(axis=(0, 1))
    if not np.isfinite(size).all() or ((size > 0) & (size < _SMALLEST_SAFE_SIZE)).any():
        return None
    ranks, fraction = wanted_ranks(np.array([count]))
    at_ranks = np.empty((2, 2, len(size)))  # below and above, for each quantile and dimension
    for quantile, dimension in np.ndindex(at_ranks.shape[1:]):
        tallies = [block.tallies[dimension][quantile] for block in blocks]
        values = brackets.values_at(ranks[quantile::2, 0], tallies, estimate.edges[dimension, quantile])
        if values is None:
            return None
        at_ranks[:, quantile, dimension] = values
    deviations, squares = np.sum([block.sums for block in blocks], axis=0)
    offset = deviations / count
    squares = np.maximum(squares - deviations * offset, 0)
    moments = Moments(count, estimate.pivot + offset, squares, ends[:, 0].min(axis=0), ends[:, 1].max(axis=0))
    return moments, interpolated(at_ranks.reshape(4, -1), fraction)
