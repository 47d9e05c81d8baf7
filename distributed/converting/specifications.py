"""A specifications.yaml of Polygl0t/llm-foundry as our config. Keys mean what that project's trainers do with them."""

import os
from dataclasses import dataclass, fields
from typing import Any, Literal

from llm_foundry.distributed.converting.conversion import FROM_ENVIRONMENT, SPEED_ONLY, ConvertedConfig
from llm_foundry.shared.utils.config import build, check_keys, convert
from llm_foundry.shared.utils.errors import UserError

_DROPPED = {
    "train_dataset_dir": "import these files with import_tokens.py, and give the packed rows as --datasets",
    "val_dataset_dir": "import these files too, and give them as --validation",
    "dataset_type": "import_tokens.py tells a format by its files",
    "cache_dir": "downloads go to HF_HOME",
    "pin_memory num_workers_for_dataloader prefetch_factor": "rows are read from mapped files, by a thread",
    "shuffle_dataset": "rows are always shuffled, by the seed",
    "chat_template_path": "save the template as chat_template.jinja in the tokenizer's folder",
    "attn_implementation torch_compile use_liger_kernel use_kernels static_graph": SPEED_ONLY,
    "enable_expert_parallelism": "it changes only speed and memory; parallel.expert takes a number of ranks",
    "mat_mul_precision": "tf32 overrides it there too",
    "mfu_type": "MFU follows from the model's config",
    "begin_new_stage": "it means something only with resume_from_checkpoint",
    "wandb_desc": "runs have no description",
    "sanity_check_num_samples": "--dummy-data makes its own rows",
}
_REFUSED = {
    "resume_from_checkpoint": "Its optimizer state and data position cannot be read here. Finish that run there. Or "
    "start anew from its weights: remove the key, set continual_pretraining, and give a step's folder as base_model",
    "eval_only": "Remove the key to convert the rest. distributed/validate.py validates a model without training",
    "sanity_check": "Remove the key to convert the rest, and give train.py --dummy-data SEQ_LEN",
}
_RENAMED = {
    "total_batch_size": "global_batch_tokens",
    "micro_batch_size": "per_device_train_batch_size",
    "eval_micro_batch_size": "per_device_eval_batch_size",
    "seed": "seed",
    "additional_mask_token_ids": "ignore_token_ids",
    "max_learning_rate": "learning_rate",
    "warmup_steps": "warmup_steps",
    "weight_decay": "weight_decay",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
    "max_grad_norm": "max_grad_norm",
    "tf32": "tf32",
    "gradient_checkpointing": "gradient_checkpointing",
    "checkpointing_steps": "save_steps",
}
_DIFFERENCES = [
    "A token attends only to its own document, and EOS is a target, so the model learns to stop. Losses will differ.",
    "A step has the same rows if they are as long as the model's max_position_embeddings, which was assumed there.",
    "Warmup starts at 0, two steps behind. The decay is one step behind.",
    "RMSNorm's weights get no weight decay.",
    "Weights and optimizer state stay in float32 under bf16, which takes more memory. plan.py tells what fits.",
]


@dataclass(frozen=True)
class Specifications:
    """The keys that have a meaning here, with their defaults there."""

    checkpoint_dir: str = "./checkpoints"
    stage_name: str = "S1"
    checkpointing_steps: int = 2000
    additional_mask_token_ids: list[int] | None = None
    path_to_model_config: str | None = None
    base_model: str | None = None
    tokenizer_name_or_path: str | None = None
    continual_pretraining: bool = False
    new_max_position_embeddings: int | None = None
    new_rope_theta: float | None = None
    rope_scale_factor: float | None = None
    total_batch_size: int = 524_288
    micro_batch_size: int = 32
    eval_micro_batch_size: int = 32
    num_train_epochs: float = 1
    max_steps: int | None = None
    seed: int = 1337
    optimizer_type: Literal["adamw", "muon_adam"] = "adamw"
    max_learning_rate: float = 1e-3
    min_learning_rate: float = 1e-4
    muon_learning_rate: float = 0.02
    warmup_steps: int = 1000
    lr_decay_type: str = "cosine"
    use_sqrt: bool = False
    lr_decay_iters_coef: float = 0
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    max_grad_norm: float = 1.0
    tf32: bool = False
    bf16: bool = False
    gradient_checkpointing: bool = False
    fsdp_mixed_precision: bool = True
    dp_shard: int | None = None
    full_shard: bool = True
    cpu_offload: bool = False
    explicit_prefetching: bool = False
    push_to_hub: bool = False
    hub_model_id: str | None = None
    wandb_id: str | None = None
    wandb_project: str | None = None


