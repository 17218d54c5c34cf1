"""From stores to the tensors of each step. The step number alone decides what they hold."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from egopipe.base.errors import InputError
from egopipe.base.machine import usable_cores
from egopipe.config.training import TrainSettings
from egopipe.models.interface import Example, PolicyModel
from egopipe.policy.robot import Augment, PackedObservation, Robot, pack_observation
from egopipe.training.datasets import TrainingSet, recorded_state
from egopipe.training.streams import Stream, flow_draws, stream_seed
from egopipe.training.world import World, even_part

_MOST_DECODING_THREADS = 12


@dataclass(frozen=True)
class Samples:
    """Some rows of one dataset's batch."""

    observation: PackedObservation
    actions: Tensor
    action_is_pad: Tensor
    rows: range  # their place in the batch of all ranks


@dataclass(frozen=True)
class Part:
    """Samples with their random draws: what one dataset gives to one forward pass."""

    samples: Samples
    noise: Tensor
    time: Tensor
    batch_size: int  # the dataset's, over all ranks and passes
    weight: float  # of each sample's loss in the step's loss
    augmentation_seed: int

    def example(self, image_size: int | None, augment: Augment | None = None) -> Example:
        samples = self.samples
        observation = samples.observation.unpack(image_size, augment)
        return Example(observation, samples.actions, samples.action_is_pad, self.noise, self.time)


# For each forward pass of a step, one part from each dataset.
StepInput = Sequence[Sequence[Part]]


def batch_sizes(shares: Sequence[float], batch_size: int) -> list[int]:
    """Each dataset's samples in a step. They never change, so that compiled shapes do not either."""
    sizes = [1] * len(shares)
    for _ in range(batch_size - len(shares)):
        neediest = max(range(len(shares)), key=lambda number: shares[number] * batch_size - sizes[number])
        sizes[neediest] += 1
    return sizes


def check_batch_divides(shares: Mapping[str, float], settings: TrainSettings, ranks: int) -> None:
    passes = ranks * settings.accumulate
    for name, size in zip(shares, batch_sizes(list(shares.values()), settings.batch_size), strict=True):
        if size < passes:
            raise InputError(
                f"Dataset {name} has {size} of a step's {settings.batch_size} samples, too few for {ranks} "
                f"device(s) with {settings.accumulate} pass(es) each. Raise train.batch_size, or lower "
                "train.accumulate or the devices."
            )


class Feed:
    def __init__(
        self, sets: Sequence[TrainingSet], model: PolicyModel, settings: TrainSettings, world: World
    ) -> None:
        self._sets, self._model, self._settings, self._world = sets, model, settings, world
        self._sizes = batch_sizes([each.share for each in sets], settings.batch_size)
        # On a CPU the model needs the cores, and one thread decodes far faster than it trains.
        spare_cores = min(usable_cores(), torch.get_num_threads(), _MOST_DECODING_THREADS)
        self._threads = settings.threads or (spare_cores if world.device.type == "cuda" else 1)

    def training(self, start_step: int, stop_step: int) -> Generator[StepInput, None, None]:
        """The inputs of the steps that follow `start_step` finished ones."""
        seed, passes = self._settings.seed, self._settings.accumulate
        with ExitStack() as loops:
            loaders = []
            for number, (dataset, size) in enumerate(zip(self._sets, self._sizes, strict=True)):
                order = stream_seed(seed, Stream.ORDER, number)
                loop = self._loop(dataset, False, size, passes, order, range(start_step, stop_step))
                loaders.append(loops.enter_context(closing(loop)))
            for step, batches in enumerate(zip(*loaders, strict=True), start_step):
                parts = []
                for number, (dataset, pieces) in enumerate(zip(self._sets, batches, strict=True)):
                    seeds = [
                        stream_seed(seed, each, step, number) for each in (Stream.NOISE, Stream.AUGMENTATION)
                    ]
                    parts.append(
                        self._with_draws(dataset, pieces, self._sizes[number], dataset.share, *seeds)
                    )
                yield list(zip(*parts, strict=True))

    def held_out(self) -> list[Part]:
        """The same samples, noise and times for every seed, batch size and number of ranks."""
        sets = [dataset for dataset in self._sets if dataset.held_out_ids]
        count, ranks = max(self._settings.eval_samples, self._world.size), self._world.size
        rows_at_once = max(1, self._settings.batch_size // (ranks * self._settings.accumulate))
        passes = -(-(count // ranks) // rows_at_once)
        seed = stream_seed(0, Stream.HELD_OUT)
        parts = []
        for dataset in sets:
            (pieces,) = self._loop(dataset, True, count, passes, seed, range(1))
            share = dataset.share / sum(each.share for each in sets)
            parts += self._with_draws(dataset, pieces, count, share, seed, seed)
        return parts

    def _loop(
        self, dataset: TrainingSet, held_out: bool, size: int, passes: int, seed: int, steps: range
    ) -> Generator[list[Samples], None, None]:
        world = self._world
        own_rows = even_part(range(size), world.rank, world.size)
        loader = dataset.loader(
            dataset.held_out_ids if held_out else dataset.training_ids,
            batch_size=size,
            seed=seed,
            threads=max(1, self._threads // len(self._sets)),
            cameras=self._model.cameras(dataset.robot.name),
            start_step=steps.start,
            steps=steps.stop,
            rank=world.rank,
            world_size=world.size,
            uneven=True,
            transform=partial(self._split, dataset.robot, own_rows, passes),
        )
        return iter(loader)

    def _split(self, robot: Robot, own_rows: range, passes: int, batch: Mapping[str, Any]) -> list[Samples]:
        """Runs on a loader thread."""
        state = recorded_state(batch)
        actions = robot.normalizer.actions(robot.space.encode_actions(state, batch["action"]))
        is_pad = robot.space.encode_padding(batch["action_is_pad"])
        pieces = []
        for number in range(passes):
            rows = even_part(own_rows, number, passes)
            local = slice(rows.start - own_rows.start, rows.stop - own_rows.start)
            frames = {name: images[local] for name, images in batch["images"].items()}
            present = {name: flags[local] for name, flags in batch["present"].items()}
            observation = pack_observation(
                self._model, robot, frames, present, state[local], batch["task"][local]
            )
            pieces.append(
                Samples(observation, torch.from_numpy(actions[local]), torch.from_numpy(is_pad[local]), rows)
            )
        return pieces

    def _with_draws(
        self,
        dataset: TrainingSet,
        pieces: Sequence[Samples],
        size: int,
        share: float,
        noise_seed: int,
        augmentation_seed: int,
    ) -> list[Part]:
        noise, time = flow_draws(noise_seed, size, self._model.noise_shape(dataset.robot.name))
        places = [slice(piece.rows.start, piece.rows.stop) for piece in pieces]
        return [
            Part(piece, noise[place], time[place], size, share / size, augmentation_seed)
            for piece, place in zip(pieces, places, strict=True)
        ]
