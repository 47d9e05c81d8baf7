"""The stage behind quality.py: FineWeb-2's three filters and then its three formatters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from datatrove.pipeline.formatters import PIIFormatter, SymbolLinesFormatter

from llm_foundry.data.filters.fineweb.measures import Measures
from llm_foundry.data.filters.fineweb.mojibake import repair_text
from llm_foundry.data.filters.fineweb.rules import Rule, build_rules, find_rejection
from llm_foundry.data.filters.fineweb.thresholds import Thresholds, load_thresholds
from llm_foundry.data.filters.personal.flags import MaskOptions
from llm_foundry.data.filters.personal.masking import Masker
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput, map_records, plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.upgrades import keeps_old_rules
from llm_foundry.shared.tokens.counter import TokenCounter
from llm_foundry.shared.utils.languages import parse_language

BLANK_LINES = {"blank_lines": "empty"}
_TABLE_RULES = SymbolLinesFormatter(symbols_to_remove=["|"], replace_char="\n")


def filter_quality(
    reading: InputOptions,
    out: OutputOptions,
    tasks: TaskOptions,
    language: str,
    thresholds_path: Path | None,
    masking: MaskOptions,
    tokenizer: str | None = None,
) -> None:
    """Run quality.py's stage: FineWeb-2's filters, and then its formatters."""
    language = parse_language(language)
    thresholds = load_thresholds(language, thresholds_path, reading.download_only)
    counter = TokenCounter.of(tokenizer, reading.download_only)
    rules = choose_rules(out, masking)
    settings = {"language": language, "thresholds": settings_of(thresholds)} | counter.settings() | rules.settings()
    plan = plan_records(out.script, settings, reading, out)
    map_records(plan, QualityPipeline(language, thresholds, counter, rules), out, tasks, batched=True, kind="records")


@dataclass(frozen=True)
class CleaningRules:
    """What a job masks, or that it continues an output of the first release with stock datatrove's rules."""

    masking: MaskOptions = field(default_factory=MaskOptions)
    is_stock: bool = False

    def settings(self) -> dict[str, Any]:
        return {} if self.is_stock else BLANK_LINES | {"mask": list(self.masking.list_kinds())}


def choose_rules(out: OutputOptions, masking: MaskOptions) -> CleaningRules:
    """The old rules had no switches, so a run that turns one off is another job."""
    lacks = "masks less personal data, and takes blank lines for duplicates"
    is_stock = masking == MaskOptions() and keeps_old_rules(out, BLANK_LINES, lacks, can_append=False)
    return CleaningRules(masking, is_stock)


@dataclass(frozen=True)
class QualityPipeline:
    """One language's quality filters and formatters, applied to records."""

    language: str
    thresholds: Thresholds
    counter: TokenCounter = field(default_factory=TokenCounter)
    rules: CleaningRules = field(default_factory=CleaningRules)

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> None:
        for record in records:
            self.clean(record, output)

    def clean(self, record: Record, output: UnitOutput) -> None:
        """Reject a record, or repair and write it."""
        if rejection := find_rejection(Measures(record.text, self.language, self.rules.is_stock), self._filters):
            output.reject(record, *rejection)
            return
        text = repair_text(record.text)
        if self.rules.is_stock:
            text = PIIFormatter().format(text)  # a new one, which starts at its first placeholder
        else:
            text, masked = self._masker.mask(text)
            record.metadata = self._masker.mask_metadata(record.metadata, masked)
            output.tables["masked"].update(masked)
        record.text = _remove_table_rules(text)
        output.totals.update(self.counter.note(record))
        output.write(record)

    @cached_property
    def _filters(self) -> list[Rule]:
        return build_rules(self.thresholds)

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self.rules.masking.list_kinds(), self.language)


def _remove_table_rules(text: str) -> str:
    """Apply datatrove's SymbolLinesFormatter, which also makes every kind of line break a newline."""
    return str(_TABLE_RULES.format(text)) if "|" in text else "\n".join(text.splitlines())
