"""muP (Yang et al., 2022) in initial weights and learning rates alone, so that the model stays a stock one.

In a model m times as wide as training.base_width, the hidden matrices start √m times smaller and AdamW moves them m
times more slowly. muP also divides the logits by m. Here the last norm does that: its gain starts at 1/m and moves m
times more slowly, which under Adam is the same, and leaves an output layer free to be tied to the embedding.

Routers and experts count as hidden matrices. Rate x weight decay stays as it is at the base width. Muon's rate is not
scaled, since its steps already suit any width. The logged rate is the config's.
"""

from typing import Any

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.families import FAMILIES
from llm_foundry.distributed.modeling.weights import Tensors
from llm_foundry.distributed.parallel.shards import is_expert_stack
from llm_foundry.shared.utils.errors import UserError

SCALABLE = FAMILIES - {"gemma3_text"}  # Gemma multiplies its embeddings by √width
LAST_NORM = "model.norm.weight"


def check_scalable(config: Any, base_width: int | None) -> None:
    if base_width and config.model_type not in SCALABLE:
        known = ", ".join(sorted(SCALABLE))
        raise UserError(f"training.base_width has no rule for {config.model_type}. Remove it, or take one of: {known}.")


def get_width_ratios(model: Any, base_width: int | None) -> dict[str, float]:
    """Return m for each weight that it scales: the last norm, and the layers' matrices that sum over a width."""
    if not base_width:
        return {}
    inside = {weight for block in get_blocks(model) for weight in block.parameters()}
    matrices = {weight for weight in inside if weight.ndim == 2 or is_expert_stack(weight)}
    names = [name for name, weight in model.named_parameters() if weight in matrices]
    return dict.fromkeys([*names, LAST_NORM], model.config.hidden_size / base_width)


def scale_initial_weights(weights: Tensors, ratios: dict[str, float]) -> Tensors:
    for name, value in weights:
        if name not in ratios:
            yield name, value
        elif name == LAST_NORM:  # a shift, since Qwen3.5 stores its gain less 1
            yield name, value - 1 + 1 / ratios[name]
        else:
            yield name, value / ratios[name] ** 0.5
