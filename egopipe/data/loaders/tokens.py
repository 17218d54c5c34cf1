"""A loader of next-token batches from a file of token ids."""

import os
from collections.abc import Generator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike
from torch import Tensor

from egopipe.base.devices import usable_device
from egopipe.base.errors import InputError
from egopipe.data.loaders.buffers import BufferPool
from egopipe.data.loaders.order import shuffled, stream_key, uniform
from egopipe.data.loaders.prefetch import DevicePrefetcher
from egopipe.data.loaders.schedule import Schedule, ScheduledLoader, whole_number


class TokenLoader(ScheduledLoader):
    """Yield `(inputs, targets)`: contiguous int64 tensors (B, seq_len), the targets one token ahead.

    An epoch cuts the tokens into rows that do not overlap, from a random first token, and shuffles them.

    Args:
        tokens: A file of bare ids, a `.npy` file or an array.
        seq_len: The tokens in a row.
        batch_size: The rows in a batch, over all ranks together.
        seed: Decides the cuts and the order.
        dtype: The type of the ids in a bare file. The default is uint16.
        device: Where the batches go.
        start_step: The first batch, for resuming.
        steps: The batch at which a loop ends. Without it, each loop is one epoch.
        rank: This process's rank.
        world_size: The number of ranks.
    """

    def __init__(
        self,
        tokens: str | os.PathLike[str] | np.ndarray,
        seq_len: int,
        batch_size: int = 32,
        seed: int = 0,
        *,
        dtype: DTypeLike | None = None,
        device: str | int | torch.device = "cpu",
        start_step: int = 0,
        steps: int | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        seq_len = whole_number("seq_len", seq_len, 1)
        ids = _open_tokens(tokens, dtype, seq_len)
        self._device = usable_device(device)
        self._windows = sliding_window_view(ids, seq_len + 1)
        self._buffers = BufferPool()
        # One row fewer than would fit leaves room to cut each epoch in other places.
        rows = max(1, len(ids) // seq_len - 1)
        draw = partial(_row_starts, tokens=len(ids), rows=rows, seq_len=seq_len, seed=seed)
        self._schedule = Schedule(draw, rows, batch_size, start_step, steps, rank, world_size)

    def __iter__(self) -> Generator[tuple[Tensor, Tensor], None, None]:
        rows = (self._windows[self._schedule.samples(step)] for step in self._schedule.next_loop())
        if self._device.type == "cpu":
            return (self._split_on_host(block) for block in rows)
        # Copy the ids once, in the file's narrow type: an eighth of the bytes of two int64 tensors.
        return (_split_on_device(block) for block in DevicePrefetcher(rows, self._device))

    def _split_on_host(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs, targets = self._buffers.empty((2, len(rows), rows.shape[1] - 1), np.int64)
        inputs[:], targets[:] = rows[:, :-1], rows[:, 1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def _split_on_device(rows: Tensor) -> tuple[Tensor, Tensor]:
    inputs, targets = (part.to(torch.int64, copy=True).contiguous() for part in (rows[:, :-1], rows[:, 1:]))
    return inputs, targets


def _row_starts(positions: np.ndarray, tokens: int, rows: int, seq_len: int, seed: int) -> np.ndarray:
    """Return the first token of the row at each position. Each epoch shifts all rows by a random offset."""
    shifts = uniform(positions // rows, stream_key(seed, "shift")) * (tokens - rows * seq_len)
    return shifts.astype(np.int64) + shuffled(positions, rows, stream_key(seed, "order")) * seq_len


def _open_tokens(
    tokens: str | os.PathLike[str] | np.ndarray, dtype: DTypeLike | None, seq_len: int
) -> np.ndarray:
    """Return the ids as a flat integer array that is long enough for one row."""
    if isinstance(tokens, np.ndarray):
        name, ids = "The token array", tokens
    else:
        name, ids = str(tokens), _map_file(Path(tokens).expanduser(), dtype)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise InputError(f"{name} holds {ids.dtype} of shape {ids.shape}. Give one flat row of integer ids.")
    if dtype is not None and ids.dtype != dtype:
        raise InputError(f"{name} holds {ids.dtype}, not {np.dtype(dtype)}. Leave dtype out.")
    if len(ids) <= seq_len:
        raise InputError(
            f"{name} holds {len(ids)} tokens, and a row of seq_len {seq_len} needs {seq_len + 1}. "
            "Lower seq_len, or give more tokens."
        )
    return np.asarray(ids)  # indexing the memmap subclass is slower


def _map_file(path: Path, dtype: DTypeLike | None) -> np.ndarray:
    """Memory-map a `.npy` file or a file of bare ids."""
    try:
        with path.open("rb") as file:
            has_header = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        size = path.stat().st_size
        if has_header:
            return np.load(path, mmap_mode="r", allow_pickle=False)
    except OSError as error:
        raise InputError(f"Cannot read the token file {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        raise InputError(f"{path} is not a whole .npy file of ids: {error}. Write it again.") from error
    id_type = np.dtype(np.uint16 if dtype is None else dtype)
    if size == 0:
        raise InputError(f"The token file {path} is empty. Run the tokenizer again.")
    if size % id_type.itemsize:
        raise InputError(
            f"{path} has {size} bytes, which is not a whole number of {id_type} tokens of {id_type.itemsize} "
            "bytes. It was cut short or holds another type: write it again, or give the right dtype."
        )
    return np.memmap(path, id_type, mode="r")
