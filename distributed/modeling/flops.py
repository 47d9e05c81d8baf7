"""FLOPs per token and active parameters, for MFU and for planning."""

from typing import Any

import torch

from llm_foundry.distributed.modeling import families
from llm_foundry.distributed.modeling.gpu_specs import find_gpu_spec


def count_active_parameters(model: Any) -> int:
    """Return the parameters less the experts that a token does not choose."""
    stacks = [(router, each) for router, experts in families.find_expert_layers(model) for each in experts.parameters()]
    idle = sum(weight.numel() // len(weight) * (len(weight) - router.top_k) for router, weight in stacks)
    return int(model.num_parameters() - idle)


def count_flops_per_token(model: Any, seq_len: int) -> float | None:
    """Return the forward and backward FLOPs as docs/training.md counts them, or None for unknown kinds of layer."""
    config = model.config.get_text_config()
    unusual = any(weight.ndim > 2 for weight in model.parameters()) and not families.has_fast_path(model)
    if unusual or not getattr(config, "num_attention_heads", None):
        return None
    embedding, head = (model.get_input_embeddings().weight, getattr(model.get_output_embeddings(), "weight", None))
    multiplied = count_active_parameters(model) - (0 if embedding is head else embedding.numel())
    heads, _, head_size = families.get_head_sizes(model)
    attended = sum(min(window or seq_len, seq_len) for window in families.get_attention_windows(model))
    # A state is written and read, and the delta rule reads it once more: 2 FLOPs an entry each, and 4 backward.
    delta = sum(18 * each.num_v_heads * each.head_k_dim * each.head_v_dim for each in families.find_delta_layers(model))
    mamba = sum(12 * each.num_heads * each.ssm_state_size * each.head_dim for each in families.find_mamba_layers(model))
    return float(6 * multiplied + 12 * heads * head_size * attended + delta + mamba)


def get_peak_token_rate(model: Any, seq_len: int, device: torch.device, ranks: int) -> float | None:
    card = find_gpu_spec(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    cost = count_flops_per_token(model, seq_len)
    return card.flops * ranks / cost if card and cost else None
