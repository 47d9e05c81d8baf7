"""FLOPs per token and active parameters, for MFU and for planning."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import torch

from llm_foundry.distributed.modeling import families
from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.gpu_specs import find_gpu_spec
from llm_foundry.shared.models.checkpoints import LORA, NEW_ROWS


def count_stock_parameters(model: Any) -> int:
    """Return the parameters of the exported model, without those that are trained in place of frozen ones."""
    return sum(weight.numel() for name, weight in model.named_parameters() if not name.endswith((*LORA, NEW_ROWS)))


def count_active_parameters(model: Any, weights: Iterable[torch.Tensor] | None = None) -> int:
    """Return the parameters, or those of `weights`, less the experts that a token does not choose."""
    layers = families.find_expert_layers(model)
    top_k = {stack: router.top_k for router, experts in layers for stack in experts.parameters()}
    weights = model.parameters() if weights is None else weights
    return sum(each.numel() // len(each) * top_k[each] if each in top_k else each.numel() for each in weights)


def count_flops_per_token(model: Any, seq_len: int, backward: bool = True) -> float | None:
    """Return the FLOPs as docs/architectures.md counts them, or None for unknown kinds of layer."""
    config = model.config.get_text_config()
    unusual = any(weight.ndim > 2 for weight in model.parameters()) and not families.has_fast_path(model)
    if unusual or not getattr(config, "num_attention_heads", None):
        return None
    head = model.get_output_embeddings()
    looked_up = set(model.get_input_embeddings().parameters()) - set(head.parameters() if head else ())
    weights = {name: weight for name, weight in model.named_parameters() if weight not in looked_up}
    multiplied = count_active_parameters(model, (each for name, each in weights.items() if not name.endswith(NEW_ROWS)))
    heads, _, head_size = families.get_head_sizes(model)
    attended = sum(min(window or seq_len, seq_len) for window in families.get_attention_windows(model))
    # A state is written and read, and the delta rule reads it once more: 2 FLOPs an entry each.
    delta = sum(6 * each.num_v_heads * each.head_k_dim * each.head_v_dim for each in families.find_delta_layers(model))
    mamba = sum(4 * each.num_heads * each.ssm_state_size * each.head_dim for each in families.find_mamba_layers(model))
    mixing = 4 * heads * head_size * attended + delta + mamba
    if not backward:
        return float(2 * multiplied + mixing)
    # The backward pass ends at the first weight that is trained.
    blocks, before = get_blocks(model), set(takewhile(lambda weight: not weight.requires_grad, model.parameters()))
    unreached = [block for block in blocks if before.issuperset(block.parameters())]
    reached = multiplied - sum(count_active_parameters(model, block.parameters()) for block in unreached)
    trained = count_active_parameters(model, (weight for weight in weights.values() if weight.requires_grad))
    return float(2 * (multiplied + reached + trained) + mixing * (3 - 2 * len(unreached) / max(len(blocks), 1)))


def get_peak_token_rate(model: Any, seq_len: int, device: torch.device, ranks: int) -> float | None:
    card = find_gpu_spec(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    cost = count_flops_per_token(model, seq_len)
    return card.flops * ranks / cost if card and cost else None
