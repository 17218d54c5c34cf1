"""Attention and precision helpers that the built-in models share."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

_LARGEST_FAULTY_HEAD = 128
_HOPPER = 9  # the compute capability at which cuDNN supports large heads


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Run fused attention, avoiding cuDNN for small heads with a mask.

    There it can give NaN gradients (pytorch#196678).
    """
    if mask is not None and queries.is_cuda and queries.shape[-1] <= _LARGEST_FAULTY_HEAD:
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)
    return scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)


def attention_to_shared_keys(queries: Tensor, keys: Tensor, values: Tensor, key_bias: Tensor) -> Tensor:
    """Run multi-query attention: queries (B, tokens, heads, size) share keys and values (B, keys, size)."""
    keys, values = keys.unsqueeze(1), values.unsqueeze(1)
    if _needs_heads_apart(queries):
        keys, values = (each.expand(-1, queries.shape[2], -1, -1) for each in (keys, values))
        return attention(queries.transpose(1, 2), keys, values, key_bias).transpose(1, 2)
    # The heads pass as more queries of a single head, so that nothing is repeated or transposed.
    return attention(queries.flatten(1, 2).unsqueeze(1), keys, values, key_bias).reshape(queries.shape)


def padding_bounds(lengths: Tensor, tokens: int) -> Tensor:
    """Return the bounds of each right-padded sample's tokens and of its padding, in the flattened batch."""
    starts = tokens * torch.arange(len(lengths), device=lengths.device)
    return pad(torch.stack([starts + lengths, starts + tokens], dim=1).flatten(), (1, 0)).int()


def flash_attention_to_shared_keys(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor) -> Tensor:
    """Run multi-query self-attention on right-padded samples with FlashAttention, which takes no mask.

    `bounds` is what `padding_bounds` returns. A sample's tokens pass as one sequence and its padding as
    another, so no shape depends on the lengths. Only the padding's own results differ from the masked ones.
    The backward pass is parallel over heads and keys, where folded heads leave most of a GPU idle.
    """
    tokens = queries.shape[1]
    keys, values = (each.flatten(0, 1).unsqueeze(1) for each in (keys, values))
    return _flash_attention(queries.flatten(0, 1), keys, values, bounds, tokens).view(queries.shape)


def _flash_attention(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor, longest: int) -> Tensor:
    # The operator behind `varlen_attn`, which takes fewer heads of keys only in the latest versions of torch.
    return torch.ops.aten._flash_attention_forward(
        queries, keys, values, bounds, bounds, longest, longest, 0.0, False, False
    )[0]


def _needs_heads_apart(queries: Tensor) -> bool:
    """Return whether to pass the heads separately, and not folded into the queries of one head.

    For one large head, the memory-efficient kernel's backward pass takes over twice as long.
    """
    if not (queries.is_cuda and torch.is_grad_enabled() and queries.shape[-1] > _LARGEST_FAULTY_HEAD):
        return False
    return torch.cuda.get_device_properties(queries.device).major != _HOPPER


def linears_to_bfloat16(parts: Iterable[nn.Module]) -> None:
    """Convert the `nn.Linear` layers in `parts` to bfloat16, but not subclasses, which may need float32."""
    for part in parts:
        for layer in part.modules():
            if type(layer) is nn.Linear:
                layer.bfloat16()
