"""A run's settings: the config file's sections and the flags, checked before anything heavy loads."""

import argparse
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from llm_foundry.shared.config import apply_overrides, build, check_keys
from llm_foundry.shared.errors import UserError


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)


@dataclass(frozen=True)
class Training:
    """`[training]`, with the names of transformers' TrainingArguments wherever it has one."""

    per_device_train_batch_size: int = 8
    """Rows in one forward pass."""
    gradient_accumulation_steps: int | None = None
    global_batch_tokens: int | None = None
    """Tokens in one step, padding included. The accumulation is derived from it."""
    max_steps: int | None = None
    num_train_epochs: float | None = None
    """Used where max_steps is not given."""
    seed: int = 0

    optim: Literal["adamw", "adamw_torch", "adamw_torch_fused"] = "adamw"
    learning_rate: float = 3e-4
    weight_decay: float = 0.1
    """Not applied to embeddings, biases and norms."""
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    """0 turns clipping off."""

    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup", "warmup_stable_decay"] = "cosine"
    warmup_steps: int = 0
    min_lr_rate: float = 0.0
    """The last learning rate, as a share of the highest."""
    decay_ratio: float = 0.1
    """The share of all steps in which warmup_stable_decay decays."""
    decay_type: Literal["linear", "1-sqrt"] = "linear"

    logging_steps: int = 10
    eval_steps: int | None = None
    """Without it, validation follows save_steps. The last step is always validated."""
    eval_max_rows: int | None = None
    """Validate on a fixed random sample of this many rows of each set."""
    save_steps: int = 500
    save_total_limit: int | None = None
    """Keep only this many of the newest checkpoints."""

    use_cpu: bool = False
    bf16: bool | None = None
    """Without it, on wherever a GPU supports it. Weights and optimizer state stay in float32."""
    tf32: bool = True
    gradient_checkpointing: bool = False

    def __post_init__(self) -> None:
        may_be_zero = ("seed", "weight_decay", "adam_beta1", "max_grad_norm", "warmup_steps", "min_lr_rate")
        for key, value in asdict(self).items():
            if type(value) in (int, float):
                least = "0 or more" if key in may_be_zero else "above 0"
                _require(
                    value > 0 or (value == 0 and key in may_be_zero), f"training.{key} must be {least}, not {value}."
                )
        for key in ("adam_beta1", "adam_beta2"):
            _require(getattr(self, key) < 1, f"training.{key} must be below 1.")
        for key in ("min_lr_rate", "decay_ratio"):
            _require(getattr(self, key) <= 1, f"training.{key} is a share, so at most 1.")
        _require(
            not (self.global_batch_tokens and self.gradient_accumulation_steps),
            "Give training.global_batch_tokens or training.gradient_accumulation_steps, not both.",
        )


@dataclass(frozen=True)
class Parallel:
    """`[parallel]`. It changes speed and memory, never the result."""

    strategy: Literal["ddp", "fsdp"] = "ddp"
    replicate: int = 1
    expert: int = 1

    def __post_init__(self) -> None:
        _require(self.expert == 1, "parallel.expert must be 1: expert parallelism is not available.")
        _require(self.replicate >= 1, "parallel.replicate must be 1 or more.")


@dataclass(frozen=True)
class Source:
    """One of `[[data.sources]]`."""

    path: str
    weight: float | None = None
    """Its share of the tokens, relative to the other weights."""
    epochs: float | None = None
    """How many times it is seen in the whole run."""

    def __post_init__(self) -> None:
        given = [value for value in (self.weight, self.epochs) if value is not None]
        _require(len(given) < 2, f"data.sources: give {self.path} a weight or epochs, not both.")
        _require(
            all(value > 0 for value in given), f"data.sources: the weight or epochs of {self.path} must be above 0."
        )


@dataclass(frozen=True)
class RunConfig:
    model: dict[str, Any]
    training: Training
    parallel: Parallel
    sources: list[Source]
    validation: list[str]
    tokenizer: str | None
    checkpoint: Path
    download_only: bool = False


def resolve_config(args: argparse.Namespace) -> RunConfig:
    sections, where = args.sections, str(args.config or "--set")
    apply_overrides(sections, args.set or [])
    check_keys(sections, ["model", "training", "parallel", "data"], "--set")
    model, data = sections.get("model"), sections.get("data", {})
    _require(isinstance(model, dict) and bool(model), "The run has no [model]. Give --config a file that has one.")
    _require(isinstance(data, dict), f"{where}: [data] must be a section.")
    check_keys(data, ["sources"], f"{where} [data]")
    listed = data.get("sources", [])
    _require(isinstance(listed, list), f"{where}: write each source as [[data.sources]], in double brackets.")
    sources = [build(Source, source, f"{where} [[data.sources]]") for source in listed]
    if args.datasets:
        sources = [Source(path) for path in args.datasets]
    _require(bool(sources), "There is nothing to train on. Give --datasets, or [[data.sources]] in --config.")
    training = build(Training, sections.get("training", {}), f"{where} [training]")
    return RunConfig(
        model=model,
        training=training if args.seed is None else replace(training, seed=args.seed),
        parallel=build(Parallel, sections.get("parallel", {}), f"{where} [parallel]"),
        sources=sources,
        validation=args.validation or [],
        tokenizer=args.tokenizer,
        checkpoint=args.checkpoint,
        download_only=args.download_only,
    )
