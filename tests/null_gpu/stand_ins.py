"""What the null device cannot replace from below: cuDNN, NVML, tuning by timing, and the other ranks."""

import ctypes
import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch
from torch import empty_like
from torch.nn.modules import _functions

from egopipe.training import parallel
from egopipe.training.world import World


def _layout(images, weight):
    is_plain = images.ndim != 4 or (images.is_contiguous() and weight.is_contiguous())
    return torch.contiguous_format if is_plain else torch.channels_last


def _convolution(images, weight, padding, stride, dilation, *_):
    assert images.dtype == weight.dtype
    axes = zip(images.shape[2:], weight.shape[2:], padding, stride, dilation, strict=True)
    sides = [(side + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for side, kernel, pad, step, gap in axes]
    shape = (len(images), len(weight), *sides)
    return torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=_layout(images, weight))


def _transposed_convolution(images, weight, padding, extra, stride, *_):
    axes = zip(images.shape[2:], weight.shape[2:], padding, extra, stride, strict=True)
    sides = [(side - 1) * step - 2 * pad + kernel + more for side, kernel, pad, more, step in axes]
    return images.new_empty((len(images), weight.shape[1], *sides))


def _convolution_backward(gradient, images, weight, *options):
    layout = _layout(images, weight)
    gradients = [empty_like(each, memory_format=layout) for each in (images, weight)]
    gradients.append(weight.new_empty(gradient.shape[1]))
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, options[-1], strict=True))


def _batch_norm(images, weight, *_):
    return empty_like(images), empty_like(weight), empty_like(weight), images.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(images, _gradient, weight, *_):
    return empty_like(images), empty_like(weight), empty_like(weight)


def _attention(queries, keys, *_, **__):
    seed, sums = queries.new_empty((), dtype=torch.int64), (*queries.shape[:3], 1)
    lengths = queries.shape[2], keys.shape[2]
    sums = queries.new_empty(sums, dtype=torch.float32)
    return empty_like(queries), sums, None, None, *lengths, seed, empty_like(seed), None


def _attention_backward(_gradient, queries, keys, values, *_, **__):
    return empty_like(queries), empty_like(keys), empty_like(values)


# Each operator of cuDNN's with its shapes, and the launches that it counts as.
_CUDNN = {
    "cudnn_convolution": (_convolution, 1),
    "cudnn_convolution_transpose": (_transposed_convolution, 1),
    "convolution_backward": (_convolution_backward, 2),
    "cudnn_batch_norm": (_batch_norm, 1),
    "cudnn_batch_norm_backward": (_batch_norm_backward, 1),
    "_scaled_dot_product_cudnn_attention": (_attention, 1),
    "_scaled_dot_product_cudnn_attention_backward": (_attention_backward, 3),
}


def _launching(function, launches):
    launch = ctypes.CDLL("libcuda.so.1").null_launch

    def operator(*arguments, **options):
        for _ in range(launches):
            launch()
        return function(*arguments, **options)

    return operator


@cache  # which also keeps the registrations alive
def install():
    from torch._inductor import config

    config.triton.autotune_pointwise = False
    torch.cuda._device_count_nvml = lambda: -1
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name, (function, launches) in _CUDNN.items():
            library.impl(name, _launching(function, launches), "CUDA")
    return library


class _Ddp(parallel.DistributedDataParallel):
    """Keeps DDP's buckets, but skips its handshakes, whose answers would read back as zeros."""

    def __init__(self, *arguments, **options):
        from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

        super().__init__(*arguments, init_sync=False, **options)
        self.register_comm_hook(None, noop_hook)

    def _pre_forward(self, *arguments, **options):
        if self.require_backward_grad_sync:
            self.reducer.prepare_for_forward()
        return arguments, options


_GATHERS = {"all_gather_into_tensor": mock.Mock(), "all_gather_single": mock.Mock()}


@contextmanager
def first_of(ranks):
    """The world of rank 0, whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if ranks == 1:
        yield World(torch.device("cuda", 0))
        return
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        with (
            mock.patch.object(parallel, "DistributedDataParallel", _Ddp),
            # The fake group cannot fill the flat output that synchronized batch norm gives it.
            mock.patch.object(_functions, "dist", mock.Mock(wraps=torch.distributed, **_GATHERS)),
        ):
            yield World(torch.device("cuda", 0), 0, ranks)
    finally:
        torch.distributed.destroy_process_group()
