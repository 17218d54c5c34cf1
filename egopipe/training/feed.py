"""Turn stores into each optimizer step's tensors. The step number alone decides what they hold."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from egopipe.base.errors import InputError
from egopipe.base.machine import usable_cores
from egopipe.base.text import counted
from egopipe.config.training import TrainSettings
from egopipe.data.loaders.resident import NewFrames, ResidentFrames, ResidentLoader
from egopipe.data.loaders.windows import WindowLoader
from egopipe.models.interface import Example, PolicyModel
from egopipe.policy.robot import Augment, PackedObservation, pack_observation
from egopipe.training.datasets import TrainingSet
from egopipe.training.world import World, even_part

_MOST_DECODING_THREADS = 12


class RandomStream(IntEnum):
    """The separate random streams of a training. Each is a function of the seed and the step alone."""

    WEIGHTS = 0
    ORDER = 1
    AUGMENTATION = 2
    DRAWS = 3
    DROPOUT = 4
    HELD_OUT = 5
    NUDGES = 6


def stream_seed(seed: int, stream: RandomStream, *place: int) -> int:
    """Return the seed of one random stream at one place, such as a step and a dataset."""
    return int(np.random.SeedSequence([stream, seed, *place]).generate_state(1)[0])


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one dataset's batch that one rank takes in one forward pass."""

    observation: PackedObservation
    actions: Tensor
    action_is_pad: Tensor
    rows: slice  # their place in the dataset's batch
    batch_size: int  # the dataset's, over all ranks and micro-batches
    weight: float  # of each sample's loss in the step's loss
    draws: Mapping[str, Tensor] = field(default_factory=dict)
    augmentation_seed: int = 0
    new_frames: Mapping[str, NewFrames] = field(default_factory=dict)  # for the device to keep
    images: Mapping[str, Tensor] = field(default_factory=dict)  # already augmented, in place of the frames

    def example(self, image_size: int | None, augment: Augment | None = None) -> Example:
        observation = self.observation.unpack(image_size, augment)
        if self.images:
            observation = replace(observation, images=self.images)
        return Example(observation, self.actions, self.action_is_pad, self.draws)


# For each forward pass of a step, one micro-batch from each dataset.
StepInput = Sequence[Sequence[MicroBatch]]


def batch_sizes(weights: Sequence[float], batch_size: int) -> list[int]:
    """Divide a batch among the datasets by their `weights`, with at least one sample each.

    The sizes are the same in every step, so that compiled shapes are too.
    """
    sizes = [1] * len(weights)
    for _ in range(batch_size - len(weights)):
        furthest_behind = max(
            range(len(weights)), key=lambda number: weights[number] * batch_size - sizes[number]
        )
        sizes[furthest_behind] += 1
    return sizes


def check_batch_divides(weights: Mapping[str, float], settings: TrainSettings, ranks: int) -> None:
    """Raise if a dataset's part of the batch is too small to give every rank and pass a sample."""
    passes = settings.passes(ranks)
    remedy = "raise train.micro_batch" if passes > settings.accumulate else "lower train.accumulate"
    for name, size in zip(weights, batch_sizes(list(weights.values()), settings.batch_size), strict=True):
        if size < ranks * passes:
            raise InputError(
                f"Dataset {name} has {size} of a step's {settings.batch_size} samples, too few for "
                f"{counted(ranks, 'device')} with {passes} micro-batch{'es' if passes > 1 else ''} each. "
                f"Raise train.batch_size, {remedy}, or use fewer devices."
            )


