"""The training loop, for any number of ranks. Everything that it uses is handed to it."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.checkpointing.saver import Saver
from llm_foundry.distributed.dataloader.batches import Batch, prepared_ahead
from llm_foundry.distributed.modeling.objective import Objective, evaluating
from llm_foundry.distributed.run_config import Training
from llm_foundry.distributed.training.optimizer import Optimizer
from llm_foundry.distributed.training.parallelize import Layout
from llm_foundry.distributed.training.schedule import rate_factor
from llm_foundry.distributed.training.speed import Speed
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.training.divergence import IN_A_ROW, Divergence
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    """Steps whose gradient was not finite."""
    skipped_in_a_row: int = 0
    unlogged: dict[str, Any] | None = None
    """The step's metrics, until they are written."""
    divergence: Divergence = field(default_factory=Divergence)


@dataclass(frozen=True)
class Learner:
    """Takes optimizer steps. It only queues work for the device, and never waits for a value from there."""

    training: Training
    total_steps: int
    layout: Layout
    objective: Objective
    loss_of: torch.nn.Module
    """The objective as the layout wraps it."""
    optimizer: Optimizer
    after_update: Callable[[], None]

    def step(self, step: int, batch: Batch, done: Progress) -> dict[str, Any]:
        """The loss is a mean over the targets of the whole global batch. The one returned is this rank's share."""
        world, objective, routing = self.layout.world, self.objective, self.objective.routing
        tokens, targets = world.sum(batch.tokens, batch.targets)
        torch.manual_seed(derive_seed(self.training.seed, "dropout", step, world.rank))
        micro_batches = [micro_batch.to(world.device) for micro_batch in batch.micro_batches]
        if routing:
            routing.begin_step(int(tokens), micro_batches, lambda each: objective(each, objective.hidden))
        loss = torch.zeros((), device=world.device)
        for micro_batch in micro_batches:
            with self.layout.accumulating(self.loss_of, last=micro_batch is micro_batches[-1]):
                share = self.loss_of(micro_batch) / max(targets, 1)
                if routing:
                    routing.before_backward()
                (share * world.size).backward()  # DDP and FSDP average over the ranks
            loss += share.detach()
        factor, phase = rate_factor(step, self.total_steps, self.training)
        norm = self.optimizer.step(step, factor)
        self.after_update()

        done.step, done.tokens = step, done.tokens + int(tokens)
        values = {"step": step, "loss": loss, **self.optimizer.rates(factor), "phase": phase, "grad_norm": norm}
        return values | {"tokens": done.tokens} | (routing.end_step() if routing else {})


