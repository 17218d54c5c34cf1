"""Interpret a profile's metrics: find the bottleneck, suggest changes, and check the budgets."""

import math
from collections.abc import Mapping
from typing import Any

from egopipe.config.runs import ProfileSettings

Metrics = Mapping[str, Any]

_STARVED = 0.1  # fraction of the step spent waiting for a batch
_BUSY = 0.6  # fraction of the step spent computing
_SATURATED = 0.9
_WORTH_CHANGING = 1.05

_REMEDIES = {
    "data": "Raise train.threads, store smaller frames (images.size) or raw ones (images.codec), or move the "
    "store to a local disk.",
    "launches": "The step is mostly calls of small operators, so a larger train.batch_size costs little.",
    "compute": "To gain much, compute less: fewer cameras, a smaller model, or bfloat16 on a GPU.",
    "unknown": "The trace holds none of the GPU's work, so CUPTI has failed. Check that the driver allows "
    "profiling and is as new as torch's CUDA, and that no other profiler is attached.",
}


def bound(metrics: Metrics) -> str:
    """Return what limits the step: "data", "compute", "launches", or "unknown" without a GPU trace."""
    if metrics["computing_ms"] is None:
        return "unknown"
    # Tracing slows a host but not its GPU, so each is compared with a step that is slowed alike.
    busy = metrics["computing_ms"] / metrics["step_ms" if metrics["device_ms"] else "host_ms"]
    # A host that runs ahead of a busy GPU may wait for its next batch at no cost.
    if metrics["data_wait_share"] > _STARVED and not (metrics["device_ms"] and busy > _SATURATED):
        return "data"
    return "compute" if busy >= _BUSY else "launches"


def payback_step(compiled: Metrics, eager: Metrics) -> int | None:
    """Return the step from which compiling has saved more time than it took, or None if it never does."""
    saved_s = (eager["step_ms"] - compiled["step_ms"]) / 1000
    return math.ceil(compiled["compilation"]["seconds"] / saved_s) if saved_s > 0 else None


def advice(own: str, variants: Mapping[str, Metrics], steps: int) -> list[str]:
    """Return suggestions for speeding up the run's own variant, in a training of `steps` steps."""
    metrics = variants[own]
    lines = [_REMEDIES[metrics["bound"]]]
    if own.startswith("per-image"):
        lines.append("Set augment.batched: true, which augments a whole batch in a few operators.")
    if (compiled := variants.get("compiled")) and (eager := variants.get("batched")):
        payback, speed_up = compiled["compilation"]["payback_step"], eager["step_ms"] / compiled["step_ms"]
        pays = payback is not None and payback < steps and speed_up >= _WORTH_CHANGING
        when = "never pays back" if payback is None else f"pays back at step {payback:,}"
        lines.append(
            f"Compiled, the step runs at {speed_up:.2f}x the speed, which {when}. "
            f"For this run's {steps:,} steps, train.compile.enabled should be {str(pays).lower()}."
        )
    elif not metrics["compilation"] and metrics["bound"] == "launches":
        lines.append("Try train.compile.enabled: true, which fuses small operators.")
    if metrics["sync_lines"] and metrics["device_ms"] is not None:
        lines.append(f"The host waits for the device, most often in {metrics['sync_lines'][0]['line']}.")
    return lines


def broken_budgets(metrics: Metrics, settings: ProfileSettings) -> list[str]:
    """Return a message for each budget that the step exceeds, or that cannot be checked."""
    budgets = (
        (
            "max_launches",
            settings.max_launches,
            metrics["kernel_launches_per_step"],
            "launches {:,.0f} kernels",
        ),
        ("max_ops", settings.max_ops, metrics["ops_per_step"], "dispatches {:,.0f} operators"),
    )
    return [
        f"profile.{key} cannot be checked, as the trace holds none of the GPU's work."
        if count is None
        else f"A step {what.format(count)}, and profile.{key} allows {limit:,}."
        for key, limit, count, what in budgets
        if limit is not None and (count is None or count > limit)
    ]
