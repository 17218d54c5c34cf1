"""Flow matching: training losses, sampling and real-time chunking. Time 1 is noise and time 0 is data."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from egopipe.base.errors import InputError
from egopipe.models.flow_settings import FlowSettings
from egopipe.models.interface import ActionPrefix, Embodiment, Example, Observation, PolicyModel

Velocity = Callable[..., Tensor]
"""Maps noisy actions and their time (B,) to a velocity. With a `max_delay` it also takes `held`, a bool
(B, steps) that marks the actions which are given without noise."""
Reduction = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Maps predicted and true chunks, and a mask of the steps to leave out, to a loss for each chunk."""

EARLIEST_TIME = 0.001
SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0
STRONGEST_GUIDANCE = 10.0


class FlowModel(PolicyModel):
    """The base class of a flow-matching model, which applies the keys of `FlowSettings`.

    A subclass builds a `Velocity` from the observation. It passes that to `flow_losses` in `forward`, and to
    `sample_flow` in `continue_actions`.
    """

    def __init__(self, settings: FlowSettings, embodiments: Sequence[Embodiment]) -> None:
        super().__init__()
        self._flow, self.max_delay = settings, settings.max_delay
        for each in embodiments:
            if settings.max_delay >= each.horizon:
                raise InputError(
                    f"model.max_delay is {settings.max_delay}, which leaves nothing to predict of the "
                    f"{each.horizon} actions in a chunk of {each.name}. Lower it, or raise "
                    f"datasets.{each.name}.actions.horizon."
                )

    @abstractmethod
    def noise_shape(self, embodiment: str) -> tuple[int, ...]:
        """Return the (steps, dims) of the chunk that the network denoises."""

    @abstractmethod
    def continue_actions(
        self, observation: Observation, noise: Tensor, previous: ActionPrefix | None
    ) -> Tensor:
        """Sample a chunk that continues `previous`, or an unconstrained one if that is None."""

    def sample_actions(self, observation: Observation, noise: Tensor) -> Tensor:
        return self.continue_actions(observation, noise, None)

    def draw(self, embodiment: str, samples: int, generator: torch.Generator) -> dict[str, Tensor]:
        shape, settings = self.noise_shape(embodiment), self._flow
        return draw(samples, shape, generator, settings.noise_draws, settings.time_alpha, settings.max_delay)

    def flow_losses(
        self,
        velocity_at: Velocity,
        example: Example,
        dims: int | None = None,
        reduce: Reduction | None = None,
    ) -> Tensor:
        """Return the losses (B, draws) over the first `dims` dimensions of the example's actions.

        `velocity_at` gets one row for each draw, with each sample's draws next to each other. The loss is
        the mean squared error, unless `reduce` is given.
        """
        is_pad = example.action_is_pad if self._flow.mask_padded_steps else None
        return matching_losses(velocity_at, example.actions, example.draws, is_pad, dims, reduce)

    def sample_flow(self, velocity_at: Velocity, noise: Tensor, previous: ActionPrefix | None) -> Tensor:
        """Integrate from `noise` to an action chunk, in `sampling_steps` steps."""
        return sample(velocity_at, noise, self._flow.sampling_steps, previous)


def draw_time(shape: int | tuple[int, ...], generator: torch.Generator, alpha: float = 1.5) -> Tensor:
    """Draw float32 times on the CPU from Beta(alpha, 1). An alpha above 1 favours the noisy end."""
    # The CDF of Beta(alpha, 1) is x ** alpha, so this is inverse transform sampling.
    beta = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") ** (1 / alpha)
    return EARLIEST_TIME + (1 - EARLIEST_TIME) * beta


def draw(
    samples: int,
    noise_shape: tuple[int, ...],
    generator: torch.Generator,
    count: int = 1,
    alpha: float = 1.5,
    max_delay: int = 0,
) -> dict[str, Tensor]:
    """Draw `noise`, `time` and, with a `max_delay`, `delay`, for `PolicyModel.draw`.

    With a `count` above 1, each sample gets that many draws, along a second axis.
    """
    rows = (samples,) if count == 1 else (samples, count)
    noise = torch.randn(*rows, *noise_shape, generator=generator)
    draws = {"noise": noise, "time": draw_time(rows, generator, alpha)}
    if max_delay:
        draws["delay"] = torch.randint(max_delay + 1, rows, generator=generator)
    return draws


def for_each_draw(values: Tensor, draws: Mapping[str, Tensor]) -> Tensor:
    """Repeat each sample's row once for each of its draws."""
    time = draws["time"]
    return values if time.ndim == 1 else values[:, None].expand(*time.shape, *values.shape[1:]).flatten(0, 1)


