"""CUDA graphs: a call's kernels are recorded once, and then launched all together."""

from collections.abc import Callable
from typing import Any

import torch

from egopipe.base.machine import without_garbage_collection
from egopipe.data.loaders.prefetch import map_tensors, tensors_in


def shapes_of(inputs: Any) -> str:
    """Describe all of `inputs` but their tensors' values. A graph serves the inputs that agree in this."""
    return repr(map_tensors(inputs, lambda tensor: (tensor.shape, tensor.dtype)))  # type: ignore[arg-type,return-value]


class Recorder:
    """Records graphs that share their memory, so one's outputs last only until any of them runs again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        # Streams of one priority come from one small ring, and the prefetcher's must never be recorded.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def record(self, function: Callable[[Any], Any], inputs: Any) -> Callable[[Any], Any]:
        """Record, without running, a function that has already run once on inputs of these shapes.

        If this raises, the graphs that were recorded before must not be run again.
        """
        own_inputs = map_tensors(inputs, lambda tensor: tensor.to(self._device, copy=True))
        places, graph = tensors_in(own_inputs), torch.cuda.CUDAGraph()
        try:
            with (
                without_garbage_collection(),  # freeing another graph would spoil this one
                torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not put it back
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = function(own_inputs)
        except RuntimeError:
            # torch 2.11 leaves the generator capturing, so that the next random draw would fail.
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            raise

        def replay(inputs: Any) -> Any:
            for place, tensor in zip(places, tensors_in(inputs), strict=True):
                place.copy_(tensor, non_blocking=True)
            graph.replay()
            return outputs

        return replay

    def idle_bytes(self) -> int:
        """Return what the graphs keep for their runs. torch counts it as cached, yet it is not free."""
        own = (each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == self._pool)
        return sum(each["total_size"] - each["allocated_size"] for each in own)
