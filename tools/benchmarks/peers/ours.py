"""distributed/train.py on the CPU, on the token store `packed` beside the workload, which holds the same rows."""

import json
import tempfile
from pathlib import Path
from typing import Any

from llm_foundry.distributed.training.loop import StepRunner
from llm_foundry.tools.benchmarks.measure import run_script
from llm_foundry.tools.benchmarks.peers.workload import ADAMW, MAX_GRAD_NORM, PeerWorkload, StepClock


def train(work: PeerWorkload, folder: Path, clock: StepClock) -> float:
    training = {
        "per_device_train_batch_size": work.micro_batch_rows,
        "gradient_accumulation_steps": work.accumulation,
        "max_steps": work.steps,
        "learning_rate": ADAMW["lr"],
        "lr_scheduler_type": "constant",
        "adam_beta2": ADAMW["betas"][1],
        "weight_decay": ADAMW["weight_decay"],
        "max_grad_norm": MAX_GRAD_NORM,
        "use_cpu": True,
        "torch_compile": work.compiled,
        "logging_steps": 1,
    }
    train_step = StepRunner.train_step

    def timed_step(runner: StepRunner, *arguments: Any) -> dict[str, Any]:
        """Our optimizer is no torch.optim.Optimizer, so the clock's hook does not see it."""
        values = train_step(runner, *arguments)
        clock.tick()
        clock.parameters = runner.objective.model.num_parameters(only_trainable=True)
        return values

    StepRunner.train_step = timed_step  # type: ignore[assignment,method-assign]
    with tempfile.TemporaryDirectory(dir=folder) as name:
        config, checkpoint, output = (Path(name, each) for each in ("config.json", "checkpoints", "model"))
        config.write_text(json.dumps({"model": {"model_type": "llama"} | work.model, "training": training}))
        run_script("distributed/train", config=config, datasets=folder / "packed", checkpoint=checkpoint, output=output)
        return float(json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])["loss"])
