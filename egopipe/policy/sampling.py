"""Sample actions eagerly, or on a GPU from CUDA graphs that were checked against eager sampling."""

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from egopipe.base import console
from egopipe.data.loaders.prefetch import map_tensors
from egopipe.models.interface import ActionPrefix, PolicyModel, Sampler
from egopipe.policy.graphs import Recorder, shapes_of
from egopipe.policy.robot import PackedObservation

# The observation, the noise, and any previous actions.
Request = tuple[PackedObservation, Tensor, ActionPrefix | None]

_MOST_GRAPHS = 32  # twice as many for a model that was trained to continue a previous chunk
# The RMS difference allowed in normalized actions. Rounding in another order gives about a tenth of this.
_MOST_DIFFERENCE = {True: 0.05, False: 0.005}  # by whether the arithmetic is bfloat16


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

    def _lean(self, request: Request) -> Tensor:
        return self._sample(self._lean_sampler, request)

    def _capture(self, shapes: str, request: Request) -> np.ndarray:
        """Record a graph for this shape, and keep it only if it reproduces the eager result.

        Return the actions.
        """
        expected = super().__call__(request)
        if not np.isfinite(expected).all():
            return expected
        try:
            # Record on zeros, so that the check catches an input that the graph ignores.
            blank = map_tensors(request, torch.zeros_like)
            self._lean(blank)
            graph = self._recorder.record(self._lean, blank)
            found = graph(request).cpu().numpy()
        except RuntimeError as error:
            self._fall_back(f"could not be made ({str(error).partition(chr(10))[0]})")
            return expected
        difference = _rms(found - expected) / max(1.0, _rms(expected))
        if not difference <= _MOST_DIFFERENCE[self._bfloat16]:
            self._fall_back(f"differs from the plain one by {difference:.2g} of the actions' size")
            return expected
        self.graphs[shapes] = graph
        return found

    def _fall_back(self, reason: str) -> None:
        self.fell_back = True
        self.graphs.clear()
        console.warn(
            f"The captured sampler {reason}, so the plain one takes over. It is several times slower."
        )


def _is_guided(request: Request) -> bool:
    """Return whether a request uses guidance, which takes a backward pass in each denoising step."""
    return request[2] is not None and request[2].weights is not None


def _rms(actions: np.ndarray) -> float:
    return float(np.sqrt(np.square(actions, dtype=np.float64).mean()))
