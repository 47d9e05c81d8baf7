"""The sections of a config that say how a model is trained: `[training]`, `[lora]` and `[parallel]`."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Literal

from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.training.divergence import MAX_LOSS_RISE
from llm_foundry.shared.utils.errors import UserError

ATTENTION = ("auto", "flash_attention_2", "flash_attention_3", "flash_attention_4", "torch_varlen", "sdpa", "eager")

# An unmarked key of [training] bears on the weights, so another value makes another run.
_UNRECORDED = {"recorded": False}  # in no fingerprint
_SAME_RUN = {"same_run": True}  # in the fingerprint, but it may change without making another run

BATCH_KEYS = ("per_device_train_batch_size", "gradient_accumulation_steps", "global_batch_tokens")
DEFAULT_MICRO_BATCH_ROWS = 8


def require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)


@dataclass(frozen=True)
class LoraSettings:
    """`[lora]`, with the names of peft's LoraConfig and the defaults of post-training."""

    ALWAYS_RECORDED: ClassVar = ["r", "lora_alpha", "target_modules"]

    r: int = 16
    lora_alpha: float = 32.0
    lora_dropout: float = 0.0
    use_rslora: bool = False
    target_modules: str | list[str] = "all-linear"
    """Endings of the layers' names, or a regular expression for whole names."""
    train_embeddings: bool = False
    """The same as "embeddings" in training.train_only."""

    @property
    def scale(self) -> float:
        return self.lora_alpha / float(self.r**0.5 if self.use_rslora else self.r)

    def __post_init__(self) -> None:
        require(self.r > 0 and self.lora_alpha > 0, "lora.r and lora.lora_alpha must be above 0.")
        require(0 <= self.lora_dropout < 1, "lora.lora_dropout must be 0 or more, and below 1.")
        require(bool(self.target_modules), "lora.target_modules is empty.")
        if isinstance(self.target_modules, str):
            try:
                re.compile(self.target_modules)
            except re.error as error:
                raise UserError(f"lora.target_modules is neither a list nor a regular expression: {error}.") from None


