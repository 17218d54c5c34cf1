"""What `make gpu` compiles beside its checks must be what its benchmarks then need."""

import pytest
import torch

from benchmarks.full_size import CASES, release_device
from benchmarks.kernel_cache import shallow_pi05, take_first_step


def traced_graphs(case, folder):
    """The graphs that a first step gives to the compiler, with the types and layouts of their tensors."""
    graphs = set()

    def note(graph, inputs):
        layouts = tuple((each.dtype, each.shape, each.stride(), each.requires_grad) for each in inputs)
        graphs.add((graph.code, layouts))
        return graph

    folder.mkdir()
    with torch.compiler.set_stance(force_backend=note):
        take_first_step(case, folder)
    return graphs


@pytest.mark.long
def test_a_shallow_model_compiles_the_graphs_of_the_whole_one_in_little_memory(tmp_path):
    case = CASES["pi05-one-camera"]
    with shallow_pi05():
        shallow = traced_graphs(case, tmp_path / "shallow")
    assert torch.cuda.max_memory_reserved() / 1e9 <= 16
    release_device()
    assert len(shallow) >= 3 and traced_graphs(case, tmp_path / "whole") == shallow
