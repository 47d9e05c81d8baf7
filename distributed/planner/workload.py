"""A run as the estimates see it: a model's sizes, a layout and a batch."""

from dataclasses import dataclass, replace
from typing import Any

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.families import find_expert_layers, get_attention_windows, get_head_sizes
from llm_foundry.distributed.training.optimizer import get_hidden_matrix_names
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig


@dataclass(frozen=True)
class ModelSizes:
    """Numbers of parameters, and of other things that take memory or travel."""

    dense: list[int]
    """Of each layer, without its experts."""
    experts: list[int]
    """Of each layer."""
    rest: int
    """The embedding, the output layer and the last norm."""
    for_muon: int
    largest: int
    width: int
    vocabulary: int
    experts_per_layer: int
    experts_per_token: int
    is_balanced: bool
    """Whether its routers have a balance loss."""
    attention_layers: int
    heads: tuple[int, int, int]
    """The query heads, the key and value heads, and the size of one."""
    frozen_layers: int
    """The first ones, which the backward pass does not reach."""
    trained: int
    """Those that are not frozen, and of them those in experts, outside the layers, and in the output layer."""
    trained_experts: int
    trained_rest: int
    trained_head: int

    @classmethod
    def from_model(cls, model: Any) -> "ModelSizes":
        routed, config = find_expert_layers(model), model.config.get_text_config()
        stacks = {weight for _, experts in routed for weight in experts.parameters()}
        layers = [list(block.parameters()) for block in get_blocks(model)]
        dense = [sum(weight.numel() for weight in layer if weight not in stacks) for layer in layers]
        experts = [sum(weight.numel() for weight in layer if weight in stacks) for layer in layers]
        trained = {weight for weight in model.parameters() if weight.requires_grad}
        matrices = [each.numel() for each in trained & set(map(model.get_parameter, get_hidden_matrix_names(model)))]
        head = model.get_output_embeddings()
        parts = trained, trained & stacks, trained.difference(*layers), trained & set(head.parameters() if head else ())
        counts = (sum(weight.numel() for weight in part) for part in parts)
        rest, top_k = model.num_parameters() - sum(dense) - sum(experts), routed[0][0].top_k if routed else 0
        per_layer, balanced = len(routed[0][0].weight) if routed else 0, routed and model.config.router_aux_loss_coef
        shape = config.hidden_size, config.vocab_size, per_layer, top_k, bool(balanced)
        attention = len(get_attention_windows(model)), get_head_sizes(model)
        embedding = model.get_input_embeddings().parameters()
        first = next((number for number, own in enumerate(layers) if trained.intersection(own)), len(layers))
        frozen = 0 if trained.intersection(embedding) else first
        return cls(dense, experts, rest, sum(matrices), max(matrices, default=0), *shape, *attention, frozen, *counts)

    @property
    def total(self) -> int:
        return sum(self.dense) + sum(self.experts) + self.rest


@dataclass(frozen=True)
class Workload:
    """A model's sizes with the settings and ranks that it would train with. Estimates need its layout's keys set."""

    sizes: ModelSizes
    training: TrainingConfig
    parallel: ParallelConfig
    ranks: int
    seq_len: int

    def with_micro_batch(self, rows: int) -> "Workload":
        return replace(self, training=replace(self.training, per_device_train_batch_size=rows))

    def with_recomputed(self, layers: int) -> "Workload":
        training = replace(self.training, gradient_checkpointing=layers > 0, gradient_checkpointing_layers=layers)
        return replace(self, training=training)

    def describe_layout(self) -> str:
        replicas, shards, degree = self.parallel.get_mesh_shape(self.ranks)
        parts = ["DDP" if self.ranks > 1 else "one GPU"]
        if self.sharded:
            parts = [f"FSDP as {replicas} replica(s) of {shards} shard(s)"]
            parts += [f"experts over {degree} ranks"] * (degree > 1)
            parts += [f"weights gathered {'for each use' if self.parallel.reshard_after_forward else 'once a step'}"]
            each = self.parallel.sync_each_batch and self.accumulation > 1
            parts += [f"gradients reduced {'after each pass' if each else 'once a step'}"]
        parts += [f"each row over {self.parallel.context} ranks"] * (self.parallel.context > 1)
        return ", ".join([*parts, f"{self.recomputed} of {len(self.sizes.dense)} layers recomputed"])

    @property
    def row_groups(self) -> int:
        """The groups of ranks that have rows of their own."""
        return max(self.ranks // self.parallel.context, 1)

    @property
    def step_tokens(self) -> int:
        rows = self.training.micro_batch_rows * (self.training.gradient_accumulation_steps or 1) * self.row_groups
        return self.training.global_batch_tokens or rows * self.seq_len

    @property
    def rank_rows(self) -> int:
        """The rows that a rank works on in a step. Where they do not divide, padding fills in."""
        return -(-self.step_tokens // (self.seq_len * self.row_groups))

    @property
    def rank_tokens(self) -> float:
        return self.rank_rows * self.seq_len / self.parallel.context

    @property
    def micro_tokens(self) -> float:
        """A rank's tokens in one pass."""
        return min(self.training.micro_batch_rows, self.rank_rows) * self.seq_len / self.parallel.context

    @property
    def accumulation(self) -> int:
        return -(-self.rank_rows // self.training.micro_batch_rows)

    @property
    def recomputed(self) -> int:
        """The layers that are computed again, which are the first ones."""
        return self.training.count_recomputed(len(self.sizes.dense))

    @property
    def counting_passes(self) -> int:
        """The extra forward passes of an exact balance loss."""
        return self.accumulation - 1 if self.sizes.is_balanced and self.training.router_balance == "exact" else 0

    @property
    def value_bytes(self) -> int:
        """Of a weight or an activation within a pass."""
        return 4 if self.training.bf16 is False else 2

    @property
    def sharded(self) -> bool:
        return self.parallel.needs_fsdp and self.ranks > 1
