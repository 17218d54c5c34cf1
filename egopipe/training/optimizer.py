"""AdamW and Muon, with gradient clipping and the moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from egopipe.config.training import TrainSettings
from egopipe.data.loaders.prefetch import cpu_has_bfloat16, has_bfloat16
from egopipe.models.interface import PolicyModel
from egopipe.training.muon import Muon
from egopipe.training.parallel import local_part, whole
from egopipe.training.schedule import learning_rate
from egopipe.training.world import World


class Optimizer:
    """Updates the weights that train, and keeps their moving average in `average`."""

    def __init__(self, model: PolicyModel, settings: TrainSettings, world: World) -> None:
        self._settings = settings
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        inner = _inner_matrices(model) if settings.optimizer == "muon" else set()
        is_native = has_bfloat16(world.device) or cpu_has_bfloat16(world.device)
        self._muon = Muon(
            {name: weight for name, weight in self._weights.items() if weight in inner},
            settings.weight_decay,
            torch.bfloat16 if is_native and settings.precision != "float32" else torch.float32,
            world,
        )
        self._others = {name: weight for name, weight in self._weights.items() if weight not in inner}
        self._adamw = torch.optim.AdamW(
            [{"params": list(self._others.values())}],
            settings.lr,
            settings.betas,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        # Made now, not at the first step, so that a checkpoint can be read straight into it.
        for weight in self._others.values():
            self._adamw.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        averaged = self._weights if settings.ema else {}
        self.average = {name: weight.detach().clone() for name, weight in averaged.items()}

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Scale the gradients down to `clip`, and return their norm before that."""
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        norm = whole(nn.utils.get_total_norm(gradients))
        if self._settings.clip is not None:
            nn.utils.clip_grads_with_norm_(self._weights.values(), self._settings.clip, norm)
        return norm

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        self._adamw.param_groups[0]["lr"] = lr = learning_rate(self._settings, steps_done)
        self._muon.step(lr)
        self._adamw.step()
        self._adamw.zero_grad(set_to_none=True)
        if self._settings.ema:
            # The decay starts low, or a short run would serve mostly its random initial weights.
            decay = min(self._settings.ema, (1 + steps_done) / (10 + steps_done))
            averages = [local_part(average) for average in self.average.values()]
            weights = [local_part(weight) for weight in self._weights.values()]
            get_ema_multi_avg_fn(decay)(averages, weights, None)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Put the moving average into the model for the length of the block."""
        self._swap_with_average()
        try:
            yield
        finally:
            self._swap_with_average()

    @torch.no_grad()
    def _swap_with_average(self) -> None:
        for name, average in self.average.items():
            weight, other = local_part(self._weights[name]), local_part(average)
            kept = weight.clone()
            weight.copy_(other)
            other.copy_(kept)

    def tensors(self) -> dict[str, Tensor]:
        """Return the optimizer's live tensors by name, for a checkpoint."""
        tensors = {f"ema/{name}": average for name, average in self.average.items()}
        tensors |= {f"momentum/{name}": momentum for name, momentum in self._muon.momentum.items()}
        for name, weight in self._others.items():
            tensors |= {f"{key}/{name}": value for key, value in self._adamw.state[weight].items()}
        return tensors


def _inner_matrices(model: PolicyModel) -> set[Tensor]:
    """The weights of linear layers and convolutions, but for the model's outer layers."""
    matrices = {
        each.weight for each in model.modules() if isinstance(each, nn.Linear | nn.Conv1d | nn.Conv2d)
    }
    return matrices - {weight for layer in model.outer_layers() for weight in layer.parameters()}
