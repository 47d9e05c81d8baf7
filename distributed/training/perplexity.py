"""Loss, perplexity and bits per byte of a finished model or a checkpoint."""

import json
import math
from pathlib import Path

from transformers import AutoConfig
from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.checkpointing.loader import find_checkpoint
from llm_foundry.distributed.dataloader.batches import Collator
from llm_foundry.distributed.dataloader.mixture import open_validation_datasets
from llm_foundry.distributed.modeling.architecture import load_pretrained_config
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.inputs import check_data
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training.validation import Validator, count_token_bytes, get_short_names
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.checkpoints import RECORD, list_checkpoints
from llm_foundry.shared.models.files import resolve_revision
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.tokens.dataset import get_max_length
from llm_foundry.shared.training.world import init_world


def print_scores(
    model: str, step: int | None, specs: list[str], tokenizer_name: str | None, training: TrainingConfig
) -> None:
    """Print a JSON line for each data set."""
    transformers_logging.disable_progress_bar()
    model = resolve_revision(model)
    from_checkpoint = step is not None or (Path(model) / RECORD).exists() or list_checkpoints(Path(model))
    checkpoint = find_checkpoint(Path(model), step) if from_checkpoint else None
    with init_world(training.use_cpu, training.ddp_timeout) as world:
        if checkpoint:
            checkpoint.check(world)
        architecture = AutoConfig.from_pretrained(checkpoint.folder) if checkpoint else load_pretrained_config(model)
        tokenizer = load_tokenizer(tokenizer_name or str(checkpoint.folder if checkpoint else model))
        datasets = open_validation_datasets(specs)
        masking = check_data(architecture, tokenizer, datasets, training)
        layout = ParallelLayout(ParallelConfig(), world)
        objective = build_objective(architecture, training, layout, checkpoint or model)
        verify_model(objective, world, get_max_length(datasets), any(dataset.packed for dataset in datasets))
        rows = training.micro_batch_rows
        collator = Collator(datasets, rows, world, masking)
        validator = Validator(datasets, collator, rows, training.eval_max_rows, count_token_bytes(tokenizer))
        for name, dataset in zip(get_short_names(datasets), datasets, strict=True):
            loss, targets, size = validator.sum_loss(objective, dataset)
            mean = loss / max(targets, 1)
            scores = {"loss": mean, "perplexity": math.exp(mean), "bits_per_byte": loss / math.log(2) / max(size, 1)}
            if world.is_main:
                print(json.dumps({"source": name, **scores, "tokens": int(targets), "bytes": int(size)}), flush=True)
