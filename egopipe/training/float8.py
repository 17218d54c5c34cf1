"""`train.precision: float8`: torchao's float8 matrix products, in the layers that a model names.

Each tensor is scaled by its largest value in every pass, so there is no state, and the weights, checkpoints
and model files stay as they are in bfloat16.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args


class Float8Linear(nn.Linear):
    """A linear layer that trains in float8, and is evaluated in bfloat16, as it will be served.

    Unlike torchao's layer, it can use a `WorkingLinear`'s copy of the weight and its sum of gradients.
    """

    working: Tensor | None
    summed_gradient: Tensor | None
    configs: tuple[Any, Any]

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return functional.linear(inputs, self.weight, self.bias)
        weight = self.weight if self.working is None else self.working
        if self.summed_gradient is not None:
            weight = _SummedGradient.apply(weight, self.summed_gradient)
        with torch.autocast(inputs.device.type, enabled=False):  # which would round an emulated product twice
            product = matmul_with_hp_or_float8_args.apply(inputs.bfloat16(), weight.t(), *self.configs)
        return product if self.bias is None else product + self.bias.bfloat16()


def train_in_float8(layers: Iterable[nn.Linear], device: torch.device) -> None:
    """Convert linear layers in place. A CPU rounds to float8 in the same way, but multiplies in float32."""
    # This call also mends Inductor's code for float8 casts, which gives NaNs with Triton 3.8.
    converted = convert_to_float8_training(
        nn.Linear(16, 16, device="meta"), config=Float8LinearConfig(emulate=device.type != "cuda")
    )
    for each in layers:
        each.__class__ = Float8Linear
        layer = cast(Float8Linear, each)
        layer.working = getattr(layer, "working", None)
        layer.summed_gradient = getattr(layer, "summed_gradient", None)
        layer.configs = converted.linear_mm_config, converted.config


class _SummedGradient(torch.autograd.Function):
    """Passes a weight on, and adds its gradient to `total` instead of returning it."""

    @staticmethod
    def forward(context: Any, weight: Tensor, total: Tensor) -> Tensor:
        context.total = total
        return weight.view_as(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        context.total.add_(gradient)
        return None, None
