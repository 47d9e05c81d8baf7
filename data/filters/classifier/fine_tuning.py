"""Fine-tuning with transformers' `Trainer`, on any number of ranks.

A step's examples depend on the seed and the global batch size alone. The state is one file, which is saved at every
evaluation, so a restart continues exactly, also with other ranks.
"""

import functools
import math
import os
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from llm_foundry.data.filters.classifier.model import Classifier, Ids
from llm_foundry.data.filters.classifier.options import MAX_SCORE, MIN_SCORE, ClassifierOptions, to_int_score
from llm_foundry.shared.scheduler.environment import get_rank_info
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import StoppedEarly
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed

CLASSES = MAX_SCORE - MIN_SCORE + 1


@dataclass(frozen=True)
class ScoredExamples:
    """Tokenized records with their targets."""

    rows: list[Ids]
    targets: NDArray[np.float32]
    """Scores from 0 to 4, or 0 for the pool and 1 for a good example."""

    def select(self, numbers: Any) -> "ScoredExamples":
        return ScoredExamples([self.rows[number] for number in numbers], self.targets[numbers])

    def classes(self) -> NDArray[np.int64]:
        return np.rint(self.targets).astype(np.int64)


def compute_metrics(truth: NDArray[np.int64], predicted: NDArray[np.int64]) -> dict[str, Any]:
    """Return accuracy, confusion, and macro means over the scores that are true or predicted at least once."""
    confusion = np.bincount(truth * CLASSES + predicted, minlength=CLASSES**2).reshape(CLASSES, CLASSES)
    right, true, guessed = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    ratios = {"precision": (right, guessed), "recall": (right, true), "f1": (2 * right, true + guessed)}
    seen = true + guessed > 0
    means = {name: float((top / np.maximum(bottom, 1))[seen].mean()) for name, (top, bottom) in ratios.items()}
    return {"accuracy": float(right.sum() / len(truth)), **means, "confusion": confusion.tolist()}


def find_best(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda evaluation: evaluation["auc" if "auc" in evaluation else "f1"])


class _MicroBatches(torch.utils.data.Dataset[dict[str, Any]]):
    """The steps after `done`, each cut into `parts` batches of similar lengths, which the ranks take in turn."""

    def __init__(self, examples: ScoredExamples, options: ClassifierOptions, ranks: int, done: int) -> None:
        self.examples, self.options, self.done = examples, options, done
        count, size = len(examples.rows), options.global_batch_size
        self.parts = ranks * math.ceil(min(size, count) / (options.batch_size * ranks))
        self.per_epoch = math.ceil(count / size)
        self.last = self.per_epoch * options.epochs
        self.weights = np.ones(count, np.float32)
        if options.positives:  # both classes weigh the same
            self.weights *= (count / 2 / np.bincount(examples.classes()))[examples.classes()]

    def __len__(self) -> int:
        return (self.last - self.done) * self.parts

    def __getitem__(self, index: int) -> dict[str, Any]:
        step, part = divmod(index, self.parts)
        epoch, place = divmod(self.done + step, self.per_epoch)
        size, rows = self.options.global_batch_size, self.examples.rows
        batch = _shuffle(len(rows), derive_seed(self.options.seed, "epoch", epoch))[place * size :][:size]
        numbers = np.array_split(sorted(batch, key=lambda number: -len(rows[number])), self.parts)[part]
        weights = self.weights[numbers] * self.parts / len(batch)  # Trainer takes the mean of the parts
        if not len(numbers):  # every rank has to take part in a step
            numbers, weights = batch[:1], np.zeros(1, np.float32)
        return {"examples": self.examples.select(numbers), "weights": torch.from_numpy(weights)}


@functools.lru_cache(maxsize=1)
def _shuffle(count: int, seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)


