"""Copies of rows in sorted order, and their sums. Each is the other's backward pass, and both gather.

The backward pass of index_select fills a tensor with zeros and adds to it, which a GPU does in no fixed order.
"""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from llm_foundry.shared.training.compiled import Backend, mark_rows_dynamic, maybe_compile


@dataclass(frozen=True)
class Permutation:
    """Sorts a copy of each row for each of its keys, which are experts or ranks."""

    order: Tensor
    """For each copy, its key's index among the flattened keys."""
    inverse: Tensor
    """(rows, keys of a row): each key's copy. A key that has none points past the last."""
    partial: bool
    """Whether keys may lack a copy."""
    backend: Backend | None

    @classmethod
    def from_keys(cls, keys: Tensor, backend: Backend | None, copies: int | None = None) -> "Permutation":
        """Sort keys of (rows, keys of a row). With `copies`, only so many of the smallest get a copy."""
        order = keys.flatten().argsort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        # Fewer than two rows would each be a graph of their own.
        return cls(order[:copies], inverse.view(keys.shape), copies is not None, backend if len(keys) > 1 else None)

    def copy_rows(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return cast(Tensor, _Permute.apply(rows, self, dtype, False))  # type: ignore[no-untyped-call]

    def sum_copies(self, copies: Tensor, dtype: torch.dtype) -> Tensor:
        return cast(Tensor, _Permute.apply(copies, self, dtype, True))  # type: ignore[no-untyped-call]


def count_keys(keys: Tensor, size: int) -> Tensor:
    """Return how often each key below `size` occurs. `size` itself is ignored. bincount would wait for the device."""
    keys = keys.flatten().long()
    return keys.new_zeros(size + 1).scatter_add_(0, keys, torch.ones_like(keys))[:size]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, permutation: Permutation, dtype: torch.dtype, summing: bool) -> Tensor:
        order, inverse = permutation.order, permutation.inverse
        partial, backend = permutation.partial, permutation.backend
        ctx.save_for_backward(order, inverse)
        ctx.settings, ctx.dtype, ctx.summing = (partial, backend), rows.dtype, summing
        rows = rows.detach()
        if not summing:
            return rows.to(dtype).index_select(0, order // inverse.shape[1])
        if partial and not backend:
            return _sum_bags(rows, order, inverse).to(dtype)
        if partial:  # the routers decide how many there are
            mark_rows_dynamic(rows, inverse)
        return cast(Tensor, maybe_compile(_sum, backend)(rows, inverse, partial, dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        permutation = Permutation(*ctx.saved_tensors, *ctx.settings)
        return _Permute.apply(grad, permutation, ctx.dtype, not ctx.summing), None, None, None  # type: ignore[no-untyped-call]


def _sum(copies: Tensor, inverse: Tensor, partial: bool, dtype: torch.dtype) -> Tensor:
    if partial:  # keys without a copy all read the first one, which stays in the cache
        present = inverse < len(copies)
        return torch.where(present[..., None], copies[inverse * present], 0).sum(1).to(dtype)
    return torch.unflatten(copies.index_select(0, inverse.flatten()), 0, inverse.shape).sum(1).to(dtype)


def _sum_bags(copies: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """Do what `_sum` does, which uncompiled would store a row even for each key without a copy."""
    sizes = (inverse < len(copies)).sum(1)
    return torch.nn.functional.embedding_bag(order.argsort(), copies, sizes.cumsum(0) - sizes, mode="sum")
