"""The processes that train together: this one alone, or the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from egopipe.base.devices import usable_device
from egopipe.base.errors import InputError
from egopipe.base.machine import launched_rank


def even_part(rows: range, part: int, parts: int) -> range:
    """Return part number `part` of `rows`, divided into `parts` that are as equal as possible."""
    return rows[part * len(rows) // parts : (part + 1) * len(rows) // parts]


@dataclass(frozen=True)
class World:
    """This process's device, and its place among the ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None  # a gloo group, through which the ranks communicate without waiting for their GPUs

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is set on any rank."""
        if self.size == 1:
            return list(flags)
        raised = torch.tensor(flags, dtype=torch.int32)
        distributed.all_reduce(raised, group=self.hosts)
        return raised.bool().tolist()

    def gather(self, value: Any) -> list[Any]:
        """Collect every rank's value on every rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, group=self.hosts)
        return values


@contextmanager
def join_world(device_setting: str, timeout_minutes: float) -> Iterator[World]:
    """Choose this rank's device, and join the other ranks for the duration of the block."""
    rank, size = launched_rank()
    device = choose_device(device_setting)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    timeout = timedelta(minutes=min(timeout_minutes, 1e7))  # torch counts nanoseconds in 64 bits
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout)
    yield World(device, rank, size, distributed.new_group(backend="gloo", timeout=timeout))
    # Skipped after an error: closing waits for the other ranks, which may be waiting for this one.
    distributed.destroy_process_group()


def choose_device(setting: str) -> torch.device:
    """Return the device that `train.device` means for this rank."""
    try:
        device = usable_device(setting)
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        return usable_device(f"cuda:{local_rank}") if device.type == "cuda" else device
    except InputError as error:
        raise InputError(
            f"{error} That is train.device. Also check --devices, CUDA_VISIBLE_DEVICES and the driver."
        ) from None


def seed_global_generators(seed: int, device: torch.device) -> None:
    """Seed torch's global generators for the CPU and this device."""
    # Not torch.manual_seed, which also queues a call with a formatted stack for each unused backend.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
