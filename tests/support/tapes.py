"""A stand-in for CUDA graphs on the CPU, with their dangers.

A replay runs no Python of the recorded function. It repeats its operators on the same tensors, with the same
numbers as arguments.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from egopipe.data.loaders.prefetch import map_tensors, tensors_in
from egopipe.training import captured_passes


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        results = operator(*arguments, **options or {})
        if operator.namespace == "aten" and not operator.is_view:
            # Aliases, since autograd copies a gradient that has another owner, and some operators reshape.
            kept = map_tensors((arguments, options or {}, results), torch.Tensor.detach)
            self.calls.append((operator, *kept))
        return results

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, results in self.calls:
            if torch.Tag.inplace_view not in operator.tags:
                fresh = operator(*arguments, **options)
                for place, value in zip(tensors_in(results), tensors_in(fresh), strict=False):
                    place.copy_(value)


class TapeRecorder:
    """Unlike a real recorder, it runs the function while it records."""

    def __init__(self, _device):
        pass

    def record(self, function, inputs):
        static = map_tensors(inputs, torch.clone)
        with Tape() as tape:
            outputs = function(static)

        def replay(inputs):
            for place, value in zip(tensors_in(static), tensors_in(inputs), strict=True):
                place.copy_(value)
            tape.replay()
            return outputs

        return replay

    def idle_bytes(self):
        return 0


def taped_graphs(monkeypatch):
    monkeypatch.setattr(captured_passes, "Recorder", TapeRecorder)
    monkeypatch.setattr(captured_passes, "free_bytes", lambda _: 10**12)
    for name in "memory_allocated", "max_memory_allocated", "reset_peak_memory_stats":
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
