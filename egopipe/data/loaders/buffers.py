"""Reusable memory for batches."""

import math
import weakref
from collections import deque

import numpy as np
from numpy.typing import DTypeLike

_SPARE_BLOCKS = 8


class BufferPool:
    """Allocate arrays whose memory is reused once nothing refers to them.

    This saves a fresh array's page faults, which cost as much as copying a raw frame into it.
    """

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=_SPARE_BLOCKS)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.uint8) -> np.ndarray:
        """Return an uninitialized array, like `np.empty`."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        block = self._take(size)
        # Through a memoryview, `lease` and not `block` is the base of every later view and tensor, so it
        # lives exactly as long as they do.
        lease = np.frombuffer(block.data[:size], dtype)
        weakref.finalize(lease, self._spare.append, block)
        return lease.reshape(shape)

    def _take(self, size: int) -> np.ndarray:
        """Return a spare block of at least `size` bytes, or else a new one."""
        try:
            block = self._spare.pop()
        except IndexError:
            return np.empty(size, np.uint8)
        return block if len(block) >= size else np.empty(size, np.uint8)
