"""Thresholds and stop words for a language or domain, from text that is known to be good.

Each limit starts at a quantile of the reference. The quantile moves outwards until the real filters, all together,
keep the wanted share. FineWeb's English values are the strictest that a rule on repetition or lines gets: clean text
has almost none of either, and would give limits that no web page meets.

The stop words are those that make up 0.8% of the text: at least 8, and up to 60 if nearly every document needs that
many to contain two.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import xxhash
import yaml

from llm_foundry.data.filters.calibration.word_lists import WordSample, derive_word_list
from llm_foundry.data.filters.fineweb.measures import Measures, empty_blank_lines
from llm_foundry.data.filters.fineweb.rules import build_rules, find_rejection
from llm_foundry.data.filters.fineweb.stage import BLANK_LINES
from llm_foundry.data.filters.fineweb.thresholds import ENGLISH, Thresholds
from llm_foundry.data.filters.precision.sources import DERIVED_SUFFIX
from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.models.language_id import FastTextIdentifier
from llm_foundry.shared.record_stage import RecordPlan, plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.stages.upgrades import keeps_old_rules
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.languages import parse_language
from llm_foundry.shared.utils.logs import log

MIN_DOCUMENTS = 50
_STOP_WORD_SHARE, _FEWEST_STOP_WORDS, _MOST_STOP_WORDS = 0.008, 8, 60
_NO_THRESHOLDS = Thresholds(0, [], [], 0, float("inf"), 0, 0, 0, [])


@dataclass(frozen=True)
class CalibrationOptions:
    """Settings of calibrate.py."""

    ALWAYS_RECORDED: ClassVar = ("keep_share", "sample", "seed")

    language: str
    keep_share: float = 0.97
    sample: int = 10_000
    lid_model: str | None = None
    seed: int = 0
    neighbours: list[str] | None = None


def calibrate(reading: InputOptions, out: OutputOptions, options: CalibrationOptions) -> None:
    language = parse_language(options.language)
    if identifier := FastTextIdentifier.from_name(options.lid_model) if options.lid_model else None:
        identifier.check_languages([language])
    settings = settings_of(options) | {"language": language, "lid_model": identifier and identifier.identity()}
    if not (find_manifest(out.output) and keeps_old_rules(out, BLANK_LINES, "took blank lines for duplicates")):
        settings |= BLANK_LINES  # an unfinished run keeps no work, so it need not keep its rules
    contents = identifier.content() if identifier else {}
    others = (replace(reading, input=[name], subset=None, split=None) for name in options.neighbours or [])
    neighbours = [plan_records(out.script, {}, other, out) for other in others]
    if neighbours:
        settings["neighbours"] = [other.job.inputs for other in neighbours]  # by content, in place of their paths
        contents["the neighbours"] = digest([other.job.contents for other in neighbours])
    reads = [str(path) for other in neighbours for path in other.job.reads]
    plan = plan_records(out.script, settings, reading, out, reads, contents=contents)

    def work(folder: OutputDir) -> dict[str, Any]:
        counts: list[dict[str, Any]] = []
        sample = _sample(map(empty_blank_lines, plan.texts(folder, out.keep_rejected, counts, "sampling")), options)
        entries = plan.entries(counts)
        texts = _apply_fixed_rules(sample, language)
        if neighbours:
            entries["word_list"] = _write_word_list(folder, sample, neighbours, language, options)
        thresholds, kept = _fit(texts, language, options.keep_share)
        if identifier:
            scores = [identifier.scores(text).get(language, 0.0) for text in texts]
            least = min(np.median(scores) - np.std(scores), np.quantile(scores, 1 - options.keep_share))
            thresholds = replace(thresholds, language_score=round(float(np.clip(least, 0.3, 0.9)), 3))
        values = {name: value for name, value in asdict(thresholds).items() if value is not None}
        values |= {name: [list(pair) for pair in values[name]] for name in ("top_n_grams", "dup_n_grams")}
        folder.write_text(f"{language}.yml", yaml.safe_dump(values, allow_unicode=True, default_flow_style=None))
        stop_words = " ".join(thresholds.stopwords)
        log.info(f"The thresholds keep {kept:.1%} of {len(texts):,} documents. Stop words: {stop_words}")
        return {"kind": "thresholds", "sampled": len(sample), "used": len(texts), "kept": kept} | entries

    if not reading.download_only:
        run_stage(plan.job, out, work)


def _sample(texts: Iterator[str], options: CalibrationOptions) -> list[str]:
    return heapq.nsmallest(options.sample, texts, key=lambda text: xxhash.xxh64_intdigest(text.encode(), options.seed))


def _write_word_list(
    folder: OutputDir, sample: list[str], neighbours: list[RecordPlan], language: str, options: CalibrationOptions
) -> dict[str, Any]:
    others = [
        WordSample(plan.reading.input[0], _sample(plan.texts(folder, "none", [], "sampling"), options), language)
        for plan in neighbours
    ]
    text, entries = derive_word_list(language, WordSample("--input", sample, language), others)
    folder.write_text(f"{language}{DERIVED_SUFFIX}", text)
    return entries


def _apply_fixed_rules(sample: list[str], language: str) -> list[str]:
    """Leave out what no thresholds could keep, such as texts of under 50 words."""
    rules = [rule for rule in build_rules(_NO_THRESHOLDS) if rule.reason != "gopher_enough_stop_words"]
    reasons = [found and found.reason for found in (find_rejection(Measures(text, language), rules) for text in sample)]
    lost = ", ".join(f"{reason} {count:,}" for reason, count in Counter(filter(None, reasons)).most_common())
    texts = [text for text, reason in zip(sample, reasons, strict=True) if not reason]
    if len(texts) < MIN_DOCUMENTS:
        raise UserError(
            f"{len(texts)} documents are usable, and {MIN_DOCUMENTS} are needed. Left out: {lost or 'none'}."
        )
    if lost:
        log.warning(f"Of {len(sample):,} documents, some fail rules that have no threshold: {lost}.")
    return texts


def _fit(texts: list[str], language: str, keep: float) -> tuple[Thresholds, float]:
    frequencies, vocabularies = Counter[str](), list[set[str]]()
    columns = {rule.reason: (rule, list[float]()) for rule in build_rules(ENGLISH)}
    for text in (Measures(text, language) for text in texts):
        frequencies.update(text.counts.words)
        if len(vocabularies) < 2000:
            vocabularies.append(set(text.counts.words))
        for rule, column in columns.values():
            column.append(rule.measure(text))
    stopwords = _choose_stop_words(frequencies, vocabularies, keep)
    for tail in [(1 - keep) / parts for parts in (2, 4, 8, 16)] + [0.0]:
        thresholds = _cut_at_quantile({reason: column for reason, (_, column) in columns.items()}, tail, stopwords)
        rules = build_rules(thresholds)
        if (kept := sum(not find_rejection(Measures(text, language), rules) for text in texts) / len(texts)) >= keep:
            break
    return thresholds, kept


def _choose_stop_words(frequencies: Counter[str], documents: list[set[str]], keep: float) -> list[str]:
    """Take the frequent words, and then more until nearly every document has two."""
    ranked = [word for word, _ in frequencies.most_common(1000) if word[0].isalpha()][:_MOST_STOP_WORDS]
    count = max(_FEWEST_STOP_WORDS, sum(frequencies[word] >= _STOP_WORD_SHARE * frequencies.total() for word in ranked))
    allowed = (1 - keep) / 8
    while count < len(ranked) and np.mean([len(own.intersection(ranked[:count])) < 2 for own in documents]) > allowed:
        count += 1
    return ranked[:count]


def _cut_at_quantile(columns: dict[str, list[float]], tail: float, stopwords: list[str]) -> Thresholds:
    def most(name: str, at_least: float = 0) -> float:
        return max(at_least, float(np.ceil(np.quantile(columns[name], 1 - tail) * 1000) / 1000))

    def least(name: str, at_most: float = float("inf")) -> float:
        return min(at_most, float(np.floor(np.quantile(columns[name], tail) * 1000) / 1000))

    return Thresholds(
        dup_line_frac=most("dup_line_frac", ENGLISH.dup_line_frac),
        top_n_grams=[(n, most(f"top_{n}_gram", limit)) for n, limit in ENGLISH.top_n_grams],
        dup_n_grams=[(n, most(f"duplicated_{n}_n_grams", limit)) for n, limit in ENGLISH.dup_n_grams],
        line_punct_thr=least("line_punct_ratio", ENGLISH.line_punct_thr),
        new_line_ratio=most("list_ratio", ENGLISH.new_line_ratio),
        # Subjects differ in their words more than one reference shows.
        min_avg_word_length=round(0.8 * least("gopher_below_avg_threshold"), 2),
        max_avg_word_length=round(1.5 * most("gopher_above_avg_threshold"), 2),
        max_non_alpha_words_ratio=least("gopher_below_alpha_threshold", ENGLISH.max_non_alpha_words_ratio),
        stopwords=stopwords,
    )
