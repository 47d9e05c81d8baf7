"""From a checkpoint to a folder that transformers' `from_pretrained` loads."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer

from llm_foundry.distributed.modeling.architecture import empty_model
from llm_foundry.distributed.modeling.weights import allocate, stored_tensors
from llm_foundry.distributed.parallel.shards import unwrapped
from llm_foundry.distributed.saving.checkpoints import Checkpoint, find_checkpoint
from llm_foundry.distributed.saving.generation import GenerationSettings
from llm_foundry.shared.files import digest
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.stage import Job, run_stage


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    """Return a model's tensors under their names in a checkpoint."""
    return {f"model.{name}": unwrapped(tensor) for name, tensor in stored_tensors(model).items()}


def tokenizer_of(checkpoint: Checkpoint) -> Any | None:
    saved = (checkpoint.folder / "tokenizer_config.json").exists()
    return AutoTokenizer.from_pretrained(checkpoint.folder) if saved else None


def export_weights(checkpoint: Checkpoint, target: Path) -> Any | None:
    """Write the model and return its tokenizer. One process can do it, whatever wrote the checkpoint."""
    model = empty_model(AutoConfig.from_pretrained(checkpoint.folder))
    allocate(model, torch.device("cpu"))
    checkpoint.load(weights_of(model))
    if (tokenizer := tokenizer_of(checkpoint)) is not None and model.can_generate():
        model.generation_config.pad_token_id = tokenizer.pad_token_id
    inherited = GenerationSettings.of(checkpoint.folder)
    model.save_pretrained(target, max_shard_size="5GB")
    if inherited:
        inherited.save_pretrained(target)
    return tokenizer


def export_into(checkpoint: Checkpoint, folder: Folder) -> dict[str, Any]:
    """Write the model and its tokenizer as a stage's files, and return the manifest's entries."""
    with folder.staging() as staged:
        if (tokenizer := export_weights(checkpoint, staged)) is not None:
            tokenizer.save_pretrained(staged)
    progress = checkpoint.record["progress"]
    counts = {"steps": progress["step"], "tokens": progress["tokens"], "skipped_steps": progress["skipped_steps"]}
    return {"kind": "model", "counts": counts}


def export_checkpoint(path: Path, step: int | None, out: OutputOptions) -> None:
    checkpoint = find_checkpoint(path, step)
    identity = digest([checkpoint.record[key] for key in ("run", "settings", "streams")])
    job = Job(
        "distributed/export.py", {"step": checkpoint.step}, [{"fingerprint": identity}], [path, checkpoint.folder]
    )
    run_stage(job, out, lambda folder: export_into(checkpoint, folder))
