"""From a checkpoint to a folder that transformers' `from_pretrained` loads."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from llm_foundry.distributed.modeling.architecture import empty_model
from llm_foundry.distributed.modeling.weights import allocate, stored_tensors
from llm_foundry.distributed.training.checkpoints import Checkpoint


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    """Return a model's tensors under their names in a checkpoint."""
    return {f"model.{name}": tensor.detach() for name, tensor in stored_tensors(model).items()}


def export_model(checkpoint: Checkpoint, target: Path) -> None:
    """Reading the checkpoint, not the live model, needs one process only, whatever wrote it."""
    model = empty_model(AutoConfig.from_pretrained(checkpoint.folder))
    allocate(model, torch.device("cpu"))
    checkpoint.load(weights_of(model))
    if (checkpoint.folder / "tokenizer_config.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder)
        tokenizer.save_pretrained(target)
        if model.can_generate():
            model.generation_config.pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(target, max_shard_size="5GB")
