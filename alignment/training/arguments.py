"""`[training]` and `[lora]` as TRL's and peft's own configs. Their keys pass through, but for those that we manage."""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any, get_type_hints

from peft import LoraConfig

from llm_foundry.alignment.run_config import PostTrainingConfig, RunControl
from llm_foundry.shared.models.device import has_fast_bfloat16
from llm_foundry.shared.scheduler.environment import get_rank_info
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.config import check_keys, check_type
from llm_foundry.shared.utils.errors import UserError, first_line, suggest
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes

DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "num_train_epochs": 1,
    "save_steps": 500,
    "save_total_limit": 2,  # so that a damaged checkpoint has one before it
    "ddp_timeout": 1800,
}
# Any other default of ours enters a fingerprint only where the user changes it, so that a new one leaves runs finished.
ALWAYS_RECORDED = ["seed", "num_train_epochs", "learning_rate", "assistant_only_loss", "beta", "loss_type"]
ALWAYS_RECORDED += ["center_rewards_coefficient", "num_generations", "max_completion_length", "disable_dropout"]
LORA_DEFAULTS = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}

_MANAGED = {
    "output_dir": "Give --output.",
    "report_to|run_name|project|trackio_.*|push_to_hub|hub_.*|log_completions_hub_repo": "Use [tracking].",
    "fsdp.*|deepspeed|parallelism_config|ddp_backend|local_rank": "Use [parallel].",
    "chat_template_path|eos_token|pad_token": "The chat template decides that. See --chat-template.",
    "teacher_model_(name_or_path|revision)": "Give --teacher.",
    "truncation_mode": "See --overlong.",
    "dataset_.*|completion_only_loss|remove_unused_columns": "Records are encoded before TRL sees them.",
    "(logging|eval|save)_strategy|do_(train|eval|predict)|eval_delay": "Give logging_steps, eval_steps or save_steps.",
    "resume_from_checkpoint|ignore_data_skip|save_only_model|save_on_each_node|enable_jit_checkpoint": (
        "The same command continues from the newest checkpoint."
    ),
    "load_best_model_at_end|metric_for_best_model|greater_is_better": "Keep models with training.milestone_steps.",
    "auto_find_batch_size": "It would change the global batch. Lower per_device_train_batch_size instead.",
    "use_vllm|vllm_mode|vllm_server_(base_url|host|port)|use_transformers_.*": "Give --rollouts.",
}
# These may change between two starts of one run. The batch's two factors are there as their product.
_OPERATIONAL = re.compile(
    r"logging_.*|log_.*|save_.*|eval_(steps|on_start)|per_device_.*|gradient_accumulation_steps|dataloader_(?!drop).*"
    r"|(gradient|activation)_checkpointing.*|activation_offloading|ddp_.*|torch_.*|vllm_(?!importance|structured).*"
    r"|precompute_ref_batch_size|use_cpu"
)
_ABOVE_ZERO = re.compile(
    r"per_device_.*|gradient_accumulation_steps|num_train_epochs|(logging|save|eval)_steps|save_total_limit|max_.*length"
    r"|temperature|r"
)
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # its name since transformers 5.23, and before
_NAMED_IN_HELP = ("loss_type", "f_divergence_type", "importance_sampling_level", "multi_objective_aggregation")


def check_training(kind: Any, given: dict[str, Any], own: dict[str, Any], where: str) -> None:
    """Refuse what TRL would ignore, or meet only once the model has loaded. `own` has a type for each key of ours."""
    known = {each.name: each for each in dataclasses.fields(kind) if each.init}
    check_keys(given, [*known, *own, *vars(RunControl())], where)
    for key, value in given.items():
        for pattern, advice in _MANAGED.items():
            if re.fullmatch(pattern, key):
                raise UserError(f"{where}: {key} cannot be set. {advice}")
        values = value if isinstance(value, list) else [value]
        wanted = own.get(key) or known[key].type
        _check_value(key, values if wanted == list[str] else value, wanted, where)
        if key in _NAMED_IN_HELP:  # TRL lists their values nowhere else
            names = re.findall(r"[`']+(\w+)[`']+", known[key].metadata["help"])
            if wrong := [each for each in values if each not in names]:
                raise UserError(f"{where}: {key} cannot be {wrong[0]!r}. {suggest(str(wrong[0]), names)}")
    if given.get("train_sampling_strategy") == "group_by_length":
        raise UserError(f"{where}: group_by_length would draw another order after a restart. Try padding_free.")
    for name in ("model_init_kwargs", "teacher_model_init_kwargs"):
        for key in {"token", "revision", "device_map"} & set(given.get(name) or ()):
            raise UserError(f"{where}: {name} cannot hold '{key}'. Download the model, and give its folder.")


