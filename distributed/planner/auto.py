"""The automatic layout: chooses the keys that a config leaves open, for the cards and nodes at hand.

The choice changes speed and memory alone. The global batch is planned before it, and it enters no fingerprint.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from llm_foundry.distributed.modeling.families import has_fast_path
from llm_foundry.distributed.modeling.freezing import freeze_weights
from llm_foundry.distributed.modeling.kernel_selection import DeviceInfo
from llm_foundry.distributed.planner.hardware import Hardware, detect_hardware
from llm_foundry.distributed.planner.layouts import CostEstimator, StepCost, UntraceableModel, get_usual_mfu
from llm_foundry.distributed.planner.workload import ModelSizes, Workload
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.batch_size import count_padding
from llm_foundry.distributed.training.plan import TrainingPlan
from llm_foundry.distributed.training_config import DEFAULT_MICRO_BATCH_ROWS, ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.logs import log

GUESSED_MICRO_TOKENS = 8192


def choose_layout(config: PretrainingConfig, plan: TrainingPlan, world: World) -> PretrainingConfig:
    """Return the config with every key of its layout set, the same on each rank. Every rank must call this."""
    given, seq_len = config.training, plan.mixture.seq_len
    # Without global_batch_tokens the global batch follows from the micro-batch, which is then not ours to choose.
    rows = given.per_device_train_batch_size if given.global_batch_tokens else given.micro_batch_rows
    training = replace(
        given,
        per_device_train_batch_size=rows,
        global_batch_tokens=plan.streams[-1].batch_rows * seq_len,
        gradient_accumulation_steps=None,
        bf16=DeviceInfo.detect(world.device, given.bf16).dtype == torch.bfloat16,
    )
    hardware = detect_hardware(world, config.parallel.network_gbits)
    run = plan.artifacts.config, training, config.parallel, hardware, world.size, seq_len, plan.artifacts.new_tokens
    training, parallel = world.broadcast(resolve_layout(*run))
    return replace(config, training=replace(training, bf16=given.bf16), parallel=parallel)


def resolve_layout(
    architecture: Any,
    training: TrainingConfig,
    parallel: ParallelConfig,
    hardware: Hardware | None,
    ranks: int,
    seq_len: int,
    new_tokens: Sequence[int] = (),
) -> tuple[TrainingConfig, ParallelConfig]:
    """Return the two sections with their open keys chosen, and log why. Without hardware, they are for CPUs."""
    if hardware is None:
        return _guess_layout(training, parallel, seq_len, is_large=False)
    model = build_empty_model(architecture)
    freeze_weights(model, training, new_tokens, torch.device("cpu"))
    card, reason = hardware.card, _find_obstacle(model, training)
    where = f"{ranks} x {card.name} of {card.gibibytes:g} GiB, {hardware.per_node} to a node"
    if not reason:
        work = Workload(ModelSizes.from_model(model), training, parallel, ranks, seq_len)
        try:
            cost = _find_best(CostEstimator(model, training, list(new_tokens), seq_len), work, hardware)
        except UntraceableModel:
            reason = "it does not run without real tensors"
        else:
            _explain(cost, hardware, where)
            return cost.work.training, cost.work.parallel
    training, parallel = _guess_layout(training, parallel, seq_len, _is_large(model, hardware))
    log.info(
        f"Layout for {where}: {parallel.strategy}, {training.micro_batch_rows} row(s) a pass, "
        f"{'with' if training.gradient_checkpointing else 'without'} gradient checkpointing. The open keys are a "
        f"cautious guess: this model's memory cannot be estimated, since {reason}."
    )
    return training, parallel


def complete_layout(estimator: CostEstimator, work: Workload, hardware: Hardware) -> Workload:
    """Return the layout that train.py would take, for an estimate. So it raises where `resolve_layout` goes on."""
    if _find_obstacle(model := estimator.model, work.training):
        training, parallel = _guess_layout(work.training, work.parallel, work.seq_len, _is_large(model, hardware))
        work = replace(work, training=training, parallel=parallel)  # which leaves the search nothing but to check it
    return _find_best(estimator, work, hardware).work


def _find_best(estimator: CostEstimator, work: Workload, hardware: Hardware) -> StepCost:
    assumed = replace(hardware, network_gbits=work.parallel.network_gbits or hardware.network_gbits)
    return estimator.find_best(work, assumed, get_usual_mfu(estimator.model))


def _find_obstacle(model: Any, training: TrainingConfig) -> str | None:
    """Return why a model may take far more memory than its estimate: it may keep all logits or attention scores."""
    if not has_fast_path(model):
        return f"{model.config.model_type} runs on transformers' own code"
    return "its attention is eager" if training.attn_implementation == "eager" else None


def _is_large(model: Any, hardware: Hardware) -> bool:
    """Tell whether the weights, with their gradients and AdamW's state, take over half of a card."""
    size = 4 * model.num_parameters() + 12 * model.num_parameters(only_trainable=True)
    return bool(size > hardware.card.gibibytes * 2**30 / 2)


def _guess_layout(
    training: TrainingConfig, parallel: ParallelConfig, seq_len: int, is_large: bool
) -> tuple[TrainingConfig, ParallelConfig]:
    """Set the open keys without an estimate: small passes, and sharding and recomputation for a large model."""
    if training.global_batch_tokens and not training.per_device_train_batch_size:
        rows = min(max(GUESSED_MICRO_TOKENS // seq_len, 1), DEFAULT_MICRO_BATCH_ROWS)
        training = replace(training, per_device_train_batch_size=rows)
    if training.gradient_checkpointing is None:
        layers = training.gradient_checkpointing_layers
        training = replace(training, gradient_checkpointing=is_large if layers is None else layers > 0)
    if is_large and not parallel.strategy:
        parallel = replace(parallel, strategy="fsdp")
    return training, parallel.with_defaults()


def _explain(cost: StepCost, hardware: Hardware, where: str) -> None:
    work = cost.work
    needed, allowed = cost.memory.total / 2**30, work.parallel.gpu_memory_utilization * hardware.card.gibibytes
    log.info(
        f"Layout for {where}: {work.accumulation} pass(es) of {work.training.micro_batch_rows} row(s), "
        f"{work.describe_layout()}."
    )
    if not cost.fits:  # an estimate stops no run
        log.warning(
            f"By the estimate no layout with the config's keys fits in {allowed:.1f} GiB. This is the smallest, with "
            f"{needed:.1f}. If memory runs out, leave the layout's keys open, take more GPUs, or share long rows "
            "with parallel.context."
        )
        return
    high, low = (cost.compute_seconds / seconds for seconds in cost.seconds)
    gbits = work.parallel.network_gbits or hardware.network_gbits
    network = f" at {gbits} Gbit/s a node (parallel.network_gbits)" * (work.ranks > hardware.per_node)
    log.info(
        f"By the estimate it is the fastest with the config's keys that fits: it takes {needed:.1f} of {allowed:.1f} "
        f"GiB, and computes for {low:.0%} to {high:.0%} of a step{network}. If memory runs out, lower "
        "parallel.gpu_memory_utilization."
    )
    if (idle := count_padding(work.step_tokens // work.seq_len, work.row_groups)) > 0.05:
        log.warning(f"The global batch's rows do not divide among the ranks, so {idle:.0%} of the work is padding.")
