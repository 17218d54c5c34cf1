"""The action expert, which predicts the flow's velocity from noisy actions, the time and the prefix."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models.flow import time_features
from egopipe.models.pi05.execution import Float32Linear, run_block, to_stream_dtype
from egopipe.models.pi05.gemma import (
    Attention,
    GatedMlp,
    KeysValues,
    KeyValueProjection,
    Placement,
    place,
    unit_rms,
)
from egopipe.models.pi05.prefix import EncodedPrefix
from egopipe.models.pi05.sizes import StreamSize


class AdaptiveRmsNorm(nn.Module):
    """An RMS norm whose scale, shift and residual gate are computed from the flow's time (adaRMS)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 3 * width)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)
        # The gates start at 1. openpi starts them at 0, which gives the prefix no gradient at first.
        nn.init.ones_(self.modulation.bias[2 * width :])

    def forward(self, tokens: Tensor, time: Tensor, held: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the normalized tokens and the gate.

        With `held`, `time` has an extra last row, which is used for the marked tokens.
        """
        modulation = self.modulation(time).unsqueeze(1)
        if held is not None:
            modulation = torch.where(held[:, :, None], modulation[-1:], modulation[:-1])
        scale, shift, gate = modulation.chunk(3, dim=2)
        normed = torch.addcmul(shift.float(), unit_rms(tokens), 1 + scale.float())
        return normed.to(tokens.dtype), gate


class ExpertBlock(nn.Module):
    """A Gemma block whose action tokens attend to each other and to one layer of the prefix."""

    def __init__(self, size: StreamSize) -> None:
        super().__init__()
        self.attention_norm = AdaptiveRmsNorm(size.width)
        self.keys_values = KeyValueProjection(size)
        self.attention = Attention(size)
        self.mlp_norm = AdaptiveRmsNorm(size.width)
        self.mlp = GatedMlp(size)

    def forward(
        self,
        tokens: Tensor,
        time: Tensor,
        prefix: KeysValues,
        placement: Placement,
        held: Tensor | None = None,
    ) -> Tensor:
        normed, gate = self.attention_norm(tokens, time, held)
        own = self.keys_values(normed, placement)
        seen = KeysValues(torch.cat([prefix.keys, own.keys], 1), torch.cat([prefix.values, own.values], 1))
        tokens = torch.addcmul(tokens, gate, self.attention(normed, seen, placement))
        normed, gate = self.mlp_norm(tokens, time, held)
        return torch.addcmul(tokens, gate, self.mlp(normed))


class Expert(nn.Module):
    def __init__(self, size: StreamSize, action_width: int, recompute: bool) -> None:
        super().__init__()
        self.size, self.recompute = size, recompute
        self.action_in = Float32Linear(action_width, size.width)
        self.time_in = Float32Linear(size.width, size.width)
        self.time_out = Float32Linear(size.width, size.width)
        self.blocks = nn.ModuleList(ExpertBlock(size) for _ in range(size.depth))
        self.norm = AdaptiveRmsNorm(size.width)
        self.action_out = Float32Linear(size.width, action_width)

    def embed_time(self, time: Tensor) -> Tensor:
        hidden = functional.silu(self.time_in(time_features(time, self.size.width)))
        return to_stream_dtype(functional.silu(self.time_out(hidden)))

    def forward(
        self, prefix: EncodedPrefix, noisy_actions: Tensor, time: Tensor, held: Tensor | None = None
    ) -> Tensor:
        tokens = to_stream_dtype(self.action_in(noisy_actions))
        if held is not None:
            time = functional.pad(time, (0, 1))  # an extra row at time 0, for the given actions
        time = self.embed_time(time)
        horizon = tokens.shape[1]
        positions = prefix.lengths[:, None] + torch.arange(horizon, device=tokens.device)
        key_is_pad = functional.pad(prefix.is_pad, (0, horizon), value=False)
        placement = place(positions, key_is_pad, self.size.head_size, tokens.dtype)
        for block, layer in zip(self.blocks, prefix.layers, strict=True):
            tokens = run_block(block, tokens, time, layer, placement, held, recompute=self.recompute)
        normed, _ = self.norm(tokens.float(), time, held)
        return self.action_out(normed)
