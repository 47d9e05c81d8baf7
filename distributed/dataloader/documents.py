"""Document boundaries of a packed micro-batch, computed on the host so that no kernel waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(eq=False)  # of a frozen one, torch 2.11 guards every field, and compiles anew for other `bounds`
class Documents:
    """Where a micro-batch's documents begin and end, in the forms that kernels take."""

    positions: Tensor
    """(rows, length): from 0 in each document. Every row begins with one."""
    bounds: tuple[int, ...]
    """With all rows laid end to end: each document's start, then the end of the last."""
    cu_seqlens: Tensor
    """The same in int32, which kernels call cu_seqlens."""

    def __post_init__(self) -> None:
        torch._dynamo.mark_dynamic(self.cu_seqlens, 0)  # or each number of documents would be compiled anew

    @classmethod
    def from_positions(cls, positions: Tensor) -> "Documents":
        bounds = (*(positions.flatten() == 0).nonzero().flatten().tolist(), positions.numel())
        return cls(positions, bounds, torch.tensor(bounds, dtype=torch.int32))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Documents":
        return Documents(change(self.positions), self.bounds, change(self.cu_seqlens))

    @cached_property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.bounds)]

    @cached_property
    def document_ids(self) -> Tensor:
        """(rows, length): each token's document, counted from 1 in its row."""
        return (self.positions == 0).cumsum(1, dtype=torch.int32)

    @cached_property
    def long_bounds(self) -> tuple[Tensor, Tensor]:
        """The bounds in int64, on the device and the host. flash-linear-attention caches by these very objects."""
        return self.cu_seqlens.long(), torch.tensor(self.bounds)
