"""The JAX kernels that process one block on a device.

A block is float32 (samples, columns), padded with copies of its first row. The kernel for windows takes the
two terms of the chunks instead. Everything that differs between blocks and passes is an argument, so each
function compiles once.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SIGN = np.uint32(1 << 31)
_SMALLEST_NORMAL_BITS = np.uint32(1 << 23)
_UNROLLED_STEPS = 25


class Search(NamedTuple):
    """The key ranges that a pass counts: a few spans for each column, each divided into `bins` bins."""

    first_key: np.ndarray  # uint32 (spans, columns)
    first_counter: np.ndarray  # uint32 (spans, columns): where the span's bins lie in the histogram
    bins: np.uint32
    shift: np.uint32  # a bin holds 2**shift keys
    pivot: np.ndarray | None  # float32 (columns,), subtracted from the values first


def values_of(keys: np.ndarray) -> np.ndarray:
    """Convert sort keys back to float32. This undoes `_keys_of`."""
    keys = keys.astype(np.uint32)
    return np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float32)


def _keys_of(values: jax.Array) -> jax.Array:
    """Convert float32 to unsigned integers that sort in the same order."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    return jnp.where(bits & _SIGN, ~bits, bits | _SIGN)


def _widened(values: jax.Array) -> jax.Array:
    """Convert to float64. A plain conversion would flush subnormal numbers to zero."""
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    magnitude = bits & ~_SIGN
    subnormal = magnitude.astype(jnp.int32) * jnp.where(bits & _SIGN, -(2.0**-149), 2.0**-149)
    return jnp.where(magnitude < _SMALLEST_NORMAL_BITS, subnormal, values.astype(jnp.float64))


@jax.jit
def column_sums(block: jax.Array) -> tuple[jax.Array, ...]:
    """Return each column's sums of deviations and squared deviations, and its least and greatest key.

    Deviations are from the first row, which keeps a small variance accurate around a large mean.
    """
    deviations, keys = _widened(block) - _widened(block[0]), _keys_of(block)
    return deviations.sum(axis=0), (deviations * deviations).sum(axis=0), keys.min(axis=0), keys.max(axis=0)


@partial(jax.jit, donate_argnums=0)
def add_counts(histogram: jax.Array, block: jax.Array, rows: np.int32, search: Search) -> jax.Array:
    """Add the first `rows` rows to the histogram. A value counts in the first span that holds it, if any."""
    keys = _keys_of(block if search.pivot is None else block - search.pivot)
    nowhere = np.uint32(len(histogram))
    counter = jnp.full(block.shape, nowhere)
    for first_key, first_counter in zip(search.first_key[::-1], search.first_counter[::-1], strict=True):
        position = (keys - first_key) >> search.shift  # a key below the span wraps round to far above it
        counter = jnp.where(position < search.bins, first_counter + position, counter)
    counter = jnp.where(jnp.arange(len(block))[:, None] < rows, counter, nowhere)
    return histogram.at[counter.ravel()].add(1, mode="drop")


@jax.jit
def window_statistics(
    rows: jax.Array, origins: jax.Array, is_frame: jax.Array, pivot: jax.Array
) -> tuple[jax.Array, ...]:
    """Return each dimension's sums of deviations and squared deviations from `pivot`, and window extremes.

    The chunks are windows of `rows` (D, frames + steps - 1) minus `origins` (D, frames). The extremes are the
    least and the greatest row in each frame's window.
    """
    frames = origins.shape[1]
    steps = rows.shape[1] - frames + 1

    def add_step(step: int, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        values = lax.dynamic_slice_in_dim(rows, step, frames, 1, allow_negative_indices=False) - origins
        deviations = values.astype(jnp.float64) - pivot[:, None]
        return sums[0] + deviations, sums[1] + deviations * deviations

    zeros = jnp.zeros(origins.shape, jnp.float64)
    sums = lax.fori_loop(0, steps, add_step, (zeros, zeros), unroll=_UNROLLED_STEPS)
    # Compare keys, since a device may flush subnormal floats to zero. Each round doubles the window.
    least = greatest = _keys_of(rows)
    covered = 1
    while shift := min(covered, steps - covered):
        least = jnp.minimum(least[:, :-shift], least[:, shift:])
        greatest = jnp.maximum(greatest[:, :-shift], greatest[:, shift:])
        covered += shift
    ends = (
        lax.bitcast_convert_type(jnp.where(k & _SIGN, k ^ _SIGN, ~k), jnp.float32) for k in (least, greatest)
    )
    return (*(jnp.where(is_frame, each, 0).sum(axis=1) for each in sums), *ends)
