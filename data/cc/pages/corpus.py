"""FineWeb-2's pipeline as one stage: extract, label and sign; match and cluster; deduplicate, filter and repair."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.data.cc.pages.cycles import Archives, run_over_archives
from llm_foundry.data.cc.pages.texts import PageOptions, TextFinder
from llm_foundry.data.filters.duplicates.clusters import MEMBERS_FILE
from llm_foundry.data.filters.duplicates.earlier import Against, check_signatures, contents_of_outputs, refuse_overlaps
from llm_foundry.data.filters.duplicates.revising import undo_revision
from llm_foundry.data.filters.duplicates.signatures import MinhashSettings, RunWriter, Signer
from llm_foundry.data.filters.duplicates.stage import Clustering, SignedUnit
from llm_foundry.data.filters.fineweb.stage import Cleaner
from llm_foundry.data.filters.fineweb.thresholds import load_thresholds
from llm_foundry.data.filters.identifying.blocks import ENGLISH, USUAL_SCORE, LanguageFilter
from llm_foundry.data.filters.identifying.models import FASTTEXT_176, GLOTLID, Identifier
from llm_foundry.data.filters.words.splitters import check_word_splitter
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import open_gzip
from llm_foundry.shared.utils.languages import parse_languages

_MINHASH = MinhashSettings(language="")


@dataclass(frozen=True)
class CorpusOptions:
    language: list[str]
    thresholds: Path | None = None
    lid_model: str | None = None
    language_score: float | None = None
    minhash: bool = True
    against: list[Path] | None = None
    tokenizer: str | None = None


def build_corpus(
    archives: Archives, out: OutputOptions, tasks: TaskOptions, pages: PageOptions, options: CorpusOptions
) -> None:
    languages, downloading = parse_languages(options.language), archives.reading.download_only
    if options.against and not options.minhash:
        raise UserError("--against contradicts --no-minhash.")
    for language in languages:
        check_word_splitter(language, downloading)
    counter = TokenCounter.of(options.tokenizer, downloading)
    cleaners = {
        name: Cleaner(name, load_thresholds(name, options.thresholds, downloading), counter) for name in languages
    }
    finder = TextFinder.of(pages, _labeller(cleaners, options), archives.reading.skip_damaged)
    others = Against.of([] if downloading else options.against or [], _MINHASH, languages)
    thresholds = {name: settings_of(cleaner.thresholds) for name, cleaner in cleaners.items()}
    settings = {"thresholds": thresholds, "minhash": options.minhash}
    settings |= others.settings() | finder.settings() | counter.settings()

    def work(plan: RecordPlan, folder: OutputDir) -> dict[str, Any]:
        finder.prepare()
        cleaning = _Clean(cleaners, out.keep_rejected)
        if not options.minhash:
            counts = run_units("corpus", plan.items, _ExtractAndClean(finder, cleaning), folder, tasks)
            return {"kind": "records"} | plan.entries(counts)
        before = others.and_own(plan, folder.root, _MINHASH)
        refuse_overlaps(before)
        check_signatures(before, plan, folder, tasks)
        found = run_units("extract", plan.items, _ExtractAndSign(finder, out.keep_rejected), folder, tasks)
        clustering = Clustering(plan, before, [unit["signed"] for unit in found], _MINHASH, languages)
        removals, entries = clustering.find(folder, tasks)
        reads = [MEMBERS_FILE, *(_texts_file(unit.name) for unit in plan.units)]
        cleaned = run_units("clean", removals, cleaning, folder, tasks, reads)
        # The second reading counts no page again, and the first has written none.
        counts = [unit["counts"] | {"written": 0} for unit in found] + [unit | {"read": 0} for unit in cleaned]
        return {"kind": "records"} | plan.entries(counts + clustering.revise_earlier(folder, tasks)) | entries

    undo_revision(out)
    contents = finder.contents() | contents_of_outputs(others.outputs)
    reads = [str(root) for root in options.against or []]
    run_over_archives("data/cc/fineweb2.py", settings, contents, archives, out, tasks, work, reads)


def _labeller(cleaners: dict[str, Cleaner], options: CorpusOptions) -> LanguageFilter:
    least = {
        name: next(
            score
            for score in (options.language_score, cleaner.thresholds.language_score, USUAL_SCORE)
            if score is not None
        )
        for name, cleaner in cleaners.items()
    }
    one_model = options.lid_model or (FASTTEXT_176 if list(cleaners) == [ENGLISH] else None)
    last = Identifier.of(one_model or GLOTLID)
    last.check_knows(list(cleaners))
    return LanguageFilter(last, least, first=None if one_model else Identifier.of(FASTTEXT_176))


def _texts_file(unit: str) -> str:
    return f"{WORK}/texts/{unit}.jsonl.gz"


@dataclass(frozen=True)
class _ExtractAndSign:
    finder: TextFinder
    keep_rejected: str

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        signers: dict[str, Signer] = {}
        signatures = RunWriter(folder, unit.name, _MINHASH.buckets)
        with UnitOutput(folder, f"{unit.name}-pages", self.keep_rejected) as output:
            texts = output.enter_context(open_gzip(output.enter_context(folder.create(_texts_file(unit.name)))))
            for record in self.finder.texts(unit, output, advance):
                if (language := record.metadata["language"]) not in signers:
                    signers[language] = Signer(replace(_MINHASH, language=language))
                signatures.add(record, signers[language])
                texts.write(record.to_line())
                output.written += 1
        return {"counts": output.counts(), "signed": signatures.finish()}


@dataclass(frozen=True)
class _Clean:
    cleaners: dict[str, Cleaner]
    keep_rejected: str

    def __call__(self, signed: SignedUnit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        name = signed.unit.name
        with UnitOutput(folder, name, self.keep_rejected) as output, gzip.open(folder.root / _texts_file(name)) as file:
            output.read = signed.as_signed["documents"]
            self.clean(signed.unique((Record(**json.loads(line)) for line in file), output), output)
        return output.counts()

    def clean(self, records: Iterator[Record], output: UnitOutput) -> None:
        for record in records:
            language = record.metadata["language"]
            self.cleaners[language].clean(record, output, language if len(self.cleaners) > 1 else None)


@dataclass(frozen=True)
class _ExtractAndClean:
    finder: TextFinder
    cleaning: _Clean

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        with UnitOutput(folder, unit.name, self.cleaning.keep_rejected) as output:
            self.cleaning.clean(self.finder.texts(unit, output, advance), output)
        return output.counts()
