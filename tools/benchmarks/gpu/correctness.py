"""Correctness checks: every kernel against the plain one, and whole models against transformers' own code."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling.checks import verify_model
from llm_foundry.distributed.modeling.kernel_selection import DeviceInfo, list_operations
from llm_foundry.distributed.training.loop import StepRunner, TrainState
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import first_line
from llm_foundry.tools.benchmarks.gpu import fixtures
from llm_foundry.tools.benchmarks.gpu.results import CheckResult, CheckStatus

LENGTHS = [37, 2, 153, 64]
RECIPES = ("tensorwise", "rowwise")


def check_kernels(world: World) -> Iterator[CheckResult]:
    """Try each candidate, also those that a better one would keep from being chosen."""
    machine = DeviceInfo.detect(world.device, True)
    for name in fixtures.SHALLOW:
        model = build_empty_model(fixtures.load_shallow_config(name, world))
        found = [*list_operations(model, TrainingConfig(), machine).items()]
        for recipe in RECIPES if name == "dense" else ():
            training = TrainingConfig(**fixtures.get_fp8_settings(recipe, world))
            found.append(("fp8", list_operations(model, training, machine)["fp8"]))
        for key, operation in found:
            for candidate in operation.candidates:
                verdict = operation.try_kernel(candidate, machine)
                status: CheckStatus = "passed" if verdict.kernel else "failed" if verdict.failure else "skipped"
                figures = vars(verdict.outcome) if verdict.outcome else {}
                note = verdict.failure or verdict.obstacle or "emulated" * (key == "fp8" and not machine.capability)
                label = f"{name}, {key.replace('_', ' ')}: {candidate.name}"
                yield CheckResult("kernels", label, status, figures, note)


def check_models(world: World) -> Iterator[CheckResult]:
    """Check each kind of model. Compiling takes long, so it comes once all else has its result."""
    checks: dict[str, Callable[[str], Iterator[CheckResult]]] = {
        name: partial(_compare_with_eager, world, name) for name in fixtures.SHALLOW
    }
    checks["FP8"] = partial(_check_fp8, world)
    for name in ("experts", "Gated DeltaNet"):
        settings: dict[str, Any] = _get_compile_settings(world) | {"gradient_checkpointing": True, "optim": "muon"}
        checks[f"{name}, compiled"] = partial(_compare_with_eager, world, name, **settings)
    for title, check in checks.items():
        try:
            yield from check(title)
        except Exception as error:  # the next model may not need the kernel that failed
            yield CheckResult("models", title, "failed", note=first_line(error))


def _build_learner(world: World, model: Any, parallel: ParallelConfig, **settings: Any) -> StepRunner:
    training = replace(TrainingConfig(bf16=True, lr_scheduler_type="constant", torch_compile=False), **settings)
    batch = fixtures.make_micro_batch(0, 2, 1, LENGTHS)
    return fixtures.build_learner(model, training, ParallelLayout(parallel, world), batch)


def _get_compile_settings(world: World) -> dict[str, Any]:
    """Return the settings for torch.compile. A CPU need not have a C++ compiler."""
    return {"torch_compile": True, "torch_compile_backend": "inductor" if fixtures.on_gpu(world) else "aot_eager"}


def _compare_with_eager(world: World, name: str, title: str, **settings: Any) -> Iterator[CheckResult]:
    learner = _build_learner(world, fixtures.load_shallow_config(name, world), ParallelConfig(), **settings)
    objective, weights = learner.objective, list(learner.objective.parameters())
    try:
        verify_model(objective, world, sum(LENGTHS), packed_data=True)
        on_host = fixtures.make_micro_batch(0, objective.model.config.vocab_size, 2, LENGTHS)
        packed = on_host.to(world.device)
        loss = objective(packed)
        ours = torch.autograd.grad(loss, weights)
        with objective.reference_mode():
            tensors = (on_host.input_ids, on_host.documents.positions, on_host.targets)
            parts = (tensor.split(LENGTHS, 1) for tensor in tensors)
            alone = [MicroBatch.from_tensors(*part).to(world.device) for part in zip(*parts, strict=True)]
            own_loss = torch.stack([objective(document, objective.compute_plain_loss) for document in alone]).sum()
            own = torch.autograd.grad(own_loss, weights)
        error = torch.stack([(a - b).norm() for a, b in zip(ours, own, strict=True)]).norm()
        yield CheckResult.from_limits(
            "models",
            title,
            fixtures.describe_kernels(learner),
            loss_error=(abs(loss.item() / own_loss.item() - 1), 5e-3),
            gradient_error=((error / torch.stack([grad.norm() for grad in own]).norm()).item(), 0.1),
            leak=(_measure_leak(learner, packed), 0),
        )
        yield _count_syncs(learner, on_host, f"{title}: waits for the GPU in a step")
    finally:
        objective.patches.undo()  # Liger's RoPE would stay in the family's module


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
    if "flash-linear-attention" in used.values() or ("grouped_product" in used and older):  # as docs/kernels.md lists
        return CheckResult("models", title, "measured", {"waits": len(places)}, ", ".join(sorted(set(places))))
    return CheckResult.from_limits("models", title, ", ".join(sorted(set(places))), waits=(len(places), 0))


def _check_fp8(world: World, title: str) -> Iterator[CheckResult]:
    model = fixtures.load_shallow_config("dense", world)
    plain = _train(world, model, ParallelConfig(), 60)
    for recipe in RECIPES:
        settings, name = fixtures.get_fp8_settings(recipe, world), f"{title} {recipe}: 60 steps against bf16"
        if recipe == "rowwise":  # the speed is measured with the other compiled
            settings |= _get_compile_settings(world)
        if obstacle := fixtures.find_fp8_obstacle(recipe, world):
            yield CheckResult("models", name, "skipped", note=obstacle)
        else:
            yield _compare_losses("models", name, _train(world, model, ParallelConfig(), 60, **settings), plain)


def check_layouts(world: World) -> Iterator[CheckResult]:
    """Train the same batches on up to eight ranks under DDP, and under the layouts that scaling does not use."""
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
    learner, losses = _build_learner(world, model, parallel, use_liger_kernel=False, **rates, **settings), []
    for step in range(1, steps + 1):
        rows = fixtures.make_micro_batch(step * world.size + world.rank, model.vocab_size, 2, LENGTHS)
        losses += world.sum(learner.train_step(step, fixtures.make_batch([rows], world), TrainState())["loss"].item())
    return torch.tensor(losses)


def _compare_losses(part: str, name: str, found: torch.Tensor, plain: torch.Tensor) -> CheckResult:
    """Compare two loss curves. The gap is a share of the fall, so that a run which learns nothing cannot pass."""
    gap = (found - plain).abs().mean() / (plain[0] - plain[-1]).abs()
    return CheckResult.from_limits(part, name, loss_gap=(gap.item(), 0.05))
