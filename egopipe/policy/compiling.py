"""Compile a sampler's `fusable` regions with torch.compile, in this process or ahead of it in another.

A thread will not do, as tracing patches `nn.Module` for the whole process, and holds the GIL for minutes.
`python -m egopipe.policy.compiling FILE` fills the cache of kernels, from the calls that `RegionCalls` saved.
"""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from egopipe import __version__
from egopipe.base.hashes import fingerprint
from egopipe.base.machine import user_cache
from egopipe.policy.graphs import shapes_of

_MOST_COMPILATIONS = 256  # one for each region and shape of request


def kernel_cache() -> Path:
    """Return Inductor's cache, after moving it out of the temporary folder, which a reboot empties."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir():
        with suppress(OSError):  # without a home to write to, the temporary folder has to do
            (lasting := user_cache() / "kernels").mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(lasting)
    return Path(cache_dir())


class CompiledRegions:
    """A `Runner` that compiles each region for the shapes that it meets.

    `float8` holds the linear layers to run in float8. The model keeps its own weights, for the plain sampler.
    """

    def __init__(self, float8: Collection[nn.Module] = ()) -> None:
        kernel_cache()
        self._compiled = torch.compile(_call, fullgraph=True, dynamic=False)
        self._float8 = set(float8)
        self._quantized: dict[nn.Module, nn.Module] = {}  # CUDA graphs read these, so they are never dropped

    def __call__(self, region: Callable[..., Any], *arguments: Any) -> Any:
        if self._float8 and isinstance(region, nn.Module):
            if region not in self._quantized:
                self._quantized[region] = _quantized_copy(region, self._float8)
            region = self._quantized[region]
        with torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS):
            return self._compiled(region, *arguments)


def _call(region: Callable[..., Any], *arguments: Any) -> Any:
    return region(*arguments)


@torch.inference_mode(False)
@torch.no_grad()
def _quantized_copy(block: nn.Module, layers: Collection[nn.Module]) -> nn.Module:
    """Return a block that shares this one's weights, except that those of `layers` are in float8."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    names = {name for name, layer in block.named_modules() if layer in layers}
    twin = copy.deepcopy(block, {id(weight): weight for weight in block.parameters()})
    # A scale for each token keeps Gemma's few huge activations from flattening all others. The lower bound
    # keeps a row of zeros from being divided by zero.
    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(), activation_value_lb=1e-12, set_inductor_config=False
    )
    quantize_(twin, config, lambda _, name: name in names)
    return twin


class _Call(NamedTuple):
    region: Callable[..., Any]
    arguments: tuple[Any, ...]
    autocasts: bool


class RegionCalls:
    """A `Runner` that keeps the first call of each region with each shape of arguments.

    Those are all that another process needs to compile the same kernels, so it never holds the whole model.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.calls: dict[str, _Call] = {}

    def __call__(self, region: Callable[..., Any], *arguments: Any) -> Any:
        call = _Call(region, arguments, torch.is_autocast_enabled(self._device.type))
        self.calls.setdefault(shapes_of(call._replace(region=getattr(region, "__qualname__", region))), call)
        return region(*arguments)

    def are_cached(self) -> bool:
        """Return whether these calls have been compiled ahead on this machine."""
        return self._receipt().exists()

    def load(self, key: str) -> None:
        """Trace one of `calls` and load its kernels, so that a later `CompiledRegions` need not."""
        with warnings.catch_warnings(action="ignore"):
            _run_compiled(self._device, self.calls[key])

    def save(self, file: Path) -> list[str]:
        """Write the calls, and return the command that compiles them."""
        torch.save((self._device, list(map(tuple, self.calls.values())), str(self._receipt())), file)
        return [sys.executable, "-P", "-m", __name__, str(file)]

    def _receipt(self) -> Path:
        made_by = [__version__, str(torch.__version__), torch.cuda.get_device_name(self._device)]
        return kernel_cache() / f"compiled-{fingerprint([*made_by, *sorted(self.calls)])}"


@torch.inference_mode()
def _run_compiled(device: torch.device, call: _Call) -> None:
    arithmetic = torch.autocast(device.type, torch.bfloat16, enabled=call.autocasts, cache_enabled=False)
    with torch.cuda.device(device), arithmetic:
        CompiledRegions()(call.region, *call.arguments)


def _compile_ahead(file: Path) -> None:
    os.nice(19)  # the server comes first
    device, calls, receipt = torch.load(file, weights_only=False)  # which the parent has just written
    for call in calls:
        _run_compiled(device, _Call(*call))
    torch.cuda.synchronize(device)  # a kernel that crashes does so here, and never in the server
    Path(receipt).touch()


if __name__ == "__main__":
    _compile_ahead(Path(sys.argv[1]))
