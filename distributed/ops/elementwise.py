"""RMSNorm, SwiGLU and RoPE: what Liger fuses, for runs without torch.compile."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

Norm = Callable[[Tensor, Tensor, float, float], Tensor]
Gate = Callable[[Tensor, Tensor], Tensor]
Rotation = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def rms_norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    return inputs * torch.rsqrt(inputs.square().mean(-1, keepdim=True) + epsilon) * (offset + weight)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate (rows, heads, length, size) by angles of (rows, length, size), whose two halves are equal."""

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotate(q), rotate(k)


def load_liger_rms_norm() -> Norm:
    from liger_kernel.transformers.functional import liger_rms_norm as fused

    def norm(inputs: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        # Not in place: a norm that feeds a residual sum shares the incoming gradient.
        output: Tensor = fused(inputs, weight, epsilon, offset, "gemma" if offset else "llama", in_place=False)
        return output

    return norm


def load_liger_swiglu() -> Gate:
    from liger_kernel.transformers.functional import liger_swiglu as fused

    return cast(Gate, fused)


def load_liger_rope() -> Rotation:
    from liger_kernel.transformers.functional import liger_rope as fused

    return cast(Rotation, fused)
