import contextlib
import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
import pytest
import torch

from egopipe import DevicePrefetcher, InputError
from egopipe.data.loaders import prefetch

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Sample:
    images: dict
    notes: list = field(default_factory=lambda: ["text", None, 3])


class Source:
    """Overwrites its one buffer for each batch, as a loader with a ring does."""

    def __init__(self, length):
        self.length, self.made, self.closed = length, 0, False

    def __iter__(self):
        buffer = np.empty((3, 5), np.uint8)
        try:
            for number in range(self.length):
                buffer[:] = number
                self.made += 1
                yield {
                    "images": buffer,
                    "step": torch.tensor(number),
                    "none": np.empty((0, 2)),
                    "task": ["a"],
                }
        finally:
            self.closed = True


def test_any_nest_keeps_its_shape_and_shares_memory_on_the_cpu():
    frames, tensor, names = np.zeros((2, 3), np.uint8), torch.ones(2), np.array(["a", "b"])
    batch = OrderedDict(a=Sample(MappingProxyType({"top": frames})), b=(Pair(tensor, names), [frames > 0]))
    (moved,) = DevicePrefetcher([batch], "cpu")
    assert (type(moved), type(moved["a"]), type(moved["b"]), type(moved["b"][0])) == (
        OrderedDict,
        Sample,
        tuple,
        Pair,
    )
    assert moved["a"].images["top"].dtype == torch.uint8
    assert moved["a"].images["top"].data_ptr() == frames.ctypes.data
    assert moved["a"].notes == ["text", None, 3]
    assert moved["b"][0].left is tensor
    assert moved["b"][0].right is names
    assert moved["b"][1][0].dtype == torch.bool
    assert batch["a"].images["top"] is frames


@pytest.mark.filterwarnings("error")
def test_arrays_that_torch_cannot_share_are_copied():
    arrays = [np.arange(3)[::-1], np.broadcast_to(1.5, (2,)), np.arange(3, dtype=">u2"), np.array(7)]
    (moved,) = DevicePrefetcher([arrays], "cpu")
    assert [tensor.tolist() for tensor in moved] == [array.tolist() for array in arrays]


def test_leaving_or_closing_ends_the_source():
    left, closed = Source(9), Source(9)
    for _ in DevicePrefetcher(left, "cpu"):
        break
    prefetcher = DevicePrefetcher(closed, "cpu")
    loop = iter(prefetcher)
    next(loop)
    prefetcher.close()
    assert left.closed
    assert closed.closed
    assert list(loop) == []


def test_it_can_be_looped_over_again_and_has_its_sources_length():
    prefetcher = DevicePrefetcher([1, None, 3], "cpu")
    assert list(prefetcher) == list(prefetcher) == [1, None, 3]
    assert len(prefetcher) == 3


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(device):
    with pytest.raises(InputError, match=device):
        DevicePrefetcher([], device)


class LazyCuda:
    """Stands in for a device that puts off each copy until an event forces it, as a real one may."""

    def __init__(self, monkeypatch):
        self.queued, self.claimed, self.pinned = [], [], 0
        empty = torch.empty

        def pinned_empty(*shape, pin_memory=False, **options):
            self.pinned += pin_memory
            return empty(*shape, **options)

        def copy_later(tensor, device, non_blocking):
            self.queued.append((copy := torch.full_like(tensor, 99), tensor))
            return copy

        monkeypatch.setattr(prefetch, "usable_device", torch.device)
        monkeypatch.setattr(torch, "empty", pinned_empty)
        monkeypatch.setattr(torch.Tensor, "to", copy_later)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: self.claimed.append(tensor))
        for name in ("Stream", "current_stream", "set_device"):
            monkeypatch.setattr(torch.cuda, name, lambda device: self)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)

    def record_event(self):
        event, self.queued = LazyEvent(self.queued), []
        return event

    def wait_event(self, event):
        self.awaited = event


@dataclass
class LazyEvent:
    copies: list

    def synchronize(self):
        while self.copies:
            copy, source = self.copies.pop()
            copy.copy_(source)


def test_the_ring_is_not_reused_before_a_simulated_device_has_read_it(monkeypatch):
    cuda, source = LazyCuda(monkeypatch), Source(9)
    received = [(batch, cuda.awaited) for batch in DevicePrefetcher(source, "cuda")]
    for number, (batch, awaited) in enumerate(received):
        awaited.synchronize()
        assert batch["images"].unique().tolist() == [batch["step"].item()] == [number]
        assert any(tensor is batch["images"] for tensor in cuda.claimed)
    assert len(received) == 9
    assert cuda.pinned <= 2 * 3


def test_a_simulated_device_is_one_batch_ahead_and_leaves_no_thread(monkeypatch):
    LazyCuda(monkeypatch)
    source = Source(9)
    for _ in DevicePrefetcher(source, "cuda"):
        break
    assert (source.made, source.closed) == (2, True)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("egopipe-prefetch")]
    loop = iter(DevicePrefetcher((1 / number for number in (1, 0)), "cuda"))
    assert next(loop) == 1
    with pytest.raises(ZeroDivisionError):
        next(loop)


@pytest.mark.gpu
def test_batches_arrive_whole_on_a_busy_gpu():
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in DevicePrefetcher(Source(40), "cuda"):
        assert (batch["images"].is_cuda, batch["images"].dtype) == (True, torch.uint8)
        torch.mm(busy, busy)
        sums.append(batch["images"].sum())
    assert torch.stack(sums).tolist() == [15 * number for number in range(40)]
