"""Whether two arms compute the same: the loss and the gradient of their first step, in float32."""

import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from egopipe.config.runs import RunConfig
from egopipe.training.trainer import Trainer

# Sums in another order move the loss by about 1e-7 and the gradient by about 1e-5.
MOST_LOSS_DIFFERENCE = 1e-4
LEAST_COSINE = 0.9999
MOST_NORM_DIFFERENCE = 1e-2


@dataclass(frozen=True)
class FirstStep:
    loss: float
    gradients: dict[str, Tensor]  # on the CPU, since a device may hold only one arm at a time


def repeatable(run: RunConfig) -> RunConfig:
    """In float32 and without dropout, for which compiled code draws other random numbers."""
    no_dropout = {key: 0.0 for key in ("dropout", "stochastic_depth") if hasattr(run.model, key)}
    train = run.train.model_copy(update={"precision": "float32"})
    return run.model_copy(update={"model": run.model.model_copy(update=no_dropout), "train": train})


def first_step(trainer: Trainer) -> FirstStep:
    # cuDNN's default for float32 convolutions, TF32, keeps only three digits.
    with closing(trainer.inputs(0, 1)) as inputs, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loss = trainer.backward(0, next(inputs)).item()
    weights = trainer.model.named_parameters()
    return FirstStep(loss, {name: weight.grad.cpu() for name, weight in weights if weight.grad is not None})


def compare_steps(a: FirstStep, b: FirstStep) -> dict[str, Any]:
    """A figure that is not finite is null, and fails. The cosine alone would miss a scaled gradient."""
    norm_a, norm_b = (_dot(step, step).sqrt() for step in (a, b))
    loss_difference = abs(b.loss - a.loss) / abs(a.loss) if a.loss else abs(b.loss)
    cosine, norm_ratio = (_dot(a, b) / (norm_a * norm_b)).item(), (norm_b / norm_a).item()
    figures = {
        "loss_a": a.loss,
        "loss_b": b.loss,
        "relative_loss_difference": loss_difference,
        "gradient_cosine": cosine,
        "gradient_norm_ratio": norm_ratio,
    }
    return {
        "agrees": loss_difference <= MOST_LOSS_DIFFERENCE
        and cosine >= LEAST_COSINE
        and abs(norm_ratio - 1) <= MOST_NORM_DIFFERENCE,
        **{name: value if math.isfinite(value) else None for name, value in figures.items()},
        "limits": {
            "relative_loss_difference": MOST_LOSS_DIFFERENCE,
            "gradient_cosine": LEAST_COSINE,
            "gradient_norm_ratio": MOST_NORM_DIFFERENCE,
        },
    }


def _dot(a: FirstStep, b: FirstStep) -> Tensor:
    """A gradient that one step lacks counts as zero."""
    products = (
        (gradient.double() * b.gradients[name].double()).sum()
        for name, gradient in a.gradients.items()
        if name in b.gradients
    )
    return sum(products, torch.zeros((), dtype=torch.float64))
