"""The training loop. Everything that it uses is handed to it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from llm_foundry.distributed.feeding.batches import Batch, prepared_ahead
from llm_foundry.distributed.modeling.objective import Objective
from llm_foundry.distributed.parallel.world import World
from llm_foundry.distributed.training.config import Training
from llm_foundry.distributed.training.metrics import Metrics
from llm_foundry.distributed.training.optimizer import Optimizer
from llm_foundry.distributed.training.schedule import rate_factor
from llm_foundry.distributed.training.stopping import StopRequest
from llm_foundry.distributed.training.validation import Validator
from llm_foundry.shared.errors import FoundryError, StoppedEarly
from llm_foundry.shared.logs import log
from llm_foundry.shared.progress import progress
from llm_foundry.shared.seeds import derive_seed


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Trainer:
    training: Training
    total_steps: int
    world: World
    objective: Objective
    optimizer: Optimizer
    batch_of: Callable[[int], Batch]
    validator: Validator | None
    metrics: Metrics
    save: Callable[[Progress], None]
    stop: StopRequest

    def run(self, done: Progress) -> None:
        training, steps = self.training, range(done.step + 1, self.total_steps + 1)
        with progress("training", self.total_steps, done.step) as report:
            self.metrics.start_step()
            for step, batch in zip(steps, prepared_ahead(self.batch_of, steps), strict=True):
                values = self.step(step, batch, done)
                self.metrics.end_step()
                last = step == self.total_steps
                validates = last or step % (training.eval_steps or training.save_steps) == 0
                if validates and self.validator:
                    values |= self.validator(self.objective)
                    log.info(f"step {step}: validation loss {values['eval_loss']:.4f}")
                if last or step % training.logging_steps == 0 or "eval_loss" in values:
                    self.metrics.write(values)
                report(step, f"step {step}, loss {values['loss']:.3f}")
                reason = None if last else self.stop.reason
                if last or reason or step % training.save_steps == 0:
                    self.save(done)
                if reason:
                    raise StoppedEarly(f"{reason}: saved and stopped at step {step}. The same command continues.")
                self.metrics.start_step()

    def step(self, step: int, batch: Batch, done: Progress) -> dict[str, Any]:
        """Take one optimizer step. The loss is a mean over the targets of the whole global batch."""
        tokens, targets = self.world.sum(batch.tokens, batch.targets)
        torch.manual_seed(derive_seed(self.training.seed, "dropout", step, self.world.rank))
        loss = torch.zeros((), device=self.world.device)
        for micro_batch in batch.micro_batches:
            share = self.objective(micro_batch.to(self.world.device)) / max(targets, 1)
            share.backward()
            loss += share.detach()
        factor, phase = rate_factor(step, self.total_steps, self.training)
        norm = self.optimizer.step(factor)
        if not math.isfinite(norm):
            raise FoundryError(
                f"The gradient of step {step} is not finite. The checkpoints are intact; try a lower learning rate."
            )
        done.step, done.tokens = step, done.tokens + int(tokens)
        return {
            "step": step,
            "loss": self.world.sum(float(loss))[0],
            "learning_rate": self.training.learning_rate * factor,
            "phase": phase,
            "grad_norm": norm,
            "tokens": done.tokens,
        }
