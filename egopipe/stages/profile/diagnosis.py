"""What the figures say: the bound, what to change, and whether a budget holds."""

import math
from collections.abc import Mapping
from typing import Any

from egopipe.config.runs import ProfileSettings

Figures = Mapping[str, Any]

_STARVED = 0.1  # of the step spent waiting for a batch
_BUSY = 0.6  # of the step spent computing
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


def bound(figures: Figures) -> str:
    if figures["computing_ms"] is None:
        return "unknown"
    # Tracing slows a host but not its GPU, so each is compared with a step that is slowed alike.
    busy = figures["computing_ms"] / figures["step_ms" if figures["device_ms"] else "host_ms"]
    # A host that runs ahead of a busy GPU may wait for its next batch at no cost.
    if figures["data_wait_share"] > _STARVED and not (figures["device_ms"] and busy > _SATURATED):
        return "data"
    return "compute" if busy >= _BUSY else "launches"


def payback_step(compiled: Figures, eager: Figures) -> int | None:
    """Find the step from which compiling has saved more than it took, or None if it never does."""
    saved_s = (eager["step_ms"] - compiled["step_ms"]) / 1000
    return math.ceil(compiled["compilation"]["seconds"] / saved_s) if saved_s > 0 else None


def advice(own: str, variants: Mapping[str, Figures], steps: int) -> list[str]:
    figures = variants[own]
    lines = [_REMEDIES[figures["bound"]]]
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
    elif not figures["compilation"] and figures["bound"] == "launches":
        lines.append("Try train.compile.enabled: true, which fuses small operators.")
    if figures["sync_lines"] and figures["device_ms"] is not None:
        lines.append(f"The host waits for the device, most often in {figures['sync_lines'][0]['line']}.")
    return lines


def broken_budgets(figures: Figures, settings: ProfileSettings) -> list[str]:
    budgets = (
        (
            "max_launches",
            settings.max_launches,
            figures["kernel_launches_per_step"],
            "launches {:,.0f} kernels",
        ),
        ("max_ops", settings.max_ops, figures["ops_per_step"], "dispatches {:,.0f} operators"),
    )
    return [
        f"profile.{key} cannot be checked, as the trace holds none of the GPU's work."
        if count is None
        else f"A step {what.format(count)}, and profile.{key} allows {limit:,}."
        for key, limit, count, what in budgets
        if limit is not None and (count is None or count > limit)
    ]
