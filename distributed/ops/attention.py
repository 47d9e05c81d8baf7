"""Causal attention within each document.

Every kernel takes query, key and value as (tokens, heads, head size), with all rows laid end to end. A token sees
the `window` last tokens, itself included.

Compiled code may read the documents only from `cu_seqlens`, whose length it takes as variable. So the kernels are told
that the longest document is a whole row, which is an upper bound and the same in every step.
"""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.distributed.ops.cpu_attention import cpu_attention, make_window_mask

Attention = Callable[[Tensor, Tensor, Tensor, Documents, float | None, int | None, float], Tensor]

# Not cuDNN's, which builds a new plan for every length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float | None, window: int | None, dropout: float
) -> Tensor:
    """Call torch's SDPA once for each document, which needs no mask and spends nothing on pairs from different ones."""
    if torch.compiler.is_compiling() and q.is_cpu and not dropout:
        return cast(Tensor, cpu_attention(q, k, v, documents.cu_seqlens, scale, window)[0])
    return cast(Tensor, _loop_over_documents(q, k, v, documents, scale, window, dropout))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _loop_over_documents(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float | None, window: int | None, dropout: float
) -> Tensor:
    if q.is_cuda:  # where the kernel for masks and for float32 cannot share heads
        k, v = _repeat_heads(q, k, v)
    outputs = []
    with sdpa_kernel(_BACKENDS):
        for parts in zip(*(part.split(documents.lengths) for part in (q, k, v)), strict=True):
            mask = make_window_mask(len(parts[0]), window, q)
            query, key, value = (part.transpose(0, 1)[None] for part in parts)
            output = scaled_dot_product_attention(
                query, key, value, mask, dropout, mask is None, scale=scale, enable_gqa=query.shape != key.shape
            )
            outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _repeat_heads(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Give each of the query's heads a copy of its group's key and value."""
    copies = q.shape[1] // k.shape[1]
    return k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)


def load_flash_attention(module: str) -> Attention:
    return _adapt_flash(import_module(module).flash_attn_varlen_func)


def load_hub_attention(name: str) -> Attention:
    """Load a built Flash Attention, named OWNER/NAME or OWNER/NAME@REVISION."""
    from kernels import get_kernel

    repository, _, revision = name.partition("@")
    kernel = get_kernel(repository, revision=revision) if revision else get_kernel(repository, version=1)
    return _adapt_flash(kernel.flash_attn_varlen_func)


def load_cached_hub_attention(repository: str) -> Attention:
    """Load a built Flash Attention that was downloaded before, without asking the Hub."""
    from kernels import get_local_kernel, install_kernel

    try:
        folder = install_kernel(repository, version=1, local_files_only=True, trust_remote_code=[repository])
    except (ValueError, FileNotFoundError):
        raise NotImplementedError("is not downloaded for this torch and CUDA") from None
    return _adapt_flash(get_local_kernel(folder).flash_attn_varlen_func)


def _adapt_flash(function: Callable[..., Any]) -> Attention:
    """Adapt flash_attn_varlen_func. Its versions share these keywords, but not their order. Only 2 has dropout."""

    def attend(
        q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        bounds, longest = documents.cu_seqlens, documents.positions.shape[1]
        options: dict[str, Any] = {"window_size": (window - 1, 0)} if window else {}
        options |= {"dropout_p": dropout} if dropout else {}
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
        result = function(q, k, v, softmax_scale=scale, causal=True, **options)
        return cast(Tensor, result[0] if isinstance(result, tuple) else result)

    return attend


def load_torch_varlen() -> Attention:
    """Load the Flash Attention 2 inside torch, which needs no installation."""
    from torch.nn.attention.varlen import varlen_attn

    gqa: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def attend(
        q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float | None, window: int | None, dropout: float
    ) -> Tensor:
        if dropout:
            raise NotImplementedError("it has no dropout")
        if not gqa:  # torch 2.11
            k, v = _repeat_heads(q, k, v)
        bounds, size, left = documents.cu_seqlens, documents.positions.shape[1], window - 1 if window else -1
        output = varlen_attn(q, k, v, bounds, bounds, size, size, scale=scale, window_size=(left, 0), **gqa)
        assert isinstance(output, Tensor)
        return output

    return attend
