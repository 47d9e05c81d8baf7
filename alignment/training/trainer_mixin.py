"""What we add to each of TRL's trainers: a line of metrics a step, our checkpoints, and when to stop or fail."""

import math
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import FullyShardedDataParallelPlugin
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, Trainer

from llm_foundry.alignment.run_config import RunControl
from llm_foundry.alignment.training.checkpoints import CheckpointManager, TrlCheckpoint
from llm_foundry.alignment.training.fsdp import apply_fsdp
from llm_foundry.alignment.training.history import append_stretch
from llm_foundry.alignment.training.validation import EvalMetrics, iter_eval_batches
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.metrics import append_metrics
from llm_foundry.shared.training.divergence import MAX_LOSS_RISE, DivergenceDetector
from llm_foundry.shared.training.world import World, reshard
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes

_SCHEDULER = "scheduler.pt"
# These are kept outside Trainer's state.
_COUNTERS = ("_total_train_tokens", "entropy_coef", "_last_world_entropy", "_reward_trend")
_NOT_KEPT = ("train_", "total_flos")


class DivergenceError(FoundryError):
    """The run has failed, and may go on from its last good checkpoint with another learning rate."""

    def __init__(self, what: str, last_good: int | None) -> None:
        start = f"continues from step {last_good}" if last_good else "starts anew"
        super().__init__(f"{what} With a lower training.learning_rate, the same command {start}.")
        self.last_good = last_good


@dataclass(frozen=True)
class RunContext:
    """The parts of a run that a trainer works with."""

    job: StageJob
    world: World
    checkpoints: CheckpointManager
    stop: StopRequest
    metrics: Path
    run_control: RunControl
    log_step: Callable[[dict[str, Any]], None]
    """All ranks call this and the next."""
    keep_milestone: Callable[[], None]


