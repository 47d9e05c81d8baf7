"""FLOPs per token and active parameters, for MFU and for planning.

Forward and backward, a token costs 6 x the weights that it is multiplied with, or 4 x the frozen ones. Those are only
its own experts, and no untied input embedding. An attention layer adds 12 x heads x head size x the tokens attended to,
a Gated DeltaNet 18 x value heads x key size x value size, and a Mamba-2 layer 12 x heads x state size x head size.
Layers before the first trained weight cost their forward pass alone.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from llm_foundry.distributed.modeling import families
from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.gpu_specs import find_gpu_spec
from llm_foundry.shared.models.checkpoints import LORA, NEW_ROWS
from llm_foundry.shared.models.meta_model import is_masked_lm


@dataclass(frozen=True)
class ModelFlops:
    """The FLOPs that a model spends on documents."""

    per_token: float
    per_pair: float
    """In one layer, for a query and a key that it attends to."""
    windows: Counter[int | None]
    """How many attention layers have each."""
    causal: bool

    def count(self, document_lengths: Sequence[int]) -> float:
        lengths, pairs = np.array(document_lengths, np.float64), 0.0
        for window, layers in self.windows.items():
            seen = np.minimum(lengths, window or np.inf)
            # In causal attention the first tokens see fewer: 1, 2, and so on up to `seen`.
            pairs += layers * (lengths * seen - self.causal * seen * (seen - 1) / 2).sum()
        return float(self.per_token * lengths.sum() + self.per_pair * pairs)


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
    """Return the mean over a row that is a single document, or None for unknown kinds of layer."""
    if not (flops := count_model_flops(model, backward)):
        return None
    return flops.count([seq_len]) / seq_len if seq_len else flops.per_token


def count_model_flops(model: Any, backward: bool = True) -> ModelFlops | None:
    """Return what the model's tokens and attention cost, or None for unknown kinds of layer."""
    config = model.config.get_text_config()
    unusual = any(weight.ndim > 2 for weight in model.parameters()) and not families.has_fast_path(model)
    if unusual or not getattr(config, "num_attention_heads", None):
        return None
    head = model.get_output_embeddings()
    looked_up = set(model.get_input_embeddings().parameters()) - set(head.parameters() if head else ())
    weights = {name: weight for name, weight in model.named_parameters() if weight not in looked_up}
    multiplied = count_active_parameters(model, (each for name, each in weights.items() if not name.endswith(NEW_ROWS)))
    heads, _, head_size = families.get_head_sizes(model)
    windows, causal = Counter(families.get_attention_windows(model)), not is_masked_lm(model.config)
    # A state is written and read, and the delta rule reads it once more: 2 FLOPs an entry each.
    delta = sum(6 * each.num_v_heads * each.head_k_dim * each.head_v_dim for each in families.find_delta_layers(model))
    mamba = sum(4 * each.num_heads * each.ssm_state_size * each.head_dim for each in families.find_mamba_layers(model))
    if not backward:
        return ModelFlops(2 * multiplied + delta + mamba, 4 * heads * head_size, windows, causal)
    # The backward pass ends at the first weight that is trained.
    blocks, before = get_blocks(model), set(takewhile(lambda weight: not weight.requires_grad, model.parameters()))
    unreached = [block for block in blocks if before.issuperset(block.parameters())]
    reached = multiplied - sum(count_active_parameters(model, block.parameters()) for block in unreached)
    trained = count_active_parameters(model, (weight for weight in weights.values() if weight.requires_grad))
    passes = 3 - 2 * len(unreached) / max(len(blocks), 1)
    per_token = 2 * (multiplied + reached + trained) + passes * (delta + mamba)
    return ModelFlops(per_token, passes * 4 * heads * head_size, windows, causal)


def get_peak_flops(device: torch.device) -> float | None:
    card = find_gpu_spec(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return card.flops if card else None


def get_peak_token_rate(model: Any, seq_len: int, device: torch.device, ranks: int) -> float | None:
    """Return the tokens per second at an MFU of 100%, for rows that are single documents."""
    peak, cost = get_peak_flops(device), count_flops_per_token(model, seq_len)
    return peak * ranks / cost if peak and cost else None
