"""One pass over the samples on all devices, which fills a histogram and can gather moments."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial, reduce
from queue import SimpleQueue
from typing import Any, TypeVar

import jax
import numpy as np

from egopipe.data.stats import kernels
from egopipe.data.stats.samples import Piece, Samples
from egopipe.data.stats.selection import Selection

Result = TypeVar("Result")


@dataclass(frozen=True)
class Moments:
    """The count, mean, spread and extremes of some values, in a form that can be merged."""

    count: int
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean
    min: np.ndarray
    max: np.ndarray

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.squares / self.count)

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of both sets together, by Chan's parallel formula."""
        count = self.count + other.count
        gap = other.mean - self.mean
        return Moments(
            count,
            self.mean + gap * (other.count / count),
            self.squares + other.squares + gap**2 * (self.count * other.count / count),
            np.minimum(self.min, other.min),
            np.maximum(self.max, other.max),
        )

    def pooled(self, columns: np.ndarray) -> "Moments":
        """Merge the columns that the index array `columns` lists along its first axis."""
        parts = (
            Moments(self.count, self.mean[at], self.squares[at], self.min[at], self.max[at]) for at in columns
        )
        return reduce(Moments.merged, parts)


_BYTES_OF_HISTOGRAMS = 256 << 20
_ALIGNMENT = 64  # in bytes. On a CPU, JAX uses an array that starts at a multiple of this without copying it.
_MOST_DIFFERENCE_IN_SUMS = 1e-9  # far above what another order gives in float64, and below float32's rounding


@dataclass(frozen=True)
class Workers:
    """The devices and threads to compute on, and the size of the blocks that they get.

    With a `reference` device, each kernel's first call is repeated there.
    """

    devices: Sequence[jax.Device]
    threads: int
    block_size: int
    reference: jax.Device | None = None
    _checked: set[Callable[..., Any]] = field(default_factory=set)

    def run(self, kernel: Callable[..., Result], *arguments: Any) -> Result:
        """Call a kernel on the device that holds its arguments. A failed check raises RuntimeError."""
        if self.reference is None or kernel in self._checked:
            return kernel(*arguments)
        self._checked.add(kernel)
        copies = jax.tree.map(np.array, arguments)  # as a kernel may overwrite an argument
        expected, found = kernel(*jax.device_put(copies, self.reference)), kernel(*arguments)
        if not all(map(_agree, jax.tree.leaves(found), jax.tree.leaves(expected))):
            raise RuntimeError(f"{kernel.__name__} gives other numbers than on the CPU")
        return found


def _agree(found: jax.Array, expected: jax.Array) -> bool:
    """Return whether results are equal. Only the sums, which are float64, may differ by rounding."""
    allowed = _MOST_DIFFERENCE_IN_SUMS if expected.dtype == np.float64 else 0
    return np.allclose(np.asarray(found), np.asarray(expected), rtol=allowed, atol=0, equal_nan=True)


def in_order(jobs: Iterable[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """Run jobs on threads, and yield their results in order.

    Unlike `Executor.map`, this submits only a few jobs ahead.
    """
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


@dataclass
class _Lane:
    """A histogram on a device, which one thread at a time adds to."""

    device: jax.Device
    histogram: jax.Array
    search: kernels.Search


class Pass:
    """Iterate to make one pass, and then read its `histogram`. With `measure`, it also gathers moments."""

    def __init__(self, samples: Samples, selection: Selection, workers: Workers, *, measure: bool) -> None:
        self._samples, self._workers, self._measure = samples, workers, measure
        affordable = _BYTES_OF_HISTOGRAMS // (selection.histogram_size * selection.histogram_type.itemsize)
        self._lanes = []
        self._free: SimpleQueue[_Lane] = SimpleQueue()
        for number in range(max(len(workers.devices), min(workers.threads, affordable))):
            device = workers.devices[number % len(workers.devices)]
            zeros = np.zeros(selection.histogram_size, selection.histogram_type)
            with jax.enable_x64():
                self._lanes.append(_Lane(device, *jax.device_put((zeros, selection.search()), device)))
            self._free.put(self._lanes[-1])

    def __iter__(self) -> Iterator[tuple[int, Moments | None]]:
        """Yield each block's size and, with `measure`, its columns' moments.

        They come in order, so that merging them gives the same bits with any threads and devices.
        """
        jobs = (
            partial(self._process_block, pieces) for pieces in self._samples.blocks(self._workers.block_size)
        )
        with ThreadPoolExecutor(1) as compiler:
            if self._measure:
                compiler.submit(self._compile_sums)
            yield from in_order(jobs, max(self._workers.threads, len(self._lanes)))

    def histogram(self) -> np.ndarray:
        """Return the sum of all lanes' histograms."""
        total = np.array(self._lanes[0].histogram)
        for lane in self._lanes[1:]:
            total += np.asarray(lane.histogram)
        return total

    def _process_block(self, pieces: list[Piece]) -> tuple[int, Moments | None]:
        block, rows = self._empty_block(), sum(len(piece.frames) for piece in pieces)
        self._samples.encode(pieces, out=block[:rows])
        block[rows:] = block[0]
        lane, run = self._free.get(), self._workers.run
        try:
            with jax.enable_x64():  # this applies to the current thread only
                on_device = jax.device_put(block, lane.device)
                lane.histogram = run(
                    kernels.add_counts, lane.histogram, on_device, np.int32(rows), lane.search
                )
                sums = run(kernels.column_sums, on_device) if self._measure else None
                lane.histogram.block_until_ready()
        finally:
            self._free.put(lane)
        return rows, None if sums is None else _moments(rows, block[0], *map(np.asarray, sums))

    def _empty_block(self) -> np.ndarray:
        """Allocate a block that is aligned, so that JAX on a CPU does not copy it."""
        size = self._workers.block_size * self._samples.width
        buffer = np.empty(size + _ALIGNMENT, np.float32)
        start = -buffer.ctypes.data % _ALIGNMENT // buffer.itemsize
        return buffer[start : start + size].reshape(self._workers.block_size, -1)

    def _compile_sums(self) -> None:
        """Compile `column_sums` in the background, while the first block compiles `add_counts`."""
        with jax.enable_x64():
            kernels.column_sums(jax.device_put(self._empty_block(), self._lanes[0].device))


def _moments(rows: int, first_row: np.ndarray, *sums: np.ndarray) -> Moments:
    deviations, squares, least_key, greatest_key = sums
    least, greatest = (kernels.values_of(key).astype(np.float64) for key in (least_key, greatest_key))
    offset = deviations / rows
    return Moments(rows, first_row + offset, np.maximum(squares - deviations * offset, 0), least, greatest)
