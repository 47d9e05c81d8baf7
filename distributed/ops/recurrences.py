"""The short convolution and the recurrences of hybrid models. Each starts afresh with every document.

Both recurrences keep a matrix S per head, and give the output S^T q:

    Mamba-2:         S <- exp(decay) S + k v^T
    Gated DeltaNet:  S <- exp(decay) S, then S <- S + beta k (v - S^T k)^T, with q and k of length 1

q and k are (rows, length, heads, key size), v has the value size, and decay and beta are (rows, length, heads).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from llm_foundry.distributed.dataloader.documents import Documents

Convolution = Callable[[Tensor, Tensor, Tensor | None, Documents], Tensor]
Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Documents], Tensor]
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Documents], Tensor]

CHUNK = 64


def convolution(inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
    """Filter (rows, length, channels) causally with (channels, width), then apply SiLU."""
    total = inputs * weight[:, -1] + (0 if bias is None else bias)
    for back in range(1, weight.shape[1]):
        earlier = torch.where((documents.positions >= back)[..., None], inputs.roll(back, 1), 0)
        total = total + earlier * weight[:, -1 - back]
    return silu(total).to(inputs.dtype)


def scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, documents: Documents) -> Tensor:
    return _scan_in_chunks(q, k, v, decay, None, documents)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q.float(), k.float()))
    return _scan_in_chunks(q * q.shape[-1] ** -0.5, k, v, decay, beta, documents)


def _scan_in_chunks(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, documents: Documents
) -> Tensor:
    """Compute the recurrence as masked attention within each chunk. Only the state between chunks needs a loop."""
    dtype, length = v.dtype, q.shape[1]

    def chunked(x: Tensor) -> Tensor:
        """To (rows, heads, chunks, CHUNK, size)."""
        return torch.unflatten(pad(x.transpose(1, 2), (0, 0, 0, -length % CHUNK)), 2, (-1, CHUNK))

    with torch.autocast(q.device.type, enabled=False):
        q, k, v, decay = (chunked(x.float()) for x in (q, k, v, decay[..., None]))
        numbers = chunked(documents.document_ids[..., None, None])
        visible = (numbers == numbers.mT).tril()
        # Summed under the mask, so that not even another document's rounding gets in.
        decayed = torch.where(visible, decay.mT, 0).sum(-1, keepdim=True)
        between = torch.where(visible, decayed - decayed.mT, -torch.inf).exp()
        from_state = decayed.exp() * (numbers == numbers[..., -1:, :].roll(1, 2))
        erased = None
        if beta is not None:  # each token writes its value less what the state holds, and these depend on each other
            beta = chunked(beta.float()[..., None])
            sides = beta * torch.cat([v, k * from_state], -1)
            solved = torch.linalg.solve_triangular(beta * (k @ k.mT) * between, sides, upper=False, unitriangular=True)
            v, erased = solved[..., : v.shape[-1]], solved[..., v.shape[-1] :].unbind(2)
        parts = (q * from_state, q @ k.mT * between, k.mT * between[..., -1:, :], v, from_state[..., -1:, :])
        state, outputs = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
        for index, (reads, within, writes, values, kept) in enumerate(zip(*(x.unbind(2) for x in parts), strict=True)):
            if erased:
                values = values - erased[index] @ state
            outputs.append(reads @ state + within @ values)
            state = kept * state + writes @ values
    return torch.cat(outputs, 2)[:, :, :length].transpose(1, 2).to(dtype)


def load_causal_conv1d() -> Convolution:
    from causal_conv1d import causal_conv1d_fn

    def convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, documents: Documents) -> Tensor:
        # seq_idx needs the channels last in memory, and the other strides in multiples of 8.
        channels_first = inputs.contiguous().mT
        ids = documents.document_ids
        output: Tensor = causal_conv1d_fn(channels_first, weight, bias, seq_idx=ids, activation="silu")
        return output.mT

    return convolve


def load_fla_scan() -> Scan:
    from fla.ops.simple_gla import chunk_simple_gla

    def run(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, documents: Documents) -> Tensor:
        bounds, on_host = documents.long_bounds
        row = _as_one_row(q, k, v, decay)
        output: Tensor = chunk_simple_gla(*row, scale=1.0, cu_seqlens=bounds, cu_seqlens_cpu=on_host)[0]
        return output.view(v.shape)

    return run


def load_fla_delta_rule() -> DeltaRule:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def run(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, documents: Documents) -> Tensor:
        bounds, on_host = documents.long_bounds
        output: Tensor = chunk_gated_delta_rule(
            *_as_one_row(q, k, v, decay, beta), use_qk_l2norm_in_kernel=True, cu_seqlens=bounds, cu_seqlens_cpu=on_host
        )[0]
        return output.view(v.shape)

    return run


def _as_one_row(*tensors: Tensor) -> list[Tensor]:
    return [tensor.flatten(0, 1)[None] for tensor in tensors]
