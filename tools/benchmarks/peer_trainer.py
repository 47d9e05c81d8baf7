"""transformers' Trainer, as the peer of ours."""

import tempfile
import time
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class _OneGpuArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(int(super().n_gpu), 1)  # Trainer would spread each batch over all of a node's GPUs


def time_steps(architecture: Any, rows: list[dict[str, list[int]]], training: dict[str, Any]) -> list[float]:
    """Train with fused AdamW, and return the time of each step. `training` has keys of TrainingArguments."""
    ends = [time.perf_counter()]

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    architecture.use_cache = False  # or it would not keep packed documents apart
    model = AutoModelForCausalLM.from_config(architecture)
    with tempfile.TemporaryDirectory() as folder:
        fixed = {"optim": "adamw_torch_fused", "save_strategy": "no", "report_to": "none"}
        arguments = _OneGpuArguments(folder, **fixed, **training)
        Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    return [end - start for start, end in pairwise(ends)]
