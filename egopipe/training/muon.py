"""Muon: momentum whose update to each matrix is made orthogonal (Jordan et al., 2024).

torch's own Muon takes no convolutions, and always computes in bfloat16, which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from egopipe.training.parallel import first_local_row, is_sharded, local_part, whole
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
    def step(self, lr: float | Tensor) -> None:
        """Apply one update at this learning rate. With sharded weights, every rank must make this call.

        A CUDA graph needs the rate as a tensor on the device.
        """
        if not self._weights:
            return
        directions = self._directions()
        torch._foreach_mul_(list(map(local_part, self._weights.values())), 1 - lr * self._weight_decay)
        for names in self._groups:
            weights = [self._weights[name] for name in names]
            matrices = self._stacked([directions.pop(name) for name in names])
            updates = orthogonalized(matrices, self._iterations)
            scale = -lr * _ADAMW_RMS * max(matrices.shape[1:]) ** 0.5
            if isinstance(scale, Tensor):  # `alpha` takes only a number
                in_rows = updates.to(weights[0].dtype, memory_format=torch.contiguous_format)
                updates, scale = in_rows * scale, 1.0
            own = list(map(local_part, weights))
            first = first_local_row(weights[0], self._world)
            rows = updates[:, first : first + len(own[0])].reshape(len(own), *own[0].shape)
            torch._foreach_add_(own, rows.unbind(), alpha=scale)

    def _directions(self) -> dict[str, Tensor]:
        """Advance the momentum, and turn each gradient into Nesterov's direction, in place."""
        directions = {}
        for name, weight in self._weights.items():
            directions[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = None
        gradients, momenta = (list(map(local_part, each.values())) for each in (directions, self.momentum))
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        return directions

    def _stacked(self, directions: Sequence[Tensor]) -> Tensor:
        """Return directions of one shape as whole matrices (n, rows, columns), in the iteration's type."""
        if is_sharded(directions[0]):  # so that the ranks exchange the smaller type
            directions = [whole(each.to(self._dtype)) for each in directions]
        return torch.stack([each.flatten(1) for each in directions]).to(self._dtype)
