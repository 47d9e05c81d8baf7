"""The training loop of pretraining, for any number of ranks."""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.checkpointing.export import weights_of
from llm_foundry.distributed.checkpointing.saver import Saver
from llm_foundry.distributed.dataloader.batches import Batch, PretrainingDataLoader
from llm_foundry.distributed.modeling import fp8
from llm_foundry.distributed.modeling.objective import Objective, evaluating
from llm_foundry.distributed.run_config import Training
from llm_foundry.distributed.training.optimizer import Optimizer
from llm_foundry.distributed.training.parallelize import Layout
from llm_foundry.distributed.training.profiling import Speed, traced
from llm_foundry.distributed.training.schedule import rate_factor
from llm_foundry.distributed.training.validation import Validator
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.training.divergence import IN_A_ROW, Divergence
from llm_foundry.shared.training.driver import MetricsLogger
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed


@dataclass
class Progress:
    """How far a run is. Each checkpoint stores it."""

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

    def step(self, step: int, batch: Batch, done: Progress) -> dict[str, Any]:
        """Take one step. Its loss is a mean over the global batch's targets, of which this rank's share is returned."""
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
        if self.training.fp8:
            fp8.refresh_scales(objective)

        done.step, done.tokens = step, done.tokens + int(tokens)
        values = {"step": step, "loss": loss, **self.optimizer.rates(factor), "phase": phase, "grad_norm": norm}
        return values | {"tokens": done.tokens} | (routing.end_step() if routing else {})


@dataclass(frozen=True)
class Trainer(Learner):
    """The loop: steps, logs, saves checkpoints, validates, and stops on request."""

    dataloader: PretrainingDataLoader
    validator: Validator | None
    logger: MetricsLogger
    saver: Saver
    run_record: dict[str, Any]
    """What each checkpoint says about the whole run."""
    speed: Speed
    stop: StopRequest
    profile_dir: Path

    def run(self, done: Progress) -> None:
        """Train to the last step. Each decision here is the same on all ranks, or they would wait for ever."""
        training, is_main = self.training, self.layout.world.is_main
        validation_seconds, pending, note = self.validate_and_log(done), [], ""
        with self.saver, show_progress("training", self.total_steps, done.step, quiet=not is_main) as report:
            self.speed.start_step()
            for step, batch in self.dataloader.iterate(range(done.step + 1, self.total_steps + 1)):
                with traced(self.profile_dir, step) if is_main and step == training.profile_step else nullcontext():
                    pending.append(self.step(step, batch, done))
                stop_reason = self.get_stop_reason(step, validation_seconds)
                must_save = step == self.total_steps or bool(stop_reason) or training.is_milestone(step)
                should_save = must_save or step % training.save_steps == 0
                if self.should_log(step) or should_save:  # only these steps wait for the device
                    values, pending = self.read(pending, done), []
                    note = f", loss {values['loss']:.3f}"
                self.speed.end_step()
                if self.should_log(step):
                    done.unlogged = values | self.speed.since_last_asked(done.tokens)
                report(step, f"step {step}{note}")

                self.saver.check()
                # While gradients are not finite the weights are suspect, and must not push out a good checkpoint.
                if must_save or (should_save and not done.skipped_in_a_row):
                    self.save_checkpoint(done)
                if not done.skipped_in_a_row:
                    self.saver.rotate(done.divergence)
                if not (stop_reason and self.validates(step)):
                    validation_seconds = max(validation_seconds, self.validate_and_log(done))
                if stop_reason:
                    raise StoppedEarly(
                        f"Saved and stopped at step {step} for {stop_reason}. The same command continues."
                    )
                self.speed.start_step()
            self.test_final_weights(done)

    def save_checkpoint(self, done: Progress) -> None:
        tensors = weights_of(self.objective.model) | training_state(self.objective, self.optimizer)
        own = {"progress": asdict(done), "milestone": self.training.is_milestone(done.step)}
        self.saver.save(tensors, self.run_record | own)

    def get_stop_reason(self, step: int, validation_seconds: float) -> str | None:
        """Return why any rank must stop before the last step: a signal, or too little time for another step."""
        world = self.layout.world
        reason = self.stop.reason(2 * (self.speed.elapsed() + self.saver.longest_seconds) + validation_seconds)
        if world.any(reason is not None) and step < self.total_steps:
            return next(filter(None, world.gather(reason)))
        return None

    def should_log(self, step: int) -> bool:
        return step == self.total_steps or step % self.training.logging_steps == 0 or self.validates(step)

    def read(self, pending: list[dict[str, Any]], done: Progress) -> dict[str, Any]:
        """Fetch the figures of the last steps from the device, and return the metrics of the very last."""
        norms, losses = (torch.stack([values[key] for values in pending]).tolist() for key in ("grad_norm", "loss"))
        self.count_skipped(norms, done)
        losses = self.layout.world.sum(*losses)
        for values, loss in zip(pending, losses, strict=True):
            self.watch_loss(values["step"], loss, done.divergence)
        read = {key: each.tolist() if isinstance(each, Tensor) else each for key, each in pending[-1].items()}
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
        """Check the last update, which no step's loss has seen, on the batches that would come next."""
        world, divergence = self.layout.world, done.divergence
        for step in range(done.step + 1, done.step + 1 + IN_A_ROW):
            batch = self.dataloader.get_batch(step)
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
        return self.validator is not None and (step == self.total_steps or step % every == 0)

    def validate_and_log(self, done: Progress) -> float:
        """Finish a step's line, and return the seconds that took. A save comes first, so a restart repeats this."""
        started, values, done.unlogged = time.monotonic(), done.unlogged, None
        if values:
            if self.validator and self.validates(done.step):
                values = values | self.validator(self.objective)
                log.info(f"step {done.step}: validation loss {values['eval_loss']:.4f}")
            self.logger.log(values)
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


def training_state(objective: Objective, optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """Return what a checkpoint holds besides the weights."""
    routing = {"routing.load": objective.routing.load} if objective.routing else {}
    return {f"optimizer.{name}": value for name, value in optimizer.state().items()} | routing
