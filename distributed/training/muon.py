"""Muon: momentum whose matrices are orthogonalised before they are applied.

Orthogonalising a shard is not a shard of the orthogonalised matrix. So matrices of one shape are dealt out
over the ranks: each rank collects one whole, works on it, and sends everyone their part of the result.
A stack of experts travels only if its matrices are cut.
"""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llm_foundry.distributed.parallel.shards import is_expert_stack, to_local, unwrap
from llm_foundry.distributed.training.parallelize import ParallelLayout

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
MOMENTUM_START, MOMENTUM_END, MOMENTUM_STEPS = 0.85, 0.95, 300


def orthogonalise(update: Tensor) -> Tensor:
    """Move all singular values near 1. A stack of experts is a batch; a depthwise filter is one matrix."""
    matrix = update if is_expert_stack(update) else update.flatten(1)
    rows, columns = matrix.shape[-2:]
    # bfloat16 is faster only on a GPU.
    x = (matrix.mT if rows > columns else matrix).to(torch.bfloat16 if matrix.is_cuda else torch.float32)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    scaled: Tensor = (x.mT if rows > columns else x).to(update.dtype) * max(1, rows / columns) ** 0.5
    return scaled.reshape(update.shape)


class Muon:
    """The Muon optimizer, for weights that may be sharded."""

    def __init__(self, weights: dict[str, nn.Parameter], weight_decay: float, layout: ParallelLayout) -> None:
        self._weights, self._weight_decay, self._layout = weights, weight_decay, layout
        self.momentum = {name: torch.zeros_like(unwrap(weight)) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self, step: int, rate: float, clip_divisor: Tensor, finite: Tensor) -> None:
        """Update the weights with gradients divided by `clip_divisor`. Unless those are `finite`, nothing changes."""
        beta = MOMENTUM_START + (MOMENTUM_END - MOMENTUM_START) * min((step - 1) / MOMENTUM_STEPS, 1)
        new_share, taken_rate = (1 - beta) * finite, rate * finite
        kept = 1 - taken_rate * self._weight_decay
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                grad = to_local(weight.grad).div_(clip_divisor).masked_fill_(~finite, 0)
                momentum = to_local(self.momentum[name]).lerp_(grad, new_share)
                by_shape[weight.shape].append((weight, grad.lerp_(momentum, beta)))
        for pairs in by_shape.values():
            group, dim = self._layout.get_shard_group_and_dim(pairs[0][0])
            ranks = self._layout.replicas * (group.size() if group else 1)
            for start in range(0, len(pairs), ranks):
                weights, updates = zip(*pairs[start : start + ranks], strict=True)
                self._orthogonalise_in_place(updates, weights[0], group, dim)
                for weight, update in zip(weights, updates, strict=True):
                    to_local(weight).mul_(kept).addcmul_(update, -taken_rate)

    def _orthogonalise_in_place(self, updates: tuple[Tensor, ...], like: Tensor, group: Any, dim: int) -> None:
        """Take this rank's parts of up to one weight per rank. Each replica works on some, and tells the others."""
        layout = self._layout
        shards, shard = (group.size(), group.rank()) if group else (1, 0)
        first = layout.mesh.get_local_rank("replicate") * shards if layout.mesh else 0
        if own := [update.transpose(0, dim) for update in updates[first : first + shards]]:
            rows = like.shape[dim] if group else len(own[0])
            # (shards, rows of the largest shard, ...): part i goes to shard i, and later comes back from it.
            parts = torch.zeros(shards, -(-rows // shards), *own[0].shape[1:], device=layout.world.device)
            for index, update in enumerate(own):
                parts[index, : len(update)] = update
            parts = _exchange(parts, group)
            if shard < len(own):
                whole = parts.flatten(0, 1)[:rows].transpose(0, dim)
                whole.copy_(orthogonalise(whole))
            parts = _exchange(parts, group)
            for index, update in enumerate(own):
                update.copy_(parts[index, : len(update)])
        if layout.mesh and layout.replicas > 1:
            for index, update in enumerate(updates):
                dist.broadcast(update, group=layout.mesh.get_group("replicate"), group_src=index // shards)


def _exchange(parts: Tensor, group: Any) -> Tensor:
    if len(parts) == 1:
        return parts
    received = torch.empty_like(parts)
    dist.all_to_all_single(received, parts, group=group)
    return received
