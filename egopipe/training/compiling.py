"""Apply torch.compile in place to a model's repeated blocks, and report what it did."""

import logging
import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from egopipe.base import console
from egopipe.base.errors import InputError
from egopipe.base.text import counted
from egopipe.config.runs import RunConfig
from egopipe.config.training import CompileSettings
from egopipe.models.interface import PolicyModel

# The modes that use CUDA graphs, each with its equivalent that does not.
_CUDA_GRAPH_MODES = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
# Blocks of one class share their graphs, and torch's limit of 8 counts every width and dataset among them.
_GRAPHS_PER_BLOCK_CLASS = 32


def _compilers(on_cuda: bool) -> tuple[str, tuple[str, ...]]:
    """Return the environment variable that names the compiler, and the candidates.

    Inductor needs C++ for the CPU, and Triton needs C.
    """
    variable, usual = ("CC", ("gcc", "clang")) if on_cuda else ("CXX", ("g++", "clang++"))
    return variable, (os.environ[variable],) if os.environ.get(variable) else usual


def can_build_kernels() -> bool:
    """Return whether Triton has the C compiler and Python headers that it needs to launch a kernel."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return has_headers and any(map(shutil.which, _compilers(on_cuda=True)[1]))


def require_compiler(device: torch.device) -> None:
    """Raise if the compiler that torch.compile needs for this device is not installed."""
    variable, candidates = _compilers(device.type == "cuda")
    if not any(map(shutil.which, candidates)):
        raise InputError(
            f"train.compile.enabled needs a {'C' if variable == 'CC' else 'C++'} compiler, and there is no "
            f"{' or '.join(candidates)}. Install one (Debian: apt install g++), name one in {variable}, or "
            "turn compiling off."
        )


def compile_settings(run: RunConfig, device: torch.device) -> CompileSettings:
    """Return `train.compile`. float8 turns it on for a GPU, as unfused casts would outweigh its gain."""
    if run.train.precision == "float8" and device.type == "cuda" and can_build_kernels():
        return run.train.compile.model_copy(update={"enabled": True})
    return run.train.compile


class Compilation:
    """Compile a model's blocks, and count the graphs of each step.

    It does nothing if compiling is off.

    `is_captured` says that whole passes are CUDA graphs already, which cannot contain further ones.
    """

    def __init__(
        self, model: PolicyModel, settings: CompileSettings, device: torch.device, is_captured: bool = False
    ) -> None:
        self.enabled = settings.enabled and bool(model.repeated_blocks())
        if settings.enabled and not self.enabled:
            console.warn("train.compile.enabled has no effect, as this model declares no repeated blocks.")
        self.graphs = self.graph_breaks = self.fallbacks = 0
        self.recompiles = 0  # graphs made after the first step
        mode = _CUDA_GRAPH_MODES.get(settings.mode, settings.mode) if is_captured else settings.mode
        if self.enabled and mode in _CUDA_GRAPH_MODES and model.recomputes_blocks:
            mode = _CUDA_GRAPH_MODES[mode]
            console.warn(
                f"train.compile.mode {settings.mode} cannot run a block again for activation checkpointing, "
                f"so the mode is {mode}."
            )
        self._uses_cuda_graphs = self.enabled and mode in _CUDA_GRAPH_MODES
        self._steps = 0
        if not self.enabled:
            return
        require_compiler(device)
        if self._uses_cuda_graphs:
            console.warn(
                f"train.compile.mode {settings.mode} uses CUDA graphs, which can hang a rank, above all with "
                "several devices. If training stalls, cancel it and use the mode default."
            )
        for block in model.repeated_blocks():
            block.compile(mode=mode, dynamic=settings.dynamic)

    @contextmanager
    def training_step(self, step: int) -> Iterator[None]:
        """Wrap one optimizer step, and report what it compiled."""
        if not self.enabled:
            yield
            return
        if self._steps == 0:
            console.notice("Compiling: the first step can take minutes.")
        if self._uses_cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        graphs, breaks = _dynamo_counts()
        # DDP already overlaps its all-reduce between blocks, so their graphs need no splitting for it.
        options = {"recompile_limit": _GRAPHS_PER_BLOCK_CLASS, "optimize_ddp": False}
        with torch._dynamo.config.patch(options), _eager_fallbacks() as fallbacks:
            yield
        graphs_now, breaks_now = _dynamo_counts()
        self._report(step, graphs_now - graphs, breaks_now - breaks, fallbacks)
        self._steps += 1

    @contextmanager
    def eager(self) -> Iterator[None]:
        """Turn compiling off in the block. Evaluation has other shapes, which would recompile everything."""
        was_enabled, self.enabled = self.enabled, False
        try:
            with torch.compiler.set_stance("force_eager") if was_enabled else nullcontext():
                yield
        finally:
            self.enabled = was_enabled

    def summary(self) -> dict[str, int] | None:
        names = ("graphs", "recompiles", "graph_breaks", "fallbacks")
        return {name: getattr(self, name) for name in names} if self.enabled else None

    def _report(self, step: int, graphs: int, breaks: int, fallbacks: list[str]) -> None:
        self.graphs += graphs
        self.graph_breaks += breaks
        self.fallbacks += len(fallbacks)
        if self._steps == 0:
            console.notice(f"Compiled {counted(graphs, 'graph')}, with {counted(breaks, 'graph break')}.")
        elif graphs:
            self.recompiles += graphs
            console.notice(
                f"Step {step} recompiled {counted(graphs, 'graph')}. TORCH_LOGS=recompiles shows why."
            )
        for message in fallbacks:
            console.warn(f"From step {step} on, a block runs eagerly: {message}")


def _dynamo_counts() -> tuple[int, int]:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


@contextmanager
def _eager_fallbacks() -> Iterator[list[str]]:
    """Collect Dynamo's reports of code that it gives up compiling. It provides them only as log records."""
    messages: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if record.levelno >= logging.WARNING and ("recompile_limit" in text or "WON'T CONVERT" in text):
            messages.append(" ".join(text.split()[:30]))
        return True

    logger = logging.getLogger("torch._dynamo.convert_frame")
    logger.addFilter(note)
    try:
        yield messages
    finally:
        logger.removeFilter(note)
