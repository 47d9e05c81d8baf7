"""Checks of single operations: every kernel and the loss against plain PyTorch, and Muon against one CPU."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.functional import cross_entropy, linear

from llm_foundry.distributed.modeling.fused_loss import CHUNK_LOGITS, LogitTransform, fused_cross_entropy
from llm_foundry.distributed.modeling.kernel_selection import DeviceInfo, list_operations
from llm_foundry.distributed.training.build import build_objective
from llm_foundry.distributed.training.optimizer import ShardedOptimizer, get_hidden_matrix_names
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX
from llm_foundry.shared.training.world import World
from llm_foundry.tools.benchmarks.gpu import fixtures
from llm_foundry.tools.benchmarks.gpu.results import CheckResult, CheckStatus, run_each

ODD_VOCABULARY = 50_257


def check_kernels(world: World) -> Iterator[CheckResult]:
    yield from _try_candidates(world)
    backend, capped = fixtures.get_compile_backend(world), LogitTransform(0.5, 3.0)
    checks = {
        "loss": partial(_check_loss, world, None, LogitTransform()),
        "loss, compiled": partial(_check_loss, world, backend, LogitTransform()),
        "loss, compiled, with a bias and a cap": partial(_check_loss, world, backend, capped),
    }
    yield from run_each("kernels", checks)


def _try_candidates(world: World) -> Iterator[CheckResult]:
    """Try each candidate, also those that a better one would keep from being chosen."""
    machine = DeviceInfo.detect(world.device, True)
    for name in fixtures.SHALLOW:
        model = build_empty_model(fixtures.load_shallow_config(name, world))
        found = [*list_operations(model, TrainingConfig(), machine).items()]
        for recipe in fixtures.FP8_RECIPES if name == "dense" else ():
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


def _get_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def _check_loss(world: World, backend: str | None, transform: LogitTransform, title: str) -> Iterator[CheckResult]:
    """Compare bfloat16 with float32, over a chunk and a shorter one, and a vocabulary that a GPU pads."""
    torch.manual_seed(0)
    tokens, width = CHUNK_LOGITS[world.device.type] // ODD_VOCABULARY + 99, 256 if fixtures.on_gpu(world) else 8
    shapes = [(tokens, width), (ODD_VOCABULARY, width)] + [(ODD_VOCABULARY,)] * bool(transform.cap)
    inputs = [(torch.randn(shape, device=world.device) * 1.5 / width**0.25).requires_grad_() for shape in shapes]
    hidden, weight, bias = *inputs[:2], inputs[2] if transform.cap else None
    targets = torch.randint(ODD_VOCABULARY, (tokens,), device=world.device)
    targets[::7] = IGNORE_INDEX
    with torch.autocast(world.device.type, torch.bfloat16):
        loss = fused_cross_entropy(hidden, weight, bias, targets, transform, compile_backend=backend)
    logits = linear(hidden, weight, bias) * transform.scale
    logits = transform.cap * torch.tanh(logits / transform.cap) if transform.cap else logits
    plain = cross_entropy(logits, targets, ignore_index=IGNORE_INDEX, reduction="sum")
    errors = map(_get_error, torch.autograd.grad(loss / tokens, inputs), torch.autograd.grad(plain / tokens, inputs))
    worst = torch.tensor(list(errors)).max().item()  # unlike Python's, this keeps a NaN
    limits = {"loss_error": (_get_error(loss.detach(), plain.detach()), 1e-3), "gradient_error": (worst, 0.02)}
    yield CheckResult.from_limits("kernels", title, "", **limits)


def check_muon(part: str, world: World, parallel: ParallelConfig, title: str) -> Iterator[CheckResult]:
    """Compare each matrix's update in bfloat16 with that of one process on the CPU, in float32."""
    model = fixtures.load_config("llama-50m", world, num_hidden_layers=2)

    def compute_updates(layout: ParallelLayout, bf16: bool) -> list[Tensor]:
        training = TrainingConfig(optim="muon", bf16=bf16, weight_decay=0, torch_compile=False, use_liger_kernel=False)
        built, generator = build_objective(model, training, layout, None).model, torch.Generator().manual_seed(0)
        for weight in built.parameters():
            grad = torch.randn(weight.shape, generator=generator).to(weight.device)
            if isinstance(weight, DTensor):
                grad = distribute_tensor(grad, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.grad = grad
            weight.detach().zero_()
        ShardedOptimizer(built, training, layout).step(1, 1.0)
        weights = (built.get_parameter(name).detach() for name in sorted(get_hidden_matrix_names(built)))
        return [(each.full_tensor() if isinstance(each, DTensor) else each).cpu() for each in weights]

    found = compute_updates(ParallelLayout(parallel, world), bf16=True)
    expected = compute_updates(ParallelLayout(ParallelConfig(), World(device=torch.device("cpu"))), bf16=False)
    errors = world.all_gather(list(map(_get_error, found, expected)))
    yield CheckResult.from_limits(part, title, update_error=(torch.tensor(errors).max().item(), 0.15))
