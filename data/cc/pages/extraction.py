"""The light stage: each page's text, with its language."""

from dataclasses import dataclass
from typing import Any

from llm_foundry.data.cc.pages.cycles import Archives, run_over_archives
from llm_foundry.data.cc.pages.texts import PageOptions, TextFinder
from llm_foundry.data.filters.identifying.blocks import USUAL_SCORE, LanguageFilter
from llm_foundry.data.filters.identifying.models import FASTTEXT_176, Identifier
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.languages import parse_languages


@dataclass(frozen=True)
class ExtractionOptions:
    language: list[str] | None = None
    lid_model: str | None = None
    language_score: float | None = None
    tokenizer: str | None = None


def extract(
    archives: Archives, out: OutputOptions, tasks: TaskOptions, pages: PageOptions, options: ExtractionOptions
) -> None:
    languages = parse_languages(options.language or [])
    identifier = Identifier.of(options.lid_model or FASTTEXT_176)
    identifier.check_knows(languages)
    least = USUAL_SCORE if options.language_score is None else options.language_score
    labeller = LanguageFilter(identifier, dict.fromkeys(languages, least) or least)
    finder = TextFinder.of(pages, labeller, archives.reading.skip_damaged)
    counter = TokenCounter.of(options.tokenizer, archives.reading.download_only)

    def work(plan: RecordPlan, folder: OutputDir) -> dict[str, Any]:
        finder.prepare()
        each = _ExtractUnit(finder, counter, out.keep_rejected, routes=len(languages) != 1)
        return {"kind": "records"} | plan.entries(run_units("extract", plan.items, each, folder, tasks))

    settings = finder.settings() | counter.settings()
    run_over_archives("data/cc/extract.py", settings, finder.contents(), archives, out, tasks, work)


@dataclass(frozen=True)
class _ExtractUnit:
    finder: TextFinder
    counter: TokenCounter
    keep_rejected: str
    routes: bool

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        with UnitOutput(folder, unit.name, self.keep_rejected) as output:
            for record in self.finder.texts(unit, output, advance):
                output.totals.update(self.counter.note(record))
                output.write(record, record.metadata["language"] if self.routes else None)
        return output.counts()