class Feed:
    """Load this rank's part of each step's batch on loader threads, and add the model's random draws."""

    def __init__(
        self, sets: Sequence[TrainingSet], model: PolicyModel, settings: TrainSettings, world: World
    ) -> None:
        self._sets, self._model, self._settings, self._world = sets, model, settings, world
        self._sizes = batch_sizes([each.weight for each in sets], settings.batch_size)
        self._passes = settings.passes(world.size)
        # On a CPU the model needs the cores, and one thread decodes far faster than it trains.
        spare_cores = min(usable_cores(), torch.get_num_threads(), _MOST_DECODING_THREADS)
        self._threads = settings.threads or (spare_cores if world.device.type == "cuda" else 1)

    def training(
        self, start_step: int, stop_step: int, resident: Sequence[ResidentFrames] = ()
    ) -> Generator[StepInput, None, None]:
        """Yield the inputs of steps `start_step` to `stop_step` - 1, counted from 0.

        Given each dataset's `resident` frames, the observations hold rows of those in place of pixels.
        """
        seed, splits, steps = self._settings.seed, self._passes, range(start_step, stop_step)
        with ExitStack() as stack:
            loaders = []
            for number, (dataset, size) in enumerate(zip(self._sets, self._sizes, strict=True)):
                order = stream_seed(seed, RandomStream.ORDER, number)
                kind = partial(ResidentLoader, resident[number]) if resident else WindowLoader
                loader = self._load(dataset, dataset.training_ids, size, splits, order, steps, kind)
                loaders.append(stack.enter_context(closing(loader)))
            for step, batches in enumerate(zip(*loaders, strict=True), start_step):
                by_dataset = [
                    self._with_draws(
                        micro_batches,
                        stream_seed(seed, RandomStream.DRAWS, step, number),
                        stream_seed(seed, RandomStream.AUGMENTATION, step, number),
                    )
                    for number, micro_batches in enumerate(batches)
                ]
                yield list(zip(*by_dataset, strict=True))

    def held_out(self) -> list[MicroBatch]:
        """Load the held-out samples. They and their draws are the same for any seed, batch size or ranks."""
        sets = [dataset for dataset in self._sets if dataset.held_out_ids]
        count, ranks = max(self._settings.eval_samples, self._world.size), self._world.size
        rows_at_once = max(1, self._settings.batch_size // (ranks * self._passes))
        splits = -(-(count // ranks) // rows_at_once)
        seed = stream_seed(0, RandomStream.HELD_OUT)
        micro_batches = []
        for dataset in sets:
            reweighted = replace(
                dataset, weight=dataset.weight / sum(each.weight for each in sets), nudges=None
            )
            (batch,) = self._load(reweighted, dataset.held_out_ids, count, splits, seed, range(1))
            micro_batches += self._with_draws(batch, seed, seed)
        return micro_batches

    def _load(
        self,
        dataset: TrainingSet,
        episodes: Collection[str],
        size: int,
        splits: int,
        seed: int,
        steps: range,
        kind: Callable[..., WindowLoader] = WindowLoader,
    ) -> Generator[list[MicroBatch], None, None]:
        """Yield this rank's micro-batches of one dataset for each step."""
        loader = dataset.training_loader(
            episodes,
            kind=kind,
            batch_size=size,
            seed=seed,
            threads=max(1, self._threads // len(self._sets)),
            cameras=list(dataset.cameras_as(self._model)),
            start_step=steps.start,
            steps=steps.stop,
            rank=self._world.rank,
            world_size=self._world.size,
            uneven=True,
            numbered=True,
            transform=partial(self._split, dataset, size, splits, seed),
        )
        return iter(loader)

    def _split(
        self, dataset: TrainingSet, size: int, splits: int, seed: int, batch: Mapping[str, Any]
    ) -> list[MicroBatch]:
        """Normalize this rank's rows of a batch and cut them into micro-batches, on a loader thread."""
        own_rows, nudged = even_part(range(size), self._world.rank, self._world.size), None
        if dataset.nudges:  # drawn for the whole batch, so that they do not depend on how it is split
            nudged = dataset.nudges.draw(stream_seed(seed, RandomStream.NUDGES, batch["step"]), size)
            nudged = nudged[own_rows.start : own_rows.stop]
        robot, cameras = dataset.body, dataset.cameras_as(self._model)
        state = dataset.model_state(batch, nudged)
        actions, is_pad = map(torch.from_numpy, dataset.targets(batch, nudged))
        micro_batches = []
        for number in range(splits):
            rows = even_part(own_rows, number, splits)
            local = slice(rows.start - own_rows.start, rows.stop - own_rows.start)
            frames = {cameras[name]: images[local] for name, images in batch["images"].items()}
            present = {cameras[name]: flags[local] for name, flags in batch["present"].items()}
            observation = pack_observation(
                self._model, robot, frames, present, state[local], batch["task"][local]
            )
            place = slice(rows.start, rows.stop)
            micro_batches.append(
                MicroBatch(observation, actions[local], is_pad[local], place, size, dataset.weight / size)
            )
        if new_frames := batch.get("new_frames"):
            micro_batches[0] = replace(micro_batches[0], new_frames=new_frames)
        return micro_batches

    def _with_draws(
        self, micro_batches: Sequence[MicroBatch], draws_seed: int, augmentation_seed: int
    ) -> list[MicroBatch]:
        """Draw for the whole batch, so that a sample's draws do not depend on how the batch is split."""
        embodiment, size = micro_batches[0].observation.embodiment, micro_batches[0].batch_size
        draws = self._model.draw(embodiment, size, torch.Generator().manual_seed(draws_seed))
        return [
            replace(
                each,
                draws={name: values[each.rows] for name, values in draws.items()},
                augmentation_seed=augmentation_seed,
            )
            for each in micro_batches
        ]
