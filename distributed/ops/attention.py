"""Causal attention within each document.

Every kernel takes query, key and value as (tokens, heads, head size), with all rows laid end to end. A token sees
the `window` last tokens, itself included.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from llm_foundry.distributed.dataloader.documents import Documents

Attention = Callable[[Tensor, Tensor, Tensor, Documents, float | None, int | None, float], Tensor]

# Not cuDNN's, which builds a new plan for every length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: Documents,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    """One call for each document, which needs no mask and spends nothing on pairs from different ones."""
    if query.is_cuda:  # where the kernel for masks and for float32 cannot share heads
        key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    outputs = []
    with sdpa_kernel(_BACKENDS):
        for parts in zip(*(part.split(documents.lengths) for part in (query, key, value)), strict=True):
            length, mask = len(parts[0]), None
            if window and window < length:
                mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril().triu(1 - window)
            q, k, v = (part.transpose(0, 1)[None] for part in parts)
            output = scaled_dot_product_attention(
                q, k, v, mask, dropout, mask is None, scale=scale, enable_gqa=q.shape != k.shape
            )
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def flash_attention_2() -> Attention:
    from flash_attn import flash_attn_varlen_func

    return _flash(flash_attn_varlen_func)


def flash_attention_3() -> Attention:
    from flash_attn_interface import flash_attn_varlen_func

    return _flash(flash_attn_varlen_func)


def flash_attention_4() -> Attention:
    from flash_attn.cute import flash_attn_varlen_func

    return _flash(flash_attn_varlen_func)


def from_hub(name: str) -> Attention:
    """Load a built Flash Attention, named OWNER/NAME or OWNER/NAME@REVISION."""
    from kernels import get_kernel

    repository, _, revision = name.partition("@")
    kernel = get_kernel(repository, revision=revision) if revision else get_kernel(repository, version=1)
    return _flash(kernel.flash_attn_varlen_func)


def _flash(function: Callable[..., Any]) -> Attention:
    """The versions share these keywords, though not their order. Only version 2 has dropout."""

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: Documents,
        scale: float | None,
        window: int | None,
        dropout: float,
    ) -> Tensor:
        bounds, longest = documents.device_bounds, max(documents.lengths)
        options: dict[str, Any] = {"window_size": (window - 1, 0)} if window else {}
        options |= {"dropout_p": dropout} if dropout else {}
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
        result = function(query, key, value, softmax_scale=scale, causal=True, **options)
        output: Tensor = result[0] if isinstance(result, tuple) else result
        return output

    return attend


def torch_varlen() -> Attention:
    """The Flash Attention 2 inside torch, which needs no installation."""
    from torch.nn.attention.varlen import varlen_attn

    if "enable_gqa" not in inspect.signature(varlen_attn).parameters:
        raise NotImplementedError("this torch is too old for it")

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        documents: Documents,
        scale: float | None,
        window: int | None,
        dropout: float,
    ) -> Tensor:
        if dropout:
            raise NotImplementedError("it has no dropout")
        bounds, longest, left = documents.device_bounds, max(documents.lengths), window - 1 if window else -1
        output = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=(left, 0), enable_gqa=True
        )
        assert isinstance(output, Tensor)
        return output

    return attend
