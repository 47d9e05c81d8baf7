"""The stage behind language.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datatrove.data import Document
from datatrove.pipeline.filters.base_filter import BaseFilter, get_filter_result

from llm_foundry.data.filters.fineweb.thresholds import load_thresholds
from llm_foundry.data.filters.identifying import blocks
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


def apply_filter(block: BaseFilter, record: Record) -> str | None:
    """Return why a block rejects a record. What it notes goes into the record's metadata."""
    keep, reason = get_filter_result(block.filter(Document(record.plain_text(), record.id, metadata=record.metadata)))
    return None if keep else str(reason)


def filter_language(reading: InputOptions, out: OutputOptions, tasks: TaskOptions, options: LanguageOptions) -> None:
    languages = parse_languages(options.language)
    if options.method != "fasttext" and (options.lid_model or options.thresholds):
        raise UserError("--lid-model and --thresholds are for --method fasttext.")
    settings: dict[str, Any] = {"method": options.method, "invert": options.invert}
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
    plan = plan_records(out.script, settings, reading, out, contents=contents)
    router = _LanguageRouter(blocks.LanguageFilter(scorer, scores), options.invert, len(scores) > 1)
    map_records(plan, router, out, tasks, batched=True, kind="records")


@dataclass(frozen=True)
class _LanguageRouter:
    block: blocks.LanguageFilter
    invert: bool
    routes: bool

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> None:
        for record in records:
            labelled = replace(record, metadata={})
            reason = apply_filter(self.block, labelled)
            # Alternatives that were there step aside with their label, even if there are no new ones.
            alternatives = labelled.metadata.get("language_alternatives")
            record.annotate(labelled.metadata | {"language_alternatives": alternatives})
            if not alternatives:
                del record.metadata["language_alternatives"]
            if bool(reason) != self.invert:
                output.reject(record, reason or "named_language")
            else:
                output.write(record, record.metadata["language"] if self.routes and not self.invert else None)
