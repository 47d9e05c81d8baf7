"""Forward passes for the recurrent layers of hybrids, on transformers' own weights, that respect documents."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import softplus

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.distributed.modeling.kernel_selection import Kernels


def gated_delta_net(kernels: Kernels, layer: Any, hidden_states: Tensor, documents: Documents, **_: Any) -> Tensor:
    mixed = kernels.convolution(layer.in_proj_qkv(hidden_states), layer.conv1d.weight[:, 0], None, documents)
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    q, k = (_per_head(part, layer.head_k_dim, layer.num_v_heads) for part in (q, k))
    beta = layer.in_proj_b(hidden_states).sigmoid()
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden_states).float() + layer.dt_bias)
    read = kernels.delta_rule(q, k, v.unflatten(-1, (-1, layer.head_v_dim)), decay, beta, documents)
    gated = layer.norm(read, layer.in_proj_z(hidden_states).view(read.shape))
    return cast(Tensor, layer.out_proj(gated.flatten(2)))


def mamba2(kernels: Kernels, layer: Any, hidden_states: Tensor, documents: Documents, **_: Any) -> Tensor:
    inner, states = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
    gate, mixed, steps = layer.in_proj(hidden_states).split([inner, layer.conv_dim, layer.num_heads], -1)
    mixed = kernels.convolution(mixed, layer.conv1d.weight[:, 0], layer.conv1d.bias, documents)
    x, k, q = mixed.split([inner, states, states], -1)  # k and q are the paper's B and C
    q, k = (_per_head(part, layer.ssm_state_size, layer.num_heads) for part in (q, k))
    x = x.unflatten(-1, (-1, layer.head_dim))
    steps = softplus(steps.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    read = kernels.scan(q, k, (x * steps[..., None]).to(x.dtype), -layer.A_log.float().exp() * steps, documents)
    gated = layer.norm((read + x * layer.D[:, None]).flatten(2), gate)
    return cast(Tensor, layer.out_proj(gated.to(hidden_states.dtype)))


def _per_head(shared: Tensor, size: int, heads: int) -> Tensor:
    """Give each of `heads` a copy of its group's vector."""
    return torch.unflatten(shared, -1, (-1, size)).repeat_interleave(heads * size // shared.shape[-1], 2)
