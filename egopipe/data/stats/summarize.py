"""Compute the statistics of samples, and choose the devices to do it on."""

import os
from collections.abc import Sequence
from importlib.metadata import entry_points

import jax
import numpy as np

from egopipe.actions import ActionSpace
from egopipe.actions.norm_stats import NormStats, Summary
from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.machine import usable_cores
from egopipe.config.actions import StatsSettings
from egopipe.data.stats import differences
from egopipe.data.stats.passes import Moments, Pass, Workers
from egopipe.data.stats.samples import Samples
from egopipe.data.stats.selection import Selection

# Starting CUDA and compiling for it takes seconds, in which a few CPU cores finish a job of this size.
VALUES_WORTH_A_GPU = 500_000_000


def summarize_on_best_devices(
    samples: Samples, settings: StatsSettings, threads: int | None = None
) -> tuple[NormStats, jax.Device]:
    """Compute the statistics, and return them with the first device that they came from.

    GPUs give way to the CPU if they fail, as when a training holds their memory, or if a kernel's first
    result is not the CPU's.
    """
    devices = choose_devices(len(samples) * samples.width)
    cpus = jax.local_devices(backend="cpu")
    if devices != cpus:
        try:
            return summarize(samples, settings, devices, threads=threads, reference=cpus[0]), devices[0]
        except (RuntimeError, ValueError) as error:  # JAX raises either when memory runs out
            reason = str(error).partition("\n")[0]
            console.warn(f"The statistics failed on the GPU ({reason:.200}), so they start again on the CPU.")
    return summarize(samples, settings, cpus, threads=threads), cpus[0]


def choose_devices(values: int) -> list[jax.Device]:
    """Return every GPU if there are enough `values` to gain, and otherwise the CPU.

    JAX_PLATFORMS overrides this.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    asked_for = os.environ.get("JAX_PLATFORMS")
    if not asked_for and values < VALUES_WORTH_A_GPU:
        return _cpu_devices()
    if asked_for and "cpu" not in asked_for.split(","):
        jax.config.update("jax_platforms", f"{asked_for},cpu")  # which checks the others, and stands in
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        console.notice(f"JAX could not start its GPU plugin, so the statistics use the CPU: {reason}")
        return _cpu_devices()
    expects_gpus = not asked_for.startswith("cpu") if asked_for else bool(entry_points(group="jax_plugins"))
    if expects_gpus and devices[0].platform == "cpu":
        console.notice("JAX found no usable GPU, so the statistics use the CPU.")
    return devices


def _cpu_devices() -> list[jax.Device]:
    jax.config.update("jax_platforms", "cpu")  # or JAX would start CUDA all the same
    return jax.local_devices(backend="cpu")


_VALUES_IN_A_CPU_BLOCK = 1 << 19  # stays in the cache
_VALUES_IN_A_GPU_BLOCK = 1 << 22  # hides the cost of a launch
_MOST_THREADS = 16  # more threads only wait for the GIL
_SAMPLES_FOR_THE_PIVOT = 256
VALUES_WORTH_A_SAMPLE = 100_000_000  # with fewer, compiling the longer kernel takes much of the gain


def summarize(
    samples: Samples,
    settings: StatsSettings,
    devices: Sequence[jax.Device],
    *,
    threads: int | None = None,
    block_size: int | None = None,
    reference: jax.Device | None = None,
) -> NormStats:
    """Compute the normalization statistics of the samples.

    Args:
        samples: The episodes and their action space.
        settings: Whether statistics are kept for each step of a chunk, and whether quantiles may be
            approximate.
        devices: The JAX devices to compute on.
        threads: The number of threads. The default is one for each core.
        block_size: The samples in a block. The default suits the device.
        reference: A device on which each kernel's first result is checked.
    """
    values = _VALUES_IN_A_CPU_BLOCK if devices[0].platform == "cpu" else _VALUES_IN_A_GPU_BLOCK
    threads = min(threads or usable_cores(), _MOST_THREADS)
    is_large = len(samples) * samples.width >= VALUES_WORTH_A_SAMPLE
    if is_large and not settings.per_step and differences.applies_to(samples):
        frames = block_size or max(1, values // (samples.space.state_dim + samples.space.action_dim))
        if pooled := differences.pooled_statistics(samples, Workers(devices, threads, frames, reference)):
            *state, actions = (_summary(each, q, q, exact=not settings.fast) for each, q in pooled)
            return NormStats(state[0] if state else None, actions)

    workers = Workers(devices, threads, block_size or max(1, values // samples.width), reference)
    state_columns, action_columns = _columns(samples.space, settings.per_step)
    group_of_column = _groups(state_columns, action_columns)
    pivot = _pivot(samples, group_of_column) if settings.fast else None
    selection = Selection(group_of_column, len(samples), pivot)
    moments = _run_passes(samples, selection, workers)
    low, high = selection.bounds()

    def summary(columns: np.ndarray) -> Summary:
        groups = group_of_column[columns[0]]
        return _summary(moments.pooled(columns), low[:, groups], high[:, groups], exact=not settings.fast)

    return NormStats(summary(state_columns) if state_columns.size else None, summary(action_columns))


def _columns(space: ActionSpace, per_step: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the block's columns for the state and the actions. Those along the first axis are pooled."""
    state = np.arange(space.model_state_dim)
    actions = len(state) + np.arange(space.horizon * space.model_action_dim).reshape(space.horizon, -1)
    return state[None], actions[None] if per_step else actions


