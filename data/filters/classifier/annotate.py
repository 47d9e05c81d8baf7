"""The stage that adds a classifier's scores to records."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from llm_foundry.data.filters.classifier.model import MIN_SCORE, Classifier, to_int_score
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.files import hash_model_files, resolve_model_folder
from llm_foundry.shared.record_stage import UnitOutput, map_records, plan_records
from llm_foundry.shared.scheduler.environment import count_cpus
from llm_foundry.shared.training.openmp import spin_only_when_idle
from llm_foundry.shared.utils.errors import UserError

_BATCHES_SORTED_AT_ONCE = 64


@dataclass(frozen=True)
class AnnotationOptions:
    """Settings of run_classifier.py."""

    model: str
    score_key: str = "score"
    int_score_key: str = "int_score"
    min_score: float | None = None
    max_length: int | None = None
    batch_size: int = 32
    bf16: bool = False


def annotate(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: AnnotationOptions) -> None:
    if tasks.executor == "jobs":
        raise UserError("--executor jobs cannot send a model's folder. Use local, slurm or ray.")
    if options.score_key == options.int_score_key:
        raise UserError("--score-key and --int-score-key must differ.")
    folder = resolve_model_folder(options.model)
    names = ("score_key", "int_score_key", "min_score", "max_length", "bf16")
    settings = {name: getattr(options, name) for name in names}
    plan = plan_records(out.script, settings | {"model": hash_model_files(folder)}, reading, out, [options.model])
    if tasks.executor == "local":  # one model on each GPU, or one on all CPUs
        tasks = replace(tasks, workers=tasks.workers or max(torch.cuda.device_count(), 1))
    sharing = (tasks.workers or 1) if tasks.executor == "local" else 1
    map_records(plan, _Annotator(replace(options, model=str(folder)), sharing), out, tasks, kind="records")
    _load_classifier.cache_clear()


@functools.lru_cache(maxsize=1)
def _load_classifier(folder: str, max_length: int | None) -> Classifier:
    return Classifier.load(folder, max_length, new_head=False)


@dataclass(frozen=True)
class _Annotator:
    options: AnnotationOptions
    workers: int
    """That share this machine's CPUs."""

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> dict[str, Any]:
        options, scores = self.options, Counter[str]()
        if self.workers > 1:
            torch.set_num_threads(max(1, count_cpus() // self.workers))
        classifier = _load_classifier(options.model, options.max_length)
        with spin_only_when_idle():
            while window := list(islice(records, _BATCHES_SORTED_AT_ONCE * options.batch_size)):
                outputs = classifier.predict(classifier.encode(window), options.batch_size, options.bf16)
                for record, value in zip(window, outputs.tolist(), strict=True):
                    score, int_score = round(value + MIN_SCORE, 4), to_int_score(value)
                    record.annotate({options.score_key: score, options.int_score_key: int_score})
                    scores[str(int_score)] += 1
                    if options.min_score is not None and int_score < options.min_score:
                        output.reject(record, "low_score")
                    else:
                        output.write(record)
        return {"scores": dict(scores)}
