"""A step's metrics, which stay on the device until they are read, so that the host need not wait."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from egopipe.config.training import TrainSettings
from egopipe.training.precision import SKIPPED
from egopipe.training.schedule import learning_rate
from egopipe.training.world import World


def timestamp(device: torch.device) -> float | torch.cuda.Event:
    """Return the present time: as a CUDA event on a GPU, since the host runs ahead of the device."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@dataclass(frozen=True)
class StepRecord:
    step: int
    loss_and_norm: Tensor
    data_s: float
    started: Any  # each is a `timestamp`
    ended: Any

    def seconds(self) -> float:
        if isinstance(self.started, float):
            return self.ended - self.started
        return self.started.elapsed_time(self.ended) / 1000


def rows_of(records: Sequence[StepRecord], settings: TrainSettings, world: World) -> list[dict[str, Any]]:
    """Wait for these steps, and return their rows of metrics.csv. Every rank must make this call."""
    losses, norms = torch.stack([each.loss_and_norm for each in records], dim=1)
    metrics = zip(records, world.sum(losses.clone()).tolist(), norms.tolist(), strict=True)
    return [
        {
            "step": each.step,
            "loss": loss,
            "grad_norm": None if norm == SKIPPED else norm,
            "lr": learning_rate(settings, each.step - 1),
            "step_s": round(each.seconds(), 6),
            "data_s": round(each.data_s, 6),
        }
        for each, loss, norm in metrics
    ]
