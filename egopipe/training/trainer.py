"""One optimizer step, and the held-out loss. `train`, `profile` and the benchmarks all step through here."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from egopipe.base import console
from egopipe.config.runs import RunConfig
from egopipe.data.loaders.prefetch import DevicePrefetcher, has_bfloat16, one_ahead
from egopipe.models.interface import Example
from egopipe.training import initial_model
from egopipe.training.augment import Augmenter
from egopipe.training.compiling import Compilation
from egopipe.training.datasets import TrainingSet
from egopipe.training.feed import Feed, Part, StepInput
from egopipe.training.optimizer import Optimizer
from egopipe.training.parallel import ParallelModel, synchronize_batch_norm
from egopipe.training.streams import Stream, seed_global_generators, stream_seed
from egopipe.training.world import World


class Trainer:
    def __init__(
        self,
        run: RunConfig,
        sets: Sequence[TrainingSet],
        world: World,
        *,
        load_weights: bool = True,
        assets: Mapping[str, bytes] | None = None,
    ) -> None:
        """`load_weights` is false when a checkpoint is about to replace the starting weights anyway."""
        self.run, self.sets, self.world = run, sets, world
        self.bfloat16 = _uses_bfloat16(run.train.precision, world.device)
        robots = [dataset.robot for dataset in sets]
        sharded = run.train.strategy == "fsdp" and world.size > 1
        if assets is None:
            assets = initial_model.fetch_assets(run, robots)

        outline = initial_model.random_model(run, robots, assets, torch.device("meta"))
        console.notice(initial_model.describe(outline, run, self.bfloat16, world.size if sharded else 1))
        for robot in robots:
            if unused := sorted(set(robot.cameras) - set(outline.cameras(robot.name))):
                console.warn(f"The model does not read these cameras of {robot.name}: {', '.join(unused)}.")

        # On the CPU, so that the initial weights are the same on any device.
        self.model = initial_model.random_model(run, robots, assets, torch.device("cpu"))
        if load_weights:
            initial_model.load_starting_weights(run, self.model)
        if self.bfloat16:
            initial_model.freeze_in_bfloat16(self.model)
        if not sharded:  # FSDP2 moves each rank's shards alone, as the whole may not fit
            self.model.to(world.device)
        # A rank whose batch lacks a camera would send the others statistics of another type.
        if (
            world.size > 1
            and world.device.type == "cuda"
            and not any(each.sometimes_absent for each in robots)
        ):
            synchronize_batch_norm(self.model)
        self.compilation = Compilation(self.model, run.train.compile, world.device)
        self._parallel = ParallelModel(self.model, world, sharded)
        self.optimizer = Optimizer(self.model, run.train)
        self.feed = Feed(sets, self.model, run.train, world)
        self._augmenter = Augmenter(run.augment)

    def inputs(self, start_step: int, stop_step: int) -> Generator[StepInput, None, None]:
        """Each step's input, on the device. Close it to end the loader's threads."""
        with closing(
            DevicePrefetcher(self.feed.training(start_step, stop_step), self.world.device)
        ) as inputs:
            # On a CPU the prefetcher has no thread, and the noise would be drawn between two steps.
            yield from inputs if self.world.device.type == "cuda" else one_ahead(iter(inputs))

    def step(self, steps_done: int, passes: StepInput) -> Tensor:
        """Train on one batch. Returns this rank's part of the loss and the gradient norm, on the device."""
        loss = self.backward(steps_done, passes)
        with record_function("clip"):
            norm = self.optimizer.clip()
        with record_function("optimizer"):
            self.optimizer.update(steps_done)
        return torch.stack([loss, norm])

    def backward(self, steps_done: int, passes: StepInput) -> Tensor:
        """Add the batch's gradients to the model's, and return this rank's part of its loss."""
        world = self.world
        seed_global_generators(
            stream_seed(self.run.train.seed, Stream.DROPOUT, steps_done, world.rank), world.device
        )
        total = torch.zeros((), device=world.device)
        with self.compilation.training_step(steps_done + 1):
            for number, parts in enumerate(passes, 1):
                with record_function("augmentation"):
                    examples = [self._augmented(part) for part in parts]
                with self._parallel.accumulating(more_follow=number < len(passes)):
                    with record_function("forward"), self._autocast():
                        losses, spanning = self._parallel(examples)
                        loss = _weighted(losses, parts)
                        if spanning is not None:
                            loss = loss + spanning / (len(passes) * world.size)
                    with record_function("backward"):
                        (loss * world.size).backward()  # the ranks' gradients are averaged, not summed
                total += loss.detach()
        return total

    def held_out_loss(self) -> float | None:
        """Of the weights that would be served, without augmentation. None if no episode is held out."""
        if not self._held_out:
            return None
        total = torch.zeros((), device=self.world.device)
        self.model.eval()
        with torch.no_grad(), self.optimizer.averaged_weights(), self.compilation.eager(), self._autocast():
            for part in DevicePrefetcher(self._held_out, self.world.device):
                losses, _ = self.model([part.example(self.model.image_size)])
                total += _weighted(losses, [part])
            self._parallel.reshard()
        self.model.train()
        return self.world.sum(total).item()

    def tensors(self) -> dict[str, Tensor]:
        """All that changes in training. These are the live tensors, so writing to them restores a state."""
        weights = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        return weights | self.optimizer.tensors()

    @cached_property
    def _held_out(self) -> list[Part]:
        return self.feed.held_out()

    def _augmented(self, part: Part) -> Example:
        rows = slice(part.samples.rows.start, part.samples.rows.stop)
        augment = partial(self._augmenter, seed=part.augmentation_seed, rows=rows, total=part.batch_size)
        return part.example(self.model.image_size, augment)

    def _autocast(self) -> AbstractContextManager[Any]:
        # The cache would keep a whole bfloat16 model on each rank, even with sharding and checkpointing.
        return torch.autocast(
            self.world.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False
        )


def _weighted(losses: Sequence[Tensor], parts: Sequence[Part]) -> Tensor:
    first, *others = (each.sum() * part.weight for each, part in zip(losses, parts, strict=True))
    return sum(others, first)


def _uses_bfloat16(precision: str, device: torch.device) -> bool:
    if precision == "auto":
        return has_bfloat16(device)
    return precision == "bfloat16"
