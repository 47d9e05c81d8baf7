"""Checks of whole models: against transformers' own code, FP8 against bfloat16, and layouts against DDP."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.loop import StepRunner, TrainState
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.training.world import World
from llm_foundry.tools.benchmarks.gpu import fixtures
from llm_foundry.tools.benchmarks.gpu.operations import check_muon
from llm_foundry.tools.benchmarks.gpu.results import CheckResult, run_each

LENGTHS = [37, 2, 153, 64]
# The same tokens in a longer document, and in more documents.
OTHER_LENGTHS = ([256], [8] * 32)


def check_models(world: World, task: str) -> Iterator[CheckResult]:
    def compare(*names: str) -> dict[str, Any]:
        return {name: partial(_compare_with_eager, world, name) for name in names}

    checks: dict[str, Callable[[str], Iterator[CheckResult]]]
    if task == "eager":
        checks = compare("dense", "windowed", "experts")
    elif task == "hybrids":
        checks = compare("Gated DeltaNet", "Mamba-2")
    elif task == "dense, compiled":
        checks = {task: partial(_check_compiled_dense, world)}
    elif task == "Muon":
        checks = {task: partial(check_muon, "models", world, ParallelConfig())}
    elif task == "context parallelism":
        checks = {f"{task}, compiled, in a group of one": partial(_check_context, "models", world)}
    elif task == "FP8":
        checks = {task: partial(_check_fp8, world)}
    else:
        settings: dict[str, Any] = _get_compile_settings(world) | {"gradient_checkpointing": True, "optim": "muon"}
        checks = {task: partial(_compare_with_eager, world, task.removesuffix(", compiled"), **settings)}
    return run_each("models", checks)


def _build_learner(model: Any, layout: ParallelLayout, **settings: Any) -> StepRunner:
    training = replace(TrainingConfig(bf16=True, lr_scheduler_type="constant", torch_compile=False), **settings)
    return fixtures.build_learner(model, training, layout, fixtures.make_micro_batch(0, 2, 1, LENGTHS))


def _get_compile_settings(world: World) -> dict[str, Any]:
    return {"torch_compile": True, "torch_compile_backend": fixtures.get_compile_backend(world)}


def _measure_errors(objective: Objective, world: World, lengths: list[int]) -> dict[str, tuple[float, float]]:
    """Compare packed rows with transformers' own code on each document alone. Returns the errors and their limits."""
    weights = list(objective.parameters())
    on_host = fixtures.make_micro_batch(0, objective.model.config.vocab_size, 2, lengths)
    loss = objective(on_host.to(world.device))
    ours, loss = torch.autograd.grad(loss, weights), loss.detach()
    if objective.context:
        for own_share in (loss, *ours):
            dist.all_reduce(own_share, group=objective.context.group)
    with objective.reference_mode():
        tensors = (on_host.input_ids, on_host.documents.positions, on_host.targets)
        parts = (tensor.split(lengths, 1) for tensor in tensors)
        alone = [MicroBatch.from_tensors(*part).to(world.device) for part in zip(*parts, strict=True)]
        own_loss = torch.stack([objective(document, objective.compute_plain_loss) for document in alone]).sum()
        own = torch.autograd.grad(own_loss, weights)
    error = torch.stack([(a - b).norm() for a, b in zip(ours, own, strict=True)]).norm()
    return {
        "loss_error": (abs(loss.item() / own_loss.item() - 1), 5e-3),
        "gradient_error": ((error / torch.stack([grad.norm() for grad in own]).norm()).item(), 0.1),
    }


def _compare_with_eager(world: World, name: str, title: str, **settings: Any) -> Iterator[CheckResult]:
    layout = ParallelLayout(ParallelConfig(), world)
    learner = _build_learner(fixtures.load_shallow_config(name, world), layout, **settings)
    objective = learner.objective
    try:
        verify_model(objective, world, sum(LENGTHS), packed_data=True)
        on_host = fixtures.make_micro_batch(0, objective.model.config.vocab_size, 2, LENGTHS)
        errors = _measure_errors(objective, world, LENGTHS)
        leak = _measure_leak(learner, on_host.to(world.device))
        yield CheckResult.from_limits("models", title, fixtures.describe_kernels(learner), **errors, leak=(leak, 0))
        yield _count_syncs(learner, on_host, f"{title}: waits for the GPU in a step")
    finally:
        objective.patches.undo()  # Liger's RoPE would stay in the family's module


def _check_compiled_dense(world: World, title: str) -> Iterator[CheckResult]:
    """The graphs must stay right for other documents without compiling again, and be whole if the kernel allows it."""
    model, layout = fixtures.load_shallow_config("dense", world), ParallelLayout(ParallelConfig(), world)
    learner, graphs = _build_learner(model, layout, **_get_compile_settings(world)), []
    counters.clear()
    for lengths in (LENGTHS, *OTHER_LENGTHS):
        errors = _measure_errors(learner.objective, world, lengths)
        graphs.append(counters["stats"]["unique_graphs"])
        name = f"{title}, {len(lengths)} document(s) a row"
        yield CheckResult.from_limits("models", name, fixtures.describe_kernels(learner), **errors)
    breaks = counters["graph_break"]
    limits = {"recompilations": (graphs[-1] - graphs[0], 0), "not_compiled": (int(not graphs[0]), 0)}
    if not (fixtures.on_gpu(world) and learner.objective.kernel_names["attention"] in ("sdpa", "flash_attention_4")):
        limits["breaks"] = (breaks.total(), 0)
    reasons = "; ".join(reason.partition("\n")[0] for reason in breaks)
    yield CheckResult.from_limits("models", f"{title}: graphs", reasons, **limits)
    on_host = fixtures.make_micro_batch(0, model.vocab_size, 2, LENGTHS)
    yield _count_syncs(learner, on_host, f"{title}: waits for the GPU in a step")


