"""Tokens per second, MFU and memory of the shipped configs, each in the layout that train.py would choose.

Each row is one document, so the peers do the same work as we do.
"""

import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from llm_foundry.distributed.modeling.flops import get_peak_token_rate
from llm_foundry.distributed.planner.auto import resolve_layout
from llm_foundry.distributed.planner.hardware import detect_hardware
from llm_foundry.distributed.planner.layouts import CostEstimator, UntraceableModel
from llm_foundry.distributed.planner.workload import ModelSizes, Workload
from llm_foundry.distributed.training.loop import TrainState
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.requirements import installed_version
from llm_foundry.tools.benchmarks.gpu import fixtures
from llm_foundry.tools.benchmarks.gpu.results import PEER_CONFIG, CheckResult
from llm_foundry.tools.benchmarks.peers.launching import run_trainer
from llm_foundry.tools.benchmarks.peers.workload import PeerWorkload

# A whole global batch would take one card minutes. A shorter step errs low, as the optimizer's share of it is larger.
SHORT_STEP_ROWS = 32
UNTIMED_STEPS, TIMED_STEPS = 2, 3
_SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


class DoesNotFit(Exception):
    """No layout of a config fits the cards at hand."""


def _get_seq_len(world: World) -> int:
    return 4096 if fixtures.on_gpu(world) else 64


def _choose_layout(config: str, model: Any, world: World, **settings: Any) -> tuple[Workload, dict[str, Any]]:
    """Return the work as train.py would lay it out, and its estimated memory."""
    (training, parallel), seq_len = fixtures.load_settings(config, **settings), _get_seq_len(world)
    if not fixtures.on_gpu(world):
        training = replace(training, global_batch_tokens=24 * seq_len)
    hardware = detect_hardware(world, parallel.network_gbits)
    training, parallel = world.broadcast(
        resolve_layout(model.config, training, parallel, hardware, world.size, seq_len)
    )
    work = Workload(ModelSizes.from_model(model), training, parallel, world.size, seq_len)
    if hardware:
        with suppress(UntraceableModel):  # train.py then tries it too
            estimator, card = CostEstimator(model, training, [], seq_len), hardware.card
            needed = estimator.estimate_memory(work).total / 2**30
            if not estimator.fits(work, hardware):
                room = f"{parallel.gpu_memory_utilization:.0%} of {card.gibibytes} GiB"
                raise DoesNotFit(f"It does not fit {world.size} x {card.name}: it needs {needed:.0f} GiB, over {room}.")
            return work, {"estimated_gibibytes": needed}
    return work, {}


def _compute_rates(model: Any, world: World, tokens: int, seconds: list[float]) -> dict[str, Any]:
    rate = tokens / statistics.median(seconds)
    peak = get_peak_token_rate(model, _get_seq_len(world), world.device, world.size)
    return {"tokens_per_second": rate} | ({"mfu": rate / peak} if peak else {})


