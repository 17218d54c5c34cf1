"""One optimizer step, and the held-out loss. `train`, `profile` and the benchmarks all step through here."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from egopipe.base import console
from egopipe.config.runs import RunConfig
from egopipe.data.loaders.prefetch import DevicePrefetcher, cpu_has_bfloat16, has_bfloat16, one_ahead
from egopipe.models.interface import Example
from egopipe.training import initial_model
from egopipe.training.augment import Augmenter
from egopipe.training.compiling import Compilation
from egopipe.training.datasets import TrainingSet
from egopipe.training.feed import Feed, MicroBatch, StepInput, Stream, stream_seed
from egopipe.training.optimizer import Optimizer
from egopipe.training.parallel import ParallelModel, synchronize_batch_norm
from egopipe.training.schedule import learning_rate
from egopipe.training.world import World, seed_global_generators


@dataclass(frozen=True)
class StepRecord:
    """A step's figures, kept on the device until `Trainer.read` so that the host never waits in between."""

    step: int
    loss_and_norm: Tensor
    data_s: float
    started: Any  # a CUDA event, or the host's clock
    ended: Any


class Trainer:
    """A model on its device with its optimizer and its feed, which trains one step at a time."""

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
        self.bfloat16 = _uses_bfloat16(run, world.device)
        robots = [dataset.robot for dataset in sets]
        sharded = run.train.strategy == "fsdp" and world.size > 1
        if assets is None:
            assets = initial_model.fetch_assets(run, sets)

        outline = initial_model.random_model(run, robots, assets, torch.device("meta"))
        console.notice(initial_model.describe(outline, run, self.bfloat16, world.size if sharded else 1))
        for robot in robots:
            if roles := [f"{name} ({robot.role(name)})" for name in robot.cameras]:
                console.notice(f"Cameras of {robot.name}: {', '.join(roles)}. camera_roles sets their roles.")
            if unused := sorted(set(robot.cameras) - set(outline.cameras(robot.name))):
                console.warn(f"The model does not read these cameras of {robot.name}: {', '.join(unused)}.")

        # On the CPU, so that the initial weights are the same on any device.
        self.model = initial_model.random_model(run, robots, assets, torch.device("cpu"))
        if load_weights:
            initial_model.load_starting_weights(run, self.model, robots)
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
        self.optimizer = Optimizer(self.model, run.train, world)
        self.feed = Feed(sets, self.model, run.train, world)
        self._robots = {robot.name: robot for robot in robots}
        self._augmenter = Augmenter(run.augment)

    def inputs(self, start_step: int, stop_step: int) -> Generator[StepInput, None, None]:
        """Yield each step's input on the device. Close the generator to end the loader's threads."""
        with closing(
            DevicePrefetcher(self.feed.training(start_step, stop_step), self.world.device)
        ) as inputs:
            # On a CPU the prefetcher has no thread, and the noise would be drawn between two steps.
            yield from inputs if self.world.device.type == "cuda" else one_ahead(iter(inputs))

    def take_step(self, steps_done: int, inputs: Iterator[StepInput]) -> StepRecord:
        """Fetch the next input and train on it, timing both."""
        started = self._now()
        with record_function("data"):
            # Timed inside the label, whose own calls give the GIL to the threads that build later batches.
            waiting_since = time.perf_counter()
            micro_batches = next(inputs)
            data_s = time.perf_counter() - waiting_since
        loss_and_norm = self.step(steps_done, micro_batches)
        return StepRecord(steps_done + 1, loss_and_norm, data_s, started, self._now())

    def step(self, steps_done: int, micro_batches: StepInput) -> Tensor:
        """Train on one batch. Returns this rank's part of the loss and the gradient norm, on the device."""
        loss = self.backward(steps_done, micro_batches)
        with record_function("clip"):
            norm = self.optimizer.clip()
        with record_function("optimizer"):
            self.optimizer.update(steps_done)
        return torch.stack([loss, norm])

    def backward(self, steps_done: int, micro_batches: StepInput) -> Tensor:
        """Add the batch's gradients to the model's, and return this rank's part of its loss."""
        world = self.world
        seed_global_generators(
            stream_seed(self.run.train.seed, Stream.DROPOUT, steps_done, world.rank), world.device
        )
        total = torch.zeros((), device=world.device)
        with self.compilation.training_step(steps_done + 1):
            for number, by_dataset in enumerate(micro_batches, 1):
                with record_function("augmentation"):
                    examples = [self._augmented(each) for each in by_dataset]
                with self._parallel.accumulating(more_follow=number < len(micro_batches)):
                    with record_function("forward"), self._autocast():
                        losses, aux_loss = self._parallel(examples)
                        loss = _weighted(losses, by_dataset)
                        if aux_loss is not None:
                            loss = loss + aux_loss / (len(micro_batches) * world.size)
                    with record_function("backward"):
                        (loss * world.size).backward()  # the ranks' gradients are averaged, not summed
                total += loss.detach()
        return total

    def read(self, records: Sequence[StepRecord]) -> list[dict[str, Any]]:
        """Wait for these steps, and return their rows of metrics.csv. Every rank must make this call."""
        losses, norms = torch.stack([each.loss_and_norm for each in records], dim=1)
        figures = zip(records, self.world.sum(losses.clone()).tolist(), norms.tolist(), strict=True)
        return [
            {
                "step": each.step,
                "loss": loss,
                "grad_norm": norm,
                "lr": learning_rate(self.run.train, each.step - 1),
                "step_s": round(self._seconds(each), 6),
                "data_s": round(each.data_s, 6),
            }
            for each, loss, norm in figures
        ]

    def timed(self, steps: Iterable[int], inputs: Iterator[StepInput]) -> list[dict[str, Any]]:
        """Take these steps, wait for the device, and return their rows."""
        return self.read([self.take_step(step, inputs) for step in steps])

    def held_out_loss(self) -> float | None:
        """Take the loss of the weights that would be served, without augmentation. None means no data."""
        if not self._held_out:
            return None
        total = torch.zeros((), device=self.world.device)
        self.model.eval()
        with torch.no_grad(), self.optimizer.averaged_weights(), self.compilation.eager(), self._autocast():
            for micro_batch in DevicePrefetcher(self._held_out, self.world.device):
                losses, _ = self.model([micro_batch.example(self.model.image_size)])
                total += _weighted(losses, [micro_batch])
            self._parallel.reshard()
        self.model.train()
        return self.world.sum(total).item()

    def tensors(self) -> dict[str, Tensor]:
        """Return the live tensors that training changes. Writing to them restores a checkpoint."""
        weights = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        return weights | self.optimizer.tensors()

    def first_examples(self) -> list[Example]:
        """This rank's first micro-batch of each dataset, augmented as in the first step."""
        with closing(self.inputs(0, 1)) as inputs:
            return [self._augmented(each) for each in next(inputs)[0]]

    @cached_property
    def _held_out(self) -> list[MicroBatch]:
        return self.feed.held_out()

    def _augmented(self, micro_batch: MicroBatch) -> Example:
        augment = partial(
            self._augmenter,
            seed=micro_batch.augmentation_seed,
            rows=micro_batch.rows,
            total=micro_batch.batch_size,
            role_of=self._robots[micro_batch.observation.embodiment].role,
        )
        return micro_batch.example(self.model.image_size, augment)

    def _now(self) -> Any:
        """Mark a moment in the device's work. The host runs ahead of a GPU, so its clock would mislead."""
        if self.world.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, record: StepRecord) -> float:
        if self.world.device.type != "cuda":
            return record.ended - record.started
        return record.started.elapsed_time(record.ended) / 1000

    def _autocast(self) -> AbstractContextManager[Any]:
        # The cache would keep a whole bfloat16 model on each rank, even with sharding and checkpointing.
        return torch.autocast(
            self.world.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False
        )


def _weighted(losses: Sequence[Tensor], micro_batches: Sequence[MicroBatch]) -> Tensor:
    first, *others = (loss.sum() * each.weight for loss, each in zip(losses, micro_batches, strict=True))
    return sum(others, first)


def _uses_bfloat16(run: RunConfig, device: torch.device) -> bool:
    if run.train.precision == "auto":
        return has_bfloat16(device) or (run.model.BFLOAT16_ON_CPU and cpu_has_bfloat16(device))
    return run.train.precision == "bfloat16"
