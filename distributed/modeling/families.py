"""The model families whose layers the fast path replaces, and how to find those layers.

The tests compare each family here with transformers' own code. Any other runs on that code as it is.
"""

from typing import Any

from torch import nn

DENSE = {"gemma3_text", "granite", "llama", "mistral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "smollm3"}
WITH_EXPERTS = {"granitemoe", "mixtral", "olmoe", "qwen3_moe"}
HYBRID = {"granitemoehybrid", "qwen3_5_moe_text", "qwen3_5_text"}
FAMILIES = DENSE | WITH_EXPERTS | HYBRID
FAMILIES_WITH_EXPERTS = {family for family in FAMILIES if "moe" in family} | WITH_EXPERTS
# These rotate whole heads, as Liger's RoPE does. Qwen3.5 and Phi-3 may rotate a part.
FULLY_ROTATED = {"granite", "granitemoe", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3"}


def has_fast_path(model: Any) -> bool:
    return model.config.model_type in FAMILIES


def find_layers(model: Any, ending: str) -> list[Any]:
    """Return a known model's modules whose class ends so, such as `GatedDeltaNet`."""
    return [module for module in model.modules() if has_fast_path(model) and type(module).__name__.endswith(ending)]


def find_delta_layers(model: Any) -> list[Any]:
    return find_layers(model, "GatedDeltaNet")


def find_mamba_layers(model: Any) -> list[Any]:
    return find_layers(model, "MambaLayer")


def find_expert_layers(model: Any) -> list[tuple[Any, Any]]:
    """Return each router with its experts, whose weights are stacks of (experts, outputs, inputs)."""
    blocks = [block for block in model.modules() if isinstance(getattr(block, "experts", None), nn.Module)]
    blocks = blocks if has_fast_path(model) else []
    return [(block.router if hasattr(block, "router") else block.gate, block.experts) for block in blocks]


def has_experts(model: Any) -> bool:
    """Tell a mixture of experts of any family, known or not."""
    modules = model.named_modules()
    return any(name.endswith(".experts") or type(module).__name__.endswith("MoE") for name, module in modules)


def get_attention_windows(model: Any) -> list[int | None]:
    """Return, for each attention layer, how many tokens it looks back, or None for all."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    attending = (kind for kind in kinds if kind not in ("linear_attention", "mamba"))
    return [window if kind == "sliding_attention" else None for kind in attending]


def get_head_sizes(model: Any) -> tuple[int, int, int]:
    """Return the query heads, the key and value heads, and the size of one."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, size


def get_norm_offset(model: Any) -> float:
    """Return what the family's RMSNorm adds to its weight."""
    return 1.0 if model.config.model_type.startswith(("gemma", "qwen3_5")) else 0.0


def find_swiglu_layers(model: Any) -> list[Any]:
    """Return the feed-forward layers that are SwiGLU with separate projections."""
    uses_silu = getattr(model.config, "hidden_act", None) == "silu"
    return [layer for layer in find_layers(model, "MLP") if uses_silu and hasattr(layer, "gate_proj")]
