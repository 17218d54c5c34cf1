"""Low-rank adapters, laid out and initialised as in openpi."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from egopipe.models.pi05.gemma import Attention, GatedMlp, KeyValueProjection

INITIAL_STD = 0.01


class LoraLinear(nn.Module):
    """A linear layer with a low-rank correction for each head of its inputs or outputs."""

    def __init__(self, weight: Tensor, rank: int, input_heads: int = 1, output_heads: int = 1) -> None:
        super().__init__()
        outputs, inputs = weight.shape
        total_rank = rank * input_heads * output_heads
        self.weight = weight
        self.lora_in = _factor(weight, input_heads, total_rank, inputs)
        self.lora_out = _factor(weight, output_heads, outputs, total_rank)

    def forward(self, inputs: Tensor) -> Tensor:
        narrow = functional.linear(inputs, _block_diagonal(self.lora_in))
        correction = functional.linear(narrow, _block_diagonal(self.lora_out))
        return functional.linear(inputs, self.weight) + correction

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """Return a plain linear layer with the correction added to its weight."""
        correction = _block_diagonal(self.lora_out).float() @ _block_diagonal(self.lora_in).float()
        linear = nn.Linear(self.weight.shape[1], self.weight.shape[0], bias=False, device="meta")
        # Float32 even for a weight that is stored in bfloat16, which would round a small correction away.
        linear.weight = nn.Parameter(self.weight.float() + correction, self.weight.requires_grad)
        return linear


def _factor(weight: Tensor, blocks: int, rows: int, columns: int) -> nn.Parameter:
    factor = weight.new_empty(blocks, rows // blocks, columns // blocks)
    return nn.Parameter(nn.init.normal_(factor, std=INITIAL_STD))


def _block_diagonal(blocks: Tensor) -> Tensor:
    """Arrange (count, rows, columns) blocks along the diagonal of one matrix."""
    count, rows, columns = blocks.shape
    if count == 1:
        return blocks.squeeze(0)
    spread = torch.diag_embed(blocks.permute(1, 2, 0), dim1=0, dim2=2)
    return spread.reshape(count * rows, count * columns)


def add_lora(stream: nn.Module, rank: int) -> None:
    """Give every attention and MLP matrix of the prefix or the expert an adapter."""
    for module in list(stream.modules()):
        if not isinstance(module, Attention | KeyValueProjection | GatedMlp):
            continue
        for name, linear in list(module.named_children()):
            assert isinstance(linear, nn.Linear)
            heads = module.heads if isinstance(module, Attention) else 1
            input_heads, output_heads = (heads, 1) if name == "output" else (1, heads)
            setattr(module, name, LoraLinear(linear.weight, rank, input_heads, output_heads))


def merge_lora(model: nn.Module) -> None:
    """Fold the adapters into their weights, in place, which leaves the tensors of a `full` model."""
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, LoraLinear):
                setattr(module, name, child.merged())
