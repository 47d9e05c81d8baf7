"""Putting a run together from its parts."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.feeding.batches import Collator
from llm_foundry.distributed.modeling.architecture import empty_model, model_config
from llm_foundry.distributed.modeling.checks import verify
from llm_foundry.distributed.modeling.flops import tokens_per_second_at_peak
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.modeling.weights import (
    allocate,
    fill,
    initial_tensors,
    pretrained_tensors,
    stored_tensors,
    weight_files,
)
from llm_foundry.distributed.parallel.world import World, join_world
from llm_foundry.distributed.training.checkpoints import Checkpoint, Saver, saved_steps
from llm_foundry.distributed.training.config import RunConfig
from llm_foundry.distributed.training.export import export_model, weights_of
from llm_foundry.distributed.training.loop import Progress, Trainer
from llm_foundry.distributed.training.metrics import METRICS, Metrics
from llm_foundry.distributed.training.optimizer import Optimizer
from llm_foundry.distributed.training.plan import Plan, make_plan
from llm_foundry.distributed.training.stopping import StopRequest
from llm_foundry.distributed.training.validation import Validator
from llm_foundry.shared.config import differences
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import exclusive
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.logs import log
from llm_foundry.shared.stage import Job, last_finished, run_stage
from llm_foundry.shared.tokenizer_files import load_tokenizer


def train(config: RunConfig, out: OutputOptions, stop: StopRequest) -> None:
    transformers_logging.disable_progress_bar()
    if config.download_only:
        _download(config)
        return
    world = join_world(config.training.use_cpu)
    plan = make_plan(config, world.size)
    reads = [dataset.folder for dataset in [*plan.mixture.datasets, *plan.validation]]
    reads += [Path(name) for name in (config.tokenizer, config.model.get("name_or_path")) if name]
    job = Job("distributed/train.py", plan.settings, [dataset.identity() for dataset in plan.mixture.datasets], reads)
    # A run is named by its first settings. It may replace its own finished model, and no other.
    run = plan.start.record["run"] if plan.start else job.fingerprint
    if plan.start and (finished := last_finished(out.output)) and finished.get("run") == run:
        job = replace(job, extends=finished["fingerprint"])
    for line in plan.data_table():
        log.info(line)

    def work(folder: Folder) -> dict[str, Any]:
        config.checkpoint.mkdir(parents=True, exist_ok=True)
        with exclusive(config.checkpoint / ".lock", config.checkpoint):
            metrics_path = folder.reserve(METRICS)
            done = _train(config, plan, world, stop, run, metrics_path)
            with folder.staging() as staged:
                export_model(Checkpoint.open(saved_steps(config.checkpoint)[-1]), staged)
        return {"kind": "model", "run": run, "counts": {"steps": done.step, "tokens": done.tokens}}

    run_stage(job, out, work)


def _download(config: RunConfig) -> None:
    if name := config.model.get("name_or_path"):
        model_config(config.model, 0, None)
        weight_files(name)
    if name := config.tokenizer or name:
        load_tokenizer(name)


def build_objective(config: RunConfig, plan: Plan, world: World) -> Objective:
    """Build the model with its first weights, or with room for those of the checkpoint."""
    training, on_gpu = config.training, world.device.type == "cuda"
    model = empty_model(plan.model_config)
    if training.gradient_checkpointing:
        if not model.supports_gradient_checkpointing:
            raise UserError(f"training.gradient_checkpointing: {model.config.model_type} does not support it.")
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # renamed
        enable()
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if on_gpu:
        torch.set_float32_matmul_precision("high" if training.tf32 else "highest")
    objective = Objective(model, has_bf16 if training.bf16 is None else training.bf16)
    allocate(model, world.device)
    pretrained = config.model.get("name_or_path")
    loaded = stored_tensors(model).keys() if plan.start or pretrained else set()
    fill(model, initial_tensors(plan.model_config, training.seed, lambda name: name not in loaded))
    if pretrained and not plan.start:
        fill(model, pretrained_tensors(plan.model_config, pretrained))
    return objective


def _train(config: RunConfig, plan: Plan, world: World, stop: StopRequest, run: str, metrics_path: Path) -> Progress:
    training, stream, start = config.training, plan.streams[-1], plan.start
    objective = build_objective(config, plan, world)
    optimizer = Optimizer(objective.model, training)

    def state() -> dict[str, torch.Tensor]:
        return weights_of(objective.model) | {f"optimizer.{name}": value for name, value in optimizer.state().items()}

    done = Progress()
    if start:
        start.load(state())
        done = Progress(**start.record["progress"])
        _log_resume(start, plan)
    verify(objective, world.device, plan.mixture.seq_len)
    log.info(
        f"{objective.model.num_parameters():,} parameters on {world.size} x {world.device.type} in "
        f"{'bfloat16' if objective.bf16 else 'float32'}: {plan.total_steps:,} steps of {stream.batch_rows:,} rows "
        f"of {plan.mixture.seq_len:,} tokens"
    )

    def add_files(folder: Path) -> None:
        plan.model_config.save_pretrained(folder)
        if plan.tokenizer is not None:
            plan.tokenizer.save_pretrained(folder)
        shutil.copyfile(metrics_path, folder / METRICS)

    saver = Saver(config.checkpoint, training.save_total_limit, add_files)
    record = {
        "run": run,
        "ranks": world.size,
        "settings": plan.settings,
        "streams": [asdict(each) for each in plan.streams],
    }
    rows = training.per_device_train_batch_size
    collate = Collator(plan.mixture.datasets, rows, world)
    peak_rate = tokens_per_second_at_peak(objective.model, plan.mixture.seq_len, world.device, world.size)
    Trainer(
        training=training,
        total_steps=plan.total_steps,
        world=world,
        objective=objective,
        optimizer=optimizer,
        batch_of=lambda step: collate(stream.batch(step)),
        validator=Validator(plan.validation, rows, training.eval_max_rows, world) if plan.validation else None,
        metrics=Metrics(metrics_path, start.folder / METRICS if start else None, world.device, done.tokens, peak_rate),
        save=lambda done: saver.save(state(), record | {"progress": asdict(done)}),
        stop=stop,
    ).run(done)
    return done


def _log_resume(start: Checkpoint, plan: Plan) -> None:
    log.info(f"Continuing from {start.folder}")
    changes = differences(start.record["settings"], plan.settings)
    for change in changes:
        log.info(f"Changed since then: {change}")
    if changes and start.step == plan.total_steps:
        log.warning("No step is left, so the changes do not affect the model. For a new run, change --checkpoint.")
