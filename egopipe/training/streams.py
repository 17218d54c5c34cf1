"""Separate random streams, each a function of the seed and the step alone."""

from enum import IntEnum

import numpy as np
import torch

from egopipe.models.flow import draw_time


class Stream(IntEnum):
    WEIGHTS = 0
    ORDER = 1
    AUGMENTATION = 2
    NOISE = 3
    DROPOUT = 4
    HELD_OUT = 5


def stream_seed(seed: int, stream: Stream, *place: int) -> int:
    return int(np.random.SeedSequence([stream, seed, *place]).generate_state(1)[0])


def flow_draws(seed: int, samples: int, noise_shape: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Noise and times, drawn on the CPU so that they are the same on any device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(samples, *noise_shape, generator=generator), draw_time(samples, generator)


def seed_global_generators(seed: int, device: torch.device) -> None:
    # torch.manual_seed also queues a call, with a formatted stack, for each backend that is not in use.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
