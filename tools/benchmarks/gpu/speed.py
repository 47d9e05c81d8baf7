"""Tokens per second, MFU and memory of the 1B dense model: ours, Trainer's, and ours over several nodes.

Each row is one document, so attention does all the work that MFU counts.
"""

import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from llm_foundry.distributed.modeling.flops import get_peak_token_rate
from llm_foundry.distributed.training.loop import TrainState
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.requirements import installed_version
from llm_foundry.tools.benchmarks.gpu import fixtures
from llm_foundry.tools.benchmarks.gpu.results import CheckResult

CONFIG = "llama-1b"
ACCUMULATION, UNTIMED_STEPS, TIMED_STEPS = 8, 2, 4


def _get_shape(world: World) -> tuple[int, int]:
    """Return the rows of a micro-batch, and their length."""
    if not fixtures.on_gpu(world):
        return 2, 64
    return 2 if torch.cuda.get_device_properties(world.device).total_memory > 60 * 2**30 else 1, 4096


def _summarize(model: Any, world: World, seconds: list[float]) -> dict[str, Any]:
    rows, length = _get_shape(world)
    rate = rows * length * ACCUMULATION * world.size / statistics.median(seconds[UNTIMED_STEPS:])
    peak = get_peak_token_rate(build_empty_model(model), length, world.device, world.size)
    memory = {"gibibytes": torch.cuda.max_memory_allocated(world.device) / 2**30} if fixtures.on_gpu(world) else {}
    return {"tokens_per_second": rate} | ({"mfu": rate / peak} if peak else {}) | memory


def _measure_ours(world: World, parallel: ParallelConfig, **settings: Any) -> tuple[dict[str, Any], str]:
    model, (rows, length) = fixtures.load_config(CONFIG, world), _get_shape(world)
    passes = [fixtures.make_micro_batch(seed, model.vocab_size, rows, [length]) for seed in range(ACCUMULATION)]
    training = TrainingConfig(bf16=True, lr_scheduler_type="constant", warmup_steps=100, **settings)
    learner = fixtures.build_learner(model, training, ParallelLayout(parallel, world), passes[0])
    batch = fixtures.make_batch(passes, world)
    seconds = []
    for step in range(1, UNTIMED_STEPS + TIMED_STEPS + 1):
        started = time.perf_counter()
        if not learner.train_step(step, batch, TrainState())["grad_norm"].isfinite():  # which also waits for the step
            raise FloatingPointError(f"The gradient of step {step} is not finite.")
        seconds.append(time.perf_counter() - started)
    return _summarize(model, world, seconds), fixtures.describe_kernels(learner)


def measure_bf16(world: World) -> Iterator[CheckResult]:
    yield CheckResult("speed", "bf16", "measured", *_measure_ours(world, ParallelConfig()))


def measure_fp8(world: World) -> Iterator[CheckResult]:
    if obstacle := fixtures.find_fp8_obstacle("tensorwise", world):
        yield CheckResult("speed", "fp8", "skipped", note=obstacle)
    else:
        settings = fixtures.get_fp8_settings("tensorwise", world)
        yield CheckResult("speed", "fp8", "measured", *_measure_ours(world, ParallelConfig(), **settings))


def measure_trainer(world: World) -> Iterator[CheckResult]:
    if not installed_version("accelerate"):
        yield CheckResult("speed", "Trainer", "skipped", note="needs accelerate, which is not installed")
        return
    from llm_foundry.tools.benchmarks.peer_trainer import time_steps

    model, (rows, length), steps = fixtures.load_config(CONFIG, world), _get_shape(world), UNTIMED_STEPS + TIMED_STEPS
    ids = fixtures.make_micro_batch(0, model.vocab_size, rows * ACCUMULATION * steps, [length]).input_ids.tolist()
    training = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": ACCUMULATION, "max_steps": steps}
    training |= {"warmup_steps": 100, "bf16": True, "use_cpu": not fixtures.on_gpu(world)}
    seconds = time_steps(model, [{"input_ids": row, "labels": row} for row in ids], training)
    figures = _summarize(model, world, seconds)
    yield CheckResult("speed", "Trainer", "measured", figures, "its defaults, bf16 and fused AdamW")


def measure_scaling(world: World, nodes: int, nccl_logs: Path) -> Iterator[CheckResult]:
    """Each node shards the model, and the nodes are replicas. Every rank keeps its work, so the batch grows."""
    figures, kernels = _measure_ours(world, ParallelConfig("fsdp", nodes, reshard_after_forward=False))
    figures |= {"nodes": nodes, "tokens_per_second_per_rank": figures["tokens_per_second"] / world.size}
    world.barrier()
    used = parse_transports("\n".join(path.read_text(errors="replace") for path in nccl_logs.glob("*")))
    fallback = "none" if world.size == 1 else "unknown" if fixtures.on_gpu(world) else "gloo"
    figures["transport"] = ", ".join(used) or fallback
    slow = "NCCL goes over TCP, not InfiniBand. " if "NET/Socket" in used else ""
    yield CheckResult("scaling", f"{world.size} rank(s) on {nodes} node(s)", "measured", figures, slow + kernels)


def parse_transports(log: str) -> list[str]:
    """Return what NCCL's channels go through, such as P2P/CUMEM or NET/IB/GDRDMA, without the devices' numbers."""
    found = re.findall(r"NCCL INFO .*? via (\S+)", log)
    return sorted({re.sub(r"/\d+(\(\d+\))?", "", name) for name in found})
