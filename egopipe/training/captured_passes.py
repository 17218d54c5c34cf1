"""A micro-batch's forward and backward pass as one CUDA graph, where memory allows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from egopipe.base import console
from egopipe.policy.graphs import Recorder, shapes_of
from egopipe.training.memory import free_bytes

Pass = Callable[[Any], Tensor]

_MOST_RECORDINGS = 16
_ROOM_IN_PASSES = 1.25  # the gaps between a pass's tensors count too


class CapturedPasses:
    """Calls a function, always the same, that returns a loss and adds to the gradients of `leaves`.

    Inputs of new shapes run plainly, so that kernels are compiled and chosen. The next time is recorded.
    """

    def __init__(self, leaves: Sequence[Tensor], device: torch.device) -> None:
        self._leaves, self._device = leaves, device
        self._recorder, self._recordings_left = Recorder(device), _MOST_RECORDINGS
        self._pass_bytes: dict[str, int] = {}  # of the shapes that have run plainly
        self.graphs: dict[str, Callable[[Any], Any]] = {}

    def __call__(self, run: Pass, inputs: Any, more_follow: bool, compiled: bool) -> Tensor:
        shapes = shapes_of((inputs, compiled))
        if self._recordings_left and shapes in self._pass_bytes and shapes not in self.graphs:
            self._record(run, shapes, inputs)
        if shapes not in self.graphs:
            return self._run_plainly(run, shapes, inputs)
        with record_function("backward"):  # a trace cannot part the two halves of a graph
            loss, gradients = self.graphs[shapes](inputs)
        totals, parts = [], []
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            if gradient is not None and leaf.grad is not None:
                totals.append(leaf.grad)
                parts.append(gradient)
            elif gradient is not None:
                leaf.grad = gradient.clone() if more_follow else gradient  # the next replay overwrites it
        if totals:
            torch._foreach_add_(totals, parts)
        return loss

    def make_room(self) -> None:
        """Graphs keep a pass's memory for themselves. Drop them if a plain pass would not fit beside it."""
        if self.graphs and not self._has_room():
            self.graphs.clear()
            self._recorder = Recorder(self._device)

    def _has_room(self) -> bool:
        kept = max(map(self._pass_bytes.__getitem__, self.graphs), default=0)  # which torch counts as cached
        return free_bytes(self._device) - kept >= _ROOM_IN_PASSES * max(self._pass_bytes.values())

    def _run_plainly(self, run: Pass, shapes: str, inputs: Any) -> Tensor:
        self.make_room()
        if not self._recordings_left:
            return run(inputs)
        before = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        loss = run(inputs)
        self._pass_bytes[shapes] = torch.cuda.max_memory_allocated(self._device) - before
        return loss

    def _record(self, run: Pass, shapes: str, inputs: Any) -> None:
        # A pass can reuse the blocks of a larger one, and not those of a smaller one.
        if all(self._pass_bytes[other] < self._pass_bytes[shapes] for other in self.graphs):
            self.make_room()
        if not (self.graphs or self._has_room()):
            self._recordings_left = 0
            return
        self._recordings_left -= 1
        so_far = self._swap_gradients([None] * len(self._leaves))
        try:
            self.graphs[shapes] = self._recorder.record(partial(self._loss_and_gradients, run), inputs)
        except RuntimeError as error:
            self._recordings_left = 0
            cause = str(error).partition("\n")[0]
            console.warn(f"A pass could not be recorded as a CUDA graph ({cause}), so it runs plainly.")
        self._swap_gradients(so_far)

    def _loss_and_gradients(self, run: Pass, inputs: Any) -> tuple[Tensor, list[Tensor | None]]:
        return run(inputs), [leaf.grad for leaf in self._leaves]

    def _swap_gradients(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        before = [leaf.grad for leaf in self._leaves]
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            leaf.grad = gradient
        return before
