"""The training loop of pretraining, for any number of ranks.

A step that does not log, validate or save only queues work on the GPU, so a skipped step is noticed at the next logged
one. These still synchronise in every pass: expert parallelism, for the sizes of its all-to-all; grouped products below
compute capability 9; flash-linear-attention's index of chunks; cpu_offload, eager attention, masked models, and
families outside the fast path.
"""

import math
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.checkpointing.export import get_model_tensors
from llm_foundry.distributed.checkpointing.saver import CheckpointSaver
from llm_foundry.distributed.dataloader.batches import PretrainingDataLoader, RankBatch
from llm_foundry.distributed.modeling import fp8
from llm_foundry.distributed.modeling.objective import Objective, eval_mode
from llm_foundry.distributed.run_config import TrainingPhase
from llm_foundry.distributed.training.garbage_collection import collect_in_step
from llm_foundry.distributed.training.optimizer import ShardedOptimizer
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training.profiling import ThroughputMeter, profile_step
from llm_foundry.distributed.training.schedule import get_lr_factor
from llm_foundry.distributed.training.validation import Validator, describe_losses
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.training.divergence import PATIENCE_STEPS, DivergenceDetector
from llm_foundry.shared.training.driver import MetricsLogger
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed


@dataclass
class TrainState:
    """How far a run is. Each checkpoint stores it."""

    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    """Steps whose gradient was not finite."""
    skipped_in_a_row: int = 0
    unlogged: dict[str, Any] | None = None
    """The step's metrics, until they are written."""
    divergence: DivergenceDetector = field(default_factory=DivergenceDetector)
    validation: dict[str, Any] = field(default_factory=dict)
    """Each validation set's first and last scores."""


@dataclass(frozen=True)
class StepRunner:
    """Takes optimizer steps. It only queues work for the GPU, and never synchronizes with it."""

    training: TrainingConfig
    total_steps: int
    layout: ParallelLayout
    objective: Objective
    wrapped: torch.nn.Module
    """The objective as the layout wraps it."""
    optimizer: ShardedOptimizer
    phase: TrainingPhase | None = field(default=None, kw_only=True)

    def train_step(self, step: int, batch: RankBatch, state: TrainState) -> dict[str, Any]:
        """Take one step. Its loss is a mean over the global batch's targets, of which this rank's share is returned."""
        world, objective, routing = self.layout.world, self.objective, self.objective.routing
        tokens, targets = world.sum(batch.tokens, batch.targets)
        torch.manual_seed(derive_seed(self.training.seed, "dropout", step, world.rank))
        micro_batches = [micro_batch.to(world.device) for micro_batch in batch.micro_batches]
        if routing:
            routing.begin_step(int(tokens), micro_batches, lambda each: objective(each, objective.compute_hidden))
        loss = torch.zeros((), device=world.device)
        for micro_batch in micro_batches:
            with self.layout.gradient_sync(self.wrapped, last=micro_batch is micro_batches[-1]):
                share = self.wrapped(micro_batch) / max(targets, 1)
                if routing:
                    routing.before_backward()
                (share * world.size).backward()  # DDP and FSDP average over the ranks
            loss += share.detach()
        factor, part = get_lr_factor(step, self.total_steps, self.training, self.phase)
        norm = self.optimizer.step(step, factor)
        if objective.new_rows:
            objective.new_rows.copy_to_model()
        if self.training.fp8:
            fp8.refresh_scales(objective)

        state.step, state.tokens = step, state.tokens + int(tokens)
        values = {"step": step, "loss": loss, **self.optimizer.get_rates(factor), "phase": part, "grad_norm": norm}
        values |= {"phase_number": self.phase.number} if self.phase else {}
        return values | {"tokens": state.tokens} | (routing.end_step() if routing else {})


