"""Tokenizers: their figures on a little of their own text, what an extension saves, and `compare.py`'s tables."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from llm_foundry.shared.utils.formatting import format_number
from llm_foundry.shared.utils.requirements import find_missing
from llm_foundry.tokenizer.extension.savings import SAVINGS_COLUMNS, tabulate_savings
from llm_foundry.tokenizer.vocabulary.comparison import COLUMNS
from llm_foundry.tools.reporting.charts import Chart, make_chart
from llm_foundry.tools.reporting.excerpts import HEAD_CHARACTERS, Redactor
from llm_foundry.tools.reporting.filter_stats import get_text, read_first_rows
from llm_foundry.tools.reporting.formatting import Facts, format_bytes
from llm_foundry.tools.reporting.lineage import read_tokenizer
from llm_foundry.tools.reporting.stages import StageInfo, list_languages

MEASURED_CHARACTERS, CHARACTERS_PER_DOCUMENT, SHOWN_CHARACTERS = 200_000, 5000, 280


@dataclass
class TokenizerSummary:
    """A tokenizer's figures, and a sample of its tokens."""

    stage: StageInfo
    facts: Facts = field(default_factory=list)
    measured: str = ""
    """How much text the figures per token are from."""
    pieces: list[str] = field(default_factory=list)
    savings: Chart | None = None
    note: str = ""
    """What its split pattern does to the language's words."""


@dataclass(frozen=True)
class ComparisonTable:
    """The table that tokenizer/compare.py made, or that of the sizes which extend.py tried."""

    stage: StageInfo
    head: list[str]
    rows: list[list[str]]


def read_tokenizers(stages: list[StageInfo], with_text: bool) -> list[TokenizerSummary]:
    found = [TokenizerSummary(stage) for stage in stages if stage.kind == "tokenizer"]
    for each in found:
        with each.stage.note_damage("its figures"):
            _measure(each, with_text)
    return found


def _measure(vocabulary: TokenizerSummary, with_text: bool) -> None:
    stage, facts = vocabulary.stage, vocabulary.facts
    facts.append(("Vocabulary", format_number(stage.manifest["vocab_size"])))
    facts.append(("Trained on", format_bytes(stage.counts["bytes_used"])))
    backend = read_tokenizer(stage.folder)
    facts.append(("Kind", type(backend.model).__name__))
    if rows := stage.manifest.get("savings"):
        shown = ("added_tokens", "tokens_saved_percent", "replay_tokens_kept_percent")
        facts += [(SAVINGS_COLUMNS[key], f"{stage.counts[key]:,}") for key in shown if key in stage.counts]
        curve = {0: 0.0} | {row["added_tokens"]: row["tokens_saved_percent"] for row in rows}
        vocabulary.savings = replace(make_chart("Tokens saved on held-out text, %", {"": curve}), x_label="added")
        vocabulary.note = stage.manifest["split_pattern"].get("note", "")
    texts, room = [], MEASURED_CHARACTERS
    for row in (row for parent in stage.parents for row in read_first_rows(parent, "data")):
        texts.append(get_text(row)[:CHARACTERS_PER_DOCUMENT])
        if (room := room - len(texts[-1])) <= 0:
            break
    if tokens := sum(len(backend.encode(text, add_special_tokens=False).ids) for text in texts):
        count = sum(len(text.encode()) for text in texts)
        facts.append((COLUMNS["bytes_per_token"], f"{count / tokens:.2f}"))
        facts.append((COLUMNS["characters_per_token"], f"{sum(map(len, texts)) / tokens:.2f}"))
        vocabulary.measured = format_bytes(count)
        if with_text and not find_missing("data"):  # which masks personal data
            language = next(iter(list_languages(stage.data_chain())), "")
            vocabulary.pieces = _pieces(backend, _opening(texts[0], language))


def _opening(text: str, language: str) -> str:
    masked = Redactor(language).make_excerpt("", "", text[:HEAD_CHARACTERS], "").text
    opening = " ".join(masked.split())[:SHOWN_CHARACTERS]
    return (opening.rpartition(" ")[0] or opening) if len(opening) == SHOWN_CHARACTERS else opening


def _pieces(backend: Any, text: str) -> list[str]:
    """Cut a text where its tokens end. Tokens that share a character make one piece."""
    ends = sorted({0, len(text), *(end for _, end in backend.encode(text, add_special_tokens=False).offsets)})
    return [text[start:end] for start, end in pairwise(ends)]


def read_comparisons(stages: list[StageInfo]) -> list[ComparisonTable]:
    found = []
    for stage in stages:
        if stage.kind == "comparison":
            with stage.note_damage("its results"):
                results = stage.manifest["results"]
                rows = [[it["text"], it["tokenizer"], *(format_number(it[key]) for key in COLUMNS)] for it in results]
                found.append(ComparisonTable(stage, ["Text", "Tokenizer", *COLUMNS.values()], rows))
        elif stage.kind == "tokenizer" and "savings" in stage.manifest:
            with stage.note_damage("its savings"):
                found.append(ComparisonTable(stage, *tabulate_savings(stage.manifest["savings"])))
    return found