def matching_losses(
    velocity_at: Velocity,
    actions: Tensor,
    draws: Mapping[str, Tensor],
    is_pad: Tensor | None = None,
    dims: int | None = None,
    reduce: Reduction | None = None,
) -> Tensor:
    """Return the loss of each draw as (B, draws), over the first `dims` dimensions of the actions.

    `velocity_at(noisy_actions, time)` gets a row for each draw, in the order of `for_each_draw`.
    A draw's first `delay` actions are given to it clean, and are left out of the loss (arXiv 2512.05964).
    """
    noise, time = draws["noise"].flatten(0, -3), draws["time"].flatten()
    clean = for_each_draw(actions, draws)
    if is_pad is not None:
        is_pad = for_each_draw(is_pad, draws)
    noisy = noisy_actions(clean, noise, time)
    if "delay" in draws:
        held = torch.arange(clean.shape[1], device=clean.device) < draws["delay"].reshape(-1, 1)
        noisy = torch.where(held[:, :, None], clean, noisy)
        velocity_at = partial(velocity_at, held=held)
        is_pad = held if is_pad is None else is_pad | held
    velocity, target = velocity_at(noisy, time), target_velocity(clean, noise)
    if dims is not None:
        velocity, target = velocity[:, :, :dims], target[:, :, :dims]
    return (reduce or sample_losses)(velocity, target, is_pad).unflatten(0, (len(actions), -1))


def noisy_actions(actions: Tensor, noise: Tensor, time: Tensor) -> Tensor:
    """Return the point at `time` (B,) on the line from `actions` to `noise`, both (B, steps, dims)."""
    return torch.lerp(actions, noise, time[:, None, None])


def target_velocity(actions: Tensor, noise: Tensor) -> Tensor:
    """Return the constant velocity of the straight path from `actions` to `noise`."""
    return noise - actions


def sample_losses(velocity: Tensor, target: Tensor, is_pad: Tensor | None = None) -> Tensor:
    """Take each sample's mean squared error, over the steps that `is_pad` does not mark."""
    step_losses = (velocity.float() - target).square().mean(dim=2)
    if is_pad is None:
        return step_losses.mean(dim=1)
    return step_losses.masked_fill(is_pad, 0).sum(dim=1) / (~is_pad).sum(dim=1).clamp(min=1)


def time_features(time: Tensor, width: int) -> Tensor:
    """Embed `time` as float32 (B, width): sines at geometrically spaced periods, then cosines."""
    return waves_at(time, time_frequencies(width, time.device))


def time_frequencies(width: int, device: torch.device) -> Tensor:
    """Return the angular frequencies of `time_features`, which a sampler can keep for all of its steps."""
    fractions = torch.linspace(0, 1, width // 2, dtype=torch.float32, device=device)
    return 2 * math.pi / (SHORTEST_PERIOD * (LONGEST_PERIOD / SHORTEST_PERIOD) ** fractions)


def waves_at(time: Tensor, frequencies: Tensor) -> Tensor:
    """Return `time_features`, given their frequencies."""
    angles = time[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def euler_sample(velocity_at: Velocity, noise: Tensor, steps: int) -> Tensor:
    """Integrate `velocity_at(noisy_actions, time)` from `noise` to the actions, in equal Euler steps."""
    actions = noise
    for step in range(steps):
        time = noise.new_full(noise.shape[:1], 1 - step / steps)
        actions = actions - velocity_at(actions, time).float() / steps
    return actions


def sample(velocity_at: Velocity, noise: Tensor, steps: int, previous: ActionPrefix | None) -> Tensor:
    """Sample a chunk. With `previous`, make it continue that chunk, by guidance or as it was trained to."""
    if previous is None:
        return euler_sample(velocity_at, noise, steps)
    if previous.weights is not None:
        strongest = min(STRONGEST_GUIDANCE, steps)  # or one step would overshoot
        guided = partial(_guided, velocity_at, previous.actions, previous.weights, strongest)
        return euler_sample(guided, noise, steps)
    # The model was trained with clean first actions, so they are pinned at every step.
    held, given = previous.held, previous.actions

    def with_given(actions: Tensor) -> Tensor:
        return torch.where(held[:, :, None], given, actions)

    found = euler_sample(lambda noisy, time: velocity_at(with_given(noisy), time, held=held), noise, steps)
    return with_given(found)


def _guided(
    velocity_at: Velocity, wanted: Tensor, weights: Tensor, strongest: float, noisy: Tensor, time: Tensor
) -> Tensor:
    """Return the velocity, corrected to pull the final chunk towards `wanted` (arXiv 2506.07339)."""
    remaining = time[:, None, None]
    with torch.enable_grad():
        noisy = noisy.clone().requires_grad_()
        velocity = velocity_at(noisy, time).float()
        clean = noisy - remaining * velocity  # a one-step estimate of the final chunk
        # The vector-Jacobian product says how to move `noisy` to reduce that estimate's weighted error.
        (pull,) = torch.autograd.grad(clean, noisy, weights * (wanted - clean.detach()))
    # The paper's guidance weight is infinite at both ends of the path, so it is clipped.
    strength = (remaining.square() + (1 - remaining).square()) / (remaining * (1 - remaining))
    return velocity.detach() - strength.clamp(max=strongest) * pull
