"""Copy small arrays to the device without blocking."""

from typing import Any

import torch
from torch import Tensor


def send(values: Any, like: Tensor) -> Tensor:
    """Send `values` as float32 to the device of `like`, without waiting for that device."""
    on_host = torch.as_tensor(values, dtype=torch.float32, device="cpu")
    if like.is_cuda:
        on_host = on_host.pin_memory()
    return on_host.to(like.device, non_blocking=True)
