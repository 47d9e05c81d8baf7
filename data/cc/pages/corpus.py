"""FineWeb-2's pipeline as one stage: extract, label and sign; match and cluster; deduplicate, filter and repair."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.data.cc.pages.cycles import ArchiveSource, run_over_archives
from llm_foundry.data.cc.pages.pipeline import PageOptions, PagePipeline
from llm_foundry.data.filters.duplicates import outputs
from llm_foundry.data.filters.duplicates.clusters import MEMBERS_FILE
from llm_foundry.data.filters.duplicates.signatures import MinHasher, MinhashSettings, SignatureWriter, Spelling
from llm_foundry.data.filters.duplicates.stage import ClusterFinder, DedupUnit
from llm_foundry.data.filters.duplicates.swapping import undo_revision
from llm_foundry.data.filters.fineweb.stage import QualityPipeline, choose_rules
from llm_foundry.data.filters.fineweb.thresholds import load_thresholds
from llm_foundry.data.filters.identifying.blocks import DEFAULT_SCORE, ENGLISH, LanguageFilter
from llm_foundry.data.filters.identifying.lines import LineFilter
from llm_foundry.data.filters.personal.flags import MaskOptions
from llm_foundry.data.filters.precision.flags import PrecisionOptions
from llm_foundry.data.filters.precision.sources import PrecisionFilter, load_precision_filter
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.models.language_id import FASTTEXT_176, GLOTLID, FastTextIdentifier
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import open_gzip
from llm_foundry.shared.utils.languages import parse_languages

_MINHASH = MinhashSettings(language="")


@dataclass(frozen=True)
class CorpusOptions:
    """Settings of fineweb2.py."""

    language: list[str]
    thresholds: Path | None = None
    lid_model: str | None = None
    language_score: float | None = None
    minhash: bool = True
    against: list[Path] | None = None
    tokenizer: str | None = None
    foreign_lines: str = "count"


def build_corpus(
    archives: ArchiveSource,
    out: OutputOptions,
    tasks: TaskOptions,
    pages: PageOptions,
    options: CorpusOptions,
    masking: MaskOptions,
    lists: PrecisionOptions,
) -> None:
    languages, downloading = parse_languages(options.language), archives.reading.download_only
    if options.against and not options.minhash:
        raise UserError("--against contradicts --no-minhash.")
    counter = TokenCounter.of(options.tokenizer, downloading)
    limits = {name: load_thresholds(name, options.thresholds, downloading) for name in languages}
    rules = choose_rules(out, masking)
    quality = {name: QualityPipeline(name, limits[name], counter, rules) for name in languages}
    precision = load_precision_filter(languages, lists, out, downloading)
    language_filter = _build_language_filter(quality, options)
    lines = LineFilter(language_filter.scorer, options.foreign_lines)
    pipeline = PagePipeline.from_options(pages, language_filter, archives, out)
    others = outputs.ReferenceOutputs.open([] if downloading else options.against or [], _MINHASH, languages)
    thresholds = {name: settings_of(cleaner.thresholds) for name, cleaner in quality.items()}
    settings = {"thresholds": thresholds, "minhash": options.minhash} | precision.settings | lines.settings()
    settings |= others.settings() | pipeline.settings() | counter.settings() | rules.settings()
    settings |= outputs.get_spelling_settings(out) if options.minhash else {}

    def work(plan: RecordPlan, folder: OutputDir) -> dict[str, Any]:
        entries = run_phases(plan, folder)
        precision.check_losses(entries["counts"])
        return entries

    def run_phases(plan: RecordPlan, folder: OutputDir) -> dict[str, Any]:
        prepared, plan = pipeline.prepare(plan, folder, tasks)
        shared, extracting = prepared.share_cores(plan.items, tasks)
        clean_unit = _Clean(quality, lines, precision, out.keep_rejected)
        if not options.minhash:
            counts = run_units("corpus", plan.items, _ExtractAndClean(shared, clean_unit), folder, extracting)
            return {"kind": "records"} | plan.entries(counts)
        before = others.with_own(plan, folder.root, _MINHASH)
        outputs.refuse_overlaps(before)
        outputs.check_signatures(before, plan, folder, tasks)
        extract = _ExtractAndSign(shared, out.keep_rejected, outputs.choose_spellings(plan, before))
        found = run_units("extract", plan.items, extract, folder, extracting)
        clustering = ClusterFinder(plan, before, [unit["signed"] for unit in found], _MINHASH, languages)
        removals, entries = clustering.find(folder, tasks)
        reads = [MEMBERS_FILE, *(_get_texts_path(unit.name) for unit in plan.units)]
        cleaned = run_units("clean", removals, clean_unit, folder, tasks, reads)
        # The second reading counts no page again, and the first has written none.
        counts = [unit["counts"] | {"written": 0} for unit in found] + [unit | {"read": 0} for unit in cleaned]
        return {"kind": "records"} | plan.entries(counts + clustering.revise_earlier(folder, tasks)) | entries

    undo_revision(out)
    contents = pipeline.contents() | outputs.hash_outputs(others.outputs)
    reads = [str(root) for root in options.against or []]
    run_over_archives(settings, contents, archives, out, tasks, work, reads)


def _build_language_filter(quality: dict[str, QualityPipeline], options: CorpusOptions) -> LanguageFilter:
    least = {}
    for name, each in quality.items():
        scores = (options.language_score, each.thresholds.language_score, DEFAULT_SCORE)
        least[name] = next(score for score in scores if score is not None)
    one_model = options.lid_model or (FASTTEXT_176 if list(quality) == [ENGLISH] else None)
    last = FastTextIdentifier.from_name(one_model or GLOTLID)
    last.check_languages(list(quality))
    return LanguageFilter(last, least, first=None if one_model else FastTextIdentifier.from_name(FASTTEXT_176))


def _get_texts_path(unit: str) -> str:
    return f"{WORK}/texts/{unit}.jsonl.gz"


@dataclass(frozen=True)
class _ExtractAndSign:
    pipeline: PagePipeline
    keep_rejected: str
    spellings: tuple[Spelling, ...]

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        hashers: dict[str, MinHasher] = {}
        signatures = SignatureWriter(folder, unit.name, _MINHASH.buckets)
        with UnitOutput(folder, f"{unit.name}-pages", self.keep_rejected) as output:
            texts = output.enter_context(open_gzip(output.enter_context(folder.create(_get_texts_path(unit.name)))))
            for record in self.pipeline.iter_texts(unit, output, advance):
                if (language := record.metadata["language"]) not in hashers:
                    hashers[language] = MinHasher(replace(_MINHASH, language=language), self.spellings)
                signatures.add(record, hashers[language])
                texts.write(record.to_line())
                output.written += 1
        return {"counts": output.counts(), "signed": signatures.finish() | {"spellings": self.spellings}}


class _DraftOutput(UnitOutput):
    """Takes one record from the quality stage. A rejection goes through, and a kept record waits for `commit`."""

    def __init__(self, output: UnitOutput) -> None:
        super().__init__(output.folder, output.name, output.keep_rejected)
        self._output = output

    def reject(self, record: Record, reason: str, measure: float | None = None, limit: float | None = None) -> None:
        self._output.reject(record, reason, measure, limit)

    def write(self, record: Record, subset: str | None = None) -> None:
        self.written += 1

    def commit(self, record: Record, subset: str | None) -> None:
        self._output.write(record, subset)
        self._output.totals.update(self.totals)
        for name, table in self.tables.items():
            self._output.tables[name].update(table)


@dataclass(frozen=True)
class _Clean:
    quality: dict[str, QualityPipeline]
    lines: LineFilter
    precision: PrecisionFilter
    keep_rejected: str

    def __call__(self, signed: DedupUnit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        name, path = signed.unit.name, folder.root / _get_texts_path(signed.unit.name)
        with UnitOutput(folder, name, self.keep_rejected) as output, gzip.open(path) as file:
            output.read = signed.checksum["documents"]
            self.clean(signed.filter_unique((Record(**json.loads(line)) for line in file), output), output)
        return output.counts()

    def clean(self, records: Iterator[Record], output: UnitOutput) -> None:
        for record in records:
            if (lines := self.lines.apply(record)).rejection:
                output.reject(record, *lines.rejection)
                continue
            language, draft = record.metadata["language"], _DraftOutput(output)
            self.quality[language].clean(record, draft)
            if not draft.written:
                continue
            if rejection := self.precision.judge(record):  # last and on the repaired text, as in FineWeb-2
                self.precision.reject(record, rejection, output)
            else:
                lines.add_to(output)
                draft.commit(record, language if len(self.quality) > 1 else None)


@dataclass(frozen=True)
class _ExtractAndClean:
    pipeline: PagePipeline
    clean_unit: _Clean

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        with UnitOutput(folder, unit.name, self.clean_unit.keep_rejected) as output:
            self.clean_unit.clean(self.pipeline.iter_texts(unit, output, advance), output)
        return output.counts()
