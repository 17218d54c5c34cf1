"""Trains only those rows of a large embedding table that the training prompts can use."""

from collections.abc import Collection

import torch
from torch import Tensor, nn


class TokenRows:
    """A trainable copy of some rows of a table. The other rows need no gradient or optimizer state."""

    def __init__(self, table: Tensor, ids: Collection[int]) -> None:
        self._table = table.detach()
        self._ids = torch.tensor(sorted(ids), device=table.device)
        self._places = self._ids.new_zeros(len(table))
        self._places[self._ids] = torch.arange(len(ids), device=table.device)
        self.weight = self._table[self._ids].requires_grad_()

    def embed(self, ids: Tensor) -> Tensor:
        """Look up token ids, which must all be among the copied rows."""
        return nn.functional.embedding(self._places[ids], self.weight)

    def read_table(self) -> None:
        """Copy the rows from the full table."""
        torch.index_select(self._table, 0, self._ids, out=self.weight.detach())

    def write_table(self) -> None:
        """Copy the trained rows back into the full table."""
        self._table.index_copy_(0, self._ids, self.weight.detach())

    def expanded(self, rows: Tensor, others_are_zero: bool) -> Tensor:
        """Return a full-size CPU tensor that holds `rows`, and elsewhere zeros or the table's values."""
        whole = torch.zeros(self._table.shape) if others_are_zero else self._table.to("cpu", copy=True)
        return whole.index_copy_(0, self._ids.cpu(), rows.cpu())

    def taken_from(self, whole: Tensor) -> Tensor:
        """Select the trained rows from a full-size CPU tensor. It is the inverse of `expanded`."""
        return whole[self._ids.cpu()]
