"""LongRoPE on packed rows.

transformers takes the long factors for a whole batch if any position in it is beyond the original length. A document's
angles would then depend on its neighbours and on the micro-batch's size. Here each gets those that it would get alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def rotate_by_document(
    rope: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], original_length: int, x: Tensor, position_ids: Tensor
) -> tuple[Tensor, ...]:
    """Stand in for a rotary embedding's forward pass."""
    positions = position_ids.flatten()
    documents = (positions == 0).cumsum(0)
    long_tokens = positions.new_zeros(len(positions) + 1).index_add_(
        0, documents, (positions >= original_length).long()
    )
    is_long = (long_tokens[documents] > 0).view(*position_ids.shape, 1)
    long, short = rope(x, position_ids), rope(x, position_ids.clamp(max=original_length - 1))
    return tuple(torch.where(is_long, *pair) for pair in zip(long, short, strict=True))
