"""What the built-in models share in running on a GPU."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_LARGEST_FAULTY_HEAD = 128


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Run fused attention. With a mask, cuDNN can give small heads NaN gradients (pytorch#196678)."""
    if mask is not None and queries.is_cuda and queries.shape[-1] <= _LARGEST_FAULTY_HEAD:
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            return scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)
    return scaled_dot_product_attention(queries, keys, values, mask, dropout, scale=scale)


def linears_to_bfloat16(parts: Iterable[nn.Module]) -> None:
    """Convert plain linear layers. A subclass may have its own reason to stay in float32."""
    for part in parts:
        for layer in part.modules():
            if type(layer) is nn.Linear:
                layer.bfloat16()