@dataclass(frozen=True)
class Trainer(Learner):
    batch_of: Callable[[int], Batch]
    validate: Callable[[], dict[str, float]] | None
    record: Callable[[dict[str, Any]], None]
    snapshot: Callable[[Progress], tuple[dict[str, Tensor], dict[str, Any]]]
    traced: Callable[[int], AbstractContextManager[None]]
    saver: Saver
    speed: Speed
    stop: StopRequest

    def run(self, done: Progress) -> None:
        """Train to the last step. Each decision here is the same on all ranks, or they would wait for ever."""
        training, world, steps = self.training, self.layout.world, range(done.step + 1, self.total_steps + 1)
        batches = prepared_ahead(self.batch_of, steps, training.dataloader_num_workers)
        validation_seconds, unread, note = self.validate_and_log(done), [], ""
        with show_progress("training", self.total_steps, done.step, quiet=not world.is_main) as report:
            self.speed.start_step()
            for step, batch in zip(steps, batches, strict=True):
                with self.traced(step):
                    values = self.step(step, batch, done)
                unread.append(values)
                reason = self.stop.reason(2 * (self.speed.elapsed() + self.saver.longest_seconds) + validation_seconds)
                last = step == self.total_steps
                stops = world.any(reason is not None) and not last
                logs = last or step % training.logging_steps == 0 or self.validates(step)
                must_save, due = last or stops or training.is_milestone(step), step % training.save_steps == 0
                if logs or must_save or due:  # only these steps wait for the device
                    values, unread = self.read(unread, done), []
                    note = f", loss {values['loss']:.3f}"
                self.speed.end_step()
                if logs:
                    done.unlogged = values | self.speed.since_last_asked(done.tokens)
                report(step, f"step {step}{note}")
                self.saver.check()

                # While gradients are not finite the weights are suspect, and must not push out a good checkpoint.
                healthy = done.skipped_in_a_row == 0
                if must_save or (due and healthy):
                    self.saver.save(*self.snapshot(done))
                if healthy:
                    self.saver.rotate(done.divergence)
                if not (stops and self.validates(step)):
                    validation_seconds = max(validation_seconds, self.validate_and_log(done))
                if stops:
                    reason = next(filter(None, world.gather(reason)))
                    raise StoppedEarly(f"Saved and stopped at step {step} for {reason}. The same command continues.")
                self.speed.start_step()
        self.test_final_weights(done)

    def read(self, unread: list[dict[str, Any]], done: Progress) -> dict[str, Any]:
        """Fetch the figures of the last steps from the device, and return the metrics of the very last."""
        norms, losses = (torch.stack([values[key] for values in unread]).tolist() for key in ("grad_norm", "loss"))
        self.count_skipped(norms, done)
        losses = self.layout.world.sum(*losses)
        for values, loss in zip(unread, losses, strict=True):
            self.watch_loss(values["step"], loss, done.divergence)
        read = {key: each.tolist() if isinstance(each, Tensor) else each for key, each in unread[-1].items()}
        return read | {"loss": losses[-1], "skipped_steps": done.skipped_steps}

    def watch_loss(self, step: int, loss: float, divergence: Divergence) -> None:
        had_diverged = divergence.diverged
        if loss:  # a batch without targets has none
            divergence.observe(step, loss, self.training.max_loss_rise)
        if divergence.diverged and not had_diverged:
            log.warning(f"{divergence.describe()} The last checkpoint before that is kept.")
        elif had_diverged and not divergence.diverged:
            log.info(f"step {step}: the loss has recovered")

    def test_final_weights(self, done: Progress) -> None:
        """No step's loss has seen the last update. So score the batches that would come next, until that is clear."""
        world, divergence = self.layout.world, done.divergence
        for step in range(done.step + 1, done.step + 1 + IN_A_ROW):
            batch = self.batch_of(step)
            with evaluating(self.objective):
                own = sum(self.objective(micro_batch.to(world.device)) for micro_batch in batch.micro_batches)
            loss, targets = world.sum(float(own), batch.targets)
            if not math.isfinite(loss):
                raise FoundryError(f"The loss after step {done.step} is not finite. Go back with rewind.py.")
            self.watch_loss(step, loss / max(targets, 1), divergence)
            if not divergence.streak:
                break
        if done.skipped_in_a_row == 0:
            self.saver.rotate(divergence)

    def validates(self, step: int) -> bool:
        every = self.training.eval_steps or self.training.save_steps
        return self.validate is not None and (step == self.total_steps or step % every == 0)

    def validate_and_log(self, done: Progress) -> float:
        """Finish a step's line, and return the seconds that took. A save comes first, so a restart repeats this."""
        started, values, done.unlogged = time.monotonic(), done.unlogged, None
        if values:
            if self.validate and self.validates(done.step):
                values = values | self.validate()
                log.info(f"step {done.step}: validation loss {values['eval_loss']:.4f}")
            self.record(values)
            if not math.isfinite(values.get("eval_loss", 0)):
                raise FoundryError(f"The validation loss of step {done.step} is not finite. Go back with rewind.py.")
        return time.monotonic() - started

    def count_skipped(self, norms: list[float], done: Progress) -> None:
        """Learn what the optimizer did in the last steps, from their gradients' norms."""
        for step, norm in enumerate(norms, done.step - len(norms) + 1):
            done.skipped_in_a_row = 0 if math.isfinite(norm) else done.skipped_in_a_row + 1
            done.skipped_steps += not math.isfinite(norm)
            if done.skipped_in_a_row >= self.training.max_skipped_steps:
                raise FoundryError(
                    f"The gradient was not finite in {done.skipped_in_a_row} steps in a row, up to step {step}. "
                    "The checkpoints are intact. Lower the learning rate, or skip those batches with rewind.py."
                )
            if done.skipped_in_a_row:
                log.warning(f"step {step}: the gradient is not finite, so the step is skipped")
