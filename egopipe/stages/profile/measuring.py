"""Measure the real training step: warm it up, time it, then trace it.

The variants share one model, and are timed with the profiler off. Compile time is what the warm-up took
beyond steady steps, so a warm Inductor cache shortens it.
"""

import gzip
import json
import statistics
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from egopipe.config.runs import ProfileSettings
from egopipe.data.loaders.prefetch import tensors_in
from egopipe.stages.profile.roofline import Rates, estimate_ms
from egopipe.stages.profile.trace import Trace, account, peak_bytes, sync_lines
from egopipe.training.augment import Augmenter
from egopipe.training.delivery import STEPS_BEFORE_FRAMES_STAY
from egopipe.training.feed import StepInput
from egopipe.training.trainer import Trainer

Rows = list[dict[str, Any]]

_FOREVER = 10**9
_STEPS_IN_A_TURN = 4

# torch counts attention's FLOPs only for its CUDA kernels.
_CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda gradient, query, key, value, *_, **__: sdpa_backward_flop_count(gradient, query, key, value)
    ),
}


@dataclass(frozen=True)
class Variant:
    """One way to run a trainer's step. A `compiled` variant needs a trainer with compilation enabled."""

    augmenter: Augmenter
    compiled: bool
    trace_file: Path  # where its gzipped trace is written

    @contextmanager
    def applied_to(self, trainer: Trainer) -> Iterator[None]:
        trainer.augmenter = self.augmenter
        with nullcontext() if self.compiled else trainer.compilation.eager():
            yield


def measure(
    trainer: Trainer, variants: Mapping[str, Variant], settings: ProfileSettings
) -> dict[str, dict[str, Any]]:
    """Measure each variant, fed by the real loader. They take turns, so that drift slows all alike."""
    on_cuda = trainer.world.device.type == "cuda"
    rates = Rates.measured(trainer.world.device) if on_cuda else None
    warmups, results = {}, {}
    timed: dict[str, Rows] = {name: [] for name in variants}
    with closing(trainer.inputs(0, _FOREVER)) as inputs:
        stepper = Stepper(trainer, inputs)
        for name, variant in variants.items():
            with variant.applied_to(trainer):
                # CUDA graphs are recorded, and frames move to the device, in the first few steps.
                least = STEPS_BEFORE_FRAMES_STAY + 1 if trainer.fast_paths.names() else 1
                warmups[name] = stepper.timed(max(settings.warmup, least))
        for done in range(0, settings.steps, _STEPS_IN_A_TURN):
            for name, variant in variants.items():
                with variant.applied_to(trainer):
                    timed[name] += stepper.timed(min(_STEPS_IN_A_TURN, settings.steps - done))
        for name, variant in variants.items():
            with variant.applied_to(trainer):
                results[name] = _times(timed[name]) | stepper.counts(
                    settings.traced_steps, variant.trace_file
                )
                results[name] |= stepper.estimate(rates) | {"compilation": trainer.compilation.summary()}
    compiled = [name for name in variants if results[name]["compilation"]]
    # The compiled variants share their kernels, so only the first one's warm-up compiles.
    lost_s = sum(
        row["step_s"] - results[name]["step_ms"] / 1000 for name in compiled[:1] for row in warmups[name]
    )
    for name in compiled:
        results[name]["compilation"]["seconds"] = max(0.0, lost_s)
    return results


def _times(rows: Rows) -> dict[str, Any]:
    return {
        "step_ms": statistics.median(row["step_s"] for row in rows) * 1000,
        "data_wait_share": sum(row["data_s"] for row in rows) / sum(row["step_s"] for row in rows),
        "timed_steps_ms": [row["step_s"] * 1000 for row in rows],
    }


class Stepper:
    """Runs a trainer's next steps, either timed or under the profiler."""

    def __init__(self, trainer: Trainer, inputs: Iterator[StepInput]) -> None:
        self._trainer, self._inputs = trainer, inputs
        self._on_cuda = trainer.world.device.type == "cuda"
        self._numbers = count()

    def counts(self, traced_steps: int, trace_file: Path) -> dict[str, Any]:
        """Trace steps, and return their call counts, times, FLOPs, peak memory and syncs."""
        # Stacks and memory events slow the host, so they get a step of their own.
        with self._trainer.uncaptured():
            detailed = self.traced(1, trace_file, detailed=True)
        metrics = account(self.traced(traced_steps, trace_file), traced_steps, self._on_cuda)
        flops, batch_bytes = self._flops_and_batch_bytes()

        resident = 0 if self._on_cuda else sum(tensor.nbytes for tensor in self._trainer.tensors().values())
        peaks = {
            phase: peak and peak + resident for phase, peak in peak_bytes(detailed, self._on_cuda).items()
        }
        for phase, of_phase in metrics["phases"].items():
            of_phase.update(flops=flops.get(phase, 0), peak_memory_bytes=peaks[phase])
        return {
            "flops_per_step": sum(flops.values()),
            "peak_memory_bytes": max(peak or 0 for peak in peaks.values()),
            "batch_bytes": batch_bytes,
            **metrics,
            "sync_lines": sync_lines(detailed, self._on_cuda),
        }

    def estimate(self, rates: Rates | None) -> dict[str, Any]:
        """Return the roofline estimate of a step at a GPU's rates. The values are None on a CPU."""
        by_kind = rates and estimate_ms(self._trainer, next(self._numbers), next(self._inputs), rates)
        return {"roofline_ms": by_kind and sum(by_kind.values()), "roofline_ms_by_kind": by_kind}

    def timed(self, steps: int) -> Rows:
        """Run steps, and return their rows as metrics.csv has them."""
        return self._trainer.timed(islice(self._numbers, steps), self._inputs)

    def traced(self, steps: int, file: Path, detailed: bool = False) -> Trace:
        """Run steps under the profiler, and save their trace. `detailed` adds stacks and memory events."""
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_cuda else [])]
        with profile(activities=activities, with_stack=detailed, profile_memory=detailed) as profiler:
            self.timed(steps)
        profiler.export_chrome_trace(str(file))
        return Trace(json.loads(gzip.decompress(file.read_bytes()), strict=False))

    def _flops_and_batch_bytes(self) -> tuple[dict[str, int], int]:
        """Count the FLOPs of one eager step by phase, and the bytes of its batch."""
        trainer, micro_batches = self._trainer, next(self._inputs)
        sizes = [tensor.nbytes for tensor in tensors_in(micro_batches)]
        counter, marks = FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION), []

        def mark(*_: object) -> None:
            marks.append(counter.get_total_flops())

        model = trainer.model
        with (
            counter,
            trainer.compilation.eager(),
            trainer.uncaptured(),
            model.register_forward_pre_hook(mark),
            model.register_forward_hook(mark),
        ):
            trainer.backward(next(self._numbers), micro_batches)
        trainer.optimizer.zero_grad()
        forward = sum(marks[1::2]) - sum(marks[::2])
        augmentation = marks[0] * len(micro_batches)
        backward = counter.get_total_flops() - forward - augmentation
        return {"augmentation": augmentation, "forward": forward, "backward": backward}, sum(sizes)
