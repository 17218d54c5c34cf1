import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp
from torch.testing import assert_close

from benchmarks.augment import operators
from egopipe.models.transport import sinkhorn_divergence, soft_dtw, transport_loss
from tests.support.hpt import HUMAN, ROBOT, make_example, make_model


def plain_soft_dtw(first, second):
    paths = np.full((len(first) + 1, len(second) + 1), np.inf)
    paths[0, 0] = 0
    for i, j in itertools.product(range(len(first)), range(len(second))):
        earlier = np.array([paths[i, j], paths[i, j + 1], paths[i + 1, j]])
        paths[i + 1, j + 1] = ((first[i] - second[j]) ** 2).sum() - 0.1 * logsumexp(-earlier / 0.1)
    return paths[-1, -1]


def test_soft_dtw_equals_its_recurrence():
    torch.manual_seed(0)
    first, second = torch.randn(2, 9, 3) / 2, torch.randn(3, 6, 3) / 2
    expected = [[plain_soft_dtw(a, b) for b in second.numpy()] for a in first.numpy()]
    np.testing.assert_allclose(soft_dtw(first, second), expected, rtol=1e-4)


@pytest.mark.parametrize(("count", "width", "spread"), [(8, 512, 1), (4, 512, 1), (8, 16384, 5)])
def test_the_divergence_and_its_gradient_are_near_those_of_exact_transport(count, width, spread):
    torch.manual_seed(0)
    first = (spread * torch.randn(8, width)).requires_grad_()
    second = (first.detach()[:count].flip(0) + spread * (torch.randn(count, width) / 2 + 1)).requires_grad_()
    cost = (first[:, None] - second.repeat(8 // count, 1)).square().sum(dim=-1) / 2
    exact = cost[linear_sum_assignment(cost.detach())].mean()
    found = sinkhorn_divergence(first, second, torch.ones(8, count))
    assert_close(found, exact, rtol=0.02, atol=0)
    for ours, theirs in zip(
        *(torch.autograd.grad(each, [first, second]) for each in (found, exact)), strict=True
    ):
        assert (ours - theirs).norm() < (0.01 if count == 8 else 0.6) * theirs.norm()


def test_a_batch_is_at_no_distance_from_itself():
    points = torch.randn(6, 32, generator=torch.Generator().manual_seed(0))
    assert sinkhorn_divergence(points, points.flip(0), torch.ones(6, 6)).abs() < 1e-3


def test_samples_that_act_alike_are_paired_at_half_the_cost():
    # Every pair of features is equally far apart, at a cost of 100.
    features = (10 * torch.eye(8)[:4, None]).requires_grad_(), 10 * torch.eye(8)[4:, None]
    actions = torch.randn(4, 5, 4, generator=torch.Generator().manual_seed(0))
    partners = [1, 2, 3, 0]
    found = transport_loss(features, (actions, actions[partners, :, :3]))
    assert found.item() == pytest.approx(50, rel=1e-3)
    (pull,) = torch.autograd.grad(found, features[0])
    assert pull[:, 0, 4:].argmin(dim=0).tolist() == partners


@pytest.mark.setting("runs.*.model.ot_weight")
def test_the_loss_is_weighted_reads_the_aligned_block_and_costs_nothing_when_off():
    off, on = (make_model([ROBOT, HUMAN], ot_weight=weight) for weight in (0, 0.7))
    examples = [make_example(on, ROBOT, batch=4), make_example(on, HUMAN, batch=2)]
    features = []
    on.trunk.blocks[0].register_forward_hook(lambda _, __, tokens: features.append(tokens[:, :8]))
    losses, spanning = on(examples)
    assert_close(spanning, 0.7 * transport_loss(features, [example.actions for example in examples]) / 2)
    assert spanning > 0
    assert_close(off(examples), (losses, None))
    assert operators(lambda: off(examples)) == operators(lambda: [off([example]) for example in examples])
    assert on(examples[:1])[1] is None
