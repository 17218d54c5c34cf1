"""The two parts of compact's `absolute` loss: the error of the denoised chunk, and of its guessed course."""

import torch
from torch import Tensor

from egopipe.models.interface import Embodiment

_FIRST_STEP_BONUS, _FADING_STEPS = 8, 4  # a step's weight is 1 + bonus * exp(-step / fading steps)
_COURSE_WEIGHT = 1.5


def chunk_losses(predicted: Tensor, target: Tensor, left_out: Tensor | None) -> Tensor:
    """Return each chunk's absolute error, in which its first steps count most.

    A robot plays only those before it looks again. Steps are counted from the first that is not `left_out`.
    """
    errors = (predicted.float() - target).abs().mean(dim=2)
    counted = _counted(errors, left_out)
    earlier_steps = counted.cumsum(dim=1) - counted
    return _mean(errors, counted * (1 + _FIRST_STEP_BONUS * torch.exp(-earlier_steps / _FADING_STEPS)))


def course_weight(embodiment: Embodiment) -> float:
    """Return the weight of `course_losses`. Only a policy that has nothing but its cameras gains by them.

    On Push-T, where the state anchors the actions, they lower success.
    """
    return _COURSE_WEIGHT if embodiment.hides_state or not embodiment.state_dim else 0.0


def course_losses(guessed: Tensor, actions: Tensor, left_out: Tensor | None) -> Tensor:
    """Return the error of each guess at a chunk's course, which is the running mean of its actions.

    Noise averages out over a chunk, so a noisy chunk gives its course away to the denoiser, which then has
    little need to look. This guess comes from the observation alone, and so teaches the encoders faster.
    """
    steps = torch.arange(1, actions.shape[1] + 1, device=actions.device)
    errors = (guessed.float() - actions.cumsum(dim=1) / steps[:, None]).abs().mean(dim=2)
    return _mean(errors, _counted(errors, left_out))


def _counted(errors: Tensor, left_out: Tensor | None) -> Tensor:
    return torch.ones_like(errors) if left_out is None else (~left_out).to(errors.dtype)


def _mean(errors: Tensor, weights: Tensor) -> Tensor:
    return (errors * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)
