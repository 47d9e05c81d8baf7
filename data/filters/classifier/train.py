"""The stage that trains a classifier. It saves at every evaluation, and a restart continues from there exactly."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from llm_foundry.data.filters.classifier.model import (
    MAX_SCORE,
    MIN_SCORE,
    Classifier,
    Ids,
    batch_by_length,
    to_int_score,
)
from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.models.files import hash_model_files, resolve_model_folder
from llm_foundry.shared.models.tokenizer import pin_tokenizer
from llm_foundry.shared.record_stage import RecordPlan, plan_records
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.training.openmp import spin_only_when_idle
from llm_foundry.shared.utils.errors import StoppedEarly, UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import DRAWS, derive_seed, hash_content

CLASSES = MAX_SCORE - MIN_SCORE + 1
_DEFAULT_SHARE, _MOST_HELD_OUT = 0.2, 20_000  # without --holdout


@dataclass(frozen=True)
class ClassifierOptions:
    """Settings of train_classifier.py."""

    ALWAYS_RECORDED: ClassVar = ["score_key", "max_length", "global_batch_size", "learning_rate", "epochs", "holdout"]
    ALWAYS_RECORDED += ["eval_steps", "freeze_backbone", "bf16", "seed"]

    model: str
    score_key: str = "score"
    max_length: int = 512
    global_batch_size: int = 256
    batch_size: int = 32
    learning_rate: float = 3e-4
    epochs: int = 20
    holdout: float | None = None
    eval_steps: int = 1000
    freeze_backbone: bool = False
    bf16: bool = False
    seed: int = 0


@dataclass(frozen=True)
class ScoredExamples:
    """Tokenized records with their target scores."""

    rows: list[Ids]
    targets: NDArray[np.float32]
    """From 0 to 4."""

    def select(self, numbers: Any) -> "ScoredExamples":
        return ScoredExamples([self.rows[number] for number in numbers], self.targets[numbers])

    def classes(self) -> NDArray[np.int64]:
        return np.rint(self.targets).astype(np.int64)


def train_classifier(reading: InputOptions, out: OutputOptions, options: ClassifierOptions, stop: StopRequest) -> None:
    source = resolve_model_folder(options.model)
    settings = settings_of(options, without=["batch_size"]) | {"model": hash_model_files(source), "holdout_by": "text"}
    plan = plan_records(out.script, settings, reading, out, [options.model])

    def work(folder: OutputDir) -> dict[str, Any]:
        torch.manual_seed(options.seed)
        classifier = Classifier.load(str(source), options.max_length, new_head=True)
        pin_tokenizer(classifier.tokenizer, classifier.model.config)
        counts: list[dict[str, Any]] = []
        examples, draws = _read_examples(plan, folder, classifier, options, out.keep_rejected, counts)
        entries = plan.entries(counts)
        is_held = _choose_held_out(draws, options.holdout)
        training, held_out = examples.select(np.flatnonzero(~is_held)), examples.select(np.flatnonzero(is_held))
        history = _Trainer(classifier, options, training, held_out, folder, plan.job.fingerprint).train(stop)
        best = _find_best(history)
        majority = float(np.bincount(held_out.classes()).max() / len(held_out.rows))
        classifier.tokenizer.model_max_length = options.max_length
        with folder.staging() as staged:
            classifier.model.save_pretrained(staged)
            classifier.tokenizer.save_pretrained(staged)
        log.info(f"Best at step {best['step']}: accuracy {best['accuracy']:.3f}, the commonest score's {majority:.3f}")
        results = {"held_out": len(held_out.rows), "majority_accuracy": majority, "best": best, "evaluations": history}
        return {"kind": "classifier"} | results | entries

    try:
        run_stage(plan.job, out, work)
    except StoppedEarly as stopped:
        log.info(stopped)
        stop.confirm()


def _read_examples(
    plan: RecordPlan,
    folder: OutputDir,
    classifier: Classifier,
    options: ClassifierOptions,
    keep_rejected: str,
    counts: list[Any],
) -> tuple[ScoredExamples, NDArray[np.float64]]:
    """Return the examples, and for each a number from 0 to 1 that its text and the seed decide."""
    rows, targets, draws = [], [], []
    for record, output in plan.records(folder, keep_rejected, counts, "encoding"):
        if (score := record.number(options.score_key)) is None:
            output.reject(record, "no_score")
        elif not MIN_SCORE <= score <= MAX_SCORE:  # dropping a class of a 0-to-5 scale in silence would skew the rest
            raise UserError(f"Record {record.id} has the {options.score_key} {score:g}. Scores run from 1 to 5.")
        else:
            rows += classifier.encode([record])
            targets.append(score - MIN_SCORE)
            draws.append(hash_content(f"{options.seed}/{record.plain_text()}".encode()) / DRAWS)
    examples = ScoredExamples(rows, np.array(targets, np.float32))
    if len(rows) < 10 or len(set(examples.classes())) < 2:
        key = options.score_key
        raise UserError(f"{len(rows)} records have a '{key}' (--score-key). Ten are needed, that differ in it.")
    return examples, np.array(draws)


def _choose_held_out(draws: NDArray[np.float64], holdout: float | None) -> NDArray[np.bool_]:
    """Hold out the lowest draws, and at least one. Copies of a text draw alike, so they stay together."""
    ordered = np.sort(draws)
    if holdout is None:
        limit = min(_DEFAULT_SHARE, ordered[:_MOST_HELD_OUT][-1])
    else:
        limit = holdout if holdout < 1 else ordered[: int(holdout)][-1]
    is_held: NDArray[np.bool_] = draws <= max(limit, ordered[0])
    if is_held.all():
        raise UserError(
            f"--holdout {holdout or _DEFAULT_SHARE} leaves none of {len(draws):,} records to train on. "
            "Copies of a text stay together. Give a smaller share, such as 0.1."
        )
    return is_held


def compute_metrics(truth: NDArray[np.int64], predicted: NDArray[np.int64]) -> dict[str, Any]:
    """Return accuracy, confusion, and macro means over the scores that are true or predicted at least once."""
    confusion = np.bincount(truth * CLASSES + predicted, minlength=CLASSES**2).reshape(CLASSES, CLASSES)
    right, true, guessed = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    ratios = {"precision": (right, guessed), "recall": (right, true), "f1": (2 * right, true + guessed)}
    seen = true + guessed > 0
    means = {name: float((top / np.maximum(bottom, 1))[seen].mean()) for name, (top, bottom) in ratios.items()}
    return {"accuracy": float(right.sum() / len(truth)), **means, "confusion": confusion.tolist()}


def _find_best(history: list[dict[str, Any]]) -> dict[str, Any]:
    return max(history, key=lambda evaluation: evaluation["f1"])


@dataclass
class _Trainer:
    classifier: Classifier
    options: ClassifierOptions
    training: ScoredExamples
    held_out: ScoredExamples
    folder: OutputDir
    fingerprint: str
    history: list[dict[str, Any]] = field(default_factory=list)
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    @spin_only_when_idle()
    def train(self, stop: StopRequest) -> list[dict[str, Any]]:
        """Leave the model with the weights of the best evaluation, and return all evaluations."""
        options, model = self.options, self.classifier.model
        if options.freeze_backbone:
            for name, weight in model.base_model.named_parameters():
                weight.requires_grad = name.startswith("pooler.")  # which is part of the head, and may be new
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        optimizer = torch.optim.AdamW(trainable.values(), options.learning_rate, weight_decay=0)
        per_epoch = math.ceil(len(self.training.rows) / options.global_batch_size)
        last, done, order = per_epoch * options.epochs, self._restore(optimizer), np.empty(0, np.int64)
        with show_progress("training", last, done) as report:
            for step in range(done + 1, last + 1):
                epoch, place = divmod(step - 1, per_epoch)
                if place == 0 or not len(order):
                    rng = np.random.default_rng(derive_seed(options.seed, "epoch", epoch))
                    order = rng.permutation(len(self.training.rows))
                optimizer.param_groups[0]["lr"] = options.learning_rate * (1 - (step - 1) / last)
                batch = self.training.select(order[place * options.global_batch_size :][: options.global_batch_size])
                loss = self._step(batch, optimizer)
                report(step, f"loss {loss:.3f}")
                if evaluates := step % options.eval_steps == 0 or step == last:
                    self._evaluate(step, trainable)
                reason = stop.reason(0) if step < last else None
                if evaluates or reason:
                    self._save(step, trainable, optimizer)
                if reason:
                    raise StoppedEarly(f"Saved and stopped at step {step} for {reason}. The same command continues.")
        model.load_state_dict(self.best_weights, strict=False)
        return self.history

    def _step(self, batch: ScoredExamples, optimizer: torch.optim.Optimizer) -> float:
        total = 0.0
        for part in map(batch.select, batch_by_length(batch.rows, self.options.batch_size)):
            outputs = self.classifier.forward(part.rows, self.options.bf16)
            loss = (outputs - torch.from_numpy(part.targets).to(outputs.device)).square().sum() / len(batch.rows)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    def _evaluate(self, step: int, trainable: dict[str, Any]) -> None:
        outputs = self.classifier.predict(self.held_out.rows, self.options.batch_size, self.options.bf16)
        predicted = np.array([to_int_score(output) - MIN_SCORE for output in outputs.tolist()])
        self.history.append(found := {"step": step} | compute_metrics(self.held_out.classes(), predicted))
        figures = ", ".join(f"{name} {found[name]:.3f}" for name in ("accuracy", "precision", "recall", "f1"))
        log.info(f"step {step}: {figures}")
        if _find_best(self.history) is found:
            self.best_weights = {name: weight.detach().to("cpu", copy=True) for name, weight in trainable.items()}

    def _save(self, step: int, trainable: dict[str, Any], optimizer: torch.optim.Optimizer) -> None:
        state = {"step": step, "weights": {name: weight.detach() for name, weight in trainable.items()}}
        state |= {"optimizer": optimizer.state_dict(), "history": self.history, "best": self.best_weights}
        with self.folder.create(f"{WORK}/{self.fingerprint}.pt") as file:
            torch.save(state, file)
        self.folder.mark_done("training", self.fingerprint, {})  # so that another job does not take the folder unasked

    def _restore(self, optimizer: torch.optim.Optimizer) -> int:
        if not (path := self.folder.work / f"{self.fingerprint}.pt").exists():
            return 0
        state = torch.load(path, map_location="cpu")
        self.classifier.model.load_state_dict(state["weights"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        self.history, self.best_weights = state["history"], state["best"]
        log.info(f"Continuing from step {state['step']}")
        return int(state["step"])