class CheckpointingMixin(Trainer):
    """Adds our checkpoints, metrics and preemption to a TRL trainer. List it first among the bases."""

    is_fsdp_enabled: bool
    aux_loss_enabled = False
    monitored_name = "loss"
    """What `get_monitored_value` measures."""
    max_rise = MAX_LOSS_RISE
    library_methods: tuple[str, ...] = (
        *("_maybe_log_save_evaluate", "_prepare_for_training", "_prepare_inputs", "_send_telemetry"),
        *("_save_rng_state", "_save_scaler", "_load_from_checkpoint", "_load_optimizer_and_scheduler"),
        *("create_accelerator_and_postprocess", "set_initial_training_values"),
    )
    """What we call or override of the TRL trainer's internals. An override of a renamed method would never run."""
    library_attributes: tuple[str, ...] = ("_metrics", "_total_train_tokens")
    """The same for what its constructor sets."""

    @classmethod
    def check_library(cls, *more: str) -> None:
        require_attributes(cls.__bases__[-1], *cls.library_methods, *more)

    def run(self, run_context: RunContext) -> None:
        """Train until the last step is saved. Raises `StoppedEarly` after saving an earlier one."""
        self.check_library(*(name for name in self.library_attributes if name not in vars(self)))
        self.run_context, self._start = run_context, run_context.checkpoints.find_newest()
        if self._start and self._start.record["global_batch"] != self.global_batch:
            raise FoundryError(f"Another job wrote {self._start.folder} while this one started. Run it again.")
        self._line: dict[str, Any] = {}
        self._slowest = self._start.record["slowest"] if self._start else dict.fromkeys(("step", "save"), 0.0)
        self._step_done = self._start.step if self._start else 0
        self._divergence = DivergenceDetector(**(self._start.record.get("divergence", {}) if self._start else {}))
        self._monitored_sums = [0.0, 0.0]
        if self._start and self._is_new_stretch:  # its start was found good, whatever the next losses are
            good_step = self._start.step + 1
            self._divergence = replace(self._divergence, diverged=False, streak=0, good_step=good_step)
        self.args.eval_on_start &= self._start is None and self.eval_dataset is not None
        self.remove_callback(PrinterCallback)
        self.train(resume_from_checkpoint=self._start and str(self._start.folder))

    @property
    def global_batch(self) -> int:
        args = self.args
        return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size)

    @property
    def _is_new_stretch(self) -> bool:
        stretches = self._start.stretches if self._start else []
        return bool(stretches) and stretches[-1]["fingerprint"] != self.run_context.job.fingerprint

    def get_monitored_value(self, inputs: Any, loss: torch.Tensor) -> tuple[Any, Any]:
        """Return a batch's part in the figure that rises when a run diverges: a sum, and what divides the sums."""
        return loss, 1 / self.current_gradient_accumulation_steps

    def get_eval_batch_size(self) -> int:
        return int(self.args.per_device_eval_batch_size)

    def collate_eval_batch(self, examples: list[Any]) -> Any:
        return self.data_collator(examples)

    def get_eval_weights(self, inputs: Any) -> dict[str, float]:
        """Return what a batch's metrics are means of, as `EvalMetrics.add` takes it."""
        raise NotImplementedError

    def check_model(self) -> None:
        """Look at the model once it is on its device, before the first step."""

    def summarize_data(self) -> dict[str, Any]:
        """Return the manifest's entries on what the steps so far were trained on."""
        return {}

    def _send_telemetry(self) -> None:
        """Send nothing. The variable that forbids it comes too late where huggingface_hub is already imported."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.args.fsdp and not self.is_fsdp_enabled:  # on CPUs, accelerate would fall back to DDP in silence
            plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args)
            for state in (AcceleratorState, PartialState):
                require_attributes(state, "_shared_state")
            AcceleratorState._shared_state.update(distributed_type=DistributedType.FSDP, fsdp_plugin=plugin)
            PartialState._shared_state.update(distributed_type=DistributedType.FSDP)
            self.is_fsdp_enabled = True

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # it is encoded and checked already

    def set_initial_training_values(self, *arguments: Any, **named: Any) -> Any:
        values = super().set_initial_training_values(*arguments, **named)
        self._steps_per_epoch = values[1]
        return values

    def _prepare_for_training(self, max_steps: int, *arguments: Any, **named: Any) -> Any:
        if self.is_fsdp_enabled:
            apply_fsdp(self.model, self.args)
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

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **named: Any) -> Any:
        loss = super().training_step(model, inputs, *arguments, **named)
        value, weight = self.get_monitored_value(inputs, loss)
        self._monitored_sums = [self._monitored_sums[0] + value, self._monitored_sums[1] + weight]
        if reference := self._get_trained_models().get("reference"):
            reshard(reference)  # TRL mixes the policy's shards into it
        return loss

    # Metrics

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float | None]:
        """Return the figures of all held-out examples, and in a mixture `eval_loss/NAME` for each input."""
        sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"": self.eval_dataset}
        figures, world = EvalMetrics(), self.run_context.world
        balances, self.aux_loss_enabled = self.aux_loss_enabled, False  # that loss is of a batch, and not of examples
        self.model.eval()
        for source, examples in sets.items():
            for indexes, share in iter_eval_batches(len(examples), self.get_eval_batch_size(), world):
                inputs = self._prepare_inputs(self.collate_eval_batch([examples[index] for index in indexes]))
                with torch.no_grad(), self.compute_loss_context_manager():
                    loss = self.compute_loss(self.model, inputs).mean().item()
                found = {name: values[-1] for name, values in self._metrics["eval"].items() if name != "num_tokens"}
                self._metrics["eval"].clear()
                found |= {f"loss/{source}": loss} if source else {}
                figures.add({"loss": loss} | found, self.get_eval_weights(inputs), share)
        self.aux_loss_enabled = balances
        reshard(self.model)
        metrics = {f"eval_{name}": value for name, value in figures.reduce(world).items()}
        self.log(metrics)
        if self.state.global_step == 0:
            self._write_line()
        return metrics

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
            self.run_context.log_step({"step": self.state.global_step, **self._line})
            self._line = {}

    # After each step

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *arguments: Any, **named: Any) -> None:
        step, control, run_context = self.state.global_step, self.control, self.run_context
        if step == self._step_done:  # it is called again at an epoch's end
            return
        self._step_done = step
        if grad_norm is not None and not self.args.fp16 and not math.isfinite(float(grad_norm)):
            what = f"The gradient of step {step} is not finite, and nothing of that step is saved."
            raise DivergenceError(what, self._find_last_good())
        self._observe(step)
        self._slowest["step"] = max(self._slowest["step"], time.monotonic() - self._step_started)
        last = step >= self.state.max_steps
        reason = run_context.stop.reason(2 * sum(self._slowest.values()))
        stopping = not last and run_context.world.any(reason is not None)
        milestone = bool((every := run_context.run_control.milestone_steps) and step % every == 0)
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
        if saves and run_context.world.is_main and (saved := run_context.checkpoints.find_newest()):
            saved.add_evaluation(run_context.metrics)
        if milestone:
            run_context.keep_milestone()
        self._step_started = time.monotonic()
        self._slowest["save"] = max(self._slowest["save"], self._step_started - began)
        if stopping:
            cause = reason or "a signal to another rank"
            raise StoppedEarly(f"Saved step {step} and stopped, because of {cause}. The same command continues.")

    # Divergence

    def _observe(self, step: int) -> None:
        total, count = self.run_context.world.sum(*map(float, self._monitored_sums))
        self._monitored_sums, before = [0.0, 0.0], self._divergence.diverged
        self._divergence.observe(step, total / count, self.run_context.run_control.max_loss_rise or self.max_rise)
        if self._divergence.diverged and not before:
            log.warning(f"{self._describe_rise()} The run goes on, and fails unless it recovers.")

    def _describe_rise(self) -> str:
        return self._divergence.describe().replace("loss", self.monitored_name, 1)

    def _find_last_good(self) -> int | None:
        return self._divergence.find_last_good(self.run_context.checkpoints.list_steps())

    # Checkpoints

    def _get_trained_models(self) -> dict[str, Any]:
        synced = getattr(self.args, "sync_ref_model", False)
        return {"model": self.model} | ({"reference": self.ref_model} if synced else {})

    def _save_step(self, last: bool) -> None:
        run_context, optimizer, last_good = self.run_context, self.optimizer.optimizer, self._find_last_good()
        record = {
            "step": self.state.global_step,
            "last": last,
            "max_steps": self.state.max_steps,
            "steps_per_epoch": self._steps_per_epoch,
            "global_batch": self.global_batch,
            "slowest": self._slowest,
            "tokens": self._tokens,
            "counters": {key: vars(self)[key] for key in _COUNTERS if key in vars(self)},
            "divergence": asdict(self._divergence),
            "diverged": self._divergence.diverged and self._describe_rise(),
            "last_good": last_good,
            "stretches": append_stretch(run_context.job, self._start, self.state.global_step),
            "data": self.summarize_data(),
        }
        with run_context.checkpoints.save(record, self._get_trained_models(), optimizer, run_context.world) as folder:
            self._save_rng_state(str(folder))
            self._save_scaler(str(folder))
            if run_context.world.is_main:
                torch.save(self.lr_scheduler.state_dict(), folder / _SCHEDULER)
                self.state.save_to_json(str(folder / "trainer_state.json"))
                metrics = shutil.copyfile(run_context.metrics, folder / run_context.metrics.name)
                append_metrics(metrics, {"step": self.state.global_step, **self._line})
        if run_context.world.is_main:
            run_context.checkpoints.rotate(self.args.save_total_limit, last_good)

    def _load_from_checkpoint(self, *_: Any, **__: Any) -> None:
        """Do nothing: the weights load with the optimizer, once they are sharded."""

    def _load_optimizer_and_scheduler(self, _: str) -> None:
        start: TrlCheckpoint | None = self._start
        assert start
        schedule = self.lr_scheduler.state_dict()
        start.load(self._get_trained_models(), self.optimizer.optimizer, self.run_context.world)
        self.lr_scheduler.load_state_dict(torch.load(start.folder / _SCHEDULER, weights_only=True))
        for key, value in start.record["counters"].items():
            setattr(self, key, value)
        if self._is_new_stretch:
            self._restart_schedule(schedule, start.step)

    def _restart_schedule(self, schedule: dict[str, Any], step: int) -> None:
        """Go to this job's own rate for the step. The loaded one is the earlier job's, which may have decayed to 0."""
        scheduler = self.lr_scheduler
        for number, group in enumerate(self.optimizer.param_groups):
            factor = scheduler.lr_lambdas[number](step) if isinstance(scheduler, LambdaLR) else 1.0
            group.update(initial_lr=self.args.learning_rate, lr=self.args.learning_rate * factor)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        scheduler.load_state_dict(schedule | {"last_epoch": step, "_last_lr": rates})
