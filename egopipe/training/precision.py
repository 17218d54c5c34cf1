"""Choose a training's precision, and scale the loss for float16."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from egopipe.base.devices import cpu_has_bfloat16, has_bfloat16
from egopipe.base.errors import InputError
from egopipe.config.runs import RunConfig

SKIPPED = -1.0  # reported as the gradient norm of a step that overflowed
_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 2000


def chosen_precision(run: RunConfig, device: torch.device) -> str:
    """Resolve `train.precision` for this device and model. Outside its few layers, float8 is bfloat16."""
    asked = "bfloat16" if run.train.precision == "float8" else run.train.precision
    if asked == "tf32" and not has_bfloat16(device):  # both came with the same generation of GPUs
        raise InputError(
            "train.precision: tf32 needs a GPU from Ampere (A100, RTX 30) on. Use auto or float32."
        )
    if asked != "auto":
        return asked
    if has_bfloat16(device) or (run.model.capabilities.bfloat16_on_cpu and cpu_has_bfloat16(device)):
        return "bfloat16"
    return "float16" if device.type == "cuda" and run.model.capabilities.float16 else "float32"


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """Return the autocast context for a precision. It is disabled for float32 and tf32."""
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    # The cache would keep a whole 16-bit model on each rank, even with sharding and checkpointing.
    return torch.autocast(device.type, dtype, enabled=precision.endswith("16"), cache_enabled=False)


def matrix_products(precision: str) -> AbstractContextManager[None]:
    """Allow TF32 in the block if the precision is tf32.

    It stays off under autocast, where the few float32 layers need their accuracy.
    """
    return _allowing_tf32() if precision == "tf32" else nullcontext()


@contextmanager
def _allowing_tf32() -> Iterator[None]:
    """Let float32 matrix products use TF32 in the block, and then put every setting back as it was.

    Going back to "highest" turns each backend's "none" into "ieee". They compute alike, but the word is in
    the key of Inductor's cache, so this process would no longer find the kernels that others have compiled.
    """
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    overall, by_backend = torch.get_float32_matmul_precision(), [each.fp32_precision for each in backends]
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, before in zip(backends, by_backend, strict=True):
            backend.fp32_precision = before


class LossScale:
    """Dynamic loss scaling for float16.

    It runs on the device, so the host never waits to learn of an overflow.
    """

    def __init__(self, device: torch.device) -> None:
        self.factor = torch.full((), _FIRST_SCALE, device=device)
        self.good_steps = torch.zeros((), device=device)

    def adapt(self, scaled_norm: Tensor) -> Tensor:
        """Update the scale, and return whether to skip this step.

        An overflow at a scale of 1 is divergence, and is not skipped.
        """
        overflowed = ~scaled_norm.isfinite() & (self.factor > 1)
        self.good_steps.add_(1).mul_(~overflowed)
        doubles = self.good_steps >= _STEPS_BEFORE_DOUBLING
        self.good_steps.mul_(~doubles)
        # Double after enough good steps, and halve on overflow. A branch would make the host wait.
        self.factor.mul_(1 + doubles - 0.5 * overflowed)
        return overflowed