@dataclass(frozen=True)
class Pretrainer(StepRunner):
    """The loop: steps, logs, saves checkpoints, validates, and stops on request."""

    dataloader: PretrainingDataLoader
    validator: Validator | None
    logger: MetricsLogger
    saver: CheckpointSaver
    run_record: dict[str, Any]
    """What each checkpoint says about the whole run."""
    speed: ThroughputMeter
    stop: StopRequest
    profile_dir: Path

    def run(self, state: TrainState) -> None:
        """Train to the last step. Each decision here is the same on all ranks, or they would wait for ever."""
        training, is_main = self.training, self.layout.world.is_main
        validation_seconds, pending, note = self.validate_and_log(state), [], ""
        progress = show_progress("training", self.total_steps, state.step, quiet=not is_main)
        patches = self.objective.patches  # one may be of transformers' module, which the next phase's model shares
        with patches, self.saver, progress as report, collect_in_step(self.layout.world.size) as collect_garbage:
            self.speed.start_step()
            for step, batch in self.dataloader.iterate(range(state.step + 1, self.total_steps + 1)):
                is_profiled = is_main and step == training.profile_step
                with profile_step(self.profile_dir, step) if is_profiled else nullcontext():
                    pending.append(self.train_step(step, batch, state))
                stop_reason = self.get_stop_reason(step, validation_seconds)
                must_save = step == self.total_steps or bool(stop_reason) or training.is_milestone(step)
                should_save = must_save or step % training.save_steps == 0
                if self.should_log(step) or should_save:  # only these steps wait for the device
                    values, pending = self.fetch_metrics(pending, state), []
                    note = f", loss {values['loss']:.3f}"
                self.speed.end_step(batch.document_lengths)
                if self.should_log(step):
                    state.unlogged = values | self.speed.pop_metrics(state.tokens)
                report(step, f"step {step}{note}")

                collect_garbage(step, should_save)
                self.saver.raise_if_failed()
                # While gradients are not finite the weights are suspect, and must not push out a good checkpoint.
                if must_save or (should_save and not state.skipped_in_a_row):
                    self.save_checkpoint(state)
                if not state.skipped_in_a_row:
                    self.saver.rotate(state.divergence)
                if not (stop_reason and self.should_validate(step)):
                    validation_seconds = max(validation_seconds, self.validate_and_log(state))
                if stop_reason:
                    raise StoppedEarly.at_step(step, stop_reason)
                self.speed.start_step()
            self.check_final_weights(state)

    def save_checkpoint(self, state: TrainState) -> None:
        tensors = get_model_tensors(self.objective.model) | get_training_tensors(self.objective, self.optimizer)
        own = {"progress": asdict(state), "milestone": self.training.is_milestone(state.step)}
        self.saver.save(self.layout.select_to_save(tensors), self.run_record | own)

    def get_stop_reason(self, step: int, validation_seconds: float) -> str | None:
        """Return why any rank must stop before the last step: a signal, or too little time for another step."""
        reason = self.stop.reason(2 * (self.speed.elapsed() + self.saver.longest_seconds) + validation_seconds)
        return self.layout.world.find_first(reason) if step < self.total_steps else None

    def should_log(self, step: int) -> bool:
        return step == self.total_steps or step % self.training.logging_steps == 0 or self.should_validate(step)

    def fetch_metrics(self, pending: list[dict[str, Any]], state: TrainState) -> dict[str, Any]:
        """Fetch the metrics of the last steps from the device, and return those of the very last."""
        norms, losses = (torch.stack([values[key] for values in pending]).tolist() for key in ("grad_norm", "loss"))
        self.count_skipped(norms, state)
        losses = self.layout.world.sum(*losses)
        for values, loss in zip(pending, losses, strict=True):
            self.observe_loss(values["step"], loss, state.divergence)
        read = {key: each.tolist() if isinstance(each, Tensor) else each for key, each in pending[-1].items()}
        return read | {"loss": losses[-1], "skipped_steps": state.skipped_steps}

    def observe_loss(self, step: int, loss: float, divergence: DivergenceDetector) -> None:
        had_diverged = divergence.diverged
        if loss:  # a batch without targets has none
            divergence.observe(step, loss, self.training.max_loss_rise)
        if divergence.diverged and not had_diverged:
            log.warning(f"{divergence.describe()} The last checkpoint before that is kept.")
        elif had_diverged and not divergence.diverged:
            log.info(f"step {step}: the loss has recovered")

    def check_final_weights(self, state: TrainState) -> None:
        """Check the last update, which no step's loss has seen, on the batches that would come next."""
        world, divergence = self.layout.world, state.divergence
        for step in range(state.step + 1, state.step + 1 + PATIENCE_STEPS):
            batch = self.dataloader.get_batch(step)
            with eval_mode(self.objective):
                own = sum(self.objective(micro_batch.to(world.device)) for micro_batch in batch.micro_batches)
            loss, targets = world.sum(float(own), batch.targets)
            if not math.isfinite(loss):
                raise FoundryError(f"The loss after step {state.step} is not finite. Go back with rewind.py.")
            self.observe_loss(step, loss / max(targets, 1), divergence)
            if not divergence.streak:
                break
        if state.skipped_in_a_row == 0:
            self.saver.rotate(divergence)

    def should_validate(self, step: int) -> bool:
        every = self.training.eval_steps or self.training.save_steps
        return self.validator is not None and (step == self.total_steps or step % every == 0)

    def validate_and_log(self, state: TrainState) -> float:
        """Validate if due, log the step, and return the seconds taken. Resuming from this step does it again."""
        started, values, state.unlogged = time.monotonic(), state.unlogged, None
        if values:
            if self.validator and self.should_validate(state.step):
                values = values | self.validator(self.objective)
                state.validation = self.validator.update_summary(state.validation, values)
                log.info(f"step {state.step}: validation loss {describe_losses(values)}")
            self.logger.log(values)
            if not math.isfinite(values.get("eval_loss", 0)):
                raise FoundryError(f"The validation loss of step {state.step} is not finite. Go back with rewind.py.")
        return time.monotonic() - started

    def count_skipped(self, norms: list[float], state: TrainState) -> None:
        """Count the steps that the optimizer skipped, from their gradients' norms, and fail after too many."""
        for step, norm in enumerate(norms, state.step - len(norms) + 1):
            state.skipped_in_a_row = 0 if math.isfinite(norm) else state.skipped_in_a_row + 1
            state.skipped_steps += not math.isfinite(norm)
            if state.skipped_in_a_row >= self.training.max_skipped_steps:
                raise FoundryError(
                    f"The gradient was not finite in {state.skipped_in_a_row} steps in a row, up to step {step}. "
                    "The checkpoints are intact. Lower the learning rate, or skip those batches with rewind.py."
                )
            if state.skipped_in_a_row:
                log.warning(f"step {step}: the gradient is not finite, so the step is skipped")


def get_training_tensors(objective: Objective, optimizer: ShardedOptimizer) -> dict[str, torch.Tensor]:
    """Return what a checkpoint holds besides the weights."""
    routing = {"routing.load": objective.routing.load} if objective.routing else {}
    return {f"optimizer.{name}": value for name, value in optimizer.state().items()} | routing
