"""A model's config and weights, as llama.cpp names and orders them.

All families may have tied heads, a padded vocabulary, and linear or YaRN scaling of RoPE. _FAMILIES has the other
kinds.
"""

import math
from collections.abc import Iterator
from typing import Any

import gguf
import torch

from llm_foundry.shared.models.loading import SourceModel
from llm_foundry.shared.utils.errors import UserError

_Arch = gguf.MODEL_ARCH
# For each model_type: llama.cpp's architecture, and the kinds of RoPE that it has besides default, linear and yarn.
_FAMILIES: dict[str, tuple[gguf.MODEL_ARCH, tuple[str, ...]]] = {
    **dict.fromkeys(["llama", "mistral", "mixtral"], (_Arch.LLAMA, ("llama3", "longrope"))),
    "phi3": (_Arch.PHI3, ("longrope",)),
    "qwen2": (_Arch.QWEN2, ()),
    "qwen3": (_Arch.QWEN3, ()),
    "qwen3_moe": (_Arch.QWEN3MOE, ()),
}
# llama.cpp has these settings built in.
_FIXED = {"hidden_act": "silu", "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
_FIXED |= {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def check_architecture(source: SourceModel) -> None:
    config, model = source.config, source.layout.model
    if config.model_type not in _FAMILIES or not model.can_generate():
        raise UserError(
            f"--model {source.name} is a {type(model).__name__}. "
            f"GGUF is written only for causal language models of the types {', '.join(_FAMILIES)}."
        )
    if (kind := config.rope_parameters["rope_type"]) not in (
        "default",
        "linear",
        "yarn",
        *_FAMILIES[config.model_type][1],
    ):
        raise UserError(f"llama.cpp has no rope_type {kind} for a {config.model_type} model, such as {source.name}.")
    settings = config.to_dict() | config.rope_parameters
    for key, value in _FIXED.items():
        if settings.get(key) not in (None, value):
            raise UserError(f"{source.name} has {key} = {settings[key]}, but llama.cpp always computes with {value}.")


def get_architecture_name(config: Any) -> str:
    return gguf.MODEL_ARCH_NAMES[_FAMILIES[config.model_type][0]]


def get_context_length(config: Any) -> int:
    """llama.cpp has no sliding window for these families, so it is the same model only within one."""
    return int(min(config.max_position_embeddings, getattr(config, "sliding_window", None) or math.inf))


def add_model(writer: gguf.GGUFWriter, model: Any) -> None:
    """Add a float32 model. The writer keeps views of its weights, and copies only those that change their order."""
    config = model.config
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(get_context_length(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim := model.model.layers[0].self_attn.head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if experts := getattr(model.model.layers[0].mlp, "experts", None):
        writer.add_expert_count(len(experts.down_proj))
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(experts.down_proj.shape[-1])
    _add_rope(writer, config, model.model.rotary_emb)
    for name, tensor in _convert_weights(model, head_dim):
        writer.add_tensor(name, tensor.numpy())


def _add_rope(writer: gguf.GGUFWriter, config: Any, rotary: Any) -> None:
    rope, pairs = config.rope_parameters, len(rotary.original_inv_freq)
    kind, attention_factor = rope["rope_type"], rotary.attention_scaling
    writer.add_rope_dimension_count(2 * pairs)
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if kind in ("linear", "yarn"):
        factor = rope["factor"] or config.max_position_embeddings / rope["original_max_position_embeddings"]
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(factor)
        attention_factor /= 1 + 0.1 * math.log(factor) if kind == "yarn" else 1  # llama.cpp multiplies by this itself
    elif kind == "llama3":  # as a divisor for each frequency
        unscaled = rope["rope_theta"] ** -(torch.arange(pairs) / pairs)
        writer.add_tensor("rope_freqs.weight", (unscaled / rotary.original_inv_freq).numpy())
    elif kind == "longrope":
        for length in ("long", "short"):
            writer.add_tensor(f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"]).float().numpy())
    if not math.isclose(attention_factor, 1):
        writer.add_rope_scaling_attn_factors(attention_factor)


def _convert_weights(model: Any, head_dim: int) -> Iterator[tuple[str, torch.Tensor]]:
    architecture = _FAMILIES[model.config.model_type][0]
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # without a tied head, for which llama.cpp takes the embedding
        parts = {name: parameter.detach()}
        if name.endswith("experts.gate_up_proj"):  # (experts, 2 * intermediate, hidden)
            halves = (name.replace("gate_up_proj", f"{half}_proj.weight") for half in ("gate", "up"))
            parts = dict(zip(halves, parts[name].chunk(2, dim=1), strict=True))
        elif name.endswith("experts.down_proj"):
            parts = {f"{name}.weight": parts[name]}
        elif architecture == _Arch.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
            # transformers' RoPE pairs a head's first half with its second, and this architecture's pairs neighbours.
            parts[name] = parts[name].unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for part, tensor in parts.items():
            if not (renamed := names.get_name(part, try_suffixes=(".weight", ".bias"))):
                raise UserError(f"llama.cpp has no place for the weight {name}.")
            yield renamed, tensor
