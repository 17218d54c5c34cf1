"""Sample actions eagerly, or on a GPU from CUDA graphs that were checked against eager sampling."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from egopipe.base import console
from egopipe.data.loaders.prefetch import map_tensors
from egopipe.models.interface import ActionPrefix, PolicyModel, Sampler
from egopipe.models.low_precision import float8_layers
from egopipe.models.regions import Runner, regions_run_by
from egopipe.policy.compiling import CompiledRegions, RegionCalls
from egopipe.policy.graphs import Recorder, shapes_of
from egopipe.policy.robot import PackedObservation

# The observation, the noise, and any previous actions.
Request = tuple[PackedObservation, Tensor, ActionPrefix | None]

_MOST_GRAPHS = 32  # twice as many for a model that was trained to continue a previous chunk
# The RMS difference allowed in normalized actions. Rounding in another order gives about a tenth of this.
_MOST_DIFFERENCE = {True: 0.05, False: 0.005}  # by whether the arithmetic is bfloat16
_MOST_FLOAT8_DIFFERENCE = 0.1


class _Faulty(Exception):
    """A graph failed its check. The message completes a sentence about the sampler."""


class EagerSampling:
    """Sample with the model's own `sample_actions`."""

    fell_back = False  # whether graphs were tried and failed

    def __init__(self, model: PolicyModel, device: torch.device, bfloat16: bool) -> None:
        self._model, self._device, self._bfloat16 = model, device, bfloat16

    def __call__(self, request: Request) -> np.ndarray:
        with torch.inference_mode(not _is_guided(request)), torch.no_grad():
            return self._sample(self._model.sample_actions, request).cpu().numpy()

    def _sample(self, sampler: Sampler, request: Request) -> Tensor:
        packed, noise, previous = map_tensors(request, lambda tensor: tensor.to(self._device))
        observation = packed.unpack(self._model.image_size)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bfloat16, cache_enabled=False):
            if previous is None:
                return sampler(observation, noise).float()
            return self._model.continue_actions(observation, noise, previous).float()


class CapturedSampling(EagerSampling):
    """Run the model's lean sampler as one CUDA graph for each shape of request.

    Guided requests run eagerly.
    """

    def __init__(self, model: PolicyModel, device: torch.device, bfloat16: bool) -> None:
        super().__init__(model, device, bfloat16)
        self._lean_sampler = model.lean_sampler()
        self._recorder = Recorder(device)
        self.graphs: dict[str, Callable[[Request], Tensor]] = {}
        self._requests: dict[str, Request] = {}  # the one that each graph was checked on
        self._compiled: CompiledRegions | None = None
        self._most_graphs = _MOST_GRAPHS * (2 if model.max_delay else 1)
        self._lock = threading.Lock()  # all graphs share one memory pool

    def __deepcopy__(self, _: dict[int, Any]) -> Self:
        """Let the copies of a policy share the graphs, which cannot be copied. Their calls take turns."""
        return self

    @torch.inference_mode()
    def __call__(self, request: Request) -> np.ndarray:
        shapes = shapes_of(request)
        with self._lock, torch.cuda.device(self._device):
            if self.fell_back or _is_guided(request):
                return super().__call__(request)
            if shapes not in self.graphs and len(self.graphs) < self._most_graphs:
                return self._capture(shapes, request)
            return self.graphs.get(shapes, self._lean)(request).cpu().numpy()

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    @torch.inference_mode()
    def run_uncaptured(self, runner: Runner | None = None) -> None:
        """Launch each graph's kernels one by one, so that a profiler sees them, or `runner` its regions."""
        with self._lock, torch.cuda.device(self._device):
            for request in self._requests.values():
                self._lean(request, runner or self._compiled)

    def region_calls(self) -> RegionCalls | None:
        """Return what `compile` would compile, or None if there is nothing."""
        self.run_uncaptured(calls := RegionCalls(self._device))
        return calls if calls.calls else None

    @torch.inference_mode()
    def compile(self, float8: bool) -> bool:
        """Record the graphs again from compiled kernels, and return whether all passed their checks.

        A shape that comes later is not compiled, since its request would wait for minutes.
        """
        with self._lock, torch.cuda.device(self._device), warnings.catch_warnings(action="ignore"):
            requests = dict(self._requests)
            self._drop_graphs()
            allowed = _MOST_FLOAT8_DIFFERENCE if float8 else _MOST_DIFFERENCE[self._bfloat16]
            try:
                self._compiled = CompiledRegions(float8_layers(self._model) if float8 else ())
                for shapes, request in requests.items():
                    self._record(shapes, request, super().__call__(request), allowed, self._compiled)
            except _Faulty as fault:
                self._drop_graphs()  # a failed recording spoils the others
                console.warn(f"The compiled sampler {fault}, so the uncompiled one takes over.")
                for shapes, request in requests.items():
                    if not self.fell_back:
                        self._capture(shapes, request)
                return False
            return bool(requests)

    def _lean(self, request: Request, runner: Runner | None = None) -> Tensor:
        with regions_run_by(runner):
            return self._sample(self._lean_sampler, request)

    def _capture(self, shapes: str, request: Request) -> np.ndarray:
        """Record a graph for this shape, or else give up graphs for good. Return the actions."""
        expected = super().__call__(request)
        if not np.isfinite(expected).all():
            return expected
        try:
            return self._record(shapes, request, expected, _MOST_DIFFERENCE[self._bfloat16])
        except _Faulty as fault:
            self._fall_back(str(fault))
            return expected

    def _record(
        self,
        shapes: str,
        request: Request,
        expected: np.ndarray,
        allowed: float,
        runner: Runner | None = None,
    ) -> np.ndarray:
        """Record a graph, and return its actions. Raise `_Faulty` unless they are the expected ones."""
        sample = partial(self._lean, runner=runner)
        try:
            # Record on zeros, so that the check catches an input that the graph ignores.
            blank = map_tensors(request, torch.zeros_like)
            sample(blank)
            graph = self._recorder.record(sample, blank)
            found = graph(request).cpu().numpy()
        except Exception as error:  # the compiler raises many kinds
            raise _Faulty(f"could not be made ({str(error).partition(chr(10))[0]})") from error
        difference = _rms(found - expected) / max(1.0, _rms(expected))
        if not difference <= allowed:
            raise _Faulty(f"differs from the plain one by {difference:.2g} of the actions' size")
        self.graphs[shapes], self._requests[shapes] = graph, request
        return found

    def _drop_graphs(self) -> None:
        self.graphs.clear()
        self._requests.clear()
        self._recorder, self._compiled = Recorder(self._device), None

    def _fall_back(self, reason: str) -> None:
        self.fell_back = True
        self._drop_graphs()
        console.warn(
            f"The captured sampler {reason}, so the plain one takes over. It is several times slower."
        )


def _is_guided(request: Request) -> bool:
    """Return whether a request uses guidance, which takes a backward pass in each denoising step."""
    return request[2] is not None and request[2].weights is not None


def _rms(actions: np.ndarray) -> float:
    return float(np.sqrt(np.square(actions, dtype=np.float64).mean()))
