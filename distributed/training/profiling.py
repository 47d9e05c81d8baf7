"""A trace of one step, for Perfetto or chrome://tracing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from llm_foundry.shared.utils.logs import log


@contextmanager
def traced(folder: Path, step: int) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:  # the CPU, and the GPU if there is one
        yield
    folder.mkdir(exist_ok=True)
    profile.export_chrome_trace(str(path := folder / f"step-{step}.json"))
    log.info(f"Wrote the trace {path}")
