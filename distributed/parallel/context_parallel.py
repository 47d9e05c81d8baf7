"""Context parallelism, as in DeepSpeed-Ulysses: several ranks share each micro-batch, so that longer rows fit.

The rows are laid end to end and cut into equal slices, wherever that falls in a document. Only attention looks at
other tokens. Before it, an all-to-all turns each rank's slice of the tokens, with all heads, into all tokens with a
slice of the heads. So the usual kernel runs on whole documents, and all ranks have the same work.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import all_to_all_single, wait_tensor

from llm_foundry.distributed.dataloader.batches import MicroBatch


class ContextParallel:
    """This rank's part in a group that shares its micro-batches."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, int(group.rank()), int(group.size())

    def split_batch(self, batch: MicroBatch) -> MicroBatch:
        """Return this rank's slice, as one row. Its `documents` are still those of the whole micro-batch."""
        ids, targets, mask = map(self._split, (batch.input_ids, batch.targets, batch.attention_mask))
        return replace(batch, input_ids=ids, targets=targets, attention_mask=mask)

    def split_rope(self, rope: Callable[..., tuple[Tensor, ...]], *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Return this rank's slice of the angles. `rope` sees all positions, as LongRoPE needs the lengths."""
        return tuple(self._split(part).clone() for part in rope(*args, **kwargs))

    def gather(self, own: Tensor) -> Tensor:
        """Join the ranks' slices of (1, tokens, ...), without a gradient."""
        slices = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(slices, own.contiguous(), self.group)
        return torch.cat(slices, 1)

    def attend(self, kernel: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> Tensor:
        """Run an attention kernel for this rank's slice of (tokens, heads, head size)."""
        if (copies := self.size // math.gcd(self.size, k.shape[1])) > 1:  # so that each rank gets its queries' heads
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        by_rank = [torch.unflatten(part, 1, (self.size, -1)).transpose(0, 1) for part in (q, k, v)]
        whole = self._exchange(torch.cat(by_rank, 2)).flatten(0, 1)
        q, k, v = whole.split_with_sizes([part.shape[2] for part in by_rank], 1)
        output = torch.unflatten(kernel(q, k, v, *arguments), 0, (self.size, -1))
        return self._exchange(output).transpose(0, 1).flatten(1, 2)

    def _split(self, whole: Tensor) -> Tensor:
        return torch.chunk(whole.flatten(0, 1), self.size)[self.rank][None]

    def _exchange(self, by_rank: Tensor) -> Tensor:
        """Send `by_rank[i]` to rank i. These collectives have gradients and compile, and the host does not wait."""
        return cast(Tensor, wait_tensor(all_to_all_single(by_rank.contiguous(), None, None, self.group)))
