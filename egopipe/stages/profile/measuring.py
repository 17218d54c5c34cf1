"""Running the real training step: warmed up, then timed, then traced."""

import gzip
import json
import statistics
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from egopipe.config.runs import ProfileSettings
from egopipe.data.loaders.prefetch import map_tensors
from egopipe.stages.profile.trace import Trace, account, peak_bytes, sync_lines
from egopipe.training.feed import StepInput
from egopipe.training.trainer import Trainer

_FOREVER = 10**9

# torch counts attention's FLOPs only for its CUDA kernels.
_CPU_ATTENTION = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)
    ),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda gradient, query, key, value, *_, **__: sdpa_backward_flop_count(gradient, query, key, value)
    ),
}


def measure(trainer: Trainer, settings: ProfileSettings, trace_file: Path) -> dict[str, Any]:
    """Measure one variant, fed by the real loader. `trace_file` gets its gzipped trace."""
    with closing(trainer.inputs(0, _FOREVER)) as inputs:
        return Stepper(trainer, inputs).measure(settings, trace_file)


class Stepper:
    """Takes a trainer's next steps, with a clock or under the profiler."""

    def __init__(self, trainer: Trainer, inputs: Iterator[StepInput]) -> None:
        self._trainer, self._inputs = trainer, inputs
        self._on_cuda = trainer.world.device.type == "cuda"
        self._numbers = count()

    def measure(self, settings: ProfileSettings, trace_file: Path) -> dict[str, Any]:
        warmup = self.timed(settings.warmup)
        timed = self.timed(settings.steps)
        step_s = statistics.median(row["step_s"] for row in timed)
        # Stacks and memory events slow the host, so they get a step of their own.
        detailed = self.traced(1, trace_file, detailed=True)
        figures = account(
            self.traced(settings.traced_steps, trace_file), settings.traced_steps, self._on_cuda
        )
        flops, batch_bytes = self._flops_and_batch_bytes()

        resident = 0 if self._on_cuda else sum(tensor.nbytes for tensor in self._trainer.tensors().values())
        peaks = {
            phase: peak and peak + resident for phase, peak in peak_bytes(detailed, self._on_cuda).items()
        }
        for phase, of_phase in figures["phases"].items():
            of_phase.update(flops=flops.get(phase, 0), peak_memory_bytes=peaks[phase])
        compilation: dict[str, Any] | None = self._trainer.compilation.summary()
        if compilation is not None:
            compilation["seconds"] = max(0.0, sum(row["step_s"] - step_s for row in warmup))
        return {
            "step_ms": step_s * 1000,
            "data_wait_share": sum(row["data_s"] for row in timed) / sum(row["step_s"] for row in timed),
            "flops_per_step": sum(flops.values()),
            "peak_memory_bytes": max(peak or 0 for peak in peaks.values()),
            "batch_bytes": batch_bytes,
            **figures,
            "sync_lines": sync_lines(detailed, self._on_cuda),
            "compilation": compilation,
            "timed_steps_ms": [row["step_s"] * 1000 for row in timed],
        }

    def timed(self, steps: int) -> list[dict[str, Any]]:
        """Take steps, and return their rows as metrics.csv has them."""
        return self._trainer.timed(islice(self._numbers, steps), self._inputs)

    def traced(self, steps: int, file: Path, detailed: bool = False) -> Trace:
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._on_cuda else [])]
        with profile(activities=activities, with_stack=detailed, profile_memory=detailed) as profiler:
            self.timed(steps)
        profiler.export_chrome_trace(str(file))
        return Trace(json.loads(gzip.decompress(file.read_bytes()), strict=False))

    def _flops_and_batch_bytes(self) -> tuple[dict[str, int], int]:
        """Count the FLOPs of one eager step by phase, and the bytes of its batch."""
        trainer, micro_batches = self._trainer, next(self._inputs)
        sizes: list[int] = []
        map_tensors(micro_batches, lambda tensor: sizes.append(tensor.nbytes) or tensor)  # type: ignore[func-returns-value]
        counter, marks = FlopCounterMode(display=False, custom_mapping=_CPU_ATTENTION), []

        def mark(*_: object) -> None:
            marks.append(counter.get_total_flops())

        model = trainer.model
        with (
            counter,
            trainer.compilation.eager(),
            model.register_forward_pre_hook(mark),
            model.register_forward_hook(mark),
        ):
            trainer.backward(next(self._numbers), micro_batches)
        model.zero_grad()
        forward = sum(marks[1::2]) - sum(marks[::2])
        augmentation = marks[0] * len(micro_batches)
        backward = counter.get_total_flops() - forward - augmentation
        return {"augmentation": augmentation, "forward": forward, "backward": backward}, sum(sizes)
