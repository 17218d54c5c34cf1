"""Stems turn an input of any length into a fixed number of the trunk's tokens."""

from torch import Tensor, nn

from egopipe.models.hpt.attention import attend
from egopipe.models.hpt.layers import learned_tokens, linear, positions
from egopipe.models.hpt.sizes import Size


class Stem(nn.Module):
    """Learned latents attend once to the embedded input, with no residual, norm or feed-forward layer."""

    def __init__(self, input_width: int, size: Size, dropout: float, mlp: bool = True) -> None:
        super().__init__()
        width, inner = size.trunk.width, size.stem.heads * size.stem.head_size
        self.heads, self.dropout = size.stem.heads, dropout
        self.embed = nn.Sequential(linear(input_width, width))
        if mlp:
            self.embed.extend([nn.SiLU(), linear(width, width)])
        self.latents = learned_tokens(size.stem.latents, width)
        self.query = linear(width, inner, bias=False)
        self.key_value = linear(width, 2 * inner, bias=False)
        self.output = linear(inner, width)

    def forward(self, inputs: Tensor, visible: Tensor | None = None) -> Tensor:
        batch, length, width = inputs.shape
        keys_values = self.key_value(self.embed(inputs + positions(length, width, inputs.device)))
        queries = self.query(self.latents).expand(batch, -1, -1)
        if not batch:  # which not every fused kernel accepts
            return self.output(queries + keys_values.sum())
        dropout = self.dropout if self.training else 0.0
        return self.output(attend(queries, keys_values, self.heads, visible, dropout))
