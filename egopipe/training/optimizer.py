"""AdamW and Muon, with gradient clipping and the moving average of the weights."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from egopipe.base.devices import cpu_has_bfloat16, has_bfloat16
from egopipe.config.training import TrainSettings
from egopipe.models.interface import PolicyModel
from egopipe.models.token_rows import TokenRows
from egopipe.training.checkpoints import OPTIONAL
from egopipe.training.muon import Muon
from egopipe.training.parallel import local_part, whole
from egopipe.training.precision import SKIPPED, LossScale
from egopipe.training.schedule import learning_rate
from egopipe.training.world import World


class Optimizer:
    """Update the trainable weights, and keep their exponential moving average (EMA) in `average`.

    Args:
        model: The model, already on its device.
        settings: The `train` section of the config.
        world: This process's device and rank.
        rows: Embedding rows that train in place of the whole tables that they are named after.
        loss_scale: The loss scale, if training is in float16.
        apart: The names of weights that a subclass updates itself.
    """

    # The memory traffic of the last step's Triton kernels, which no profiler sees.
    bytes_outside_operators = 0

    def __init__(
        self,
        model: PolicyModel,
        settings: TrainSettings,
        world: World,
        rows: Mapping[str, TokenRows],
        loss_scale: LossScale | None = None,
        apart: Collection[str] = (),
    ) -> None:
        self._settings, self._rows, self.loss_scale = settings, rows, loss_scale
        self._weights: dict[str, Tensor] = {
            name: rows[name].weight if name in rows else weight
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        inner = _inner_matrices(model) if settings.optimizer == "muon" else set()
        lr_overrides = model.lr_overrides()
        inner -= {weight for name, weight in self._weights.items() if name in lr_overrides}
        is_native = has_bfloat16(world.device) or cpu_has_bfloat16(world.device)
        self._muon = Muon(
            {name: weight for name, weight in self._weights.items() if weight in inner},
            settings.weight_decay,
            torch.bfloat16 if is_native and settings.precision not in ("float32", "tf32") else torch.float32,
            world,
            settings.muon_iterations,
        )
        self._others = {
            name: weight for name, weight in self._weights.items() if not (weight in inner or name in apart)
        }
        # One parameter group for each learning rate, as a ratio to `lr`.
        by_ratio: dict[float, list[Tensor]] = {1.0: []}
        for name, weight in self._others.items():
            by_ratio.setdefault(lr_overrides.get(name, settings.lr) / settings.lr, []).append(weight)
        self._adamw = (torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW)(
            [{"params": weights, "lr_ratio": ratio} for ratio, weights in by_ratio.items()],
            settings.lr,
            settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Create the state now, not at the first step, so that a checkpoint can be read straight into it.
        for weight in self._others.values():
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        averaged = self._weights if settings.ema else {}
        self._average = {name: weight.detach().float().clone() for name, weight in averaged.items()}

    @property
    def average(self) -> dict[str, Tensor]:
        return {name: self._whole_table(name, average, False) for name, average in self._average.items()}

    def leaves(self) -> list[Tensor]:
        """Return the tensors on which a backward pass leaves gradients."""
        return list(self._weights.values())

    def gradients(self) -> dict[str, Tensor]:
        """Return CPU copies of the accumulated gradients, under the names of the model's parameters."""
        found = {name: self._gradient(weight) for name, weight in self._weights.items()}
        scale = self.loss_scale.factor.item() if self.loss_scale else 1
        return {
            name: self._whole_table(name, whole(gradient).float(), True).cpu() / scale
            for name, gradient in found.items()
            if gradient is not None
        }

    def begin_step(self) -> None:
        """Refresh the copies of weights that the forward pass reads."""
        for rows in self._rows.values():
            rows.read_table()

    def zero_grad(self) -> None:
        for leaf in self.leaves():
            leaf.grad = None

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Unscale and clip the gradients.

        Return their norm before clipping, or `SKIPPED` if float16 overflowed.
        """
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        if self.loss_scale:
            torch._foreach_div_(list(map(local_part, gradients)), self.loss_scale.factor)
        norm = whole(nn.utils.get_total_norm(gradients))
        if self._settings.clip is not None:
            nn.utils.clip_grads_with_norm_(self._weights.values(), self._settings.clip, norm)
        if not self.loss_scale:
            return norm
        overflowed = self.loss_scale.adapt(norm)
        # As with GradScaler, this makes the fused AdamW skip the step.
        self._adamw.found_inf = overflowed.float()  # type: ignore[attr-defined]
        for name in self._muon.momentum:
            if (gradient := self._weights[name].grad) is not None:
                local_part(gradient).masked_fill_(overflowed, 0)
        return norm.masked_fill(overflowed, SKIPPED)

    def update(self, steps_done: int) -> None:
        """Update the weights and their moving average, and clear the gradients."""
        self.apply(self.rates(steps_done))

    def rates(self, steps_done: int) -> list[float]:
        """Return the numbers through which an update depends on the step."""
        lr = learning_rate(self._settings, steps_done)
        of_groups = (lr * group["lr_ratio"] for group in self._adamw.param_groups)
        return [lr, *of_groups, self._decay_of_the_average(steps_done)]

    @torch.no_grad()
    def apply(self, rates: Sequence[float] | Tensor) -> None:
        """Do `update` with these `rates`. As a float32 tensor on the device, they suit a CUDA graph."""
        lr, *of_groups, decay = rates
        for group, own in zip(self._adamw.param_groups, of_groups, strict=True):
            group["lr"] = own
        self._muon.step(lr)
        self._adamw.step()
        self.zero_grad()
        self._write_tables()
        if self._settings.ema:
            self._move_average(decay)

    def _move_average(self, decay: float | Tensor) -> None:
        averages = [local_part(average) for average in self._average.values()]
        weights = [local_part(weight) for weight in self._weights.values()]
        if isinstance(decay, Tensor):  # which torch's lerp of many tensors does not take
            torch._foreach_sub_(averages, weights)
            torch._foreach_mul_(averages, decay)
            torch._foreach_add_(averages, weights)
        else:
            get_ema_multi_avg_fn(decay)(averages, weights, None)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Let a CUDA graph record `clip` and `apply` once in the block."""
        # The fused AdamW runs the same kernels either way, but refuses a graph without this flag, and warns
        # of the flag outside one.
        for group in self._adamw.param_groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in self._adamw.param_groups:
                group["capturable"] = False

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Swap the moving average into the model for the duration of the block."""
        self._swap_with_average()
        try:
            yield
        finally:
            self._swap_with_average()

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimizer's state by name, for a checkpoint.

        Embedding rows are expanded to whole tables.
        """
        return {
            f"{kind}/{name}": value if kind == "step" else self._whole_table(name, value, kind != "ema")
            for (kind, name), value in self.state().items()
        }

    def restore_tables(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy the embedding rows' state back from the whole tables that a checkpoint was loaded into."""
        for (kind, name), value in self.state().items():
            if name in self._rows and kind != "step":
                value.copy_(self._rows[name].taken_from(tensors[f"{kind}/{name}"]))

    def state(self) -> dict[tuple[str, str], Tensor]:
        """Return the tensors that an update changes in place, but for the weights, by kind and name."""
        state = {("ema", name): average for name, average in self._average.items()}
        state |= {("momentum", name): momentum for name, momentum in self._muon.momentum.items()}
        for name, weight in self._others.items():
            state |= {(kind, name): value for kind, value in self._adamw.state[weight].items()}
        if scale := self.loss_scale:
            state |= {(OPTIONAL, "loss_scale"): scale.factor, (OPTIONAL, "good_steps"): scale.good_steps}
        return state

    def _gradient(self, weight: Tensor) -> Tensor | None:
        return weight.grad

    def _decay_of_the_average(self, steps_done: int) -> float:
        """Return the EMA decay for this step.

        It starts low, or a short run would serve mostly its initial weights.
        """
        return min(self._settings.ema or 0, (1 + steps_done) / (10 + steps_done))

    def _whole_table(self, name: str, value: Tensor, others_are_zero: bool) -> Tensor:
        """Expand a tensor over embedding rows to its whole table. Any other tensor is returned as it is."""
        return self._rows[name].expanded(value, others_are_zero) if name in self._rows else value

    def _write_tables(self) -> None:
        for rows in self._rows.values():
            rows.write_table()

    @torch.no_grad()
    def _swap_with_average(self) -> None:
        Optimizer.begin_step(self)
        for name, average in self._average.items():
            weight, other = local_part(self._weights[name]), local_part(average)
            kept = weight.clone()
            weight.copy_(other)
            other.copy_(kept)
        self._write_tables()


def _inner_matrices(model: PolicyModel) -> set[Tensor]:
    """Return the weights for Muon: those of linear layers and convolutions, except the outer layers."""
    matrices = {
        each.weight for each in model.modules() if isinstance(each, nn.Linear | nn.Conv1d | nn.Conv2d)
    }
    return matrices - {weight for layer in model.outer_layers() for weight in layer.parameters()}
