"""pi0.5's attention without a mask. A loop over the sequences stands in for the GPU's kernel."""

from itertools import pairwise

import pytest
import torch

from egopipe.models import layers
from egopipe.training.fast_paths import Checks
from egopipe.training.first_use import check_flash_attention
from tests.support.pi05 import gradients, random_batch, random_model

CPU = torch.device("cpu")


def each_sequence_alone(queries, keys, values, bounds, longest):
    """FlashAttention's contract for sequences that lie end to end, with one head of keys."""
    assert bounds.dtype == torch.int32 and (bounds[0], bounds[-1]) == (0, len(queries))
    assert bounds.diff().min() >= 0 and bounds.diff().max() <= longest
    parts = []
    for start, end in pairwise(bounds.tolist()):
        scores = torch.einsum("qhd,kd->hqk", queries[start:end].float(), keys[start:end, 0].float())
        weights = (scores * queries.shape[2] ** -0.5).softmax(dim=2)
        parts.append(torch.einsum("hqk,kd->qhd", weights, values[start:end, 0].float()))
    return torch.cat(parts).to(queries.dtype).contiguous()


def test_losses_and_gradients_are_those_of_the_masked_attention(monkeypatch):
    calls = []
    monkeypatch.setattr(
        layers, "_flash_attention", lambda *each: calls.append(1) or each_sequence_alone(*each)
    )
    model = random_model(size="micro").train()
    batch = random_batch(model)
    assert len(set(batch.example.observation.context["lengths"].tolist())) > 1
    expected = batch.losses(model), gradients(model, batch)
    assert not calls
    model.uses_flash_attention = True
    torch.testing.assert_close((batch.losses(model), gradients(model, batch)), expected, atol=1e-5, rtol=1e-3)
    assert calls


def sees_the_padding(queries, keys, values, bounds, longest):
    return each_sequence_alone(queries, keys, values, bounds[::2], longest)


def leaves_nans_in_the_padding(queries, keys, values, bounds, longest):
    attended = each_sequence_alone(queries, keys, values, bounds, longest)
    return attended.index_fill(0, torch.tensor([len(queries) - 1]), torch.nan)


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (each_sequence_alone, ""),
        (sees_the_padding, "differs"),
        (leaves_nans_in_the_padding, "differs"),
        (layers._flash_attention, "could not run"),
    ],
)
def test_the_check_at_first_use_passes_only_a_sound_kernel(monkeypatch, kernel, said):
    monkeypatch.setattr(layers, "_flash_attention", kernel)
    checks = Checks()
    assert check_flash_attention(checks, (2, 32), CPU, compiled=False) == (not said)
    assert said in checks.failed.get("flash_attention", "")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_the_real_kernel_passes_at_the_published_size(compiled):
    assert check_flash_attention(Checks(), (8, 256), torch.device("cuda"), compiled)
