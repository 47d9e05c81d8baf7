"""Expert parallelism: rows travel by all-to-all to the rank that holds their expert, and the results travel back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from llm_foundry.distributed.parallel.permutation import permute_rows, sort_by_expert


@dataclass(frozen=True)
class ExpertDispatcher:
    """Sends tokens to the ranks that hold their experts, and brings the results back."""

    group: Any
    """Its ranks hold the experts in order, in equal numbers."""

    def dispatch_and_combine(
        self, apply: Callable[..., Tensor], rows: Tensor, shares: Tensor, counts: Tensor
    ) -> Tensor:
        """Do `apply(rows, shares, counts)` for rows that are sorted by expert, each part where its expert is."""
        ranks = self.group.size()
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        sent, received = self.get_split_sizes(torch.stack([counts, arriving]).view(2, ranks, -1).sum(2), len(rows))
        rows, shares = self._send(rows, sent, received), self._send(shares, sent, received)
        own_counts = arriving.view(ranks, -1).sum(0)
        if len(own_counts) == 1:  # a single expert's rows need no sorting
            return self._send(apply(rows, shares, own_counts), received, sent)
        # Rows arrive by sender, and within that by expert.
        experts = torch.arange(len(counts), device=counts.device) % len(own_counts)
        order, inverse = sort_by_expert(experts.repeat_interleave(arriving, output_size=len(rows)))
        rows, shares = permute_rows(rows, order, inverse), permute_rows(shares, order, inverse)
        return self._send(permute_rows(apply(rows, shares, own_counts), inverse, order), received, sent)

    def get_split_sizes(self, by_rank: Tensor, rows: int) -> list[list[int]]:
        """Return the split sizes, which waits for the device. Only dropping tokens would make them known ahead."""
        return by_rank.tolist()

    def _send(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return cast(Tensor, _AllToAll.apply(rows, sent, received, self.group))  # type: ignore[no-untyped-call]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]
