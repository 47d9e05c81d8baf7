"""What gives records their scores: a transformers model, the n-gram model, a fastText file, or the records' field."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.data.filters.classifier.ngrams import MODEL_TYPE, NgramModel
from llm_foundry.data.filters.classifier.options import (
    GOOD,
    LABEL_KEY,
    MIN_SCORE,
    POOL,
    AnnotationOptions,
    to_int_score,
)
from llm_foundry.shared.flags import TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.files import hash_model_files, resolve_model_folder
from llm_foundry.shared.models.language_id import check_fasttext_file, load_fasttext
from llm_foundry.shared.record_stage import BATCH_CHARS, BATCH_RECORDS, UnitOutput
from llm_foundry.shared.scheduler.environment import count_cpus
from llm_foundry.shared.utils.batching import batch_by_size
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import read_json
from llm_foundry.shared.utils.hashes import hash_file

Annotation = dict[str, Any]
_BATCHES_SORTED_AT_ONCE = 64


@dataclass(frozen=True)
class Scorer(ABC):
    """A model, which each process loads once. It pickles."""

    options: AnnotationOptions
    path: Path = Path()
    batched = True
    """Whether several processes may share a file."""

    @abstractmethod
    def __call__(self, records: Sequence[Record]) -> list[Annotation]:
        """Return what to add to each record's metadata."""

    def get_score(self, record: Record, annotation: Annotation) -> float | None:
        return annotation.get(self.options.score_key)

    def batches(self, records: Iterator[Record]) -> Iterator[list[Record]]:
        return batch_by_size(records, lambda record: len(record.plain_text()), BATCH_CHARS, BATCH_RECORDS)

    def settings(self) -> dict[str, Any]:
        return {"model": hash_model_files(self.path)}

    def place(self, tasks: TaskOptions) -> tuple["Scorer", TaskOptions]:
        """Return the scorer and the workers for this machine."""
        return self, tasks

    def _annotate_labels(self, values: dict[str, float]) -> Annotation:
        if self.options.label is None:
            return {LABEL_KEY: max(values, key=values.__getitem__)}
        return {self.options.score_key: values.get(self.options.label, 0.0)}


class StoredScores(Scorer):
    """The scores that the records have already."""

    batched = False

    def __call__(self, records: Sequence[Record]) -> list[Annotation]:
        return [{} for _ in records]

    def get_score(self, record: Record, annotation: Annotation) -> float | None:
        return record.number(self.options.score_key)

    def settings(self) -> dict[str, Any]:
        return {}


class _NgramScorer(Scorer):
    def __call__(self, records: Sequence[Record]) -> list[Annotation]:
        scores = _load_ngrams(self.path).predict([record.plain_text() for record in records])
        return [self._annotate_labels({POOL: 1 - score, GOOD: score}) for score in scores.tolist()]


class _FastTextScorer(Scorer):
    def __call__(self, records: Sequence[Record]) -> list[Annotation]:
        return [self._annotate_labels(_predict_fasttext(self.path, record.plain_text())) for record in records]

    def settings(self) -> dict[str, Any]:
        return {"model": {"fasttext": hash_file(self.path)}}


