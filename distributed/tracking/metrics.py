"""`metrics.jsonl`: one flushed line per logged step, and each step once, however often the run restarts."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch

METRICS = "metrics.jsonl"


class Metrics:
    def __init__(
        self, path: Path, earlier: Path | None, device: torch.device, tokens: int, peak_rate: float | None
    ) -> None:
        """`earlier` is the checkpoint's copy, so lines that a killed run wrote after its last save are gone."""
        self.path, self._device, self._peak_rate = path, device, peak_rate
        if earlier:
            shutil.copyfile(earlier, path)
        else:
            path.write_bytes(b"")
        self._tokens, self._seconds, self._steps = tokens, 0.0, 0
        self._step_started = 0.0

    def start_step(self) -> None:
        self._step_started = time.perf_counter()

    def end_step(self) -> None:
        """Validation and saving lie between the steps, and do not count against the speed."""
        self._seconds += time.perf_counter() - self._step_started
        self._steps += 1

    def write(self, values: dict[str, Any]) -> dict[str, Any]:
        """Write a step's values, with the speed since the last line."""
        rate = (values["tokens"] - self._tokens) / self._seconds
        line = values | {"tokens_per_second": round(rate, 1), "step_seconds": round(self._seconds / self._steps, 4)}
        if self._peak_rate:
            line["mfu"] = round(rate / self._peak_rate, 4)
        if self._device.type == "cuda":
            line["gpu_memory_gib"] = round(torch.cuda.max_memory_allocated(self._device) / 2**30, 2)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        self._tokens, self._seconds, self._steps = values["tokens"], 0.0, 0
        return line
