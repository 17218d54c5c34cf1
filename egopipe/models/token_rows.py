"""The few rows of a large token table that a training's prompts can reach."""

from collections.abc import Collection

import torch
from torch import Tensor, nn


class TokenRows:
    """Stands in for a table in training. The other rows get no gradient, so they need no optimizer state."""

    def __init__(self, table: Tensor, ids: Collection[int]) -> None:
        self._table = table.detach()
        self._ids = torch.tensor(sorted(ids), device=table.device)
        self._places = self._ids.new_zeros(len(table))
        self._places[self._ids] = torch.arange(len(ids), device=table.device)
        self.weight = self._table[self._ids].requires_grad_()

    def embed(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(self._places[ids], self.weight)

    def read_table(self) -> None:
        torch.index_select(self._table, 0, self._ids, out=self.weight.detach())

    def write_table(self) -> None:
        self._table.index_copy_(0, self._ids, self.weight.detach())

    def expanded(self, rows: Tensor, others_are_zero: bool) -> Tensor:
        """Put `rows` in their places of a whole table on the CPU, beside zeros or the table's other rows."""
        whole = torch.zeros(self._table.shape) if others_are_zero else self._table.to("cpu", copy=True)
        return whole.index_copy_(0, self._ids.cpu(), rows.cpu())

    def taken_from(self, whole: Tensor) -> Tensor:
        return whole[self._ids.cpu()]
