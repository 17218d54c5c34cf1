"""CUDA graphs: record a call's kernels once, and replay them in a single launch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from egopipe.base.machine import without_garbage_collection
from egopipe.data.loaders.prefetch import map_tensors, tensors_in


def shapes_of(inputs: Any) -> str:
    """Return a key that describes `inputs` except for their tensors' values.

    Inputs with one key can share a graph.
    """
    return repr(map_tensors(inputs, lambda tensor: (tensor.shape, tensor.dtype)))  # type: ignore[arg-type,return-value]


class Recorder:
    """Record graphs that share one memory pool.

    A graph's outputs are valid only until any of them runs again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        # Streams of one priority are reused from a small pool. Use another, so as never to capture the
        # prefetcher's.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def record(self, function: Callable[[Any], Any], inputs: Any) -> Callable[[Any], Any]:
        """Record a function without running it, and return a function that replays it on new inputs.

        It must already have run once on inputs of these shapes. If this raises, the graphs that were recorded
        before must not be run again.
        """
        own_inputs = map_tensors(inputs, lambda tensor: tensor.to(self._device, copy=True))
        static_inputs, graph = tensors_in(own_inputs), torch.cuda.CUDAGraph()
        try:
            with (
                without_garbage_collection(),  # freeing another graph would spoil this one
                # A failed capture does not restore the stream.
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                outputs = function(own_inputs)
        except RuntimeError:
            self._end_failed_capture()
            raise

        def replay(inputs: Any) -> Any:
            for static, tensor in zip(static_inputs, tensors_in(inputs), strict=True):
                static.copy_(tensor, non_blocking=True)
            graph.replay()
            return outputs

        return replay

    def idle_bytes(self) -> int:
        """Return the memory that the graphs reserve, which torch counts as cached although it is not free."""
        own = (each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == self._pool)
        return sum(each["total_size"] - each["allocated_size"] for each in own)

    def _end_failed_capture(self) -> None:
        """Take the generator and the allocator out of a failed capture, in which torch 2.11 leaves them.

        The next random draw would fail. The allocator would never again reuse a tensor that two streams have
        used, so every batch would stay on the device (pytorch#180395).
        """
        index = torch.cuda.current_device()
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())
        with suppress(RuntimeError):  # torch has ended it, and then the pool is not ours to release
            torch._C._cuda_endAllocateToPool(index, self._pool)
            torch._C._cuda_releasePool(index, self._pool)
