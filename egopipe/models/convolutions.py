"""A faster backward pass on a CPU, for convolutions whose weights are larger than their inputs.

oneDNN reorders the weights and their gradient in every call, which then takes longer than the arithmetic.
The forward pass stays torch's own, so the gradients differ only by rounding.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def speed_up_convolutions(model: nn.Module) -> None:
    """Patch the model's 1-D and 2-D convolutions in place to use the faster backward pass where it helps."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d) and _is_plain(layer):
            layer._conv_forward = partial(_convolve, layer)  # type: ignore[method-assign]


def _is_plain(layer: nn.Conv1d | nn.Conv2d) -> bool:
    return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _convolve(layer: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    positions = inputs.shape[0] * math.prod(inputs.shape[2:]) // math.prod(layer.stride)
    is_eager_float32 = not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    if inputs.is_cpu and is_eager_float32 and torch.is_grad_enabled() and positions <= len(weight):
        return _Im2ColConvolution.apply(layer, inputs, weight, bias)
    return type(layer)._conv_forward(layer, inputs, weight, bias)


class _Im2ColConvolution(torch.autograd.Function):
    """A convolution whose gradients are computed as matrix products over unfolded patches (im2col)."""

    @staticmethod
    def forward(context: Any, layer: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.layer = layer
        context.save_for_backward(inputs, weight)
        return type(layer)._conv_forward(layer, inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), layer = context.saved_tensors, context.layer
        _, for_inputs, for_weight, for_bias = context.needs_input_grad
        window = [layer.kernel_size, layer.dilation, layer.padding, layer.stride]
        images = inputs
        if inputs.ndim == 3:  # a sequence is an image of one row
            images = inputs[:, :, None]
            window = [(row, *own) for row, own in zip((1, 1, 0, 1), window, strict=True)]
        # One row for each output position of each image: (B * positions, output channels).
        rows = gradient.flatten(2).transpose(1, 2).flatten(0, 1)
        input_grad = weight_grad = None
        if for_inputs:
            patches = (rows @ weight.flatten(1)).unflatten(0, (len(inputs), -1)).transpose(1, 2)
            input_grad = functional.fold(patches, images.shape[2:], *window).view_as(inputs)
        if for_weight:
            patches = functional.unfold(images, *window).transpose(1, 2).flatten(0, 1)
            weight_grad = (rows.T @ patches).view_as(weight)
        return None, input_grad, weight_grad, rows.sum(dim=0) if for_bias else None
