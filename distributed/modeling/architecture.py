"""The model's config: builds a transformers config from `[model]`, and checks it."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig

from llm_foundry.distributed.modeling.families import FAMILIES
from llm_foundry.distributed.modeling.special_ids import check_placeholders, get_token_id, use_tokenizers_ids
from llm_foundry.shared.models.meta_model import build_empty_model, get_position_offset
from llm_foundry.shared.models.names import check_pretrained
from llm_foundry.shared.utils.config import check_keys, read_config
from llm_foundry.shared.utils.errors import UserError, first_line, suggest

_OWN_KEYS = ("model_type", "name_or_path", "config_file")
_ROPE_KEYS = ("rope_theta", "rope_scaling", "partial_rotary_factor")
_POSITIVE_KEYS = ("max_position_embeddings", "original_max_position_embeddings", "rope_theta", "factor")


def build_model_config(section: dict[str, Any], vocab_size: int, tokenizer: Any | None) -> Any:
    """Build the config from inline keys, on top of a `config_file` or the config of `name_or_path`."""
    values = {key: copy.deepcopy(value) for key, value in section.items() if key not in _OWN_KEYS}
    base = _read_base_values(section)
    if not (model_type := section.get("model_type") or base.get("model_type")):
        raise UserError('[model] needs model_type, such as "llama": its config_file has none.')
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        hint = suggest(str(model_type), CONFIG_MAPPING)
        raise UserError(f"[model]: unknown model_type '{model_type}'. {hint}".strip())
    kind = CONFIG_MAPPING[model_type]
    _check_keys(kind, values, base, "[model]")
    for key in ("model_type", "dtype", "torch_dtype", "quantization_config"):
        base.pop(key, None)
    _merge_rope(base, values)
    if "name_or_path" not in section:
        is_nested = "text_config" in kind.sub_configs
        text_values = values.setdefault("text_config", base.get("text_config", {})) if is_nested else values
        for key, value in _get_tokenizer_values(kind, tokenizer, vocab_size).items():
            text_values.setdefault(key, max(value, base.get(key, 0)) if key == "vocab_size" else value)
    try:
        config = kind(**_merge_values(kind, base, values))
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"[model] is not a valid {model_type} config: {' '.join(str(error).split())}") from None
    if (size := config.get_text_config().vocab_size) < vocab_size:
        raise UserError(f"[model]: vocab_size is {size:,}, but the tokenizer has {vocab_size:,} tokens.")
    use_tokenizers_ids(config, tokenizer, section)
    if tokenizer is not None and config.get_text_config() is not config:
        check_placeholders(build_empty_model(config).config, tokenizer)  # some families build their text model alone
    return config


def change_positions(config: Any, changes: dict[str, Any]) -> Any:
    """Return the config with other RoPE settings or another max_position_embeddings, for the same weights."""
    kind, base, values = type(config), config.to_dict(), copy.deepcopy(changes)
    _check_keys(kind, values, base, config.model_type)
    _check_positions(changes)
    try:
        _merge_rope(base, values)
        _complete_scaling(base, getattr(config, "rope_parameters", None) or {})
        changed = kind(**_merge_values(kind, base, values))
        old, new = ([weight.shape for weight in build_empty_model(each).parameters()] for each in (config, changed))
    except UserError:
        raise
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"These are no valid positions for {config.model_type}: {first_line(error)}") from None
    if old != new:
        raise UserError(f"{config.model_type} learns a vector for each position, so their number cannot change.")
    return changed


def _check_positions(values: dict[str, Any]) -> None:
    for key, value in values.items():
        if key in ("rope_scaling", "rope_parameters") and not isinstance(value, dict | None):
            raise UserError(f'{key} must be a table, such as {{ rope_type = "yarn", factor = 8.0 }}, not {value!r}.')
        if isinstance(value, dict):
            _check_positions(value)
        elif key in _POSITIVE_KEYS and not (type(value) in (int, float) and value > 0):
            raise UserError(f"{key} must be a number above 0, not {value!r}.")


def _complete_scaling(base: dict[str, Any], before: dict[str, Any]) -> None:
    """Scale RoPE from the length so far, where transformers would take the new one, and refuse what it would ignore."""
    rope = base.get("rope_parameters") or {}
    by_layer = [(own, before[key]) for key, own in rope.items() if isinstance(own, dict)]
    for new, old in by_layer or [(rope, before)]:
        if new.get("rope_type") in ("yarn", "longrope", "llama3"):
            new.setdefault("original_max_position_embeddings", base["max_position_embeddings"])
        elif new.get("rope_type") == "default" and (idle := new.keys() - {*old, *_ROPE_KEYS}):
            raise UserError(f"RoPE's '{min(idle)}' does nothing without a rope_type such as \"yarn\".")


def build_config_without_tokenizer(section: dict[str, Any], vocab_size: int) -> Any:
    """Return a config that is good for counting a model's size and work."""
    config = build_model_config(section, vocab_size, None)
    if getattr(text := config.get_text_config(), "pad_token_id", None) is None:
        text.pad_token_id = 1  # RoBERTa counts its positions from it
    return config