class _Objective(torch.nn.Module):
    """The squared error of one output, or the cross-entropy of two."""

    def __init__(self, classifier: Classifier, bf16: bool) -> None:
        super().__init__()
        self.classifier, self.model, self.bf16 = classifier, classifier.model, bf16

    def train(self, mode: bool = True) -> Self:
        return self  # so that dropout stays off

    def forward(self, examples: ScoredExamples, weights: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.classifier.forward(examples.rows, self.bf16)
        targets = torch.from_numpy(examples.targets).to(logits.device)
        if logits.shape[1] == 1:
            return {"loss": (logits[:, 0] - targets).square() @ weights}
        return {"loss": cross_entropy(logits, targets.long(), reduction="none") @ weights}


class _OneDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(int(super().n_gpu), 1)  # one process that sees several would use DataParallel


@dataclass
class FineTuning(TrainerCallback):
    """One rank's part in training. As the trainer's callback it evaluates, saves and stops."""

    classifier: Classifier
    options: ClassifierOptions
    training: ScoredExamples
    held_out: ScoredExamples
    folder: OutputDir
    fingerprint: str
    world: World
    stop: StopRequest
    history: list[dict[str, Any]] = field(default_factory=list)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def train(self) -> list[dict[str, Any]]:
        """Leave the model with the weights of the best evaluation, and return all evaluations."""
        options, model = self.options, self.classifier.model
        if options.freeze_backbone:
            for name, weight in model.base_model.named_parameters():
                weight.requires_grad = name.startswith("pooler.")  # which is part of the head, and may be new
        self._trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(self._trainable.values(), options.learning_rate, weight_decay=0)
        self._batches = batches = _MicroBatches(self.training, options, self.world.size, self._restore())
        if batches.done < batches.last:
            with show_progress("training", batches.last, batches.done, quiet=not self.world.is_main) as self._report:
                self._build_trainer().train()
        model.load_state_dict(self.best_weights, strict=False)
        return self.history

    def _build_trainer(self) -> Trainer:
        batches, world = self._batches, self.world
        if world.size > 1:  # accelerate knows torchrun's variables, and not srun's
            os.environ.update(zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), map(str, get_rank_info()), strict=True))
        arguments = _OneDeviceArguments(
            output_dir=str(self.folder.work),
            use_cpu=world.device.type == "cpu",
            num_train_epochs=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=batches.parts // world.size,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        self._optimizer.param_groups[0]["initial_lr"] = self.options.learning_rate
        decay = torch.optim.lr_scheduler.LambdaLR(self._optimizer, lambda n: 1 - (batches.done + n) / batches.last)
        trainer = Trainer(
            _Objective(self.classifier, self.options.bf16),
            arguments,
            data_collator=lambda items: items[0],
            train_dataset=batches,
            callbacks=[self],
            optimizers=(self._optimizer, decay),
        )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def on_log(self, _: Any, state: Any, __: Any, logs: dict[str, float], **___: Any) -> None:
        if "loss" in logs:
            self._report(self._batches.done + state.global_step, f"loss {logs['loss']:.3f}")
        state.log_history.clear()

    def on_step_end(self, _: Any, state: Any, __: Any, **___: Any) -> None:
        step, last = self._batches.done + state.global_step, self._batches.last
        if evaluates := step % self.options.eval_steps == 0 or step == last:
            self._evaluate(step)
        reason = self.world.find_first(self.stop.reason(0)) if step < last else None
        if evaluates or reason:
            self._save(step)
        if reason:
            raise StoppedEarly.at_step(step, reason)

    def _evaluate(self, step: int) -> None:
        options, rows, truth = self.options, self.held_out.rows, self.held_out.classes()
        own = np.array_split(np.arange(len(rows)), self.world.size)[self.world.rank]
        outputs = self.classifier.predict([rows[number] for number in own], options.batch_size, options.bf16)
        values = np.concatenate(self.world.all_gather(outputs, long_timeout=True))[:, -1]
        if options.positives:
            figures: dict[str, Any] = {"auc": float(roc_auc_score(truth, values))}
        else:
            figures = compute_metrics(truth, np.array([to_int_score(value) - MIN_SCORE for value in values.tolist()]))
        self.history.append(found := {"step": step} | figures)
        shown = ", ".join(f"{name} {value:.3f}" for name, value in figures.items() if name != "confusion")
        log.info(f"step {step}: {shown}")
        if find_best(self.history) is found:
            self.best_weights = {name: value.detach().to("cpu", copy=True) for name, value in self._trainable.items()}

    def _save(self, step: int) -> None:
        if self.world.is_main:
            state = {"step": step, "weights": {name: weight.detach() for name, weight in self._trainable.items()}}
            state |= {"optimizer": self._optimizer.state_dict(), "history": self.history, "best": self.best_weights}
            with self.folder.create(f"{WORK}/{self.fingerprint}.pt") as file:
                torch.save(state, file)
            self.folder.mark_done("training", self.fingerprint, {})  # so that no other job takes the folder unasked
        self.world.barrier()

    def _restore(self) -> int:
        if not (path := self.folder.work / f"{self.fingerprint}.pt").exists():
            return 0
        state = torch.load(path, map_location="cpu")
        self.classifier.model.load_state_dict(state["weights"], strict=False)
        self._optimizer.load_state_dict(state["optimizer"])
        self.history, self.best_weights = state["history"], state["best"]
        log.info(f"Continuing from step {state['step']}")
        return int(state["step"])
