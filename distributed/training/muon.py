"""Muon: momentum whose matrices are orthogonalised before they are applied.

Orthogonalising a shard is not a shard of the orthogonalised matrix. So the matrices are dealt out over all ranks, by
their cost. One all-to-all brings each rank the parts of its own, another returns the results, and the replicas then
gather each other's. A stack of experts is dealt whole, and travels among shards only if its matrices are cut.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llm_foundry.distributed.parallel.balancing import deal
from llm_foundry.distributed.parallel.shards import is_expert_stack, to_local, unwrap
from llm_foundry.distributed.training.parallelize import ParallelLayout

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
MOMENTUM_START, MOMENTUM_END, MOMENTUM_STEPS = 0.85, 0.95, 300
# The most values, short of a single weight's, that a rank exchanges in one round and orthogonalises in one batch.
BUCKET_VALUES, BATCH_VALUES = 1 << 28, 1 << 24


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move all singular values of (..., rows, columns) near 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    result: Tensor = x.mT if is_tall else x
    return result


@dataclass(frozen=True, eq=False)
class Update:
    """A weight's update: `count` matrices of (rows, columns), whose rows are cut over `shards` ranks."""

    weight: Tensor
    local: Tensor
    count: int
    rows: int
    columns: int
    shards: int

    @classmethod
    def from_local(cls, weight: Tensor, local: Tensor, shards: int) -> "Update":
        """A stack of experts is several matrices. A depthwise filter is one."""
        count, shape = (len(local), weight.shape[1:]) if is_expert_stack(weight) else (1, weight.shape)
        return cls(weight, local, count, shape[0], shape[1:].numel(), shards)

    @property
    def flops(self) -> int:
        short, long = sorted((self.rows, self.columns))
        return ITERATIONS * self.count * 2 * short**2 * (2 * long + short)

    def count_rows(self, shard: int) -> int:
        most = -(-self.rows // self.shards)
        return max(0, min(most, self.rows - shard * most))

    def count_values(self, shard: int) -> int:
        return self.count * self.count_rows(shard) * self.columns


class Muon:
    """The Muon optimizer, for weights that may be sharded."""

    def __init__(
        self, weights: dict[str, nn.Parameter], weight_decay: float, layout: ParallelLayout, bf16: bool = False
    ) -> None:
        self._weights, self._weight_decay, self._layout = weights, weight_decay, layout
        # Matrices travel in the type that they are orthogonalised in, so many ranks round as one does.
        self._dtype = torch.bfloat16 if bf16 or layout.world.device.type == "cuda" else torch.float32
        self.momentum = {name: torch.zeros_like(unwrap(weight)) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self, step: int, rate: float, clip_divisor: Tensor, finite: Tensor) -> None:
        """Update the weights with gradients divided by `clip_divisor`. Unless those are `finite`, nothing changes."""
        beta = MOMENTUM_START + (MOMENTUM_END - MOMENTUM_START) * min((step - 1) / MOMENTUM_STEPS, 1)
        new_share, taken_rate = (1 - beta) * finite, rate * finite
        kept = 1 - taken_rate * self._weight_decay
        by_group: dict[Any, list[Update]] = defaultdict(list)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                grad = to_local(weight.grad).div_(clip_divisor).masked_fill_(~finite, 0)
                momentum = to_local(self.momentum[name]).lerp_(grad, new_share)
                group, _ = self._layout.get_shard_group_and_dim(weight)
                update = Update.from_local(weight, grad.lerp_(momentum, beta), group.size() if group else 1)
                by_group[group].append(update)
        for group, updates in by_group.items():
            for bucket in _split(updates, lambda update: update.count_values(0), BUCKET_VALUES):
                self._orthogonalise_in_place(bucket, group)
            for update in updates:
                scale = max(1, update.rows / update.columns) ** 0.5
                to_local(update.weight).mul_(kept).addcmul_(update.local, taken_rate, value=-scale)

    def _orthogonalise_in_place(self, updates: list[Update], group: Any) -> None:
        """Do one round. `group` holds the ranks over which the rows of all these updates are cut, or is None."""
        layout, device = self._layout, self._layout.world.device
        shards, shard = (group.size(), group.rank()) if group else (1, 0)
        replica = layout.mesh.get_local_rank("replicate") if layout.mesh else 0
        by_rank = deal(updates, lambda update: update.flops, layout.replicas * shards)
        sizes = [sum(update.count_values(shard) for update in own) for own in by_rank]
        ours = slice(replica * shards, (replica + 1) * shards)
        own = by_rank[ours][shard]
        incoming = [sum(update.count_values(source) for update in own) for source in range(shards)]

        flat = torch.empty(sum(sizes[ours]), dtype=self._dtype, device=device)
        for update, part in _pair_with_parts(by_rank[ours], flat):
            part.copy_(update.local)
        flat = _all_to_all(flat, sizes[ours], incoming, group)
        _orthogonalise_parts(own, flat, shards)
        flat = _all_to_all(flat, incoming, sizes[ours], group)
        if layout.mesh and layout.replicas > 1:
            by_replica = [sum(sizes[first : first + shards]) for first in range(0, len(sizes), shards)]
            flat = _all_gather_uneven(flat, by_replica, layout.mesh.get_group("replicate"))
        for update, part in _pair_with_parts(by_rank, flat):
            update.local.copy_(part)


def _split(updates: list[Update], size: Callable[[Update], int], limit: int) -> Iterator[list[Update]]:
    """Yield runs of updates whose sizes add up to `limit` at most. A larger one goes alone."""
    start = total = 0
    for index, update in enumerate(updates):
        if total and total + size(update) > limit:
            yield updates[start:index]
            start, total = index, 0
        total += size(update)
    yield updates[start:]


def _pair_with_parts(by_rank: list[list[Update]], flat: Tensor) -> list[tuple[Update, Tensor]]:
    updates = list(chain(*by_rank))
    parts = flat.split_with_sizes([update.local.numel() for update in updates])
    return [(update, part.view(update.local.shape)) for update, part in zip(updates, parts, strict=True)]


def _orthogonalise_parts(updates: list[Update], flat: Tensor, shards: int) -> None:
    """Work in place on `flat`, which holds the first shard's parts of all the updates, then the second's, and so on."""
    pairs = [(update, shard) for shard in range(shards) for update in updates]
    pieces = flat.split_with_sizes([update.count_values(shard) for update, shard in pairs])
    parts: dict[Update, list[Tensor]] = defaultdict(list)
    for (update, shard), piece in zip(pairs, pieces, strict=True):
        parts[update].append(piece.view(update.count, update.count_rows(shard), update.columns))
    by_shape: dict[tuple[int, int], list[Update]] = defaultdict(list)
    for update in updates:
        by_shape[update.rows, update.columns].append(update)
    for alike in by_shape.values():
        for batch in _split(alike, lambda update: update.count * update.rows * update.columns, BATCH_VALUES):
            results = orthogonalise(torch.cat([torch.cat(parts[update], dim=1) for update in batch])).contiguous()
            for update, result in zip(batch, results.split_with_sizes([each.count for each in batch]), strict=True):
                rows = [update.count_rows(shard) for shard in range(shards)]
                torch._foreach_copy_(parts[update], result.split_with_sizes(rows, dim=1))


def _all_to_all(flat: Tensor, outgoing: list[int], incoming: list[int], group: Any) -> Tensor:
    if len(outgoing) == 1:
        return flat
    received = flat.new_empty(sum(incoming))
    dist.all_to_all_single(received, flat, incoming, outgoing, group=group)
    return received


def _all_gather_uneven(flat: Tensor, sizes: list[int], group: Any) -> Tensor:
    """Join the ranks' tensors of these sizes.

    An all-gather takes equal ones. Padding to the largest would multiply the bytes where ranks outnumber matrices,
    so an all-to-all evens them out first.
    """
    rank, total = group.rank(), sum(sizes)
    chunk = -(-total // len(sizes))
    held = list(pairwise(accumulate(sizes, initial=0)))
    wanted = [(index * chunk, (index + 1) * chunk) for index in range(len(sizes))]

    def overlap(one: tuple[int, int], other: tuple[int, int]) -> int:
        return max(0, min(one[1], other[1]) - max(one[0], other[0]))

    outgoing, incoming = [overlap(held[rank], each) for each in wanted], [overlap(each, wanted[rank]) for each in held]
    even, joined = flat.new_empty(chunk), flat.new_empty(chunk * len(sizes))
    dist.all_to_all_single(even[: sum(incoming)], flat, incoming, outgoing, group=group)
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed since torch 2.11
    all_gather(joined, even, group=group)
    return joined[:total]
