"""Grouped matrix products: rows that are sorted by expert, each times its expert's matrix.

`rows` is (rows, inputs), `weights` is (experts, outputs, inputs), and `counts` has each expert's rows, which may be 0.
"""

from collections.abc import Callable

import torch
from torch import Tensor

GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


def looped_mm(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([own @ weight.T for own, weight in zip(rows.split(counts.tolist()), weights, strict=True)])


def grouped_mm(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    if not len(rows):  # nothing to launch, but FSDP waits for a gradient
        return rows @ weights[0].T
    return torch.nn.functional.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
