"""The attention that the stems, the trunk and the heads have in common."""

from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

_FUSED_HEAD_MULTIPLE = 8


def attend(
    queries: Tensor,
    keys_values: Tensor,
    heads: int,
    visible: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention of (B, Q, width) to (B, K, 2 * width), of which `visible` (B, K) marks the usable rows."""
    head_size = queries.shape[-1] // heads
    queries = queries.unflatten(-1, (heads, head_size))
    keys_values = keys_values.unflatten(-1, (2, heads, head_size))
    # Fused kernels refuse head sizes such as 84. Zeros add nothing to any score, and come out as zeros.
    if padding := -head_size % _FUSED_HEAD_MULTIPLE:
        queries, keys_values = pad(queries, (0, padding)), pad(keys_values, (0, padding))
    keys, values = keys_values.unbind(2)
    mixed = scaled_dot_product_attention(
        queries.transpose(1, 2),
        keys.transpose(1, 2),
        values.transpose(1, 2),
        attn_mask=None if visible is None else visible[:, None, None, :],
        dropout_p=dropout,
        scale=head_size**-0.5,
    ).transpose(1, 2)
    return (mixed[..., :head_size] if padding else mixed).flatten(2)
