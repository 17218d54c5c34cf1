"""Divide the stream of samples into batches, epochs and ranks. All loaders share this code."""

import numbers
from collections.abc import Callable

import numpy as np

from egopipe.base.errors import InputError

# Drawing costs dozens of NumPy calls however few samples it is for, so many steps share one draw.
_SAMPLES_DRAWN_AT_ONCE = 4096


def whole_number(name: str, value: object, least: int) -> int:
    """Return `value` as an int, or raise if it is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


class Schedule:
    """Decide which samples a rank gets in each step.

    A step here is one batch.

    With `steps`, a loop runs from `start_step` up to `steps`, and every batch is full. Without, each loop is
    the next epoch of `epoch_size` samples, whose last batch may be short. `draw` turns positions in the
    stream into samples.
    """

    def __init__(
        self,
        draw: Callable[[np.ndarray], np.ndarray],
        epoch_size: int,
        batch_size: int,
        start_step: int,
        steps: int | None,
        rank: int,
        world_size: int,
        uneven: bool = False,
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._step = whole_number("start_step", start_step, 0)
        self._steps = None if steps is None else whole_number("steps", steps, 0)
        self._rank = whole_number("rank", rank, 0)
        self._world_size = whole_number("world_size", world_size, rank + 1)
        if uneven and steps is None:
            raise InputError(
                "uneven=True applies to the full batches of a loader with `steps`. Give those too."
            )
        if batch_size % world_size and not uneven:
            raise InputError(
                f"batch_size {batch_size} counts all {world_size} ranks together, and cannot be shared "
                f"equally. Make it a multiple of {world_size}."
            )
        self._draw = draw
        self._epoch_size = epoch_size
        self._epoch_steps = -(-epoch_size // self._batch_size)
        self._block_steps = max(1, _SAMPLES_DRAWN_AT_ONCE * self._world_size // self._batch_size)
        self._block: tuple[int, list[np.ndarray]] = (-1, [])

    def __len__(self) -> int:
        return self._epoch_steps if self._steps is None else max(0, self._steps - self._step)

    def set_epoch(self, epoch: int) -> None:
        if self._steps is not None:
            raise InputError("set_epoch does not apply to a loader that was given `steps`. Use start_step.")
        # Do not rewind within the current epoch, so that a resumed loop can call this as usual.
        if whole_number("epoch", epoch, 0) != self._step // self._epoch_steps:
            self._step = epoch * self._epoch_steps

    def next_loop(self) -> range:
        """Return the steps of the next loop. Without `steps`, this advances to the next epoch."""
        if self._steps is not None:
            return range(self._step, self._steps)
        first = self._step
        self._step = (first // self._epoch_steps + 1) * self._epoch_steps
        return range(first, self._step)

    def positions(self, step: int) -> np.ndarray:
        """Return the positions in the stream of this rank's samples for `step`."""
        first, count = step * self._batch_size, self._batch_size
        if self._steps is None:
            epoch, step_in_epoch = divmod(step, self._epoch_steps)
            done = step_in_epoch * self._batch_size
            first = epoch * self._epoch_size + done
            count = min(count, self._epoch_size - done)
            count += -count % self._world_size  # pad from the next epoch, so that every rank gets a batch
        start, stop = (rank * count // self._world_size for rank in (self._rank, self._rank + 1))
        return np.arange(first + start, first + stop)

    def samples(self, step: int) -> np.ndarray:
        """Return this rank's samples for `step`. Any thread may ask for any step."""
        first = step - step % self._block_steps
        block = self._block
        if block[0] != first:
            positions = [self.positions(first + ahead) for ahead in range(self._block_steps)]
            ends = np.cumsum([len(of_step) for of_step in positions])
            block = self._block = first, np.split(self._draw(np.concatenate(positions)), ends[:-1])
        return block[1][step - first]


class ScheduledLoader:
    """The base of the loaders, which gives them a length and epochs."""

    _schedule: Schedule

    def __len__(self) -> int:
        """Return the number of batches in an epoch or, given `steps`, in the whole loop."""
        return len(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. Without this call, each loop takes the next one."""
        self._schedule.set_epoch(epoch)
