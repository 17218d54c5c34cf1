"""Capture a micro-batch's forward and backward pass as one CUDA graph, where memory allows."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from egopipe.base import console
from egopipe.policy.graphs import Recorder, shapes_of
from egopipe.training.memory import free_bytes

Pass = Callable[[Any], Tensor]

_MOST_GRAPHS = 16
_MOST_RECORDINGS = 64  # graphs may be dropped to free memory, and recorded again
_ROOM_IN_PASSES = 1.25  # the free memory needed, in multiples of a pass's, allowing for fragmentation
_ROOM_FOR_NEW_SHAPES = 4  # a new shape may be far larger, such as three cameras after one


class Graphs:
    """The CUDA graphs of one function, one for each input shape, and the memory that a call takes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorder, self._recordings_left = Recorder(device), _MOST_RECORDINGS
        self._pass_bytes: dict[str, int] = {}  # the peak memory of each shape that has run eagerly
        self.graphs: dict[str, Callable[[Any], Any]] = {}

    def make_room(self, passes: float = _ROOM_IN_PASSES) -> None:
        """Drop the graphs if an eager pass would not fit beside the memory that they reserve."""
        if self.graphs and not self._has_room(passes):
            self._drop_graphs()

    def _drop_graphs(self) -> None:
        self.graphs.clear()
        self._recorder = Recorder(self._device)

    def _has_room(self, passes: float = _ROOM_IN_PASSES, beside: int = 0) -> bool:
        free = free_bytes(self._device) - self._recorder.idle_bytes() - beside
        return free >= passes * max(self._pass_bytes.values())

    def _run_eagerly(self, run: Pass, shapes: str, inputs: Any) -> Tensor:
        """Run a pass without a graph, and measure its peak memory if its shape is new."""
        self.make_room(_ROOM_IN_PASSES if shapes in self._pass_bytes else _ROOM_FOR_NEW_SHAPES)
        if shapes in self._pass_bytes or not (self._recordings_left or self.graphs):
            return run(inputs)
        before = torch.cuda.memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        loss = run(inputs)
        self._pass_bytes[shapes] = torch.cuda.max_memory_allocated(self._device) - before
        return loss

    def _recorded(self, function: Callable[[Any], Any], inputs: Any) -> Callable[[Any], Any]:
        """Record a function, or raise a RuntimeError."""
        drawn = torch.get_rng_state()
        graph = self._recorder.record(function, inputs)
        if self._device.type == "cuda" and not torch.equal(drawn, torch.get_rng_state()):
            raise RuntimeError("the model draws random numbers on the CPU, which every replay would repeat")
        return graph

    def _is_due(self, shapes: str) -> bool:
        """Return whether this shape has run eagerly, and should be recorded now."""
        may_record = self._recordings_left > 0 and len(self.graphs) < _MOST_GRAPHS
        return may_record and shapes in self._pass_bytes and shapes not in self.graphs

    def _makes_room_to_record(self, shapes: str) -> bool:
        """Drop the other graphs if need be, and return whether one of this shape fits."""
        # A pass can reuse the blocks of a larger one, and not those of a smaller one.
        if all(self._pass_bytes[other] < self._pass_bytes[shapes] for other in self.graphs):
            self.make_room()
        return bool(self.graphs) or self._has_room()


def beside_graphs(owners: Iterable[Graphs | None], work: Callable[[], Tensor]) -> Tensor:
    """Do work that cannot use the memory of these graphs, and that is safe to repeat.

    If it does not fit, the graphs are dropped, to be recorded again by later steps.
    """
    if holding := [each for each in owners if each and each.graphs]:
        with suppress(torch.OutOfMemoryError):
            return work()
    for each in holding:
        each._drop_graphs()
    return work()


class CapturedPasses(Graphs):
    """Run a pass through CUDA graphs, one for each input shape.

    The pass is always the same function, which returns a loss and adds to the gradients of `leaves`. A new
    shape first runs eagerly, so that kernels are compiled and autotuned, and is recorded the next time.
    """

    def __init__(self, leaves: Sequence[Tensor], device: torch.device) -> None:
        super().__init__(device)
        self._leaves = leaves
        self._gradients: dict[int, Tensor] = {}  # each leaf's gradient buffer, which all graphs share

    def __call__(self, run: Pass, inputs: Any, more_follow: bool, compiled: bool) -> Tensor:
        """Run or replay one pass, and return its loss.

        `more_follow` says that the step has further passes.
        """
        shapes = shapes_of((inputs, compiled))
        if self._is_due(shapes):
            self._record(run, shapes, inputs)
        if shapes not in self.graphs:
            return self._run_eagerly(run, shapes, inputs)
        with record_function("backward"):  # a trace cannot separate a graph's forward and backward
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

    def _drop_graphs(self) -> None:
        super()._drop_graphs()
        self._gradients.clear()

    def _record(self, run: Pass, shapes: str, inputs: Any) -> None:
        """Record a graph for this shape. If memory is short or recording fails, stop using graphs."""
        if not self._makes_room_to_record(shapes):
            self._recordings_left = 0
            console.notice("Memory is too tight for CUDA graphs, so the passes run eagerly.")
            return
        self._recordings_left -= 1
        so_far = self._swap_gradients([None] * len(self._leaves))
        try:
            self.graphs[shapes] = self._recorded(partial(self._loss_and_gradients, run), inputs)
        except RuntimeError as error:
            self._recordings_left = 0
            self._drop_graphs()
            cause = str(error).partition("\n")[0]
            console.warn(f"A pass could not be recorded as a CUDA graph ({cause}), so all run eagerly.")
        self._swap_gradients(so_far)

    def _loss_and_gradients(self, run: Pass, inputs: Any) -> tuple[Tensor, list[Tensor | None]]:
        """Run a pass, and return its loss and its gradients in the shared buffers."""
        loss = run(inputs)
        gradients = [leaf.grad for leaf in self._leaves]
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            shared = self._gradients.setdefault(index, gradient)
            if shared is not gradient:
                gradients[index] = shared.copy_(gradient)
        return loss, gradients

    def _swap_gradients(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        before = [leaf.grad for leaf in self._leaves]
        for leaf, gradient in zip(self._leaves, gradients, strict=True):
            leaf.grad = gradient
        return before
