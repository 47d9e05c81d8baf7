"""The stage behind corpus_stats.py."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_foundry.data.filters.fineweb.rules import build_rules
from llm_foundry.data.filters.fineweb.thresholds import Thresholds
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.manifest import add_counts
from llm_foundry.shared.stages.output_dir import OutputDir, WorkItem
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import parse_language
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.corpora.stats.breakdowns import build_breakdowns
from llm_foundry.tools.corpora.stats.corpus import COMPARED, KEPT, REJECTED, Corpus, download_corpus
from llm_foundry.tools.corpora.stats.distributions import Distributions
from llm_foundry.tools.corpora.stats.passes import RARER, CorpusUnit, CountUnit, MeasureUnit, SampledDocument
from llm_foundry.tools.corpora.stats.sample import Sample, Stratum
from llm_foundry.tools.reporting.corpus_figures import FIGURES, KIND, CorpusFigures, CorpusSize
from llm_foundry.tools.reporting.corpus_page import render_corpus_page
from llm_foundry.tools.reporting.excerpts import Excerpt, Redactor
from llm_foundry.tools.reporting.filter_stats import MOST_REASONS, RejectionReason, describe_measure, list_reasons
from llm_foundry.tools.reporting.rendering import PAGE


@dataclass(frozen=True)
class StatsOptions:
    """Settings of corpus_stats.py."""

    language: str
    compare: list[str] | None
    thresholds: Path | None
    sample: int
    excerpts: int
    seed: int


def write_stats(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: StatsOptions) -> None:
    options = replace(options, language=parse_language(options.language))
    if reading.download_only:
        download_corpus(reading, options.compare or [], options.language, options.thresholds)
        return
    corpus = Corpus.find(reading, options.compare or [], out)
    thresholds, origin = corpus.choose_thresholds(options.language, options.thresholds)
    inputs = [(part, found) for part, own in corpus.parts.items() for found in own]
    settings = {name: getattr(options, name) for name in ("language", "sample", "excerpts", "seed")}
    settings |= {"thresholds": settings_of(thresholds), "is_stage": bool(corpus.stage)}
    settings["compared_files"] = sum(len(found.sources) for found in corpus.parts[COMPARED])
    plan = plan_records(out.script, settings, reading, out, inputs=[found for _, found in inputs])
    owners = {id(file): (part, corpus.labels.get(found.spec, "")) for part, found in inputs for file in found.sources}
    owned = [(unit, *owners[id(unit.parts[0].source)]) for unit in plan.units]
    units = [CorpusUnit(unit, part, label, corpus.reading[part]) for unit, part, label in owned]
    items = [WorkItem(item.name, item.key, item.size, unit) for item, unit in zip(plan.items, units, strict=True)]

    def work(folder: OutputDir) -> dict[str, Any]:
        count = CountUnit(list(corpus.reasons)[:MOST_REASONS], options.sample, options.seed)
        results = list(zip(units, run_units("count", items, count, folder, tasks), strict=True))
        counts = {part: add_counts(own for unit, own in results if unit.part == part) for part, _ in inputs}
        for part in counts.keys() - {REJECTED}:
            if not counts[part]["totals"]["documents"]:
                raise UserError(f"The input is empty: {corpus.name(part)} holds no documents.")
        sample = Sample(units, _count_strata(counts, corpus), options.sample, folder)
        chosen = [replace(items[number], key=plan.job.fingerprint, unit=each) for number, each in sample.units.items()]
        run_units("measure", chosen, MeasureUnit(options.language, thresholds), folder, tasks)

        figures = _FigureBuilder(corpus, options, thresholds, origin, Redactor(options.language))
        found = figures.build(units, {part: own["totals"] for part, own in counts.items()}, sample, folder)
        for name, content in {FIGURES: found.to_json(), PAGE: render_corpus_page(found)}.items():
            folder.write_text(name, content)
        log.info(f"The page is {out.output / PAGE}")
        unreadable = add_counts({"rejected": own["unreadable"]} for own in counts.values())["rejected"]
        written = sum(own["totals"]["documents"] for own in counts.values())
        totals = {"read": written + sum(unreadable.values()), "written": written, "rejected": unreadable}
        return {"kind": KIND, "counts": totals | {"measured": sum(found.sampled.values())}, "sources": plan.sources}

    run_stage(plan.job, out, work)


def _count_strata(counts: dict[str, dict[str, Any]], corpus: Corpus) -> Counter[Stratum]:
    """The manifest counts the rejected documents, since only some of them may be saved."""
    strata = Counter({(part, ""): counts[part]["totals"]["documents"] for part in counts.keys() - {REJECTED}})
    for place, (reason, count) in enumerate(corpus.reasons.items()):
        strata[REJECTED, reason if place < MOST_REASONS else RARER] += count
    return strata


@dataclass(frozen=True)
class _FigureBuilder:
    corpus: Corpus
    options: StatsOptions
    thresholds: Thresholds
    origin: str
    redactor: Redactor

    def build(
        self, units: list[CorpusUnit], totals: dict[str, dict[str, int]], sample: Sample, folder: OutputDir
    ) -> CorpusFigures:
        corpus, language = self.corpus, self.options.language
        sizes = {KEPT: CorpusSize(0, 0)} | {
            part: CorpusSize(own["documents"], own["bytes"]) for part, own in totals.items()
        }
        saved = totals[REJECTED]["documents"] if REJECTED in totals else 0
        if saved < sum(corpus.reasons.values()):  # tables of a few rejected documents would mislead
            sizes.pop(REJECTED, None)
        measured = {part: sample.load(part) for part in (KEPT, REJECTED, COMPARED)}
        spread = Distributions(
            measured[KEPT] + measured[REJECTED], measured[COMPARED], self._show, self.options.excerpts
        )
        lengths = sorted(each.characters for each in measured[KEPT])
        return CorpusFigures(
            name=corpus.name(KEPT),
            compared=corpus.name(COMPARED) or None,
            language=language,
            stage={key: corpus.stage[key] for key in ("script", "fingerprint")} if corpus.stage else None,
            thresholds=self.origin,
            sizes=sizes,
            tokens={part: own["tokens"] for part, own in totals.items() if own["with_tokens"] == own["documents"]},
            median_characters=lengths[len(lengths) // 2] if lengths else None,
            sampled={part: len(documents) for part, documents in measured.items()},
            saved_rejected=saved,
            reasons=self._list_reasons(measured[REJECTED]),
            tables=list(build_breakdowns(units, sizes, folder, self.redactor)),
            rules=list(spread.of_rules(build_rules(self.thresholds))),
            scores=list(spread.of_scores(corpus.settings, language)),
            excerpts=[self._show(each, "") for each in measured[KEPT][: 2 * self.options.excerpts]],
        )

    def _show(self, document: SampledDocument, note: str) -> Excerpt:
        notes = " · ".join(filter(None, [note, f"{document.characters:,} characters"]))
        return self.redactor.make_excerpt(document.id, document.url, document.head, notes)

    def _list_reasons(self, rejected: list[SampledDocument]) -> list[RejectionReason]:
        reasons = list_reasons(self.corpus.reasons)
        for reason in reasons:
            own = [each for each in rejected if each.reason == reason.name]
            if not any(each.measures for each in own):  # it has no chart under Rules, so show the nearest here
                own.sort(key=lambda each: abs((each.measure or 0) - (each.limit or 0)))
            for each in own[: self.options.excerpts]:
                reason.excerpts.append(self._show(each, describe_measure(each.measure, each.limit)))
        return reasons
