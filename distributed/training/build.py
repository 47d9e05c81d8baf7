"""Building the trainer: creates, shards and loads the model, and joins it with the loop's other parts."""

from collections.abc import Sequence
from typing import Any

import torch

from llm_foundry.distributed.checkpointing.export import get_model_tensors
from llm_foundry.distributed.checkpointing.loader import Checkpoint
from llm_foundry.distributed.checkpointing.saver import CheckpointSaver
from llm_foundry.distributed.dataloader.batches import Collator, PretrainingDataLoader
from llm_foundry.distributed.modeling import fast_path, fp8
from llm_foundry.distributed.modeling.activation_checkpointing import apply_activation_checkpointing
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.modeling.families import find_expert_layers
from llm_foundry.distributed.modeling.flops import count_active_parameters, count_model_flops, count_stock_parameters
from llm_foundry.distributed.modeling.freezing import freeze_weights
from llm_foundry.distributed.modeling.kernel_selection import DeviceInfo, Kernels, select_kernels
from llm_foundry.distributed.modeling.lora import iter_initial_lora
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.modeling.routing import RouterLoss
from llm_foundry.distributed.modeling.weights import copy_weights, iter_initial_weights, iter_pretrained_weights
from llm_foundry.distributed.modeling.width import get_width_ratios, scale_initial_weights
from llm_foundry.distributed.parallel.context_parallel import ContextParallel
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.training.loop import Pretrainer, get_training_tensors
from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training.plan import TrainingPlan
from llm_foundry.distributed.training.profiling import ThroughputMeter
from llm_foundry.distributed.training.validation import Validator, count_token_bytes
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.models.checkpoints import merge_lora
from llm_foundry.shared.models.meta_model import allocate_weights, build_empty_model, named_persistent_tensors
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.training.driver import MetricsLogger
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def parallelize_model(
    model: Any,
    training: TrainingConfig,
    layout: ParallelLayout,
    kernels: Kernels | None = None,
    new_tokens: Sequence[int] = (),
) -> Objective:
    """Give a model that has no values yet its kernels, freeze what is not trained, and shard it."""
    world = layout.world
    if world.device.type == "cuda":
        torch.set_float32_matmul_precision("high" if training.tf32 else "highest")
    machine = DeviceInfo.detect(world.device, training.bf16)
    kernels = kernels or select_kernels(model, training, machine)
    if training.fp8:
        _convert_to_fp8(model, training.fp8, training, layout)
    new_rows = freeze_weights(model, training, new_tokens, world.device)
    routing = None
    if layers := find_expert_layers(model):
        coefs = model.config.router_aux_loss_coef, training.router_z_loss_coef
        routing = RouterLoss(len(layers), len(layers[0][0].weight), world, *coefs, training.router_balance != "exact")
    context = ContextParallel(layout.context_group) if layout.context_group else None
    patches = fast_path.install_kernels(model, kernels, routing, layout.dispatcher, context)
    if kernels.compiled:
        fast_path.compile_blocks(model, patches, training)
    apply_activation_checkpointing(model, patches, training)
    objective = Objective(model, machine.dtype == torch.bfloat16, patches, routing, kernels, new_rows, context)
    layout.shard(objective)
    return objective


def _convert_to_fp8(model: Any, recipe: str, training: TrainingConfig, layout: ParallelLayout) -> None:
    if not (layers := fp8.find_convertible_layers(model, training.fp8_min_features)):
        raise UserError(
            f"training.fp8 would convert no layer: none has both sizes divisible by {fp8.MULTIPLE} and at least "
            f"training.fp8_min_features ({training.fp8_min_features:,}). So small a model is faster without FP8."
        )
    even = all(layer.out_features % layout.shards == 0 for layer in layers)
    gather = recipe == "tensorwise" and layout.shards > 1 and even
    share = sum(layer.weight.numel() for layer in layers) / count_active_parameters(model)
    fp8.convert(model, layers, recipe, training.fp8_emulate, gather)
    gathered = ", and are gathered in it" if gather else ""
    log.info(f"{len(layers)} layers with {share:.0%} of the active parameters multiply in FP8{gathered}")


