"""CUDA graphs: a call's kernels are recorded once, and then launched all together."""

from collections.abc import Callable
from typing import Any

import torch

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
        """Record, without running, a function that has already run once on inputs of these shapes."""
        own_inputs = map_tensors(inputs, lambda tensor: tensor.to(self._device, copy=True))
        places, graph = tensors_in(own_inputs), torch.cuda.CUDAGraph()
        with (
            torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not put it back
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = function(own_inputs)

        def replay(inputs: Any) -> Any:
            for place, tensor in zip(places, tensors_in(inputs), strict=True):
                place.copy_(tensor, non_blocking=True)
            graph.replay()
            return outputs

        return replay