_MAPPED = [each.name for each in fields(Specifications)]
KEYS = {*_MAPPED, *" ".join(_DROPPED).split(), *_REFUSED, "hub_token", "wandb_token"}


def convert_specifications(values: dict[str, Any], where: str, is_fsdp: bool, ranks: int | None) -> ConvertedConfig:
    check_keys(values, sorted(KEYS), where)
    values = {key: None if value in ("NULL", "Null") else value for key, value in values.items()}  # as in PyYAML
    config = ConvertedConfig(differences=[*_DIFFERENCES])
    for key, advice in _REFUSED.items():
        given = values.get(key) or False
        if given if key == "resume_from_checkpoint" else convert(given, bool, f"{where}: {key}"):
            raise UserError(f"{where} sets {key}. {advice}.")
        config.drop(key, "it is off")
    for keys, reason in _DROPPED.items():
        config.drop(keys, reason)
    spec = build(Specifications, {key: value for key, value in values.items() if key in _MAPPED}, where)
    config.map("checkpoint_dir stage_name", "checkpoint", os.path.join(spec.checkpoint_dir, spec.stage_name))
    for key, name in _RENAMED.items():
        config.map(key, f"training.{name}", getattr(spec, key))
    config.map("", "training.logging_steps", 1)
    _convert_model(spec, config, where)
    _convert_schedule(spec, config, where)
    _convert_layout(spec, config, is_fsdp, ranks)
    _convert_tracking(spec, config, bool(values.get("hub_token")), bool(values.get("wandb_token")))
    return config


def _convert_model(spec: Specifications, config: ConvertedConfig, where: str) -> None:
    if not spec.continual_pretraining:
        if not (path := spec.path_to_model_config):
            raise UserError(f"{where} has neither path_to_model_config nor continual_pretraining.")
        if not path.endswith(".json") and not os.path.isdir(path):
            raise UserError(f"{where}: path_to_model_config is no folder here. Give the path of a config.json.")
        config.drop("new_max_position_embeddings new_rope_theta rope_scale_factor", "it needs continual_pretraining")
        config.drop("base_model", "without continual_pretraining, it is only the default tokenizer")
        file = os.path.join(path, "config.json") if os.path.isdir(path) else path
        config.map("path_to_model_config continual_pretraining", "model.config_file", file)
    elif not spec.base_model:
        raise UserError(f"{where}: continual_pretraining needs a base_model.")
    else:
        config.drop("path_to_model_config", "with continual_pretraining, the config is base_model's")
        config.map("base_model continual_pretraining", "model.name_or_path", spec.base_model)
        positions = spec.new_max_position_embeddings
        if positions is None and spec.rope_scale_factor is not None:  # despite its name, it leaves RoPE as it is
            from llm_foundry.distributed.modeling.architecture import load_pretrained_config

            positions = int(load_pretrained_config(spec.base_model).max_position_embeddings * spec.rope_scale_factor)
        config.map("new_max_position_embeddings rope_scale_factor", "model.max_position_embeddings", positions)
        config.map("new_rope_theta", "model.rope_theta", spec.new_rope_theta)
    config.map("tokenizer_name_or_path", "tokenizer", spec.tokenizer_name_or_path or spec.base_model)


