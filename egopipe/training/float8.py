"""`train.precision: float8`: torchao's float8 matrix products, in the layers that a model names.

Each row is scaled by its largest value in every pass, so there is no state, and the weights, checkpoints and
model files stay as they are in bfloat16. The weights' gradients are multiplied in bfloat16: casting their
transposed factors would move more memory than float8 saves.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.float8_linear import matmul_with_hp_or_float8_args

from egopipe.training.working_weights import add_product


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
        inputs, total = inputs.bfloat16(), self.summed_gradient
        weight = self.weight if self.working is None else self.working
        with torch.autocast(inputs.device.type, enabled=False):  # which would round an emulated product twice
            transposed = weight.t() if total is None else weight.detach().t()
            product = matmul_with_hp_or_float8_args.apply(inputs, transposed, *self.configs)
        if total is not None:
            product = _SummedGradient.apply(product, inputs, total)
        return product if self.bias is None else product + self.bias.bfloat16()


def train_in_float8(layers: Iterable[nn.Linear], device: torch.device) -> None:
    """Convert linear layers in place. A CPU rounds to float8 in the same way, but multiplies in float32."""
    recipe = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
    config = replace(recipe, emulate=device.type != "cuda")
    # This call also mends Inductor's code for float8 casts, which gives NaNs with Triton 3.8.
    converted = convert_to_float8_training(nn.Linear(16, 16, device="meta"), config=config)
    for each in layers:
        each.__class__ = Float8Linear
        layer = cast(Float8Linear, each)
        layer.working = getattr(layer, "working", None)
        layer.summed_gradient = getattr(layer, "summed_gradient", None)
        layer.configs = converted.linear_mm_config, converted.config


class _SummedGradient(torch.autograd.Function):
    """Passes a layer's product on, and adds the gradient of its weight straight to `total`."""

    @staticmethod
    def forward(context: Any, product: Tensor, inputs: Tensor, total: Tensor) -> Tensor:
        context.save_for_backward(inputs)
        context.total = total
        return product.view_as(product)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (inputs,) = context.saved_tensors
        add_product(context.total, gradient.flatten(0, -2).T, inputs.flatten(0, -2))
        return gradient, None, None
