"""Export of a pretraining checkpoint's weights to Hugging Face's format."""

from pathlib import Path
from typing import Any

import torch

from llm_foundry.shared.models.checkpoints import check_files, load_tensors, merge_lora
from llm_foundry.shared.models.meta_model import allocate_weights, build_empty_model, named_persistent_tensors


def export_model(folder: Path, record: dict[str, Any], config: Any, target: Path, tokenizer: Any = None) -> None:
    """Check a checkpoint and write its model for from_pretrained, in one process. `tokenizer` gives the pad id."""
    check_files(folder, record)
    allocate_weights(model := build_empty_model(config), torch.device("cpu"))
    tensors = {f"model.{name}": each.detach() for name, each in named_persistent_tensors(model).items()}
    load_tensors(folder, tensors)
    merge_lora(folder, tensors)
    if tokenizer is not None and model.can_generate():
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(target, max_shard_size="5GB")
