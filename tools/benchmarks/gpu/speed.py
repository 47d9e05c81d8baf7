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

from llm_foundry.distributed.modeling.flops import tokens_per_second_at_peak
from llm_foundry.distributed.run_config import Parallel, Training
from llm_foundry.distributed.training.loop import Progress
from llm_foundry.distributed.training.parallelize import Layout
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.requirements import installed_version
from llm_foundry.tools.benchmarks.gpu import samples
from llm_foundry.tools.benchmarks.gpu.findings import Finding

CONFIG = "llama-1b"
ACCUMULATION, UNTIMED_STEPS, TIMED_STEPS = 8, 2, 4


def _shape(world: World) -> tuple[int, int]:
    """Return the rows of a micro-batch, and their length."""
    if not samples.on_gpu(world):
        return 2, 64
    return 2 if torch.cuda.get_device_properties(world.device).total_memory > 60 * 2**30 else 1, 4096


def _figures(model: Any, world: World, seconds: list[float]) -> dict[str, Any]:
    rows, length = _shape(world)
    rate = rows * length * ACCUMULATION * world.size / statistics.median(seconds[UNTIMED_STEPS:])
    peak = tokens_per_second_at_peak(build_empty_model(model), length, world.device, world.size)
    memory = {"gibibytes": torch.cuda.max_memory_allocated(world.device) / 2**30} if samples.on_gpu(world) else {}
    return {"tokens_per_second": rate} | ({"mfu": rate / peak} if peak else {}) | memory


def _ours(world: World, parallel: Parallel, **settings: Any) -> tuple[dict[str, Any], str]:
    model, (rows, length) = samples.architecture(CONFIG, world), _shape(world)
    passes = [samples.micro_batch(seed, model.vocab_size, rows, [length]) for seed in range(ACCUMULATION)]
    training = Training(bf16=True, lr_scheduler_type="constant", warmup_steps=100, **settings)
    learner, batch = samples.learner(model, training, Layout(parallel, world), passes[0]), samples.batch(passes, world)
    seconds = []
    for step in range(1, UNTIMED_STEPS + TIMED_STEPS + 1):
        started = time.perf_counter()
        if not learner.step(step, batch, Progress())["grad_norm"].isfinite():  # which also waits for the step
            raise FloatingPointError(f"The gradient of step {step} is not finite.")
        seconds.append(time.perf_counter() - started)
    return _figures(model, world, seconds), samples.kernels_of(learner)


def in_bf16(world: World) -> Iterator[Finding]:
    yield Finding("speed", "bf16", "measured", *_ours(world, Parallel()))


def in_fp8(world: World) -> Iterator[Finding]:
    if obstacle := samples.fp8_obstacle("tensorwise", world):
        yield Finding("speed", "fp8", "skipped", note=obstacle)
    else:
        yield Finding(
            "speed", "fp8", "measured", *_ours(world, Parallel(), **samples.fp8_settings("tensorwise", world))
        )


def with_trainer(world: World) -> Iterator[Finding]:
    if not installed_version("accelerate"):
        yield Finding("speed", "Trainer", "skipped", note="needs accelerate, which is not installed")
        return
    from llm_foundry.tools.benchmarks.peer_trainer import step_seconds

    model, (rows, length), steps = samples.architecture(CONFIG, world), _shape(world), UNTIMED_STEPS + TIMED_STEPS
    ids = samples.micro_batch(0, model.vocab_size, rows * ACCUMULATION * steps, [length]).input_ids.tolist()
    training = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": ACCUMULATION, "max_steps": steps}
    training |= {"warmup_steps": 100, "bf16": True, "use_cpu": not samples.on_gpu(world)}
    seconds = step_seconds(model, [{"input_ids": row, "labels": row} for row in ids], training)
    yield Finding("speed", "Trainer", "measured", _figures(model, world, seconds), "its defaults, bf16 and fused AdamW")


def over_nodes(world: World, nodes: int, nccl_logs: Path) -> Iterator[Finding]:
    """Each node shards the model, and the nodes are replicas. Every rank keeps its work, so the batch grows."""
    figures, kernels = _ours(world, Parallel("fsdp", nodes, reshard_after_forward=False))
    figures |= {"nodes": nodes, "tokens_per_second_per_rank": figures["tokens_per_second"] / world.size}
    world.wait_for_all()
    used = transports("\n".join(path.read_text(errors="replace") for path in nccl_logs.glob("*")))
    figures["transport"] = ", ".join(used) or (
        "none" if world.size == 1 else "unknown" if samples.on_gpu(world) else "gloo"
    )
    slow = "NCCL goes over TCP, not InfiniBand. " if "NET/Socket" in used else ""
    yield Finding("scaling", f"{world.size} rank(s) on {nodes} node(s)", "measured", figures, slow + kernels)


def transports(log: str) -> list[str]:
    """Return what NCCL's channels go through, such as P2P/CUMEM or NET/IB/GDRDMA, without the devices' numbers."""
    found = re.findall(r"NCCL INFO .*? via (\S+)", log)
    return sorted({re.sub(r"/\d+(\(\d+\))?", "", name) for name in found})
