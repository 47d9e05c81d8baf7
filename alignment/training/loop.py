"""What we add to each of TRL's trainers: one line of metrics a step, our checkpoints, and stopping in time."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from transformers import PrinterCallback, Trainer

from llm_foundry.alignment.training.checkpoints import Checkpoint, Checkpoints
from llm_foundry.alignment.training.sharding import shard
from llm_foundry.shared.errors import FoundryError, StoppedEarly
from llm_foundry.shared.stopping import StopRequest
from llm_foundry.shared.tracking.metrics import append_metrics
from llm_foundry.shared.world import World, reshard

_SCHEDULER = "scheduler.pt"
_COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy")  # TRL keeps these outside Trainer's state
_NOT_KEPT = ("train_", "total_flos", "eval_runtime", "eval_num_tokens", "eval_samples_per", "eval_steps_per")


@dataclass(frozen=True)
class Harness:
    world: World
    checkpoints: Checkpoints
    stop: StopRequest
    metrics: Path
    record: Callable[[dict[str, Any]], None]
    """Takes a step's metrics, on every rank."""
    milestone_steps: int | None
    keep_milestone: Callable[[], None]


class Harnessed(Trainer):
    """Goes before a TRL trainer among a class's bases."""

    is_fsdp_enabled: bool

    def run(self, harness: Harness) -> None:
        """Train until the last step is saved. Raises `StoppedEarly` after saving an earlier one."""
        self.harness, self._start = harness, harness.checkpoints.newest()
        if self._start and self._start.record["global_batch"] != self.global_batch:
            raise FoundryError(f"Another job wrote {self._start.folder} while this one started. Run it again.")
        self._line: dict[str, Any] = {}
        self._slowest = self._start.record["slowest"] if self._start else dict.fromkeys(("step", "save"), 0.0)
        self._step_done = self._start.step if self._start else 0
        self.args.eval_on_start &= self._start is None and self.eval_dataset is not None
        self.remove_callback(PrinterCallback)
        self.train(resume_from_checkpoint=self._start and str(self._start.folder))

    @property
    def global_batch(self) -> int:
        args = self.args
        return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size)

    def check_model(self) -> None:
        """Look at the model once it is on its device, before the first step."""

    def _send_telemetry(self) -> None:
        """The variable that forbids it comes too late where huggingface_hub is already imported."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.fsdp and not self.is_fsdp_enabled:  # on CPUs, accelerate would fall back to DDP in silence
            plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
            PartialState._shared_state.update(distributed_type=DistributedType.FSDP)
            self.is_fsdp_enabled = True

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # it is encoded and checked already

    def _prepare_for_training(self, max_steps: int, *arguments: Any, **named: Any) -> Any:
        if self.is_fsdp_enabled:
            shard(self.model, self.args)
        prepared = super()._prepare_for_training(max_steps, *arguments, **named)
        self.state.compute_steps(self.args, max_steps)  # or a checkpoint's intervals would win over the config's
        self.model.eval()
        with torch.no_grad():
            self.check_model()
        reshard(self.model)
        self.model.train()
        self._step_started = time.monotonic()
        self._last_line = (time.monotonic(), self._start.record["tokens"] if self._start else 0)
        return prepared

    def training_step(self, *arguments: Any, **named: Any) -> Any:
        loss = super().training_step(*arguments, **named)
        if reference := self._changing_models().get("reference"):
            reshard(reference)  # TRL mixes the policy's shards into it
        return loss

    # Metrics

    def evaluate(self, *arguments: Any, **named: Any) -> Any:
        found = super().evaluate(*arguments, **named)
        reshard(self.model)
        if self.state.global_step == 0:
            self._write_line()
        return found

    def log(self, logs: dict[str, Any], *arguments: Any, **named: Any) -> None:
        super().log(logs, *arguments, **named)  # TRL adds its own figures to `logs`
        self.state.log_history.clear()
        self._line |= {key: value for key, value in logs.items() if not key.startswith(_NOT_KEPT)}
        if "loss" in logs:
            (then, before), now, tokens = self._last_line, time.monotonic(), self._line.pop("num_tokens", self._tokens)
            self._line |= {"tokens": tokens, "tokens_per_second": round((tokens - before) / (now - then), 1)}
            self._last_line = now, tokens

    @property
    def _tokens(self) -> int:
        return int(self._total_train_tokens or self.state.num_input_tokens_seen)

    def _write_line(self) -> None:
        if self._line:
            self.harness.record({"step": self.state.global_step, **self._line})
            self._line = {}

    # After each step

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *arguments: Any, **named: Any) -> None:
        step, control, harness = self.state.global_step, self.control, self.harness
        if step == self._step_done:  # it is called again at an epoch's end
            return
        self._step_done = step
        if grad_norm is not None and not self.args.fp16 and not math.isfinite(float(grad_norm)):
            raise FoundryError(
                f"The gradient of step {step} is not finite, and nothing of that step is saved. "
                "Start again with a lower training.learning_rate."
            )
        self._slowest["step"] = max(self._slowest["step"], time.monotonic() - self._step_started)
        last = step >= self.state.max_steps
        reason = harness.stop.reason(2 * sum(self._slowest.values()))
        stopping = not last and harness.world.any(reason is not None)
        milestone = bool(harness.milestone_steps and step % harness.milestone_steps == 0)
        saves, control.should_save = control.should_save or last or stopping or milestone, False
        control.should_log = control.should_log or saves  # so that no running mean is lost
        evaluates = self.eval_dataset is not None and not stopping and (control.should_evaluate or last)
        control.should_evaluate, began = False, time.monotonic()
        super()._maybe_log_save_evaluate(loss, grad_norm, *arguments, **named)
        if saves:  # first, so that a kill during a long evaluation loses no step
            self._save_step(last)
        if evaluates:
            # A restart goes on from the generator's state in the checkpoint.
            with torch.random.fork_rng(devices=[self.args.device] if self.args.device.type == "cuda" else []):
                self.evaluate()
        self._write_line()
        if saves and harness.world.is_main:
            harness.checkpoints.refresh(harness.metrics)
        if milestone:
            harness.keep_milestone()
        self._step_started = time.monotonic()
        self._slowest["save"] = max(self._slowest["save"], self._step_started - began)
        if stopping:
            raise StoppedEarly(
                f"Saved step {step} and stopped, because of {reason or 'a signal to another rank'}. "
                "The same command continues."
            )

    # Checkpoints

    def _changing_models(self) -> dict[str, Any]:
        synced = getattr(self.args, "sync_ref_model", False)
        return {"model": self.model} | ({"reference": self.ref_model} if synced else {})

    def _save_step(self, last: bool) -> None:
        record = {
            "step": self.state.global_step,
            "last": last,
            "global_batch": self.global_batch,
            "slowest": self._slowest,
        }
        record |= {"tokens": self._tokens, "counters": {key: vars(self)[key] for key in _COUNTERS if key in vars(self)}}
        harness, optimizer = self.harness, self.optimizer.optimizer
        with harness.checkpoints.saving(
            record, self._changing_models(), optimizer, harness.world, self.args.save_total_limit
        ) as folder:
            self._save_rng_state(str(folder))
            self._save_scaler(str(folder))
            if harness.world.is_main:
                torch.save(self.lr_scheduler.state_dict(), folder / _SCHEDULER)
                self.state.save_to_json(str(folder / "trainer_state.json"))
                metrics = shutil.copyfile(harness.metrics, folder / harness.metrics.name)
                append_metrics(metrics, {"step": self.state.global_step, **self._line})

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """The weights load with the optimizer, once they are sharded."""

    def _load_optimizer_and_scheduler(self, _: str) -> None:
        start: Checkpoint | None = self._start
        assert start
        start.load(self._changing_models(), self.optimizer.optimizer, self.harness.world)
        self.lr_scheduler.load_state_dict(torch.load(start.folder / _SCHEDULER, weights_only=True))
        for key, value in start.record["counters"].items():
            setattr(self, key, value)
