"""Building the trainer: creates, shards and loads the model, and joins it with the loop's other parts."""

from typing import Any

import torch

from llm_foundry.distributed.checkpointing.checkpoints import Checkpoint
from llm_foundry.distributed.checkpointing.export import weights_of
from llm_foundry.distributed.checkpointing.saver import Saver
from llm_foundry.distributed.dataloader.batches import Collator, PretrainingDataLoader
from llm_foundry.distributed.modeling import fast_path, fp8
from llm_foundry.distributed.modeling.checks import verify
from llm_foundry.distributed.modeling.families import expert_layers
from llm_foundry.distributed.modeling.flops import active_parameters, tokens_per_second_at_peak
from llm_foundry.distributed.modeling.kernel_selection import Kernels, Machine, select
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.modeling.routing import Routing
from llm_foundry.distributed.modeling.weights import fill, initial_tensors, pretrained_tensors
from llm_foundry.distributed.run_config import RunConfig, Training
from llm_foundry.distributed.training.loop import Trainer, training_state
from llm_foundry.distributed.training.optimizer import Optimizer
from llm_foundry.distributed.training.parallelize import Layout
from llm_foundry.distributed.training.plan import Plan
from llm_foundry.distributed.training.profiling import Speed
from llm_foundry.distributed.training.validation import Validator
from llm_foundry.shared.models.meta_model import allocate_weights, build_empty_model, named_persistent_tensors
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.training.driver import MetricsLogger
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def prepare(model: Any, training: Training, layout: Layout, kernels: Kernels | None = None) -> Objective:
    """Give a model that has no values yet its kernels, and shard it."""
    world = layout.world
    if world.device.type == "cuda":
        torch.set_float32_matmul_precision("high" if training.tf32 else "highest")
    machine = Machine.of(world.device, training.bf16)
    kernels = kernels or select(model, training, machine)
    if training.fp8:
        _convert_to_fp8(model, training.fp8, training, layout)
    routing = None
    if layers := expert_layers(model):
        coefs = model.config.router_aux_loss_coef, training.router_z_loss_coef
        routing = Routing(len(layers), len(layers[0][0].weight), world, *coefs, training.router_balance != "exact")
    patches = fast_path.install(model, kernels, routing, layout.exchange)
    if kernels.compiled:
        fast_path.compile_blocks(model, patches, training)
    if training.gradient_checkpointing:
        fast_path.checkpoint_blocks(model, patches)
    objective = Objective(model, machine.dtype == torch.bfloat16, patches, routing, kernels.names)
    layout.shard(objective)
    return objective


def _convert_to_fp8(model: Any, recipe: str, training: Training, layout: Layout) -> None:
    if not (layers := fp8.suited_layers(model, training.fp8_min_features)):
        raise UserError(
            f"training.fp8 would convert no layer: none has both sizes divisible by {fp8.MULTIPLE} and at least "
            f"training.fp8_min_features ({training.fp8_min_features:,}). So small a model is faster without FP8."
        )
    even = all(layer.out_features % layout.shards == 0 for layer in layers)
    gather = recipe == "tensorwise" and layout.shards > 1 and even
    share = sum(layer.weight.numel() for layer in layers) / active_parameters(model)
    fp8.convert(model, layers, recipe, training.fp8_emulate, gather)
    gathered = ", and are gathered in it" if gather else ""
    log.info(f"{len(layers)} layers with {share:.0%} of the active parameters multiply in FP8{gathered}")


def build_objective(
    architecture: Any, training: Training, layout: Layout, origin: Checkpoint | str | None
) -> Objective:
    """Build, shard and fill a model: from a checkpoint, from a pretrained model's name, or else from the seed."""
    objective, device = prepare(build_empty_model(architecture), training, layout), layout.world.device
    model = objective.model
    allocate_weights(model, torch.device("cpu") if layout.offloaded else device)
    for module in model.modules():  # FSDP offloads parameters only
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    loaded = set(named_persistent_tensors(model)) if origin else set()
    fill(model, initial_tensors(architecture, training.seed, lambda name: name not in loaded))
    if isinstance(origin, Checkpoint):
        origin.load(weights_of(model))
    elif origin:
        fill(model, pretrained_tensors(architecture, origin))
    if training.fp8:
        layout.world.wait_for_all()  # ranks finish loading at different times, and this is a collective
        fp8.refresh_scales(objective)
    return objective


def build_trainer(config: RunConfig, plan: Plan, layout: Layout, logger: MetricsLogger, stop: StopRequest) -> Trainer:
    training, world, stream = config.training, layout.world, plan.streams[-1]
    origin = plan.start or config.model.get("name_or_path")
    objective = build_objective(plan.description.config, training, layout, origin)
    model, seq_len = objective.model, plan.mixture.seq_len
    optimizer = Optimizer(model, training, layout)
    if plan.start:
        plan.start.load(training_state(objective, optimizer))
    verify(objective, world, seq_len, any(dataset.packed for dataset in [*plan.mixture.datasets, *plan.validation]))
    log.info(
        f"{model.num_parameters():,} parameters on {layout}, in {'bfloat16' if objective.bf16 else 'float32'}: "
        f"{plan.total_steps:,} steps of {stream.batch_rows:,} rows of {seq_len:,} tokens"
    )
    rows = training.per_device_train_batch_size
    collate = Collator(plan.mixture.datasets, rows, world, plan.masking, training.ignore_token_ids)
    validator = Validator(plan.validation, collate, training.per_device_eval_batch_size or rows, training.eval_max_rows)
    peak_rate = tokens_per_second_at_peak(model, seq_len, world.device, world.size)
    return Trainer(
        training=training,
        total_steps=plan.total_steps,
        layout=layout,
        objective=objective,
        loss_of=layout.wrap(objective, collate([(0, 0)] * rows * world.size).micro_batches[0].to(world.device)),
        optimizer=optimizer,
        dataloader=PretrainingDataLoader(stream, collate, training.dataloader_num_workers),
        validator=validator if plan.validation else None,
        logger=logger,
        saver=Saver(config.checkpoint, training.save_total_limit, world, logger, plan.description),
        run_record=plan.record(world.size),
        speed=Speed(world.device, plan.progress().tokens, peak_rate),
        stop=stop,
        profile_dir=config.checkpoint / "profile",
    )
