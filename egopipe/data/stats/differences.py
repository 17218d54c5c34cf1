"""Pooled figures of chunks that are an action less an origin, in one pass that never builds most of them."""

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

Figures = tuple[Moments, np.ndarray]  # with q01 and q99, as (2, D)

# These bound the memory, in numbers of float32.
_MOST_DRAWN = 16_000_000
_MOST_KEPT = 100_000_000
_KEPT_FOR_A_TALLY = 100
_MOST_BUILT = 1 << 20  # the chunks of one dimension of a block
_MOST_DIMENSIONS, _MOST_STEPS = 128, 256  # beyond which blocks become too short to gain
# A device may take subnormal numbers for zero. Beside a value of this size, that changes no digit of a sum.
_SMALLEST_SAFE_SIZE = 1e-15


@dataclass(frozen=True)
class _Block:
    """Rows of several episodes. Behind each come the rows that its last chunks reach, which are no frames."""

    state: np.ndarray  # (size, state_dim)
    action: np.ndarray  # (size + horizon - 1, action_dim)
    is_frame: np.ndarray


@dataclass(frozen=True)
class _Guess:
    pivot: np.ndarray  # near each median, so that sums keep a small variance around a large mean
    edges: np.ndarray


@dataclass(frozen=True)
class _Found:
    sums: np.ndarray  # (2, D)
    ends: np.ndarray  # (2, D)
    tallies: list[list[brackets.Tally]]  # for each dimension and quantile


def applies_to(samples: Samples) -> bool:
    space, convention = samples.space, samples.space.convention
    fits = space.state_dim + space.action_dim <= _MOST_DIMENSIONS and space.horizon <= _MOST_STEPS
    return (
        fits
        and isinstance(convention, Joints)
        and convention.subtracts_only
        and len(samples) == samples.frames
    )


def pooled_figures(samples: Samples, workers: Workers) -> list[Figures] | None:
    """Return the state's figures, if there is one, and the actions'. None asks for another method."""
    size = min(workers.block_size, _MOST_BUILT // samples.space.horizon)
    guesses = _guesses(samples, size)
    found: list[list[_Found]] = []
    kept = 0
    jobs = (
        partial(_take_in, samples, block, guesses, workers.devices[number % len(workers.devices)])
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
    counts = [len(samples), len(samples) * samples.space.horizon][-len(guesses) :]
    figures = list(map(_figures, zip(*found, strict=True), guesses, counts))
    return [each for each in figures if each] if all(figures) else None


def _blocks(samples: Samples, size: int) -> Iterator[_Block]:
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
    """Return the rows and origins, with dimensions first. A state is a chunk of one step, from zero."""
    convention = samples.space.convention
    assert isinstance(convention, Joints)
    states = convention.encode_state(state)
    pairs = [(states, np.zeros_like(states))] * bool(states.shape[1]) + [convention.terms(state, action)]
    return [(np.ascontiguousarray(rows.T), np.ascontiguousarray(origins.T)) for rows, origins in pairs]


def _guesses(samples: Samples, block_size: int) -> list[_Guess]:
    generator, horizon = np.random.default_rng(0), samples.space.horizon
    # This many draws take about as much memory as the values that their brackets keep.
    draws = (len(samples) * horizon) ** (2 / 3)
    share = min(draws, _MOST_DRAWN / (samples.space.state_dim + samples.space.action_dim)) / len(samples)
    states, actions = [], []
    for block in _blocks(samples, block_size):
        frames = np.flatnonzero(block.is_frame)
        drawn = generator.choice(frames, math.ceil(share * len(frames)))
        states.append(block.state[drawn])
        actions.append(block.action[drawn + generator.integers(horizon, size=len(drawn))])
    guesses = []
    for rows, origins in _terms(samples, np.concatenate(states), np.concatenate(actions)):
        sample = np.sort(rows - origins, axis=1)
        pivot = sample[:, sample.shape[1] // 2].astype(np.float64)
        guesses.append(_Guess(pivot, brackets.edges_from(sample)))
    return guesses


def _take_in(
    samples: Samples, block: _Block, guesses: list[_Guess], device: jax.Device
) -> tuple[int, list[_Found]]:
    parts = []
    for (rows, origins), guess in zip(_terms(samples, block.state, block.action), guesses, strict=True):
        with jax.enable_x64():  # it holds for one thread only
            arguments = jax.device_put((rows, origins, block.is_frame, guess.pivot), device)
            *sums, least, greatest = map(np.asarray, kernels.window_figures(*arguments))
        # Rounding keeps the order, so a chunk's ends are its window's ends less the origin.
        origins = np.where(block.is_frame, origins, np.float32(np.nan))
        least, greatest = least - origins, greatest - origins
        tallies = [
            [brackets.tally(rows[each], origins[each], least[each], greatest[each], edges) for edges in both]
            for each, both in enumerate(guess.edges)
        ]
        ends = np.stack([np.fmin.reduce(least, axis=1), np.fmax.reduce(greatest, axis=1)])
        parts.append(_Found(np.stack(sums), ends, tallies))
    return int(block.is_frame.sum()), parts


def _figures(blocks: tuple[_Found, ...], guess: _Guess, count: int) -> Figures | None:
    ends = np.array([block.ends for block in blocks], np.float64)
    size = np.abs(ends).max(axis=(0, 1))
    if not np.isfinite(size).all() or ((size > 0) & (size < _SMALLEST_SAFE_SIZE)).any():
        return None
    ranks, share = wanted_ranks(np.array([count]))
    at_ranks = np.empty((2, 2, len(size)))  # below and above, for each quantile and dimension
    for quantile, dimension in np.ndindex(at_ranks.shape[1:]):
        tallies = [block.tallies[dimension][quantile] for block in blocks]
        values = brackets.values_at(ranks[quantile::2, 0], tallies, guess.edges[dimension, quantile])
        if values is None:
            return None
        at_ranks[:, quantile, dimension] = values
    deviations, squares = np.sum([block.sums for block in blocks], axis=0)
    offset = deviations / count
    squares = np.maximum(squares - deviations * offset, 0)
    moments = Moments(count, guess.pivot + offset, squares, ends[:, 0].min(axis=0), ends[:, 1].max(axis=0))
    return moments, interpolated(at_ranks.reshape(4, -1), share)
