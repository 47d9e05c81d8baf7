"""The stage behind language.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datatrove.data import Document
from datatrove.pipeline.filters.base_filter import BaseFilter, get_filter_result

from llm_foundry.data.filters.fineweb.rules import Rejection
from llm_foundry.data.filters.fineweb.thresholds import load_thresholds
from llm_foundry.data.filters.identifying import blocks
from llm_foundry.data.filters.identifying.lines import LineFilter
from llm_foundry.data.filters.precision.flags import PrecisionOptions
from llm_foundry.data.filters.precision.sources import PrecisionFilter, load_precision_filter
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.language_id import GLOTLID, FastTextIdentifier
from llm_foundry.shared.record_stage import UnitOutput, map_records, plan_records
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.languages import parse_languages

DEFAULT_SCRIPT_SHARE = 0.85


@dataclass(frozen=True)
class LanguageOptions:
    """Settings of language.py."""

    language: list[str]
    method: str = "fasttext"
    lid_model: str | None = None
    language_score: float | None = None
    thresholds: Path | None = None
    invert: bool = False
    foreign_lines: str = "count"


def apply_filter(block: BaseFilter, record: Record) -> str | None:
    """Return why a block rejects a record. What it notes goes into the record's metadata."""
    keep, reason = get_filter_result(block.filter(Document(record.plain_text(), record.id, metadata=record.metadata)))
    return None if keep else str(reason)


def filter_language(
    reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: LanguageOptions, lists: PrecisionOptions
) -> None:
    languages = parse_languages(options.language)
    if options.method != "fasttext" and (options.lid_model or options.thresholds):
        raise UserError("--lid-model and --thresholds are for --method fasttext.")
    checks_lines = options.method == "fasttext" and not options.invert
    if options.foreign_lines == "remove":
        if not checks_lines:
            raise UserError("--foreign-lines remove needs --method fasttext, and no --invert.")
        reading = replace(reading, expects="text")  # a conversation would keep its lines
    precision = load_precision_filter(languages, lists, out, reading.download_only)
    settings: dict[str, Any] = {"method": options.method, "invert": options.invert} | precision.settings
    scorer: Any
    if options.method == "script":
        scorer = blocks.ScriptIdentifier(tuple(languages))
    elif options.method == "langdetect":
        scorer = blocks.LangdetectIdentifier()
        scorer.check_languages(languages)
    else:
        scorer = FastTextIdentifier.from_name(options.lid_model or GLOTLID)
        scorer.check_languages(languages)
        settings["lid_model"] = scorer.identity()

    def least(language: str) -> float:
        if options.language_score is not None:
            return options.language_score
        published = options.thresholds and load_thresholds(language, options.thresholds, reading.download_only)
        usual = DEFAULT_SCRIPT_SHARE if options.method == "script" else blocks.DEFAULT_SCORE
        return published.language_score if published and published.language_score is not None else usual

    settings["least_scores"] = scores = {language: least(language) for language in languages}
    contents = scorer.content() if options.method == "fasttext" else {}
    lines = LineFilter(scorer, options.foreign_lines if checks_lines else "ignore")
    settings |= lines.settings() if checks_lines else {}
    plan = plan_records(out.script, settings, reading, out, contents=contents)
    router = _LanguageRouter(blocks.LanguageFilter(scorer, scores), precision, lines, options.invert, len(scores) > 1)
    map_records(
        plan, router, out, tasks, finish=lambda _, counts: precision.check_losses(counts), batched=True, kind="records"
    )


@dataclass(frozen=True)
class _LanguageRouter:
    block: blocks.LanguageFilter
    precision: PrecisionFilter
    lines: LineFilter
    invert: bool
    routes: bool

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> None:
        for record in records:
            rejection = self._label(record) or self.precision.judge(record)
            if bool(rejection) != self.invert:
                self.precision.reject(record, rejection or Rejection("named_language"), output)
            elif (lines := self.lines.apply(record)).rejection:
                output.reject(record, *lines.rejection)
            else:
                lines.add_to(output)
                output.write(record, record.metadata["language"] if self.routes and not self.invert else None)

    def _label(self, record: Record) -> Rejection | None:
        labelled = replace(record, metadata={})
        reason = apply_filter(self.block, labelled)
        # Alternatives that were there step aside with their label, even if there are no new ones.
        alternatives = labelled.metadata.get("language_alternatives")
        record.annotate(labelled.metadata | {"language_alternatives": alternatives})
        if not alternatives:
            del record.metadata["language_alternatives"]
        return Rejection(reason, *self.block.get_shortfall(reason, record.metadata)) if reason else None
