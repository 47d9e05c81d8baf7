"""Training a part of a model: freezes the weights that `training.train_only` and `[lora]` leave out."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.lora import add_lora
from llm_foundry.distributed.modeling.new_rows import NewRows
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.new_tokens import NEW_TOKENS
from llm_foundry.shared.utils.errors import UserError

_LAYERS = re.compile(r"layers\[(?:(-?\d+)|(-?\d+)?:(-?\d+)?)\]")


def freeze_weights(
    model: Any, training: TrainingConfig, new_tokens: Sequence[int], device: torch.device
) -> NewRows | None:
    """Freeze a model that is not yet sharded, and add the parameters that are trained in place of frozen ones."""
    if not training.is_partial:
        return None
    patterns = [pattern for pattern in training.train_only if pattern != "new_tokens"]
    patterns += ["embeddings"] if training.lora and training.lora.train_embeddings else []
    trained = {weight for pattern in patterns for weight in _find_weights(model, pattern)}
    for weight in model.parameters():
        weight.requires_grad_(weight in trained)
    if training.lora:
        add_lora(model, training.lora)
    if "new_tokens" not in training.train_only:
        return None
    if not new_tokens:
        raise UserError(
            f'training.train_only has "new_tokens", but model.name_or_path has no {NEW_TOKENS} that lists any. '
            "merge/transplant.py writes it."
        )
    return NewRows(model, new_tokens, device)


def _find_weights(model: Any, pattern: str) -> list[nn.Parameter]:
    named, blocks = dict(model.named_parameters(remove_duplicate=False)), get_blocks(model)
    if pattern == "embeddings":
        modules = [model.get_input_embeddings(), model.get_output_embeddings()]
        found = [weight for module in modules if module is not None for weight in module.parameters()]
    elif match := _LAYERS.fullmatch(pattern):
        index, start, stop = (int(part) if part else None for part in match.groups())
        chosen = blocks[start:stop] if index is None else blocks[index : index + 1 or None]
        found = [weight for block in chosen for weight in block.parameters()]
    else:  # whole parts of a name, so that layers.1 is not layers.10
        found = [weight for name, weight in named.items() if fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    if not found:
        raise UserError(
            f"training.train_only: '{pattern}' matches no parameter. Give new_tokens, embeddings, some of the "
            f"{len(blocks)} layers as in layers[:2] or layers[-2:], or a part of a name such as {list(named)[1]}."
        )
    return found
