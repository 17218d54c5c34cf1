"""Move batches to the device one step before they are needed."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from egopipe.base.devices import usable_device

_PINNED_SLOTS = 2  # one is filled while the other's copy is under way
_PLAIN_LEAVES = frozenset({str, int, float, bool, slice, type(None)})


class DevicePrefetcher:
    """Yield batches with their tensors and NumPy arrays as tensors on a device, in the same dtype.

    On CUDA the next batch is fetched and copied while the current one is in use. On the CPU nothing is
    copied.

    Args:
        batches: Any iterable. A batch may nest dicts, lists, tuples and dataclasses, and leaves that are not
            arrays pass unchanged.
        device: Where the batches go.
    """

    def __init__(self, batches: Iterable[Any], device: str | int | torch.device) -> None:
        self._batches = batches
        self._device = usable_device(device)
        self._loops: WeakSet[Generator[Any, None, None]] = WeakSet()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]  # a source without a length raises TypeError

    def __iter__(self) -> Iterator[Any]:
        loop = self._loop()
        self._loops.add(loop)
        return loop

    def close(self) -> None:
        """End any running loop, and the source's with it. Leaving a `for` loop does the same."""
        for loop in list(self._loops):
            loop.close()
        if isinstance(self._batches, Iterator):
            _close(self._batches)

    def _loop(self) -> Generator[Any, None, None]:
        source = iter(self._batches)
        try:
            if self._device.type == "cuda":
                yield from _uploaded(source, CudaUploader(self._device))
            else:
                for batch in source:
                    yield map_tensors(batch, lambda tensor: tensor.to(self._device))
        finally:
            _close(source)


def _close(source: Iterator[Any]) -> None:
    if hasattr(source, "close"):
        source.close()


@dataclasses.dataclass(frozen=True)
class Upload:
    """A batch that is being copied to the device, and the event that marks the copy's end."""

    batch: Any
    arrived: torch.cuda.Event


class CudaUploader:
    """Copy batches to a GPU through a ring of pinned buffers, on a separate stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._buffers: list[dict[int, Tensor]] = [{} for _ in range(_PINNED_SLOTS)]
        self._last_read: dict[int, torch.cuda.Event] = {}
        self._turns = count()

    def prepare_thread(self) -> None:
        """Select the GPU for this thread.

        A new thread starts on GPU 0, where each rank would otherwise create a context of 0.5 GB.
        """
        torch.cuda.set_device(self._device)

    def send(self, batch: Any) -> Upload:
        """Start copying a batch to the device."""
        slot = next(self._turns) % _PINNED_SLOTS
        if slot in self._last_read:
            self._last_read[slot].synchronize()  # the device may still be reading this slot's buffers
        leaves = count()

        def upload(tensor: Tensor) -> Tensor:
            if tensor.is_cpu:
                tensor = _pinned_copy(tensor, self._buffers[slot], next(leaves))
            return tensor.to(self._device, non_blocking=True)

        with torch.cuda.stream(self._stream):
            sent = map_tensors(batch, upload)
            self._last_read[slot] = self._stream.record_event()
        return Upload(sent, self._last_read[slot])

    def receive(self, upload: Upload) -> Any:
        """Return the batch, safe to use on the calling thread's stream. The host does not wait."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(upload.arrived)

        def claim(tensor: Tensor) -> Tensor:
            # Otherwise the allocator could give this memory to the next upload while kernels still read it.
            tensor.record_stream(stream)
            return tensor

        return map_tensors(upload.batch, claim)


def _pinned_copy(tensor: Tensor, buffers: dict[int, Tensor], leaf: int) -> Tensor:
    """Copy a tensor into the pinned buffer of its leaf, which grows as needed."""
    size = tensor.numel() * tensor.element_size()
    if leaf not in buffers or len(buffers[leaf]) < size:
        buffers[leaf] = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    if size == 0:
        return tensor
    return buffers[leaf][:size].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def _uploaded(source: Iterator[Any], uploader: CudaUploader) -> Iterator[Any]:
    # A thread does the copy into pinned memory, which takes milliseconds that would otherwise lie between
    # two steps.
    with closing(one_ahead(map(uploader.send, source), uploader.prepare_thread)) as uploads:
        yield from map(uploader.receive, uploads)


def one_ahead(
    source: Iterator[Any], prepare_thread: Callable[[], None] | None = None
) -> Generator[Any, None, None]:
    """Yield the items, fetching each on a thread while the previous one is in use. No item may be None."""
    with ThreadPoolExecutor(1, "egopipe-prefetch", prepare_thread) as thread:
        upcoming = thread.submit(next, source, None)
        while (item := upcoming.result()) is not None:
            upcoming = thread.submit(next, source, None)
            yield item


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of a nested value, with `change` applied to each tensor and each numeric array."""
    if isinstance(value, Tensor):
        return change(value)
    # A small model's step takes a millisecond or two, so the usual types skip the slow general cases.
    if type(value) in _PLAIN_LEAVES:
        return value
    if type(value) is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return change(_as_tensor(value)) if value.dtype.kind in "biufc" else value
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapping.update({key: map_tensors(item, change) for key, item in value.items()})
        return mapping
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, map_tensors(getattr(value, field.name), change))
        return instance
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors of a nested value, in the order in which `map_tensors` visits them."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def _as_tensor(array: np.ndarray) -> Tensor:
    """Wrap an array as a tensor. It is copied only if it is read-only, reversed or byte-swapped."""
    if not (array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
