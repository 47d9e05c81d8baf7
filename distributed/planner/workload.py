"""A run as the estimates see it: a model's sizes, a layout and a batch."""

from dataclasses import dataclass
from typing import Any

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.families import find_expert_layers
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
    experts_per_token: int
    is_balanced: bool
    """Whether its routers have a balance loss."""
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
        shape = config.hidden_size, config.vocab_size, top_k, bool(routed and model.config.router_aux_loss_coef)
        return cls(dense, experts, rest, sum(matrices), max(matrices, default=0), *shape, *counts)

    @property
    def total(self) -> int:
        return sum(self.dense) + sum(self.experts) + self.rest


@dataclass(frozen=True)
class Workload:
    """A model's sizes with the settings and ranks that it would train with."""

    sizes: ModelSizes
    training: TrainingConfig
    parallel: ParallelConfig
    ranks: int
    seq_len: int

    @property
    def micro_tokens(self) -> int:
        return self.training.per_device_train_batch_size * self.seq_len

    @property
    def accumulation(self) -> int:
        if tokens := self.training.global_batch_tokens:
            return -(-tokens // (self.micro_tokens * self.ranks))
        return self.training.gradient_accumulation_steps or 1

    @property
    def step_tokens(self) -> int:
        return self.training.global_batch_tokens or self.micro_tokens * self.ranks * self.accumulation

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
        return self.parallel.strategy == "fsdp" and self.ranks > 1
