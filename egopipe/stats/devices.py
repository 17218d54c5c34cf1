"""Which devices do the counting."""

import os
from importlib.metadata import entry_points

import jax

from egopipe import console

# Starting CUDA and compiling for it takes seconds, in which a few CPU cores finish a job of this size.
VALUES_WORTH_A_GPU = 500_000_000


def choose_devices(values: int) -> list[jax.Device]:
    """Every GPU if the job is large enough to gain, and otherwise the CPU. JAX_PLATFORMS overrides this."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    asked_for = os.environ.get("JAX_PLATFORMS")
    if not asked_for and values < VALUES_WORTH_A_GPU:
        return _cpu_devices()
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts when none of the named platforms exists
        reason = str(error).partition("\n")[0] or f"it found no {asked_for} device"
        console.notice(f"JAX could not start its GPU plugin, so the statistics use the CPU: {reason}")
        return _cpu_devices()
    if not asked_for and devices[0].platform == "cpu" and entry_points(group="jax_plugins"):
        console.notice(
            "JAX's GPU plugin is installed but found no usable GPU, so the statistics use the CPU."
        )
    return devices


def _cpu_devices() -> list[jax.Device]:
    jax.config.update("jax_platforms", "cpu")  # or JAX would start CUDA all the same
    return jax.local_devices(backend="cpu")
