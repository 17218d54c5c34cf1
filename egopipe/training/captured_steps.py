"""Replay a whole training step as one CUDA graph, which was checked against the plain step.

A small model's kernels take less time than the host needs to launch them, so its step is bound by the host.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from egopipe.data.loaders.prefetch import map_tensors, tensors_in
from egopipe.policy.graphs import shapes_of
from egopipe.training.augment.transfer import send
from egopipe.training.captured_passes import Graphs
from egopipe.training.fast_paths import Checks
from egopipe.training.optimizer import Optimizer
from egopipe.training.precision import SKIPPED

_PATH = "step_graphs"
_SAMPLED_EVERY = 61  # a prime, so that the sampled values of a matrix lie in all of its columns
# The relative differences allowed. Both steps run the same forward pass, but the order of a backward pass's
# atomic additions varies, which Adam and Muon amplify. A stale or lost value gives differences near 1.
_ALLOWED = {"loss": 0.005, "gradient norm": 0.05}
_ALLOWED_IN_CHANGES = 0.25
# Where two plain steps differ too, a graph may differ by this many times as much, up to a limit.
_TIMES_THE_NOISE, _MOST_ALLOWED = 2, 0.6
_ROUNDING = 1e-6  # relative to a tensor, the size of a change that is mostly float32's rounding


@dataclass(frozen=True)
class Step:
    """One training step in the two forms that are compared. Both return its loss and gradient norm.

    Args:
        plain: Takes the step as if there were no graph of it.
        begin: Does what must be done on the host before each `run`, such as seeding.
        run: Takes the step, given `batch` and `values` on the device. All that varies must come from them.
        batch: Nested tensors that are on the device.
        values: Nested arrays that are on the host, such as the learning rate. They are sent as float32.
        variant: Tells apart the functions that `run` may be.
    """

    plain: Callable[[], Tensor]
    begin: Callable[[], None]
    run: Callable[[Any, Any], Tensor]
    batch: Any
    values: Any
    variant: Any = None


class CapturedSteps(Graphs):
    """Take steps through CUDA graphs, one for each input shape.

    A new shape first runs eagerly, and is recorded and checked the next time. Eagerly or not, it is the same
    kernels that run, so a resumed training gives the same result as an unbroken one.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, checks: Checks, device: torch.device) -> None:
        super().__init__(device)
        self._model, self._optimizer, self._checks = model, optimizer, checks

    @property
    def is_on(self) -> bool:
        return _PATH not in self._checks.failed

    def __call__(self, step: Step) -> Tensor:
        """Take a step, and return its loss and gradient norm."""
        on_host = [each.flatten().float() for each in tensors_in(step.values)]
        inputs = (step.batch, send(torch.cat(on_host), self._optimizer.leaves()[0]))
        shapes = shapes_of((step.batch, step.values, step.variant))
        if self._is_due(shapes):
            self._record_and_check(step, shapes, inputs)
            if not self.is_on:
                return step.plain()
        step.begin()
        if shapes in self.graphs:
            return self.graphs[shapes](inputs).clone()  # the next replay overwrites it
        return self._run_eagerly(partial(_run, step), shapes, inputs)

    def _record_and_check(self, step: Step, shapes: str, inputs: Any) -> None:
        """Record a graph, and keep it if it does what the plain step does. The training's state is kept."""
        state = self._state()
        size = sum(tensor.nbytes for tensors in state.values() for tensor in tensors)
        if not self._has_room(beside=size):
            self._drop_graphs()
        if not self._has_room(beside=size):
            self._give_way("needs more memory than is free")
            return
        self._recordings_left -= 1
        saved = _Saved(state)
        expected = saved.outcome_of(step.plain)
        figures = expected["loss"], expected["gradient norm"]
        if not all(each.isfinite() for each in figures) or figures[1] == SKIPPED:
            return  # such a step says nothing of the update, so a later one is checked
        repeated = saved.outcome_of(step.plain)  # now, as it may not fit beside the graph
        try:
            graph = self._record(step, inputs)
        except RuntimeError as error:
            self._give_way(f"could not be recorded ({str(error).partition(chr(10))[0]})")
            return
        finally:
            self._optimizer.zero_grad()
            saved.restore()

        step.begin()
        found = saved.outcome_of(partial(graph, inputs))
        differences = {}
        for what, each in expected.items():
            of_graph, noise = (saved.difference(what, other[what], each) for other in (found, repeated))
            by_noise = min(_TIMES_THE_NOISE * noise, _MOST_ALLOWED)
            differences[what] = of_graph, max(_ALLOWED.get(what, _ALLOWED_IN_CHANGES), by_noise)
        if self._checks.agrees(_PATH, differences):
            self.graphs[shapes] = graph
        else:
            self._drop_graphs()

    def _record(self, step: Step, inputs: Any) -> Callable[[Any], Any]:
        """Record on zeros, so that the check catches an input that the graph does not read anew."""
        step.begin()
        with self._optimizer.recording():
            return self._recorded(partial(_run, step), map_tensors(inputs, torch.zeros_like))

    def _give_way(self, reason: str) -> None:
        self._checks.give_way(_PATH, reason)
        self._drop_graphs()

    def _state(self) -> dict[str, list[Tensor]]:
        """Return all that a step changes, by kind."""
        state: dict[str, list[Tensor]] = defaultdict(list)
        for weight in self._model.parameters():
            if weight.requires_grad:
                state["weights"].append(weight)
        for buffer in self._model.buffers():
            state["buffers" if buffer.is_floating_point() else "counts of batches"].append(buffer)
        for (kind, _), tensor in self._optimizer.state().items():
            state[f"optimizer's {kind}"].append(tensor)
        return {kind: [each.detach() for each in tensors] for kind, tensors in state.items()}


def _run(step: Step, inputs: tuple[Any, Tensor]) -> Tensor:
    """Cut the values, which came in one copy, back into their shapes, and take the step."""
    batch, sent = inputs
    pieces = iter(sent.split([each.numel() for each in tensors_in(step.values)]))
    return step.run(batch, map_tensors(step.values, lambda each: next(pieces).view(each.shape)))


class _Saved:
    """A copy of a training's state, from which a step can be tried several times."""

    def __init__(self, state: Mapping[str, list[Tensor]]) -> None:
        self._state = state
        self._copies = [each.clone() for each in tensors_in(state)]
        self._before = self._samples()

    def restore(self) -> None:
        for tensor, copy in zip(tensors_in(self._state), self._copies, strict=True):
            tensor.copy_(copy)

    def outcome_of(self, step: Callable[[], Tensor]) -> dict[str, Tensor]:
        """Take a step and undo it. Return its figures, and a sample of its changes, on the CPU."""
        loss, norm = step().cpu().double()
        changes = {kind: after - self._before[kind] for kind, after in self._samples().items()}
        self.restore()
        return {"loss": loss, "gradient norm": norm, **changes}

    def difference(self, what: str, found: Tensor, expected: Tensor) -> float:
        """Return the relative difference between two outcomes' values."""
        least = _ROUNDING * self._before[what].norm() if what in self._before else 0
        difference = (found - expected).norm()
        return float(difference / max(expected.norm(), least)) if difference else 0.0

    def _samples(self) -> dict[str, Tensor]:
        samples = {}
        for kind, tensors in self._state.items():
            values = torch.cat([each.flatten()[::_SAMPLED_EVERY].to(torch.double) for each in tensors]).cpu()
            samples[kind] = values.masked_fill(values == -torch.inf, 0)  # as a mask for attention may hold
        return samples