def _measure_ours(config: str, world: World, whole_batch: bool, **settings: Any) -> tuple[dict[str, Any], str]:
    model = build_empty_model(fixtures.load_config(config, world))
    work, estimate = _choose_layout(config, model, world, **settings)
    size, rows, tokens = work.training.micro_batch_rows, work.rank_rows, work.step_tokens
    if not whole_batch:
        rows = min(rows, max(SHORT_STEP_ROWS // size, 1) * size)
        tokens = rows * work.seq_len
    passes = [
        fixtures.make_micro_batch(
            start + rows * world.rank, model.config.vocab_size, min(size, rows - start), [work.seq_len]
        )
        for start in range(0, rows, size)
    ]
    layout = ParallelLayout(work.parallel, world)
    learner = fixtures.build_learner(model.config, work.training, layout, passes[0])
    # The last two passes have every shape, and so compile all that a step needs.
    batches = [fixtures.make_batch(passes[-2:], world)] * UNTIMED_STEPS
    batches += [fixtures.make_batch(passes, world)] * (TIMED_STEPS if rows <= 2 * SHORT_STEP_ROWS else 1)
    seconds = []
    for step, batch in enumerate(batches, 1):
        started = time.perf_counter()
        if not learner.train_step(step, batch, TrainState())["grad_norm"].isfinite():  # which also waits for the step
            raise FloatingPointError(f"The gradient of step {step} is not finite.")
        seconds.append(time.perf_counter() - started)
    figures = _compute_rates(model, world, tokens, seconds[UNTIMED_STEPS:]) | {"step_tokens": tokens} | estimate
    if fixtures.on_gpu(world):
        figures["gibibytes"] = torch.cuda.max_memory_allocated(world.device) / 2**30
    return figures, f"{size} row(s) a pass, {work.describe_layout()}. {fixtures.describe_kernels(learner)}"


def measure_speed(world: World, name: str) -> Iterator[CheckResult]:
    """Time a config on one card. Its name may end in ", FP8"."""
    config, _, fp8 = name.partition(", ")
    if obstacle := fp8 and fixtures.find_fp8_obstacle("tensorwise", world):
        yield CheckResult("speed", name, "skipped", note=obstacle)
        return
    settings = fixtures.get_fp8_settings("tensorwise", world) if fp8 else {}
    try:
        yield CheckResult("speed", name, "measured", *_measure_ours(config, world, whole_batch=False, **settings))
    except DoesNotFit as reason:
        yield CheckResult("speed", name, "skipped", note=str(reason))


def measure_peer(world: World, name: str, python: str) -> Iterator[CheckResult]:
    if name == "Trainer" and not installed_version("accelerate"):
        yield CheckResult("speed", name, "skipped", note="needs accelerate, which is not installed")
        return
    model, on_gpu = build_empty_model(fixtures.load_config(PEER_CONFIG, world)), fixtures.on_gpu(world)
    shape = {key: getattr(model.config, key) for key in (*_SHAPE, "vocab_size", "tie_word_embeddings")}
    size = 1 if on_gpu and torch.cuda.get_device_properties(world.device).total_memory < 75 * 2**30 else 4
    seq_len, compiled = _get_seq_len(world), on_gpu and name != "Trainer"
    batch = fixtures.make_micro_batch(
        0, shape["vocab_size"], SHORT_STEP_ROWS * (UNTIMED_STEPS + TIMED_STEPS), [seq_len]
    )
    rows = {"input_ids": batch.input_ids, "labels": batch.input_ids, "position_ids": batch.documents.positions}
    with tempfile.TemporaryDirectory() as folder:
        PeerWorkload(shape, rows, size, SHORT_STEP_ROWS // size, on_gpu, compiled).save(Path(folder))
        found = run_trainer(name, Path(folder), model.num_parameters(), python)
    figures = _compute_rates(model, world, SHORT_STEP_ROWS * seq_len, found["seconds"][-TIMED_STEPS:])
    figures |= {"gibibytes": found["gpu_gibibytes"]} if on_gpu else {}
    note = f"{PEER_CONFIG}, {size} row(s) a pass, {'compiled' if compiled else 'not compiled'}"
    yield CheckResult("speed", name, "measured", figures, note)


def measure_scaling(world: World, name: str, nccl_logs: Path) -> Iterator[CheckResult]:
    """Time whole steps of the config that the name begins with. Its global batch is the same on any number of ranks."""
    config = name.partition(", ")[0]
    try:
        figures, note = _measure_ours(config, world, whole_batch=True)
    except DoesNotFit as reason:
        yield CheckResult("scaling", name, "skipped", note=str(reason))
        return
    figures |= {"tokens_per_second_per_rank": figures["tokens_per_second"] / world.size}
    world.barrier()
    used = parse_transports("\n".join(path.read_text(errors="replace") for path in nccl_logs.glob("*")))
    fallback = "none" if world.size == 1 else "unknown" if fixtures.on_gpu(world) else "gloo"
    figures["transport"] = ", ".join(used) or fallback
    slow = "NCCL goes over TCP, not InfiniBand. " if "NET/Socket" in used else ""
    yield CheckResult("scaling", name, "measured", figures, slow + note)


def parse_transports(log: str) -> list[str]:
    """Return what NCCL's channels go through, such as P2P/CUMEM or NET/IB/GDRDMA, without the devices' numbers."""
    found = re.findall(r"NCCL INFO .*? via (\S+)", log)
    return sorted({re.sub(r"/\d+(\(\d+\))?", "", name) for name in found})
