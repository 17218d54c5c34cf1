"""Muon: momentum whose update to each matrix is made orthogonal (Jordan et al., 2024).

torch's own Muon takes no convolutions, and always computes in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from egopipe.training.parallel import first_local_row, local_part, whole
from egopipe.training.world import World

_MOMENTUM = 0.95
_QUINTIC = (3.4445, -4.7750, 2.0315)
_USUAL_ITERATIONS = 5
_ADAMW_RMS = 0.2  # updates get AdamW's typical size, so that one `lr` serves both (Liu et al., 2025)
_VALUES_PER_GROUP = 1 << 24


def orthogonalized(matrices: Tensor, iterations: int) -> Tensor:
    """Bring the singular values of matrices (n, rows, columns) close to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, iterations).mT
    a, b, c = _QUINTIC
    x = matrices / _norms(matrices)
    for done in range(iterations):
        gram = x @ x.mT
        if done == 0 and iterations < _USUAL_ITERATIONS:
            # With few iterations, rescale first by a tighter bound on the largest singular value than the
            # norm of x.
            squared = gram @ gram
            gain = _norms(squared) ** -0.25
            x = torch.baddbmm(a * gain * x, b * gain**3 * gram + c * gain**5 * squared, x)
        else:
            # x = a x + (b G + c G^2) x, where G = x x^T.
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _norms(matrices: Tensor) -> Tensor:
    return matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)


class Muon:
    """The Muon optimizer for matrices, which may be sharded.

    A step also clears their gradients.

    Args:
        weights: The matrices by name. A convolution counts as a matrix with a row for each output.
        weight_decay: Decoupled, as in AdamW.
        dtype: The type in which the iteration is computed.
        world: The ranks over which the weights may be sharded.
        iterations: The number of Newton-Schulz iterations.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        weight_decay: float,
        dtype: torch.dtype,
        world: World,
        iterations: int = _USUAL_ITERATIONS,
    ) -> None:
        self._weights, self._weight_decay, self._dtype, self._world = weights, weight_decay, dtype, world
        self._iterations = iterations
        self.momentum = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        by_shape = defaultdict(list)
        for name, weight in weights.items():
            by_shape[weight.shape].append(name)
        # Matrices of one shape go through the iteration together, as far as memory allows.
        self._groups = [
            names[first : first + size]
            for shape, names in by_shape.items()
            for size in [max(1, _VALUES_PER_GROUP // shape.numel())]
            for first in range(0, len(names), size)
        ]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Apply one update at this learning rate. With sharded weights, every rank must make this call."""
        for names in self._groups:
            directions = torch.stack([self._direction(name) for name in names])
            scale = lr * _ADAMW_RMS * max(directions.shape[1:]) ** 0.5
            for name, update in zip(names, orthogonalized(directions, self._iterations), strict=True):
                weight = self._weights[name]
                own, first = local_part(weight), first_local_row(weight, self._world)
                rows = update[first : first + len(own)].reshape(own.shape)
                own.mul_(1 - lr * self._weight_decay).add_(rows, alpha=-scale)

    def _direction(self, name: str) -> Tensor:
        """Advance one matrix's momentum, and return Nesterov's direction for the whole matrix."""
        weight, momentum = self._weights[name], self.momentum[name]
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        weight.grad = None
        momentum.lerp_(gradient, 1 - _MOMENTUM)
        return whole(gradient.lerp(momentum, _MOMENTUM).to(self._dtype)).flatten(1)