@dataclass(frozen=True)
class TrainingConfig:
    """`[training]`, with the names of transformers' TrainingArguments wherever it has one."""

    # The first release's fingerprints hold these even at their defaults. A new key never joins them.
    ALWAYS_RECORDED: ClassVar = ["per_device_train_batch_size", "per_device_eval_batch_size"]
    ALWAYS_RECORDED += ["gradient_accumulation_steps", "global_batch_tokens", "max_steps", "num_train_epochs", "seed"]
    ALWAYS_RECORDED += ["ignore_token_ids", "masking_prob", "router_z_loss_coef", "router_balance", "optim"]
    ALWAYS_RECORDED += ["learning_rate", "muon_learning_rate", "weight_decay", "adam_beta1", "adam_beta2"]
    ALWAYS_RECORDED += ["adam_epsilon", "max_grad_norm", "max_skipped_steps", "lr_scheduler_type", "warmup_steps"]
    ALWAYS_RECORDED += ["min_lr_rate", "decay_ratio", "decay_steps", "decay_type", "logging_steps", "eval_steps"]
    ALWAYS_RECORDED += ["eval_max_rows", "save_steps", "save_total_limit", "milestone_steps", "use_cpu", "bf16"]
    ALWAYS_RECORDED += ["tf32", "gradient_checkpointing", "torch_compile", "torch_compile_backend"]
    ALWAYS_RECORDED += ["attn_implementation", "use_liger_kernel", "use_recurrent_kernels", "use_grouped_mm", "fp8"]
    ALWAYS_RECORDED += ["fp8_min_features", "fp8_emulate"]

    per_device_train_batch_size: int | None = None
    """Rows in one forward pass. Without it, the layout chooses them if global_batch_tokens is given, and else 8."""
    per_device_eval_batch_size: int | None = field(default=None, metadata=_SAME_RUN)
    gradient_accumulation_steps: int | None = None
    global_batch_tokens: int | None = None
    """Tokens in one step, padding included. The accumulation is derived from it."""
    max_steps: int | None = None
    num_train_epochs: float | None = None
    """Used where max_steps is not given."""
    max_minutes: float | None = field(default=None, metadata=_UNRECORDED)
    """Save and stop before this much time has passed since the script started."""
    seed: int = 0
    ignore_token_ids: list[int] = field(default_factory=list)
    """Never targets."""
    masking_prob: float = 0.15
    """The share of tokens that a masked language model predicts."""
    router_z_loss_coef: float = 0.0
    router_balance: Literal["exact", "previous_step"] = "exact"
    """Whose load the balance loss takes. With accumulation, the step's own costs an extra forward pass."""
    allow_unbalanced_experts: bool = field(default=False, metadata=_UNRECORDED)
    """Train experts that get no balance loss, although the router may then leave most of them unused."""
    train_only: list[str] = field(default_factory=list)
    """Freeze all but these: "new_tokens", "embeddings", layers as in "layers[-2:]", and parts of parameters' names."""
    lora: LoraSettings | None = None
    """The config's `[lora]`. It too freezes all that train_only does not name."""

    optim: Literal["adamw", "adamw_torch", "adamw_torch_fused", "muon"] = "adamw"
    learning_rate: float = 3e-4
    muon_learning_rate: float = 0.02
    """For the hidden matrices under Muon. All else stays with AdamW and learning_rate."""
    base_width: int | None = None
    """The hidden_size at which the rates and the weight decay were tuned. They then carry over to other widths."""
    weight_decay: float = 0.1
    """Not applied to embeddings, biases and norms."""
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0
    """0 turns clipping off."""
    max_skipped_steps: int = field(default=5, metadata=_SAME_RUN)
    """This many steps in a row whose gradient is not finite end the run."""
    max_loss_rise: float = field(default=MAX_LOSS_RISE, metadata=_UNRECORDED)
    """A run whose loss ends this far above its best, beyond its noise, has diverged."""

    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup", "warmup_stable_decay"] = "cosine"
    warmup_steps: int = 0
    min_lr_rate: float = 0.0
    """The last learning rate, as a share of the highest."""
    decay_ratio: float = 0.1
    """The share of all steps in which warmup_stable_decay decays."""
    decay_steps: int | None = None
    """The same as a number of steps, which wins."""
    decay_type: Literal["linear", "1-sqrt"] = "linear"

    logging_steps: int = field(default=10, metadata=_SAME_RUN)
    eval_steps: int | None = field(default=None, metadata=_SAME_RUN)
    """Without it, validation follows save_steps. The last step is always validated."""
    eval_max_rows: int | None = field(default=None, metadata=_SAME_RUN)
    """Validate on a fixed random sample of this many rows of each set."""
    save_steps: int = field(default=500, metadata=_SAME_RUN)
    save_total_limit: int | None = field(default=None, metadata=_SAME_RUN)
    """Keep only this many of the newest checkpoints, the milestones, and the last one before a divergence."""
    milestone_steps: int | None = field(default=None, metadata=_SAME_RUN)
    """A checkpoint at each multiple is kept for good, and from_pretrained loads it."""

    use_cpu: bool = field(default=False, metadata=_SAME_RUN)
    bf16: bool | None = None
    """Without it, on wherever a GPU supports it. Weights and optimizer state stay in float32."""
    tf32: bool = True
    gradient_checkpointing: bool | None = field(default=None, metadata=_SAME_RUN)
    """Compute layers again in the backward pass. Without it, as many as the memory demands."""
    gradient_checkpointing_layers: int | None = field(default=None, metadata=_UNRECORDED)
    """Do so for this many, from the first one on."""
    torch_compile: bool | None = field(default=None, metadata=_SAME_RUN)
    """This and the three use_… keys: without them, on wherever they work. True is an error where they do not."""
    torch_compile_backend: str = field(default="inductor", metadata=_SAME_RUN)
    attn_implementation: str = field(default="auto", metadata=_SAME_RUN)
    """One of ATTENTION, or a Flash Attention on the Hub."""
    use_liger_kernel: bool | None = field(default=None, metadata=_SAME_RUN)
    use_recurrent_kernels: bool | None = field(default=None, metadata=_SAME_RUN)
    use_grouped_mm: bool | None = field(default=None, metadata=_SAME_RUN)
    fp8: Literal["tensorwise", "rowwise"] | None = None
    fp8_min_features: int = 1024
    """Smaller layers lose more time to casting than they gain."""
    fp8_emulate: bool = False
    """Round as FP8 does without its hardware, slowly."""
    profile_step: int | None = field(default=None, metadata=_UNRECORDED)
    dataloader_num_workers: int = field(default=1, metadata=_UNRECORDED)
    """Threads that prepare batches ahead."""
    ddp_timeout: int = field(default=300, metadata=_UNRECORDED)
    """Seconds that a rank waits for the gradients of the others."""

    @property
    def is_partial(self) -> bool:
        """Whether some of the model is frozen."""
        return bool(self.train_only or self.lora)

    @property
    def micro_batch_rows(self) -> int:
        """The rows in one forward pass, unless the layout has yet to choose them."""
        return self.per_device_train_batch_size or DEFAULT_MICRO_BATCH_ROWS

    def count_batch_rows(self, groups: int) -> int:
        """Return a global batch's rows without global_batch_tokens, if so many groups of ranks each have their own."""
        return self.micro_batch_rows * groups * (self.gradient_accumulation_steps or 1)

    def count_recomputed(self, layers: int) -> int:
        """Return how many of a model's layers are computed again in the backward pass."""
        if self.gradient_checkpointing_layers is None:
            return layers if self.gradient_checkpointing else 0
        return min(self.gradient_checkpointing_layers, layers)

    def to_settings(self, recorded: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the keys of a fingerprint. Those left to the layout stay as the run has `recorded` them."""
        before, settings = recorded or {}, settings_of(self, EXCLUDED_FROM_FINGERPRINT)
        if self.gradient_checkpointing is None:
            settings["gradient_checkpointing"] = before.get("gradient_checkpointing", False)
        if self.per_device_train_batch_size is None:
            rows = before.get("per_device_train_batch_size") if self.global_batch_tokens else None
            settings["per_device_train_batch_size"] = rows or DEFAULT_MICRO_BATCH_ROWS
        return settings

    def is_milestone(self, step: int) -> bool:
        return self.milestone_steps is not None and step % self.milestone_steps == 0

    def __post_init__(self) -> None:
        may_be_zero = {"seed", "weight_decay", "adam_beta1", "max_grad_norm", "warmup_steps", "min_lr_rate"}
        may_be_zero |= {"dataloader_num_workers", "router_z_loss_coef", "gradient_checkpointing_layers"}
        for key, value in asdict(self).items():
            if type(value) in (int, float):
                least = "0 or more" if key in may_be_zero else "above 0"
                if not (value > 0 or (value == 0 and key in may_be_zero)):
                    raise UserError(f"training.{key} must be {least}, not {value}.")
        for key in ("adam_beta1", "adam_beta2"):
            require(getattr(self, key) < 1, f"training.{key} must be below 1.")
        for key in ("min_lr_rate", "decay_ratio", "masking_prob"):
            require(getattr(self, key) <= 1, f"training.{key} is a share, so at most 1.")
        if self.attn_implementation not in ATTENTION and "/" not in self.attn_implementation:
            raise UserError(f"training.attn_implementation is one of {', '.join(ATTENTION)}, or OWNER/NAME on the Hub.")
        require(bool(self.fp8) or not self.fp8_emulate, "training.fp8_emulate needs training.fp8.")
        require(not (self.base_width and self.lora), "training.base_width has no rule for [lora]. Remove one of them.")
        if (layers := self.gradient_checkpointing_layers) is not None:
            agrees = self.gradient_checkpointing in (None, layers > 0)
            require(agrees, f"training.gradient_checkpointing_layers = {layers} contradicts gradient_checkpointing.")
        if self.global_batch_tokens and self.gradient_accumulation_steps:
            raise UserError("Give training.global_batch_tokens or training.gradient_accumulation_steps, not both.")


EXCLUDED_FROM_FINGERPRINT = [key.name for key in fields(TrainingConfig) if key.metadata == _UNRECORDED]
EXCLUDED_FROM_RUN_NAME = [key.name for key in fields(TrainingConfig) if key.metadata == _SAME_RUN]


@dataclass(frozen=True)
class ParallelConfig:
    """`[parallel]`. It changes speed and memory, never the result. planner/auto.py chooses the keys that are None."""

    strategy: Literal["ddp", "fsdp"] | None = None
    replicate: int | None = None
    """With fsdp, the number of replicas that each shard the model: above 1, that is HSDP."""
    reshard_after_forward: bool | None = None
    """With fsdp: free a layer's weights after each use (ZeRO-3), or keep them for the whole step (ZeRO-2)."""
    cpu_offload: bool = False
    """With fsdp: keep weights, gradients and optimizer state in host memory."""
    prefetch_layers: int = 2
    """With fsdp: layers whose weights are gathered ahead."""
    expert: int | None = None
    """With fsdp: this many neighbouring ranks share out each layer's experts."""
    context: int = 1
    """This many neighbouring ranks share each row."""
    sync_each_batch: bool | None = None
    """With fsdp: reduce the gradients after each micro-batch, or keep them whole and reduce them once a step."""
    gpu_memory_utilization: float = 0.8
    """The share of a card that the chosen layout may fill. The rest is for CUDA, NCCL, fragments and our errors."""
    network_gbits: int | None = None
    """A node's link to the others, for that choice. Without it, what its InfiniBand or RoCE ports report."""

    @property
    def needs_fsdp(self) -> bool:
        return self.strategy == "fsdp" or (self.replicate or 1) > 1 or (self.expert or 1) > 1 or self.cpu_offload

    def with_defaults(self) -> "ParallelConfig":
        """Set the open keys without an estimate: DDP unless a key needs FSDP, and FSDP with the least memory."""
        return replace(
            self,
            strategy="fsdp" if self.needs_fsdp else "ddp",
            replicate=self.replicate or 1,
            expert=self.expert or 1,
            reshard_after_forward=self.reshard_after_forward is not False,
            sync_each_batch=self.sync_each_batch is not False,
        )

    def get_mesh_shape(self, ranks: int) -> tuple[int, int, int]:
        """Return the replicas, the shards of each, and the expert-parallel degree."""
        require(not ranks % self.context, f"parallel.context ({self.context}) must divide the ranks ({ranks}).")
        if not self.needs_fsdp or ranks == 1:
            return ranks, 1, 1
        replicas, degree = self.replicate or 1, self.expert or 1
        shards, rest = divmod(ranks, replicas)
        require(not rest, f"parallel.replicate ({replicas}) must divide the number of ranks ({ranks}).")
        require(not shards % degree, f"parallel.expert ({degree}) must divide a replica's ranks ({shards}).")
        return replicas, shards, degree

    def __post_init__(self) -> None:
        for key in ("expert", "context", "replicate", "network_gbits"):
            require(getattr(self, key) is None or getattr(self, key) >= 1, f"parallel.{key} must be 1 or more.")
        require(self.prefetch_layers >= 0, "parallel.prefetch_layers must be 0 or more.")
        require(0 < self.gpu_memory_utilization <= 1, "parallel.gpu_memory_utilization must be above 0, and at most 1.")
        if self.needs_fsdp:
            require(self.strategy != "ddp", 'parallel.replicate, expert and cpu_offload need strategy = "fsdp".')
