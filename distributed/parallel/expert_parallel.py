"""Expert parallelism: a token travels by all-to-all, once, to each rank that holds any of its experts.

That rank sums their results, and sends one row back.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from llm_foundry.distributed.parallel.permutation import Permutation, count_keys
from llm_foundry.shared.training.compiled import Backend


@dataclass(frozen=True)
class ExpertDispatcher:
    """Sends tokens to the ranks that hold their experts, and brings the results back."""

    group: Any
    """Its ranks hold the experts in order, in equal numbers."""

    def dispatch_and_combine(
        self,
        apply: Callable[[Tensor, Tensor, Tensor, int], Tensor],
        hidden: Tensor,
        choices: Tensor,
        shares: Tensor,
        own_experts: int,
        backend: Backend | None,
    ) -> Tensor:
        """Sum `apply(rows, choices, shares, number of choices)` over the ranks. Rows travel in the shares' type.

        `apply` gets the choices as numbers among its rank's experts, and `own_experts` for those of other ranks.
        """
        ranks, holders = self.group.size(), choices // own_experts
        repeated = (holders[:, :, None] == holders[:, None]).tril(-1).any(2)
        destinations = holders.masked_fill(repeated, ranks)
        leaving = torch.stack([count_keys(destinations, ranks), count_keys(holders, ranks)], 1)
        arriving = torch.empty_like(leaving)
        dist.all_to_all_single(arriving, leaving, group=self.group)
        sent, received, chosen = self.read_sizes(torch.cat([leaving[:, :1], arriving], 1).T, choices, own_experts)

        by_rank = Permutation.from_keys(destinations, backend, sum(sent))
        rows, shares = (self._send(by_rank.copy_rows(each, shares.dtype), sent, received) for each in (hidden, shares))
        choices = self._send(by_rank.copy_rows(choices, torch.int32), sent, received) - self.group.rank() * own_experts
        choices = choices.masked_fill((choices < 0) | (choices >= own_experts), own_experts)
        results = apply(rows, choices, shares, sum(chosen))
        return by_rank.sum_copies(self._send(results, received, sent), hidden.dtype)

    def read_sizes(self, sizes: Tensor, choices: Tensor, own_experts: int) -> list[list[int]]:
        """Return by rank the rows sent, the rows received, and the choices of own experts among these.

        This waits for the device. Only dropping tokens would make them known ahead.
        """
        return sizes.tolist()

    def _send(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return cast(Tensor, _AllToAll.apply(rows, sent, received, self.group))  # type: ignore[no-untyped-call]


def estimate_ranks_per_token(experts: int, experts_per_token: int, ranks: int) -> float:
    """Return the mean number of ranks that a token travels to, its own too, if all sets of experts are as likely."""
    elsewhere = math.comb(experts - experts // ranks, experts_per_token)
    return ranks * (1 - elsewhere / math.comb(experts, experts_per_token))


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
