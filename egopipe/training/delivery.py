"""Bring each step's input to the device. Frames that fit stay there, and later batches are gathered there."""

import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice

import torch

from egopipe.base import console
from egopipe.data.loaders.prefetch import DevicePrefetcher, one_ahead, tensors_in
from egopipe.data.loaders.resident import ResidentFrames
from egopipe.models.interface import PolicyModel
from egopipe.training.datasets import TrainingSet
from egopipe.training.fast_paths import Checks
from egopipe.training.feed import Feed, MicroBatch, StepInput

_PATH = "resident_frames"
# After these, a training holds the memory that its steps and their graph need.
STEPS_BEFORE_FRAMES_STAY = 3
_SHARE_OF_FREE_MEMORY = 1 / 3  # the rest is for steps of other shapes, and for other jobs on the device


def loaded(
    feed: Feed, start: int, stop: int, device: torch.device, resident: Sequence[ResidentFrames] = ()
) -> Generator[StepInput, None, None]:
    """Yield the inputs of these steps as the loader gives them, on the device."""
    with closing(DevicePrefetcher(feed.training(start, stop, resident), device)) as inputs:
        # On a CPU the prefetcher has no thread, and the noise would be drawn between two steps.
        yield from inputs if device.type == "cuda" else one_ahead(iter(inputs))


class ResidentDelivery:
    """Give the same inputs as `loaded`, from frames that stay on the device if they fit."""

    def __init__(
        self,
        feed: Feed,
        sets: Sequence[TrainingSet],
        model: PolicyModel,
        device: torch.device,
        checks: Checks,
    ) -> None:
        self._feed, self._device, self._checks = feed, device, checks
        cameras = [dataset.cameras_as(model) for dataset in sets]
        self._stored_names = [{name: stored for stored, name in each.items()} for each in cameras]
        self._shapes = [
            (sum(map(len, dataset.training_episodes)), {name: sizes[name] for name in read})
            for dataset, read in zip(sets, cameras, strict=True)
            for sizes in [dataset.store.frame_sizes()]
        ]
        self._bytes = sum(3 * n * math.prod(size) for n, sizes in self._shapes for size in sizes.values())

    def inputs(self, start: int, stop: int) -> Generator[StepInput, None, None]:
        """Yield each step's input. The first that is gathered is checked against the loader's."""
        first = start + STEPS_BEFORE_FRAMES_STAY
        with closing(loaded(self._feed, start, stop, self._device)) as plain:
            yield from islice(plain, STEPS_BEFORE_FRAMES_STAY)
            if first >= stop or _PATH in self._checks.failed or not (resident := self._tables()):
                yield from plain
                return
            expected = next(plain)
        with closing(self._gathered(first, stop, resident)) as gathered:
            pairs = zip(tensors_in(next(gathered)), tensors_in(expected), strict=True)
            wrong = sum(int((one != other).sum()) for one, other in pairs)
            if self._checks.agrees(_PATH, {"number of wrong values": (wrong, 0)}):
                console.notice(f"The frames, {self._bytes / 1e9:.2g} GB, stay on the device once decoded.")
                yield expected
                yield from gathered
                return
        del resident, pairs
        yield from loaded(self._feed, first, stop, self._device)

    def _tables(self) -> list[ResidentFrames]:
        """Reserve the memory for each dataset's frames. Return no table if they do not fit."""
        if not 0 < self._bytes <= _SHARE_OF_FREE_MEMORY * _unreserved_bytes(self._device):
            return []
        try:
            return [ResidentFrames(frames, sizes, self._device) for frames, sizes in self._shapes]
        except torch.OutOfMemoryError:  # another job has just taken it
            return []

    def _gathered(
        self, start: int, stop: int, resident: Sequence[ResidentFrames]
    ) -> Generator[StepInput, None, None]:
        def with_frames(each: MicroBatch, tables: ResidentFrames, stored: dict[str, str]) -> MicroBatch:
            tables.add(each.new_frames)
            frames = {
                name: tables.gather(stored[name], rows) for name, rows in each.observation.frames.items()
            }
            return replace(each, observation=replace(each.observation, frames=frames), new_frames={})

        with closing(loaded(self._feed, start, stop, self._device, resident)) as inputs:
            for passes in inputs:
                yield [tuple(map(with_frames, each, resident, self._stored_names)) for each in passes]


def _unreserved_bytes(device: torch.device) -> int:
    """Return the memory that no process has reserved. What torch has cached is for the next step."""
    return torch.cuda.mem_get_info(device)[0]
