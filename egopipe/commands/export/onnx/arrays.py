"""Trace NumPy code into a torch graph, so that egopipe's own encoding and decoding reach the ONNX file.

NumPy hands every operation on a `Traced` to it, and it passes that on to torch's implementation of NumPy.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import torch._numpy as torch_numpy
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor
from torch.utils._pytree import tree_map

from egopipe.images import resize


class Traced(NDArrayOperatorsMixin):
    """A tensor that stands in for an array. Floats are float32, since few runtimes have all of float64.

    A graph cannot branch on values. An `if` is therefore traced as false, and its condition is added to
    `untaken`, by which the graph can tell that it does not hold for its inputs.
    """

    def __init__(self, tensor: Tensor, untaken: list[Tensor]) -> None:
        self.tensor = tensor.float() if tensor.dtype == torch.float64 else tensor
        self.untaken = untaken

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator["Traced"]:
        return (Traced(row, self.untaken) for row in self.tensor.unbind())

    def __bool__(self) -> bool:
        self.untaken.append(self.tensor)
        return False

    def __getitem__(self, key: Any) -> Any:
        return self._call(torch_numpy.ndarray.__getitem__, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._call(torch_numpy.ndarray.__setitem__, self, key, value)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, getattr(torch_numpy.ndarray, method), self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            return NotImplemented
        if ufunc is np.hypot:  # which ONNX lacks
            return np.sqrt(inputs[0] * inputs[0] + inputs[1] * inputs[1])
        (out,) = options.pop("out", [None])
        if self.tensor.is_floating_point():  # ONNX's operators take one type
            inputs = tuple(each if isinstance(each, Traced) else np.asarray(each, float) for each in inputs)
        result = self._call(getattr(torch_numpy, ufunc.__name__), *inputs, **options)
        if out is None:
            return result
        out.tensor.copy_(result.tensor)
        return out

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.shape:
            return self.shape
        if function is np.zeros_like and "shape" in options:  # for which torch would only reshape
            return Traced(self.tensor.new_zeros(options["shape"]), self.untaken)
        place = [*function.__module__.split(".")[1:], function.__name__]
        return self._call(attrgetter(".".join(place))(torch_numpy), *arguments, **options)

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def traced(value: Any) -> Any:
            return Traced(value.tensor, self.untaken) if isinstance(value, torch_numpy.ndarray) else value

        arguments, options = tree_map(_for_torch, (arguments, options))
        return tree_map(traced, function(*arguments, **options))


def _for_torch(value: Any) -> Any:
    if isinstance(value, Traced):
        return torch_numpy.ndarray(value.tensor)
    if isinstance(value, np.ndarray):
        return torch_numpy.ndarray(torch.tensor(value.astype(np.float32) if value.dtype == float else value))
    return "float32" if value is np.float32 or value is np.float64 else value


@resize.register(Traced)
def _resize(rgb: Any, height: int, width: int) -> Any:  # type: ignore[misc]  # `Traced` is no ndarray
    """Scale uint8 frames (N, H, W, 3) with ONNX's antialiased bilinear filter. FFmpeg rounds otherwise."""
    shape = rgb.shape[0], 3, height, width
    sizes = torch.stack([torch.scalar_tensor(size, dtype=torch.long) for size in shape])
    scaled = torch.onnx.ops.symbolic(
        "Resize",
        (rgb.tensor.permute(0, 3, 1, 2).float(), None, None, sizes),
        {"mode": "linear", "antialias": 1},
        dtype=torch.float32,
        shape=shape,
    )
    return Traced(scaled.round().to(torch.uint8).permute(0, 2, 3, 1), rgb.untaken)