def get_user_keys(section: dict[str, Any]) -> set[str]:
    """Return the config's keys that the user wrote, inline or in `config_file`."""
    return {*section, *(_read_base_values(section) if "config_file" in section else ())}


def _read_base_values(section: dict[str, Any]) -> dict[str, Any]:
    if "config_file" in section:
        return read_config(Path(str(section["config_file"])))
    return dict(load_pretrained_config(str(name)).to_dict()) if (name := section.get("name_or_path")) else {}


def load_pretrained_config(name: str) -> Any:
    place, revision = check_pretrained(name, "The model")
    try:
        config = AutoConfig.from_pretrained(place, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"The model {name} cannot be loaded: {first_line(error)}.") from None
    if getattr(config, "quantization_config", None):  # its tensors keep their names, and mean nothing without scales
        raise UserError(f"The model {name} is quantised. Take its bf16 or float32 release.")
    return config


def _merge_rope(base: dict[str, Any], values: dict[str, Any]) -> None:
    """Change only the RoPE settings that are given. transformers would reset the rest, theta included."""
    if not isinstance(rope := base.get("rope_parameters"), dict):
        return
    flat = {key: values.pop(key) for key in _ROPE_KEYS if key in values}
    given = (flat.pop("rope_scaling", None) or {}) | (values.pop("rope_parameters", None) or {}) | flat
    if layer_types := [key for key, value in rope.items() if isinstance(value, dict)]:
        if given.keys() - set(layer_types):
            example = f"rope_parameters.{layer_types[0]}.rope_theta"
            raise UserError(f"[model]: this model has RoPE settings per kind of layer, such as {example}.")
        base["rope_parameters"] = {key: value and value | given.get(key, {}) for key, value in rope.items()}
    else:
        base["rope_parameters"] = rope | {"rope_type" if key == "type" else key: value for key, value in given.items()}


def _merge_values(kind: Any, base: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    merged = base | {kind.attribute_map.get(key, key): value for key, value in values.items()}
    for key in kind.sub_configs:
        if isinstance(base.get(key), dict) and key in values:
            merged[key] = base[key] | values[key]
    return merged


def _check_keys(kind: Any, values: dict[str, Any], base: dict[str, Any], where: str) -> None:
    """Refuse unknown keys. transformers takes any without a word, so a misspelt size would train another model."""
    known = {field.name for field in dataclasses.fields(kind)} | {*kind.attribute_map, *base, *_OWN_KEYS}
    known |= {"bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings"}
    known |= {"head_dim"} if kind.model_type in FAMILIES else set()  # some read it without declaring it
    check_keys(values, sorted(known | set(_ROPE_KEYS if "rope_parameters" in known else ())), where)
    for key, sub_kind in kind.sub_configs.items():
        if isinstance(values.get(key), dict) and dataclasses.is_dataclass(sub_kind):
            _check_keys(sub_kind, values[key], base.get(key) or {}, f"{where} {key}")


def _get_tokenizer_values(kind: Any, tokenizer: Any | None, vocab_size: int) -> dict[str, Any]:
    roles = ["bos", "eos", "pad"]
    if kind.model_type == "modernbert":  # or transformers warns of its defaults before they are replaced
        roles += ["cls", "sep"]
    return {"vocab_size": vocab_size} | {f"{role}_token_id": get_token_id(role, tokenizer) for role in roles}


def check_row_length(config: Any, seq_len: int) -> None:
    positions, why = getattr(config.get_text_config(), "max_position_embeddings", None) or 0, ""
    if offset := get_position_offset(build_empty_model(config)):
        positions, why = positions - offset, f" (they start after the pad id, {offset - 1})"
    if 0 < positions < seq_len:
        raise UserError(
            f"The rows have {seq_len:,} tokens, but the model has positions for {positions:,}{why}. "
            "Raise model.max_position_embeddings, or make shorter rows."
        )


def describe_config(config: Any) -> dict[str, Any]:
    """Return the config as JSON data, without what differs between two loads of one model."""
    values = json.loads(config.to_json_string(use_diff=False))
    varying = ("_name_or_path", "transformers_version", "architectures", "dtype")
    return {key: value for key, value in values.items() if key not in varying}


def get_blocks(model: Any) -> list[nn.Module]:
    """Return the model's layers: the members of its outermost lists of modules."""
    blocks: list[nn.Module] = []
    for child in model.children():
        blocks += list(child) if isinstance(child, nn.ModuleList) else get_blocks(child)
    return blocks