def _convert_schedule(spec: Specifications, config: ConvertedConfig, where: str) -> None:
    config.map("max_steps", "training.max_steps", spec.max_steps)
    if spec.max_steps is None:
        config.map("num_train_epochs", "training.num_train_epochs", spec.num_train_epochs)
    else:
        config.drop("num_train_epochs", "max_steps decides")
    if (kind := spec.lr_decay_type.lower()) not in ("cosine", "wsd"):
        raise UserError(f"{where}: lr_decay_type is cosine or wsd, not '{spec.lr_decay_type}'.")
    decays = kind == "cosine" or spec.lr_decay_iters_coef > 0
    if not spec.max_learning_rate > 0 or (decays and spec.min_learning_rate > spec.max_learning_rate):
        raise UserError(
            f"{where}: max_learning_rate must be above 0, and at least min_learning_rate (1e-4 by default)."
        )
    share = float(f"{spec.min_learning_rate / spec.max_learning_rate:.12g}")
    config.drop("use_sqrt lr_decay_iters_coef", "the schedule has no wsd decay")
    config.drop("min_learning_rate", "the rate never decays")
    if decays:
        config.map("min_learning_rate", "training.min_lr_rate", share)
    if kind == "wsd" and decays:
        kind = "warmup_stable_decay"
        config.map("lr_decay_iters_coef", "training.decay_ratio", spec.lr_decay_iters_coef)
        config.map("use_sqrt", "training.decay_type", "1-sqrt" if spec.use_sqrt else "linear")
    config.map("lr_decay_type", "training.lr_scheduler_type", kind if decays else "constant_with_warmup")
    config.map("optimizer_type", "training.optim", "muon" if spec.optimizer_type == "muon_adam" else "adamw")
    if spec.optimizer_type == "adamw":
        config.drop("muon_learning_rate", "the optimizer is AdamW")
        return
    config.map("muon_learning_rate", "training.muon_learning_rate", spec.muon_learning_rate)
    config.differences.append("An untied output layer is trained by AdamW, at learning_rate, and not by Muon.")
    if decays and share:
        last = spec.muon_learning_rate * share
        config.differences.append(
            f"Muon's rate ends at {last:.3g}, the same share of its peak as AdamW's, and not at "
            f"{spec.min_learning_rate:.3g}. With min_lr_rate = 0, both end at 0."
        )


def _convert_layout(spec: Specifications, config: ConvertedConfig, is_fsdp: bool, ranks: int | None) -> None:
    config.map("bf16", "training.bf16", spec.bf16)
    if not is_fsdp:
        keys = "fsdp_mixed_precision dp_shard full_shard cpu_offload explicit_prefetching"
        config.drop(keys, "train_ddp.py ignores it; for train_fsdp.py's run, convert with --fsdp")
        return
    config.map("", "parallel.strategy", "fsdp")
    config.map("bf16 fsdp_mixed_precision", "training.bf16", spec.bf16 or spec.fsdp_mixed_precision)
    config.map("full_shard", "parallel.reshard_after_forward", spec.full_shard)
    config.map("cpu_offload", "parallel.cpu_offload", spec.cpu_offload)
    config.map("explicit_prefetching", "parallel.prefetch_layers", 2 if spec.explicit_prefetching else 0)
    if spec.dp_shard and (not ranks or ranks % spec.dp_shard):
        raise UserError(
            f"dp_shard is {spec.dp_shard}. Give --ranks, a multiple of that, to get the number of replicas."
        )
    config.map("dp_shard", "parallel.replicate", ranks // spec.dp_shard if ranks and spec.dp_shard else None)


def _convert_tracking(
    spec: Specifications, config: ConvertedConfig, has_hub_token: bool, has_wandb_token: bool
) -> None:
    """There, a service is used only if the file has its token."""
    config.drop("hub_token", FROM_ENVIRONMENT.format("HF_TOKEN"))
    config.drop("wandb_token", FROM_ENVIRONMENT.format("WANDB_API_KEY"))
    if spec.push_to_hub and spec.hub_model_id and has_hub_token:
        config.map("push_to_hub", "training.milestone_steps", spec.checkpointing_steps)
        config.map("hub_model_id", "tracking.hub_model_id", spec.hub_model_id)
        config.differences.append("Each upload is a branch of one private repository, and not a repository of its own.")
    else:
        config.drop("push_to_hub hub_model_id", "nothing is uploaded without these two and hub_token")
    if has_wandb_token:
        config.map("", "tracking.report_to", ["wandb"])
        config.map("wandb_project", "tracking.project", spec.wandb_project or "default")
        config.map("wandb_id", "tracking.run_name", spec.wandb_id and f"{spec.wandb_id}-{spec.stage_name}")
    else:
        config.drop("wandb_project wandb_id", "W&B is off without wandb_token; --wandb-project turns it on")
