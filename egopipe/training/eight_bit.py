"""`train.optimizer: adamw8bit`: torchao's AdamW, with 8-bit moments and stochastically rounded weights.

A large matrix then takes 6 bytes a value, not 16: a bfloat16 weight and gradient, and two moments.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from egopipe.base.errors import InputError
from egopipe.config.training import TrainSettings
from egopipe.models.interface import PolicyModel
from egopipe.models.low_precision import require_torchao
from egopipe.models.token_rows import TokenRows
from egopipe.training.feed import RandomStream, stream_seed
from egopipe.training.optimizer import Optimizer
from egopipe.training.world import World, seed_global_generators

BLOCK = 256  # values that share one scale
_LEAST_VALUES = 4096  # torchao quantizes no smaller tensor
_MOMENTS = ("exp_avg", "exp_avg_sq")


def eight_bit_matrices(model: PolicyModel) -> dict[str, Tensor]:
    """Return the weights that get 8-bit moments, by name: the large ones of the blocks' linear layers.

    Embedding tables, norms and biases keep float32 AdamW, as they are the most sensitive to rounding.
    """
    blocks, own_rates = model.repeated_blocks(), model.lr_overrides()
    linear = {layer.weight for block in blocks for layer in block.modules() if isinstance(layer, nn.Linear)}
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight in linear and weight.requires_grad and name not in own_rates
        if weight.numel() >= _LEAST_VALUES and weight.numel() % BLOCK == 0
    }


def require_eight_bits(model: PolicyModel, precision: str) -> None:
    """Raise unless this model can train with adamw8bit in this precision."""
    if precision == "float16":
        raise InputError("train.optimizer: adamw8bit does not work in float16. Set train.precision: float32.")
    if not eight_bit_matrices(model):
        raise InputError(
            "train.optimizer: adamw8bit would save nothing, as this run trains no large linear layer in a "
            "repeated block. Use adamw."
        )
    require_torchao("train.optimizer: adamw8bit")


class EightBitAdamW:
    """torchao's optimizer for these matrices, with its state made at once and kept on their device.

    With `compiled`, each matrix is updated in one fused pass.
    """

    def __init__(self, matrices: Sequence[Tensor], settings: TrainSettings, compiled: bool) -> None:
        from torchao.optim import AdamW8bit
        from torchao.optim.subclass_8bit import OptimState8bit

        self._compiled, self._lr = compiled, torch.zeros((), device=matrices[0].device)
        self._adamw = AdamW8bit(
            [{"params": matrices, "lr": self._lr}],
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            block_size=BLOCK,
            bf16_stochastic_round=True,
        )
        self.state: Mapping[Tensor, Any] = self._adamw.state
        for weight in matrices:
            self._adamw.state[weight] = {"step": torch.zeros((), device=weight.device)} | {
                kind: OptimState8bit.zeros(
                    weight.shape, kind == "exp_avg", BLOCK, weight.device, torch.float32
                )
                for kind in _MOMENTS
            }

    def step(self, lr: float) -> None:
        self._lr.fill_(lr)
        stance = nullcontext() if self._compiled else torch.compiler.set_stance("force_eager")
        with stance, warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "OptimState8bit does not implement"
            )  # torch's advice to torchao
            self._adamw.step()


class EightBitOptimizer(Optimizer):
    """An `Optimizer` that leaves the `eight_bit_matrices` to `EightBitAdamW`. No weight may be sharded."""

    def __init__(
        self,
        model: PolicyModel,
        settings: TrainSettings,
        world: World,
        rows: Mapping[str, TokenRows],
        compiled: bool,
    ) -> None:
        self._matrices, self._device = eight_bit_matrices(model), world.device
        super().__init__(model, settings, world, rows, apart=self._matrices)
        self._eight_bit = EightBitAdamW(list(self._matrices.values()), settings, compiled)

    def rates(self, steps_done: int) -> list[float]:
        """Add the seed of the rounding. All ranks share it, or their copies of the weights would drift."""
        seed = stream_seed(self._settings.seed, RandomStream.WEIGHTS, steps_done + 1)
        return [*super().rates(steps_done), seed]

    @torch.no_grad()
    def apply(self, rates: Sequence[float] | Tensor) -> None:
        *others, seed = map(float, rates)
        seed_global_generators(int(seed), self._device)
        self._eight_bit.step(others[0])
        super().apply(others)

    def state(self) -> dict[tuple[str, str], Tensor]:
        state = super().state()
        for name, weight in self._matrices.items():
            own = self._eight_bit.state[weight]
            state["step", name] = own["step"]
            for kind in _MOMENTS:
                state |= {(f"{kind}_codes", name): own[kind].codes, (f"{kind}_scale", name): own[kind].scale}
        return state

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Copy the average in, and keep the weights on the host. A swap would round the average for good."""
        Optimizer.begin_step(self)
        kept = {name: self._weights[name].detach().to("cpu", copy=True) for name in self._average}
        self._copy_in(self._average)
        try:
            yield
        finally:
            self._copy_in(kept)

    @torch.no_grad()
    def _copy_in(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._weights[name].copy_(value)
        self._write_tables()

    def _move_average(self, decay: float | Tensor) -> None:
        for name, average in self._average.items():
            average.lerp_(self._weights[name].float(), 1 - decay)
