"""Choose a torch device, and check what it supports."""

import re
from functools import cache

import torch

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.gpus import visible_gpus


def usable_device(device: str | int | torch.device) -> torch.device:
    """Return the device with its index, or raise if torch cannot use it. "auto" is a GPU if there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and visible_gpus():
            _warn_of_unused_gpus()
    try:
        chosen = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:N'.") from error
    if chosen.type != "cuda":
        if chosen.type not in ("cpu", "meta", getattr(torch.accelerator.current_accelerator(), "type", None)):
            raise InputError(f"This torch cannot use {chosen}. Use 'cpu', 'cuda' or 'cuda:N'.")
        return chosen
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"Cannot use {chosen}: torch finds {torch.cuda.device_count()} CUDA devices here. Choose one "
            "that exists, or 'cpu'."
        )
    # Fix the index now, since another thread may have another current device.
    chosen = torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)
    _require_kernels(chosen)
    return chosen


@cache
def _warn_of_unused_gpus() -> None:
    built_for = torch.version.cuda
    cause = f"needs a driver for CUDA {built_for}" if built_for else "is built without CUDA"
    console.warn(
        f"This machine has a GPU, but torch cannot use it, so the CPU does the work. torch "
        f"{torch.__version__} {cause}. Compare that with `nvidia-smi`, and update the driver or install "
        "another build of torch."
    )


def _require_kernels(device: torch.device) -> None:
    """Raise if this build of torch has no kernels for the GPU.

    Machine code (`sm_`) runs within its generation of GPUs, and PTX (`compute_`) on all later ones too.
    """
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if built and not any(
        (int(generation), int(revision)) <= (major, minor) and (kind == "compute" or int(generation) == major)
        for kind, generation, revision in built
    ):
        raise InputError(
            f"torch {torch.__version__} has no kernels for {device}, a {torch.cuda.get_device_name(device)} "
            f"(sm_{major}{minor}), only for {', '.join(torch.cuda.get_arch_list())}. Install a build of "
            "torch for another CUDA version, or choose 'cpu'."
        )


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device is a GPU with native bfloat16."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def cpu_has_bfloat16(device: torch.device) -> bool:
    """Return whether the device is a CPU with bfloat16 instructions, such as Zen 4 or Sapphire Rapids."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
