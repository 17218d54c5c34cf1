"""Estimate the device memory of a model's weights and optimizer, before any weight is made or downloaded."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from egopipe.base.errors import EgopipeError
from egopipe.config.runs import RunConfig
from egopipe.models.interface import PolicyModel
from egopipe.training.eight_bit import BLOCK, eight_bit_matrices
from egopipe.training.fast_paths import FastPaths
from egopipe.training.world import World

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_KEPT_BLOCK, _MOST_KEPT = 2**25, 2**30
# Settings that save memory, in the order of how little they change.
_SAVINGS: list[dict[str, str | None]] = [
    {"ema": None},
    {"optimizer": "adamw8bit"},
    {"optimizer": "adamw8bit", "ema": None},
]
_LEAST_FOR_ACTIVATIONS = 4 * 10**9  # one sample of pi0.5 with three cameras, with room to spare


class DoesNotFit(EgopipeError, torch.OutOfMemoryError):
    """An out-of-memory error whose message ends with the model's own advice."""

    def __init__(self, what: str, run: RunConfig) -> None:
        super().__init__(f"{what} {run.model.capabilities.memory_advice}".strip())


def state_bytes(model: PolicyModel, run: RunConfig, bfloat16: bool, paths: FastPaths) -> int:
    """Return the bytes of the weights, gradients, moments and moving average, without activations."""
    trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    frozen = sum(weight.numel() for weight in model.parameters()) - trainable
    tables = sum(table.numel() for table in model.token_tables().values()) if paths.token_rows else 0
    moments = 1 if run.train.optimizer == "muon" else 2
    copies = 2 + moments + (1 if run.train.ema else 0)  # the first two are the weight and its gradient
    needed = 4 * (copies * (trainable - tables) + tables) + frozen * (2 if bfloat16 else 4)
    if run.train.optimizer != "adamw8bit":
        return needed
    # Each moment shrinks from 4 bytes to 1 and a block's scale, and the weight and its gradient from 4 to 2.
    saved = 2 * (3 - 4 / BLOCK) + (4 if bfloat16 else 0)
    return needed - int(saved * sum(weight.numel() for weight in eight_bit_matrices(model).values()))


def free_bytes(device: torch.device) -> int:
    """Return the GPU's free memory, including what torch's allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def fits_twice(model: PolicyModel, device: torch.device) -> bool:
    """Return whether the device is a GPU with room for two copies of the model's weights."""
    return device.type == "cuda" and 2 * sum(each.nbytes for each in model.parameters()) < free_bytes(device)


def should_shard(run: RunConfig, world: World, needed: int) -> bool:
    """Return whether to use FSDP2.

    `auto` does so if the state needs over half of a GPU's memory. It goes by total and not free memory, since
    all ranks must agree.
    """
    if run.train.optimizer == "adamw8bit":
        return False
    if world.size == 1 or run.train.strategy != "auto":
        return world.size > 1 and run.train.strategy == "fsdp"
    if world.device.type != "cuda":
        return False
    return any(world.any(2 * needed > torch.cuda.get_device_properties(world.device).total_memory))


def require_room(run: RunConfig, world: World, needed: int, bytes_of: Callable[[RunConfig], int]) -> None:
    """Raise if the GPU has fewer than `needed` bytes free, and name the settings that would fit.

    `bytes_of` gives `state_bytes` for other settings.
    """
    if world.device.type != "cuda" or needed <= (free := free_bytes(world.device)):
        return
    remedy = "Use"
    for changes in _SAVINGS if run.train.strategy != "fsdp" else _SAVINGS[:1]:
        smaller = bytes_of(run.model_copy(update={"train": run.train.model_copy(update=changes)}))
        if smaller + _LEAST_FOR_ACTIVATIONS <= free:
            keys = (f"train.{key}: {value or 'null'}" for key, value in changes.items())
            remedy = (
                f"With {' and '.join(keys)} they need {smaller / 1e9:.1f} GB. Activations need more, so "
                "start from train.micro_batch: 1. Or use"
            )
            break
    raise DoesNotFit(
        f"The weights and optimizer of {run.model.label} need {needed / 1e9:.1f} GB, and {world.device} "
        f"({world.device_name}) has {free / 1e9:.1f} GB free. {remedy} more devices, over which "
        "train.strategy: fsdp divides them.",
        run,
    )


@contextmanager
def explaining_full_memory(run: RunConfig, world: World) -> Iterator[None]:
    """Turn an out-of-memory error in the block into one that names the remedy."""
    try:
        yield
    except DoesNotFit:
        raise
    except torch.OutOfMemoryError as error:
        smaller = "Lower train.micro_batch" if run.train.micro_batch else "Raise train.accumulate"
        raise DoesNotFit(
            f"{world.device} ran out of memory. {smaller}, which keeps the batch size, or use several "
            "devices with train.strategy: fsdp.",
            run,
        ) from error


def keep_freed_memory() -> None:
    """Make glibc keep freed memory.

    It would otherwise return the gradients' pages and fault them in every step.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
