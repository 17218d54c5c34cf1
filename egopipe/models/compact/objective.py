"""The parts of compact's `absolute` loss: the error of the denoised chunk, and of its guessed course."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from egopipe.models.interface import Embodiment

_FADING_STEPS = 4


@dataclass(frozen=True)
class Objective:
    """The weights of the loss's parts."""

    first_step_bonus: float  # a step's weight is 1 + this * exp(-step / _FADING_STEPS)
    course_weight: float

    @classmethod
    def for_embodiment(cls, embodiment: Embodiment) -> Self:
        """Return the weights that suit a robot. They help a policy that must look to find its way.

        On Push-T, where the state anchors the actions, they lower success.
        """
        if embodiment.hides_state or embodiment.has_relative_moves or not embodiment.state_dim:
            return cls(first_step_bonus=8, course_weight=1.5)
        return cls(first_step_bonus=0, course_weight=0)

    def chunk_losses(self, predicted: Tensor, target: Tensor, left_out: Tensor | None) -> Tensor:
        """Return each chunk's absolute error, in which its first steps count most.

        A robot plays only those before it looks again. Steps count from the first that is not `left_out`.
        """
        errors = (predicted.float() - target).abs().mean(dim=2)
        counted = _counted(errors, left_out)
        earlier_steps = counted.cumsum(dim=1) - counted
        weights = 1 + self.first_step_bonus * torch.exp(-earlier_steps / _FADING_STEPS)
        return _mean(errors, counted * weights)

    def course_losses(self, guessed: Tensor, actions: Tensor, left_out: Tensor | None) -> Tensor:
        """Return the error of each guess at a chunk's course, which is the running mean of its actions.

        Noise averages out over a chunk, so a noisy chunk gives its course away to the denoiser, which then
        has little need to look. This guess comes from the observation alone, so it teaches the encoders more.
        """
        steps = torch.arange(1, actions.shape[1] + 1, device=actions.device)
        errors = (guessed.float() - actions.cumsum(dim=1) / steps[:, None]).abs().mean(dim=2)
        return self.course_weight * _mean(errors, _counted(errors, left_out))


def _counted(errors: Tensor, left_out: Tensor | None) -> Tensor:
    return torch.ones_like(errors) if left_out is None else (~left_out).to(errors.dtype)


def _mean(errors: Tensor, weights: Tensor) -> Tensor:
    return (errors * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)