@dataclass(frozen=True)
class _TransformerScorer(Scorer):
    threads: int | None = None
    batched = False

    def __call__(self, records: Sequence[Record]) -> list[Annotation]:
        from llm_foundry.shared.training.openmp import spin_only_when_idle

        options = self.options
        classifier = _load_transformer(self.path, options.max_length, self.threads)
        with spin_only_when_idle():
            outputs = classifier.predict(classifier.encode(records), options.batch_size, options.bf16).tolist()
        if len(labels := list_labels(classifier.model.config)) > 1:
            return [self._annotate_labels(dict(zip(labels, row, strict=True))) for row in outputs]
        return [
            {options.score_key: round(value + MIN_SCORE, 4), options.int_score_key: to_int_score(value)}
            for (value,) in outputs
        ]

    def batches(self, records: Iterator[Record]) -> Iterator[list[Record]]:
        return batch_by_size(records, lambda _: 1, _BATCHES_SORTED_AT_ONCE * self.options.batch_size)

    def place(self, tasks: TaskOptions) -> tuple[Scorer, TaskOptions]:
        import torch

        if tasks.executor != "local":
            return self, tasks
        workers = tasks.workers or max(torch.cuda.device_count(), 1)  # one model on each GPU, or one on all CPUs
        threads = max(1, count_cpus() // workers) if workers > 1 else None
        return replace(self, threads=threads), replace(tasks, workers=workers)


def apply_annotation(record: Record, annotation: Annotation, output: UnitOutput, options: AnnotationOptions) -> None:
    """Add an annotation to its record, and count its rounded score or its label."""
    record.annotate(annotation)
    for table, key in (("scores", options.int_score_key), ("labels", LABEL_KEY)):
        if key in annotation:
            output.tables[table][str(annotation[key])] += 1


def list_labels(config: Any) -> list[str]:
    return [str(config.id2label[number]) for number in range(config.num_labels)]


def _predict_fasttext(path: Path, text: str) -> dict[str, float]:
    found = load_fasttext(path).predict(" ".join(text.splitlines()) + "\n", -1, -1.0, "strict")
    return {label.removeprefix("__label__"): probability for probability, label in found}


_load_ngrams = functools.lru_cache(maxsize=1)(NgramModel.load)


@functools.lru_cache(maxsize=1)
def _load_transformer(folder: Path, max_length: int | None, threads: int | None) -> Any:
    import torch

    from llm_foundry.data.filters.classifier.model import Classifier, get_worker_device

    if threads:
        torch.set_num_threads(threads)
    return Classifier.load(str(folder), max_length, None, get_worker_device())


def unload_models() -> None:
    for load in (_load_ngrams, _load_transformer, load_fasttext):
        load.cache_clear()


def open_scorer(options: AnnotationOptions) -> Scorer:
    """Find out what --model is, and check --label against it."""
    if not (name := options.model):
        return StoredScores(options)
    if (path := Path(name).expanduser()).is_file():
        check_fasttext_file(path := path.absolute(), "--model", "Give a transformers model's folder instead.")
        options = replace(options, label=options.label and options.label.removeprefix("__label__"))
        return _FastTextScorer(_choose_label(options, sorted(_predict_fasttext(path, "a"))), path)
    folder = resolve_model_folder(name)
    if (folder / "config.json").is_file() and read_json(folder / "config.json").get("model_type") == MODEL_TYPE:
        NgramModel.load(folder)
        return _NgramScorer(_choose_label(options, [POOL, GOOD], GOOD), folder)
    from llm_foundry.data.filters.classifier.model import load_head_config

    config = load_head_config(folder, name)
    usual, bounded = getattr(config, "score_label", None), config.problem_type != "regression"
    return _TransformerScorer(_choose_label(options, list_labels(config), usual, bounded), folder)


def _choose_label(
    options: AnnotationOptions, labels: list[str], usual: str | None = None, are_probabilities: bool = True
) -> AnnotationOptions:
    label, model = options.label or usual, f"--model {options.model}"
    if len(labels) == 1:
        if label:
            raise UserError(f"{model} has one output, and no labels. Leave out --label.")
        return options
    selects = options.min_score is not None or options.keep_top is not None
    if label not in labels and (label or selects):
        shown = ", ".join(labels[:40]) + ", …" * (len(labels) > 40)
        raise UserError(f"Give --label the one of the labels of {model} whose probability is the score: {shown}.")
    if are_probabilities and not 0 <= (options.min_score or 0) <= 1:
        raise UserError(f"The scores of {model} are probabilities. Give a --min-score from 0 to 1, or --keep-top.")
    return replace(options, label=label)