def build_objective(
    architecture: Any,
    training: TrainingConfig,
    layout: ParallelLayout,
    origin: Checkpoint | str | None,
    new_tokens: Sequence[int] = (),
) -> Objective:
    """Build, shard and fill a model: from a checkpoint, from a pretrained model's name, or else from the seed."""
    model, device = build_empty_model(architecture), layout.world.device
    objective = parallelize_model(model, training, layout, new_tokens=new_tokens)
    allocate_weights(model, torch.device("cpu") if layout.offloaded else device)
    for module in model.modules():  # FSDP offloads parameters only
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    loaded = set(named_persistent_tensors(model)) if origin else set()
    initial = iter_initial_weights(architecture, training.seed, lambda name: name not in loaded)
    copy_weights(model, scale_initial_weights(initial, get_width_ratios(model, training.base_width)))
    if training.lora:
        copy_weights(model, iter_initial_lora(model, training.lora, training.seed))
    if isinstance(origin, Checkpoint):
        origin.load(tensors := get_model_tensors(model))
        if not training.lora:  # as in validate.py
            merge_lora(origin.folder, tensors)
    elif origin:
        copy_weights(model, iter_pretrained_weights(architecture, origin))
    if training.fp8 or objective.new_rows:
        layout.world.barrier()  # ranks finish loading at different times, and these are collectives
    if objective.new_rows:
        objective.new_rows.copy_from_model()
    if training.fp8:
        fp8.refresh_scales(objective)
    return objective


def build_trainer(
    config: PretrainingConfig, plan: TrainingPlan, layout: ParallelLayout, logger: MetricsLogger, stop: StopRequest
) -> Pretrainer:
    training, world, stream = config.training, layout.world, plan.streams[-1]
    origin = plan.start or config.model.get("name_or_path")
    objective = build_objective(plan.artifacts.config, training, layout, origin, plan.artifacts.new_tokens)
    model, seq_len = objective.model, plan.mixture.seq_len
    optimizer = ShardedOptimizer(model, training, layout)
    if plan.start:
        plan.start.load(get_training_tensors(objective, optimizer))
    is_packed = any(dataset.packed for dataset in [*plan.mixture.datasets, *plan.validation])
    verify_model(objective, world, seq_len, is_packed)
    precision = "bfloat16" if objective.bf16 else "float32"
    trained = f", {model.num_parameters(only_trainable=True):,} of them trained," if training.is_partial else ""
    steps = len(config.phase.steps) if config.phase else plan.total_steps
    log.info(
        f"{count_stock_parameters(model):,} parameters{trained} on {layout}, in {precision}: "
        f"{steps:,} steps of {stream.batch_rows:,} rows of {seq_len:,} tokens"
    )
    # No pass may be larger than a step's, for which the layout was chosen.
    rows = min(training.micro_batch_rows, -(-stream.batch_rows * config.parallel.context // world.size))
    collate = Collator(
        plan.mixture.datasets, rows, world, plan.masking, training.ignore_token_ids, config.parallel.context
    )
    tokenizer, eval_rows = plan.artifacts.tokenizer, training.per_device_eval_batch_size or rows
    sizes = count_token_bytes(tokenizer) if tokenizer is not None and plan.validation and not plan.masking else None
    validator = Validator(plan.validation, collate, eval_rows, training.eval_max_rows, sizes)
    return Pretrainer(
        training=training,
        total_steps=plan.total_steps,
        layout=layout,
        objective=objective,
        wrapped=layout.wrap(objective, collate([(0, 0)] * rows * collate.data_ranks).micro_batches[0].to(world.device)),
        optimizer=optimizer,
        phase=config.phase,
        dataloader=PretrainingDataLoader(stream, collate, training.dataloader_num_workers),
        validator=validator if plan.validation else None,
        logger=logger,
        saver=CheckpointSaver(config.checkpoint, training.save_total_limit, world, logger, plan.artifacts),
        run_record=plan.to_record(world.size),
        speed=ThroughputMeter(world, plan.get_initial_state().tokens, count_model_flops(model)),
        stop=stop,
        profile_dir=config.checkpoint / "profile",
    )
