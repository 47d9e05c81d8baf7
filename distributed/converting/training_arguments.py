"""A [model] and transformers' TrainingArguments as [training], as roberta-pretrain has them, as our config."""

import math
from dataclasses import fields
from typing import Any

from llm_foundry.distributed.converting.conversion import FROM_ENVIRONMENT, SPEED_ONLY, ConvertedConfig
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.utils.config import check_keys, convert
from llm_foundry.shared.utils.errors import UserError, suggest

# Those of transformers that change the result, and are not ours.
DEFAULTS = {"learning_rate": 5e-5, "lr_scheduler_type": "linear", "weight_decay": 0.0, "adam_beta2": 0.999, "seed": 42}
_DROPPED = {
    "output_dir overwrite_output_dir": "give --checkpoint and --output",
    "resume_from_checkpoint ignore_data_skip": "the same command continues from the newest checkpoint",
    "do_train do_eval eval_strategy evaluation_strategy prediction_loss_only": "--validation turns validation on",
    "save_strategy save_safetensors": "a checkpoint is saved every save_steps",
    "logging_dir logging_strategy logging_first_step log_level disable_tqdm": "metrics go to metrics.jsonl",
    "report_to run_name": "--wandb-project or [tracking] turns a tracker on",
    "push_to_hub hub_model_id hub_strategy hub_private_repo": "tracking.hub_model_id turns uploads on",
    "hub_token": FROM_ENVIRONMENT.format("HF_TOKEN"),
    "dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers": "a thread reads mapped files",
    "dataloader_drop_last remove_unused_columns": "rows hold only tokens, and every step has a whole batch",
    "torch_compile_mode ddp_find_unused_parameters ddp_backend ddp_bucket_cap_mb": SPEED_ONLY,
    "gradient_checkpointing_kwargs": SPEED_ONLY,
    "fsdp fsdp_config deepspeed": '[parallel] with strategy = "fsdp" shards the model',
}
_OURS = [each.name for each in fields(TrainingConfig)]
FOREIGN_KEYS = {*" ".join(_DROPPED).split(), "warmup_ratio", "fp16"}


def convert_training_arguments(values: dict[str, Any], where: str, model_type: str) -> ConvertedConfig:
    check_keys(values, ["model", "training"], where)
    model, given = (
        convert(values.get(name, {}), dict[str, Any], f"{where} [{name}]") for name in ("model", "training")
    )
    config = ConvertedConfig(differences=["The seed gives other weights, another order and other masks."])
    for key, value in ({"model_type": model_type} | model).items():
        config.map(f"model.{key}", f"model.{key}", value)
    training = DEFAULTS | {"bf16": False, "max_steps": -1} | given
    if convert(training["max_steps"], int, f"{where}: max_steps") <= 0:
        training = {"num_train_epochs": 3} | training | {"max_steps": None}
    for key, value in training.items():
        if key in _OURS:
            config.map(f"training.{key}", f"training.{key}", value)
        elif key not in FOREIGN_KEYS:
            hint = suggest(key, [*_OURS, *FOREIGN_KEYS]) or "Remove it, if the run can do without."
            raise UserError(f"{where}: training.{key} has no counterpart here, and may change the result. {hint}")
    for keys, reason in _DROPPED.items():
        config.drop(" ".join(f"training.{key}" for key in keys.split()), reason)
    config.drop("training.fp16", "it is off")
    if convert(training.get("fp16") or False, bool, f"{where}: fp16"):
        config.map("training.fp16 training.bf16", "training.bf16", True)
        config.differences.append("Mixed precision is in bfloat16, and not in float16.")
    config.map("training.warmup_steps training.warmup_ratio", "training.warmup_steps", _count_warmup(training, where))
    return config


def _count_warmup(training: dict[str, Any], where: str) -> int:
    """warmup_steps comes before warmup_ratio, and is itself a ratio below 1. `constant` has no warmup there."""
    warmup = convert(training.get("warmup_steps") or training.get("warmup_ratio") or 0, float, f"{where}: the warmup")
    if not warmup or training["lr_scheduler_type"] == "constant":
        return 0
    if warmup < 1 and not training["max_steps"]:
        raise UserError(f"{where}: the warmup is a share of a run whose length is in epochs. Give it as warmup_steps.")
    return int(math.ceil(warmup * training["max_steps"]) if warmup < 1 else warmup)
