"""What float8 and the 8-bit optimizer need: torchao, a recent GPU, and layers that gain from it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn

from egopipe.base.errors import InputError
from egopipe.models.interface import PolicyModel

_FIRST_WITH_FLOAT8 = (8, 9)


def has_torchao() -> bool:
    return find_spec("torchao") is not None


def has_float8(device: torch.device) -> bool:
    """Return whether the device is a GPU that multiplies in float8."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _FIRST_WITH_FLOAT8


@contextmanager
def importing_torchao() -> Iterator[None]:
    """Hide the warnings that torchao logs when it is imported, about parts that nothing here uses."""
    loggers = [logging.getLogger(name) for name in ("torchao", "torch.utils._pytree")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def require_torchao(needed_by: str) -> None:
    """Import torchao, or say how to install it. `needed_by` names the setting."""
    if not has_torchao():
        raise InputError(f"{needed_by} needs torchao. Run `pip install 'egopipe[torchao]'`.")
    with importing_torchao():
        import_module("torchao")


def require_float8(model: PolicyModel, device: torch.device, needed_by: str) -> None:
    """Raise unless this model can compute in float8 on this device. A CPU emulates it."""
    if not float8_layers(model):
        raise InputError(
            f"{needed_by} has no effect on this model. Only pi0.5 without LoRA has matrix products that are "
            "large enough. Remove it."
        )
    if device.type == "cuda" and not has_float8(device):
        raise InputError(
            f"{needed_by} needs a GPU from Ada (RTX 40) or Hopper (H100) on, and {device} is a "
            f"{torch.cuda.get_device_name(device)}. Remove it."
        )
    require_torchao(needed_by)


def float8_layers(model: PolicyModel) -> list[nn.Linear]:
    """Return the linear layers in the model's `float8_parts`."""
    return [each for part in model.float8_parts() for each in part.modules() if isinstance(each, nn.Linear)]