def _check_context(part: str, world: World, title: str) -> Iterator[CheckResult]:
    """Share the rows of a windowed model. On one card, a group of one still runs the all-to-alls."""
    layout = ParallelLayout(ParallelConfig(context=min(world.size, 4)), world)
    if world.size == 1:
        backend = "nccl" if fixtures.on_gpu(world) else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        layout.context_group = dist.group.WORLD
    try:
        training = TrainingConfig(bf16=True, **_get_compile_settings(world))
        objective = build_objective(fixtures.load_shallow_config("windowed", world), training, layout, None)
        yield CheckResult.from_limits(part, title, "", **_measure_errors(objective, world, LENGTHS))
    finally:
        if world.size == 1:
            dist.destroy_process_group()


def _measure_leak(learner: StepRunner, packed: MicroBatch) -> float:
    """Return the largest gradient that the other documents' losses send to the tokens of the first."""
    objective, embedded, targets = learner.objective, [], packed.targets.clone()
    targets[0, : LENGTHS[0]] = -100
    with objective.model.get_input_embeddings().register_forward_hook(lambda *passed: embedded.append(passed[-1])):
        (grad,) = torch.autograd.grad(objective(replace(packed, targets=targets)), embedded)
    return grad[0, : LENGTHS[0]].abs().max().item()


def _count_syncs(learner: StepRunner, on_host: MicroBatch, title: str) -> CheckResult:
    world = learner.layout.world
    if not fixtures.on_gpu(world):
        return CheckResult("models", title, "skipped", note="needs a GPU")
    batch = fixtures.make_batch([on_host], world)
    learner.train_step(1, batch, TrainState())  # kernels tune themselves at first
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        learner.train_step(2, batch, TrainState())
        torch.cuda.set_sync_debug_mode("default")
    places = [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
    used, older = learner.objective.kernel_names, torch.cuda.get_device_capability() < (9, 0)
    if "flash-linear-attention" in used.values() or ("grouped_product" in used and older):  # as training/loop.py lists
        return CheckResult("models", title, "measured", {"waits": len(places)}, ", ".join(sorted(set(places))))
    return CheckResult.from_limits("models", title, ", ".join(sorted(set(places))), waits=(len(places), 0))


def _check_fp8(world: World, title: str) -> Iterator[CheckResult]:
    model = fixtures.load_shallow_config("dense", world)
    plain = _train(world, model, ParallelConfig(), 60)
    for recipe in fixtures.FP8_RECIPES:
        settings, name = fixtures.get_fp8_settings(recipe, world), f"{title} {recipe}: 60 steps against bf16"
        if recipe == "rowwise":  # the speed is measured with the other compiled
            settings |= _get_compile_settings(world)
        if obstacle := fixtures.find_fp8_obstacle(recipe, world):
            yield CheckResult("models", name, "skipped", note=obstacle)
        else:
            yield _compare_losses("models", name, _train(world, model, ParallelConfig(), 60, **settings), plain)


def check_layouts(world: World) -> Iterator[CheckResult]:
    """Check on up to eight ranks what crosses between them. Then train the same batches under DDP and other layouts."""
    exchanges = {"DDP": ParallelConfig("ddp"), "FSDP": ParallelConfig("fsdp", replicate=max(world.size // 2, 1))}
    checks = {
        f"Muon's exchange under {name}": partial(check_muon, "layouts", world, each) for name, each in exchanges.items()
    }
    yield from run_each(
        "layouts", checks | {"context parallelism, compiled": partial(_check_context, "layouts", world)}
    )
    model = fixtures.load_shallow_config("experts", world)
    model.num_experts = 8 * world.size
    plain = _train(world, model, ParallelConfig(), 8, optim="muon")
    for name, parallel, settings in (
        ("expert parallelism", ParallelConfig("fsdp", expert=world.size), {"gradient_checkpointing": True}),
        ("offloading", ParallelConfig("fsdp", cpu_offload=True), {}),
        ("FP8 all-gather", ParallelConfig("fsdp"), fixtures.get_fp8_settings("tensorwise", world)),
    ):
        if obstacle := "fp8" in settings and fixtures.find_fp8_obstacle("tensorwise", world):
            yield CheckResult("layouts", name, "skipped", note=obstacle)
        else:
            found = _train(world, model, parallel, 8, optim="muon", **settings)
            yield _compare_losses("layouts", f"{name} against DDP, with Muon", found, plain)


def _train(world: World, model: Any, parallel: ParallelConfig, steps: int, **settings: Any) -> torch.Tensor:
    rates = {"learning_rate": 2e-4, "muon_learning_rate": 2e-3, "warmup_steps": steps // 4}
    layout, losses = ParallelLayout(parallel, world), []
    learner = _build_learner(model, layout, use_liger_kernel=False, **rates, **settings)
    for step in range(1, steps + 1):
        rows = fixtures.make_micro_batch(step * world.size + world.rank, model.vocab_size, 2, LENGTHS)
        losses += world.sum(learner.train_step(step, fixtures.make_batch([rows], world), TrainState())["loss"].item())
    return torch.tensor(losses)


def _compare_losses(part: str, name: str, found: torch.Tensor, plain: torch.Tensor) -> CheckResult:
    """Compare two loss curves. The gap is a share of the fall, so that a run which learns nothing cannot pass."""
    gap = (found - plain).abs().mean() / (plain[0] - plain[-1]).abs()
    return CheckResult.from_limits(part, name, loss_gap=(gap.item(), 0.05))
