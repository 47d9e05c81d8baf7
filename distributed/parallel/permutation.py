"""Reordering of rows, with a backward pass that gathers too.

That of index_select fills a tensor with zeros and adds to it, which a GPU does in no fixed order.
"""

from typing import Any, cast

import torch
from torch import Tensor


def sort_by_expert(experts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the order that sorts rows by their experts, and its inverse."""
    order = experts.argsort(stable=True)
    return order, torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def permute_rows(rows: Tensor, order: Tensor, inverse: Tensor, copies: int = 1) -> Tensor:
    """Return `rows.repeat_interleave(copies, 0)[order]`."""
    return cast(Tensor, _PermuteRows.apply(rows, order, inverse, copies))  # type: ignore[no-untyped-call]


def sum_copies(rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
    """Undo the order of `permute_rows`, and add up each row's copies. Each of the two is the other's backward pass."""
    return cast(Tensor, _SumCopies.apply(rows, order, inverse, copies))  # type: ignore[no-untyped-call]


def _permute(rows: Tensor, order: Tensor, copies: int) -> Tensor:
    return rows.index_select(0, order // copies)


def _sum(rows: Tensor, inverse: Tensor, copies: int) -> Tensor:
    rows = rows.index_select(0, inverse)
    return rows.unflatten(0, (-1, copies)).sum(1) if copies > 1 else rows


class _PermuteRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return _permute(rows, order, copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _sum(grad, ctx.saved_tensors[0], ctx.copies), None, None, None


class _SumCopies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(order)
        ctx.copies = copies
        return _sum(rows, inverse, copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _permute(grad, ctx.saved_tensors[0], ctx.copies), None, None, None