def _check_value(key: str, value: Any, wanted: Any, where: str) -> None:
    check_type(value, wanted, f"{where}: {key}")  # and no conversion, since the value is hashed as it was given
    if type(value) in (int, float) and value <= 0 and _ABOVE_ZERO.fullmatch(key):
        raise UserError(f"{where}: {key} must be above 0, not {value}.")


def get_hashed_settings(training: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that the trained model depends on."""
    batch = training.get("per_device_train_batch_size", 8) * training.get("gradient_accumulation_steps", 1)
    counted = [key for key in training if key in ALWAYS_RECORDED or training[key] != defaults.get(key)]
    return {key: training[key] for key in counted if not _OPERATIONAL.fullmatch(key)} | {"rank_batch": batch}


def build_lora_config(config: PostTrainingConfig, task: str) -> Any:
    if config.lora is None:
        return None
    where, types = f"{config.where} [lora]", get_type_hints(LoraConfig) | {"train_embeddings": bool}
    check_keys(config.lora, types.keys() - {"task_type", "peft_type", "trainable_token_indices"}, where)
    for key, value in config.lora.items():
        _check_value(key, value, float if key == "lora_alpha" else types[key], where)
    values = {key: value for key, value in config.lora.items() if key != "train_embeddings"}
    if values.get("init_lora_weights", True) not in (True, "gaussian"):
        raise UserError(f'{where}: init_lora_weights must leave the model as it is. Give true or "gaussian".')
    if values.get("lora_bias"):
        raise UserError(f"{where}: lora_bias cannot be merged into layers that have no bias.")
    try:
        return LoraConfig(task_type=task, **LORA_DEFAULTS | values)
    except (ValueError, TypeError) as error:
        raise UserError(f"{where}: {first_line(error)}.") from None


def build_trl_config(kind: Any, values: dict[str, Any], config: PostTrainingConfig, world: World, logs: Path) -> Any:
    """Make TRL's config, which also sets accelerate up for these ranks."""
    on_gpu = world.device.type == "cuda"
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # an earlier run in this process leaves it set
    if world.size > 1:  # accelerate knows torchrun's variables, and not srun's
        os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), map(str, get_rank_info()), strict=True))
    usual = {
        "bf16": on_gpu and has_fast_bfloat16("cuda") and not values.get("fp16"),
        "dataloader_pin_memory": on_gpu,
        "eval_on_start": config.validates,
        "eval_steps": values["save_steps"],
        "per_device_eval_batch_size": values.get("per_device_train_batch_size", 8),
        "logging_nan_inf_filter": False,
    }
    if not on_gpu and not values.keys() & set(_CHECKPOINTING):
        usual[next(key for key in _CHECKPOINTING if key in kind.__dataclass_fields__)] = False
    fixed = {"output_dir": str(logs), "use_cpu": not on_gpu, "report_to": "none", "disable_tqdm": True}
    fixed["eval_strategy"] = "steps" if config.validates else "no"
    if config.parallel.strategy == "fsdp" and world.size > 1:
        sharding = {key: value for key, value in vars(config.parallel).items() if key != "strategy"}
        fixed |= {"fsdp": True, "fsdp_config": {"version": 2, **sharding}}
        # Or each rank would hold whole gradients until a step's last batch.
        usual["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    try:
        arguments = kind(**usual | values | fixed)
    except (ValueError, TypeError) as error:
        raise UserError(f"{config.where} [training]: {first_line(error)}.") from None
    if arguments.n_gpu > 1:
        log.warning(f"This process uses one of {arguments.n_gpu} GPUs. To use all, start it with torchrun.")
        require_attributes(arguments, "_n_gpu")
        arguments._n_gpu = 1
    return arguments
