"""The work that each trainer is given, and the clock that times its steps."""

import importlib
import json
import time
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
MAX_GRAD_NORM = 1.0


@dataclass(frozen=True)
class PeerWorkload:
    """A Llama and its rows, trained with fused AdamW and clipping: in bfloat16 on a GPU, and in float32 on a CPU."""

    model: dict[str, Any]
    """Keys of transformers' LlamaConfig."""
    rows: dict[str, torch.Tensor]
    """`input_ids`, `position_ids` and `labels`, which are not shifted."""
    micro_batch_rows: int
    accumulation: int
    on_gpu: bool
    compiled: bool

    @property
    def seq_len(self) -> int:
        return self.rows["input_ids"].shape[1]

    @property
    def batch_rows(self) -> int:
        return self.micro_batch_rows * self.accumulation

    @property
    def steps(self) -> int:
        return len(self.rows["input_ids"]) // self.batch_rows

    @property
    def targets(self) -> torch.Tensor:
        return torch.nn.functional.pad(self.rows["labels"][:, 1:], (0, 1), value=-100)

    def save(self, folder: Path) -> None:
        torch.save(vars(self), folder / "workload.pt")


@dataclass
class StepClock:
    """Notes the time at the end of each optimizer step."""

    ends: list[tuple[float, float]] = field(default_factory=list)
    parameters: int = 0
    """Those that fused AdamW updates."""

    def tick(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append((time.perf_counter(), time.process_time()))

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if isinstance(optimizer, torch.optim.AdamW):  # and not a wrapper around it
            self.tick()
            fused = [weight for group in optimizer.param_groups if group["fused"] for weight in group["params"]]
            self.parameters = sum(weight.numel() for weight in fused)


def measure(module: str, folder: Path) -> None:
    """Train the folder's workload with a module of this package, and write the times of all steps but the first."""
    work, clock = PeerWorkload(**torch.load(folder / "workload.pt")), StepClock()
    register_optimizer_step_post_hook(clock.after_step)
    loss = importlib.import_module(f"{__package__}.{module}").train(work, folder, clock)
    steps = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(clock.ends)]
    if len(clock.ends) != work.steps:
        raise RuntimeError(f"It took {len(clock.ends)} steps in place of {work.steps}.")
    found = {"seconds": [step[0] for step in steps], "cpu_seconds": [step[1] for step in steps], "last_loss": loss}
    found |= {"parameters": clock.parameters, "gpu_gibibytes": torch.cuda.max_memory_allocated() / 2**30}
    (folder / f"{module}.json").write_text(json.dumps(found))
