"""Muon: momentum whose matrices are orthogonalised before they are applied.

Orthogonalising a shard is not a shard of the orthogonalised matrix. So matrices of one shape are dealt out
over the ranks: each rank collects one whole, works on it, and sends everyone their part of the result.
"""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from llm_foundry.distributed.parallel.layout import Layout, local

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
MOMENTUM_START, MOMENTUM_END, MOMENTUM_STEPS = 0.85, 0.95, 300


def orthogonalise(update: Tensor) -> Tensor:
    """Move all singular values near 1. A stack of experts is a batch; a depthwise filter is one matrix."""
    matrix = update.flatten(1) if update.ndim > 2 and update.shape[1] == 1 else update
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
    def __init__(self, weights: dict[str, nn.Parameter], weight_decay: float, layout: Layout) -> None:
        self._weights, self._weight_decay, self._layout = weights, weight_decay, layout
        self.momentum = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    @torch.no_grad()
    def step(self, step: int, rate: float) -> None:
        beta = MOMENTUM_START + (MOMENTUM_END - MOMENTUM_START) * min((step - 1) / MOMENTUM_STEPS, 1)
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, weight in self._weights.items():
            if weight.grad is not None:
                grad = local(weight.grad)
                nesterov = grad.lerp_(local(self.momentum[name]).lerp_(grad, 1 - beta), beta)
                by_shape[weight.shape].append((local(weight), nesterov))
        ranks = self._layout.world.size
        for shape, pairs in by_shape.items():
            for start in range(0, len(pairs), ranks):
                weights, updates = zip(*pairs[start : start + ranks], strict=True)
                for weight_part, update in zip(weights, self._shared_out(updates, shape), strict=True):
                    weight_part.mul_(1 - rate * self._weight_decay).sub_(update.to(weight_part.device), alpha=rate)

    def _shared_out(self, updates: tuple[Tensor, ...], shape: torch.Size) -> list[Tensor]:
        """Take this rank's parts of up to one matrix per rank, and return its parts of the results."""
        layout = self._layout
        mesh: Any = layout.mesh
        if mesh is None:
            return [orthogonalise(updates[0])]
        replica, shard = mesh.get_coordinate()
        own_rows, first = len(updates[0]), replica * layout.shards
        # (shards, rows of the largest shard, ...): part i goes to shard i, and later comes back from it.
        parts = torch.zeros(layout.shards, -(-shape[0] // layout.shards), *shape[1:], device=layout.world.device)
        for index, update in enumerate(updates[first : first + layout.shards]):
            parts[index, :own_rows] = update
        parts = self._exchange(parts)
        if first + shard < len(updates):
            whole = parts.flatten(0, 1)[: shape[0]]
            whole.copy_(orthogonalise(whole))
        parts = self._exchange(parts)
        if layout.replicas > 1:
            gathered = [torch.empty_like(parts) for _ in range(layout.replicas)]
            dist.all_gather(gathered, parts, group=mesh.get_group("replicate"))
            return [part[:own_rows] for block in gathered for part in block][: len(updates)]
        return list(parts[: len(updates), :own_rows])

    def _exchange(self, parts: Tensor) -> Tensor:
        if self._layout.mesh is None or self._layout.shards == 1:
            return parts
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self._layout.mesh.get_group("shard"))
        return received
