"""Profiling: a run's throughput and MFU for its metrics, and the trace of one step."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from llm_foundry.distributed.modeling.flops import ModelFlops, get_peak_flops
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.logs import log


class ThroughputMeter:
    """Measures throughput over the steps alone. Validation and saving lie between them, and do not count."""

    def __init__(self, world: World, tokens: int, model_flops: ModelFlops | None) -> None:
        self._world, self._model_flops, self._peak = world, model_flops, get_peak_flops(world.device)
        self._tokens, self._flops, self._seconds, self._steps = tokens, 0.0, 0.0, 0
        self._started = 0.0

    def start_step(self) -> None:
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def end_step(self, document_lengths: Sequence[int]) -> None:
        self._flops += self._model_flops.count(document_lengths) if self._model_flops else 0.0
        self._seconds, self._steps = self._seconds + self.elapsed(), self._steps + 1

    def pop_metrics(self, tokens: int) -> dict[str, float]:
        """Return the metrics of the steps since the last call. All ranks must call it."""
        world, (flops,) = self._world, self._world.sum(self._flops)
        rate = (tokens - self._tokens) / self._seconds
        values = {"tokens_per_second": round(rate, 1), "step_seconds": round(self._seconds / self._steps, 4)}
        if self._peak and self._model_flops:
            values["mfu"] = round(flops / self._seconds / (self._peak * world.size), 4)
        if world.device.type == "cuda":
            values["gpu_memory_gib"] = round(torch.cuda.max_memory_allocated(world.device) / 2**30, 2)
        self._tokens, self._flops, self._seconds, self._steps = tokens, 0.0, 0.0, 0
        return values


@contextmanager
def profile_step(folder: Path, step: int) -> Iterator[None]:
    """Write a trace of the block, for Perfetto or chrome://tracing."""
    with torch.profiler.profile(record_shapes=True) as profile:  # the CPU, and the GPU if there is one
        yield
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path := folder / f"step-{step}.json"))
    log.info(f"Wrote the trace {path}")