def _groups(*parts: np.ndarray) -> np.ndarray:
    """Return, for each column, the index of the group that it is pooled into."""
    first_in_pool = np.concatenate([np.broadcast_to(columns[0], columns.shape).ravel() for columns in parts])
    return np.unique(first_in_pool, return_inverse=True)[1]


def _pivot(samples: Samples, group_of_column: np.ndarray) -> np.ndarray:
    """Return the median of each group's first samples, which the fast pass subtracts."""
    block = samples.encode(next(samples.blocks(_SAMPLES_FOR_THE_PIVOT)))
    first_columns = np.unique(group_of_column, return_index=True)[1]
    return np.sort(block[:, first_columns], axis=0)[len(block) // 2]


def _run_passes(samples: Samples, selection: Selection, workers: Workers) -> Moments:
    """Run all passes of the selection, and return the moments that the first one gathers."""
    moments = None
    with console.progress("Statistics", selection.passes * len(samples), "samples in all passes") as advance:
        for number in range(selection.passes):
            this_pass = Pass(samples, selection, workers, measure=number == 0)
            for rows, measured in this_pass:
                if measured:
                    moments = moments.merged(measured) if moments else measured
                advance(rows)
            selection.narrow(this_pass.histogram())
            del this_pass  # frees its histograms before the next are made
    assert moments, "there is at least one sample"
    return moments


def _summary(moments: Moments, low: np.ndarray, high: np.ndarray, *, exact: bool) -> Summary:
    """Build a summary from the moments and from the bounds on q01 and q99."""
    if not np.isfinite([moments.min, moments.max]).all():
        raise InputError(
            "The recordings hold values so large that the action chunks overflow float32. "
            "Look for placeholders near 3e38, and leave their episodes out with episodes.exclude."
        )
    # Unlike clip, fmax and fmin ignore the NaN edge of a bin of overflowed differences.
    low, high = np.fmax(low, moments.min), np.fmin(high, moments.max)
    q01, q99 = (low + high) / 2
    error = None if exact else ((high - low) / 2).max(axis=0)
    summary = Summary(moments.mean, moments.std, q01, q99, moments.min, moments.max, error, moments.count)
    return summary.map_statistics(lambda values: values + 0.0)  # turns -0.0 into 0.0
