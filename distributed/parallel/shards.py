"""Local shards: a rank's own part of a tensor that may be a DTensor."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from llm_foundry.shared.utils.requirements import require_attributes


def to_local(tensor: Tensor) -> Tensor:
    own = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return getattr(own, "_tensor", own)  # torchao wraps a weight that is gathered in FP8


def unwrap(tensor: Tensor) -> Tensor:
    """Return the same values without a gradient or torchao's wrapper, and sharded as before."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # from_local would move an offloaded shard to the device
        require_attributes(tensor, "_local_tensor")
        tensor._local_tensor = to_local(tensor)
    return tensor


def get_local_shard(whole: Tensor, like: Tensor) -> Tensor:
    """Return what this rank holds of `whole`, if it is sharded as `like` is."""
    if isinstance(like, DTensor):
        for axis, placement in enumerate(like.placements):
            if isinstance(placement, Shard):
                size = -(-whole.shape[placement.dim] // like.device_mesh.size(axis))
                start = size * like.device_mesh.get_local_rank(axis)
                whole = whole[(*[slice(None)] * placement.dim, slice(start, start + size))]
    return whole


def get_local_rows(weight: Tensor) -> range:
    """Return which rows of a weight this rank holds."""
    own = get_local_shard(torch.empty(len(weight), device="meta"), weight)
    return range(first := int(own.storage_offset()), first + len(own))


def gather_whole(tensor: Tensor, device: torch.device) -> Tensor:
    """Return all of a tensor, which may be sharded and offloaded, on the device. Every rank must call this."""
    tensor = tensor.to(device)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def is_expert_stack(weight: Tensor) -> bool:
    """Tell (experts, outputs, inputs) from a depthwise filter's (channels, 1, width)."""
    return weight.ndim == 3 and weight.shape[1] > 1
