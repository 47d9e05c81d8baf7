"""Attention within documents on the CPU, as a custom operator.

torch.compile does not look inside it, so a graph does not depend on the documents. It calls the kernels behind torch's
SDPA by their own names, since SDPA keeps to itself the log-sum-exp that the backward pass needs.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def make_window_mask(length: int, window: int | None, like: Tensor) -> Tensor | None:
    """Return what to add to a document's scores, or None if the window covers the document."""
    if not window or window >= length:
        return None
    seen = torch.ones(length, length, dtype=torch.bool, device=like.device).tril().triu(1 - window)
    return like.new_zeros(length, length).masked_fill_(~seen, -torch.inf)


@torch.library.custom_op("llm_foundry::cpu_attention", mutates_args=(), device_types="cpu")
def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float | None, window: int | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp of each query's scores."""
    results = []
    for parts, options in _iter_documents([q, k, v], cu_seqlens, window):
        results.append(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*parts, scale=scale, **options))
    output, logsumexp = _join_documents(results)
    return output, logsumexp


@torch.library.custom_op("llm_foundry::cpu_attention_backward", mutates_args=(), device_types="cpu")
def _compute_gradients(
    grad: Tensor, saved: list[Tensor], cu_seqlens: Tensor, scale: float | None, window: int | None
) -> list[Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    documents = _iter_documents([grad, *saved], cu_seqlens, window)
    return _join_documents([kernel(*parts, scale=scale, **options) for parts, options in documents])


def _iter_documents(
    tensors: list[Tensor], cu_seqlens: Tensor, window: int | None
) -> Iterator[tuple[list[Tensor], dict[str, Any]]]:
    """Yield each document's part of the tensors, as (1, heads, tokens, ...), and the kernels' options for it."""
    for start, stop in pairwise(cu_seqlens.tolist()):
        mask = make_window_mask(stop - start, window, tensors[0])
        parts = [tensor[start:stop].transpose(0, 1)[None] for tensor in tensors]
        yield parts, {"dropout_p": 0.0, "is_causal": mask is None, "attn_mask": mask}


def _join_documents(results: list[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat([part[0].transpose(0, 1) for part in parts]) for parts in zip(*results, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, cu_seqlens, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(q, k, v, *output, cu_seqlens)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *saved, cu_seqlens = ctx.saved_tensors
    return *_compute_gradients(grad, saved, cu_seqlens, ctx.scale, ctx.window), None, None, None


cpu_attention.register_autograd(_backward, setup_context=_save)
cpu_attention.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)))
_compute_gradients.register_fake(lambda grad, saved, *_: [part.new_empty(part.shape) for part in saved[:3]])
