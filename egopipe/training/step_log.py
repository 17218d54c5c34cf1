"""Each step's figures, kept on the device until they are wanted so that the host never waits in between."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from egopipe.training.feed import StepInput
from egopipe.training.optimizer import learning_rate
from egopipe.training.trainer import Trainer
from egopipe.training.world import World


@dataclass(frozen=True)
class _Taken:
    step: int
    loss_and_norm: Tensor
    lr: float
    data_s: float
    started: Any
    ended: Any


class StepLog:
    def __init__(self, world: World) -> None:
        self._world = world
        self._on_cuda = world.device.type == "cuda"
        self._taken: list[_Taken] = []

    def _now(self) -> Any:
        """A moment in the device's work. The host runs ahead of a GPU, so its own clock would mislead."""
        if not self._on_cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def take_step(self, trainer: Trainer, inputs: Iterator[StepInput], steps_done: int) -> None:
        """Fetch the next input, train on it, and note the figures and how long each part took."""
        started = self._now()
        with record_function("data"):
            # Timed inside the label, whose own calls give the GIL to the threads that build later batches.
            waiting_since = time.perf_counter()
            passes = next(inputs)
            data_s = time.perf_counter() - waiting_since
        figures, lr = trainer.step(steps_done, passes), learning_rate(trainer.run.train, steps_done)
        self._taken.append(_Taken(steps_done + 1, figures, lr, data_s, started, self._now()))

    def read(self) -> list[dict[str, Any]]:
        """The rows since the last call. Every rank must make it, and gets the same losses."""
        taken, self._taken = self._taken, []
        if not taken:
            return []
        losses, norms = torch.stack([each.loss_and_norm for each in taken], dim=1)
        figures = zip(taken, self._world.sum(losses.clone()).tolist(), norms.tolist(), strict=True)
        return [
            {
                "step": each.step,
                "loss": loss,
                "grad_norm": norm,
                "lr": each.lr,
                "step_s": round(self._seconds(each), 6),
                "data_s": round(each.data_s, 6),
            }
            for each, loss, norm in figures
        ]

    def _seconds(self, taken: _Taken) -> float:
        return (
            taken.started.elapsed_time(taken.ended) / 1000 if self._on_cuda else taken.ended - taken.started
        )
