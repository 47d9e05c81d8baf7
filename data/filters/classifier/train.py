"""The stage that trains a classifier: its plan, its data, and the n-gram model, which needs no torch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from llm_foundry.data.filters.classifier.examples import ContrastedTexts, sample_texts
from llm_foundry.data.filters.classifier.ngrams import (
    MODEL_TYPE,
    PARTS,
    NgramModel,
    choose_part,
    fit_regression,
    fold_text,
)
from llm_foundry.data.filters.classifier.options import ClassifierOptions
from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.units import plan_units
from llm_foundry.shared.models.files import download_models, hash_model_files, resolve_model_folder
from llm_foundry.shared.record_stage import RecordPlan, plan_records
from llm_foundry.shared.scheduler.environment import get_rank_info
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError

_PASSAGES, _PASSAGE_CHARACTERS, _MOST_PASSAGES_PER_TEXT = 40_000, 500, 8  # they bound the memory of the n-gram fit
# A model scores the pool's texts that it saw too low. Cross-fitting would take several models, so it sees few instead.
_FINE_TUNED_POOL_SHARE = 0.1


@dataclass(frozen=True)
class ClassifierPlan:
    """A training job. The units of --positives come before those of the pool."""

    records: RecordPlan
    positive_units: set[str]
    options: ClassifierOptions
    out: OutputOptions

    def read_contrast(self, folder: OutputDir) -> tuple[ContrastedTexts, ContrastedTexts, dict[str, Any]]:
        """Return the texts to train on, the held-out ones, and the manifest's entries."""
        options, counts = self.options, list[dict[str, Any]]()
        records = self.records.records(folder, self.out.keep_rejected, counts, "reading")
        share = _FINE_TUNED_POOL_SHARE if options.model else 1
        sample = sample_texts(records, self.positive_units, options.max_examples, options.seed, share)
        if unused := sum(unit["written"] for unit in counts) - len(sample.texts):
            counts.append({"written": -unused, "rejected": {"not_sampled": unused}})
        counts.append({"positives": len(sample.good)})
        training, held_out = sample.split(options.holdout, options.seed)
        return training, held_out, {"kind": "classifier"} | self.records.entries(counts)


def _reading_positives(reading: InputOptions, options: ClassifierOptions) -> InputOptions:
    return replace(reading, input=options.positives or [], subset=None, split=None)


def download(reading: InputOptions, options: ClassifierOptions) -> None:
    discover_inputs(reading)
    discover_inputs(_reading_positives(reading, options))
    download_models(filter(None, [options.model]))


def plan_training(reading: InputOptions, out: OutputOptions, options: ClassifierOptions) -> ClassifierPlan:
    settings: dict[str, Any] = {"model_type": MODEL_TYPE, "holdout": options.holdout, "seed": options.seed}
    if options.model:
        files = hash_model_files(resolve_model_folder(options.model))
        settings = settings_of(options, without=["batch_size"]) | {"model": files, "holdout_by": "text"}
    positives = discover_inputs(_reading_positives(reading, options), out)
    if positives:  # which are the first so many of the job's inputs
        settings |= {"positives": sum(len(each.identities) for each in positives), "max_examples": options.max_examples}
    inputs = positives + discover_inputs(reading, out)
    plan = plan_records(out.script, settings, reading, out, [options.model] if options.model else [], inputs)
    return ClassifierPlan(plan, {unit.name for unit in plan_units(positives, reading)}, options, out)


def _cross_fit(training: ContrastedTexts, seed: int) -> NgramModel:
    """Fit a regression for each part of the pool, to all good texts and the other parts."""
    each = min(max(_PASSAGES // len(training.texts), 1), _MOST_PASSAGES_PER_TEXT)
    parts, fits = [choose_part(fold_text(text)) for text in training.pool], []
    for part in range(PARTS):
        if not (others := [text for text, own in zip(training.pool, parts, strict=True) if own != part]):
            raise UserError("Too few different texts of --input are left to train on. Give more, or lower --holdout.")
        passages = ContrastedTexts(training.good, others).cut_to_like_lengths(_PASSAGE_CHARACTERS, each)
        fits.append(fit_regression(passages.texts, passages.is_good, each + 1, seed))  # so in two records at least
    weights, biases = zip(*fits, strict=True)
    return NgramModel(np.stack(weights), np.array(biases))


def train_ngrams(reading: InputOptions, out: OutputOptions, options: ClassifierOptions) -> None:
    if get_rank_info()[0]:  # the template starts a rank for each GPU
        return
    plan = plan_training(reading, out, options)

    def work(folder: OutputDir) -> dict[str, Any]:
        training, held_out, entries = plan.read_contrast(folder)
        model = _cross_fit(training, options.seed)
        with folder.staging() as staged:
            model.save(staged)
        cut = held_out.cut_to_like_lengths(_PASSAGE_CHARACTERS)
        return entries | held_out.report(model.predict(held_out.texts), model.predict(cut.texts))

    run_stage(plan.records.job, out, work)
