"""EgoBridge's optimal-transport loss, which pulls two embodiments' features together.

The loops have fixed lengths, so they never synchronize with the device.

The loss is the Sinkhorn divergence between the first dataset's features and each other dataset's, taken
inside the model. Moving a sample costs half as much if its destination is the sample whose first three action
dimensions are nearest, by soft dynamic time warping. Unlike EgoVerse, it reads the features of the training
pass itself, not of a second pass, and the batches may differ in size.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from egopipe.models.interface import Example

_BLUR = 0.05
_ANNEALING_STEPS = 16
_MATCHED_DIMENSIONS = 3
_MATCH_DISCOUNT = 0.5
_DTW_SMOOTHING = 0.1


def alignment_loss(weight: float, features: Sequence[Tensor], examples: Sequence[Example]) -> Tensor | None:
    """Return the weighted loss between the first example and the others, or None if there is none."""
    if not weight or len(examples) < 2:
        return None
    to_first = [
        transport_loss((features[0], own), (examples[0].actions, example.actions))
        for own, example in zip(features[1:], examples[1:], strict=True)
    ]
    return weight / len(examples) * torch.stack(to_first).sum()


def transport_loss(features: tuple[Tensor, Tensor], actions: tuple[Tensor, Tensor]) -> Tensor:
    """Return the Sinkhorn divergence of two batches' features, with a discount for similar actions."""
    dimensions = min(_MATCHED_DIMENSIONS, *(chunks.shape[-1] for chunks in actions))
    distances = soft_dtw(actions[0][..., :dimensions], actions[1][..., :dimensions])
    # Each sample of the second batch is cheaper to match with the first batch's most similar chunk.
    discounts = torch.ones_like(distances).scatter_(0, distances.argmin(0, keepdim=True), _MATCH_DISCOUNT)
    return sinkhorn_divergence(features[0].flatten(1).float(), features[1].flatten(1).float(), discounts)


def soft_dtw(first: Tensor, second: Tensor) -> Tensor:
    """Return the (N, M) soft dynamic-time-warping distances of (N, S, D) and (M, T, D) sequences."""
    costs = _squared_distances(first.flatten(0, 1), second.flatten(0, 1))
    costs = costs.view(*first.shape[:2], *second.shape[:2]).permute(1, 0, 2, 3) / _DTW_SMOOTHING
    # `paths` is the log of the summed weight of all paths to each cell of a row. A path enters the row
    # somewhere and then runs along it, so a cumulative sum gives the whole row at once.
    cost_through = costs.cumsum(dim=-1)
    cost_before = cost_through - costs
    paths = -cost_through[0]
    for before, through in zip(cost_before[1:], cost_through[1:], strict=True):
        entering = torch.logaddexp(paths, pad(paths, (1, -1), value=-math.inf))
        paths = (entering + before).logcumsumexp(dim=-1) - through
    return -_DTW_SMOOTHING * paths[..., -1]


def sinkhorn_divergence(first: Tensor, second: Tensor, discounts: Tensor) -> Tensor:
    """Return the debiased entropic transport cost between (N, D) and (M, D) points.

    The ground cost is half the squared distance, scaled between the two sets by `discounts` (N, M). Row 0
    of the potentials transports each set to the other and row 1 to itself, so one update serves all four
    problems.
    """
    count = len(first)
    points = torch.cat([first, second])
    points = points - points.detach().mean(dim=0)
    in_first = torch.arange(len(points), device=points.device) < count
    weights = torch.where(in_first, 1 / count, 1 / len(second))
    same_set = in_first[:, None] == in_first
    log_weights = torch.where(torch.stack([~same_set, same_set]), weights.log(), -math.inf)
    scale = pad(discounts, (count, 0, 0, len(second)), value=1.0)
    cost = _squared_distances(points, points.detach()) / 2 * scale * scale.T

    def update(potentials: Tensor, temperature: Tensor | float) -> Tensor:
        return -temperature * (log_weights + (potentials[:, None] - cost) / temperature).logsumexp(dim=-1)

    with torch.no_grad():
        # Anneal the temperature geometrically, from the points' squared diameter down to the squared blur.
        diameter = (points.amax(dim=0) - points.amin(dim=0)).norm().clamp(min=_BLUR)
        cooled = torch.linspace(0, 1, _ANNEALING_STEPS, device=points.device)
        temperatures = (diameter ** (1 - cooled) * _BLUR**cooled).square()
        potentials = update(points.new_zeros(2, len(points)), temperatures[0])
        for temperature in temperatures:
            potentials = (potentials + update(potentials, temperature)) / 2
    # At the solution, the gradient of one more update is that of the whole iteration.
    across, within = update(potentials, _BLUR**2)
    return (weights * (across - within)).sum()


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    # Autocast keeps cdist in float32, as it would not keep a matrix product.
    return torch.cdist(first, second, compute_mode="use_mm_for_euclid_dist").square()
