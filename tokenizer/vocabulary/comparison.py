"""The stage behind compare.py: how well tokenizers fit texts.

A word is a run of letters, marks and digits. In scripts without spaces, datatrove splits the words.
"""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex

from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import read_records
from llm_foundry.shared.models.tokenizer import load_backend, load_tokenizer, serialize_backend
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.plots import save_figure
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_markdown_table
from llm_foundry.shared.utils.languages import is_written_without_spaces, parse_language

TABLE = "table.md"
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}\u200c\u200d]*")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]")
COLUMNS = {
    "tokens_per_word": "Tokens per word",
    "bytes_per_token": "Bytes per token",
    "split_words": "Share of words split",
    "characters_per_token": "Characters per token",
    "unknown_tokens": "Unknown tokens",
}

Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class TokenizerComparisonOptions:
    """Settings of compare.py."""

    tokenizers: list[str]
    language: list[str] | None = None
    sample_size: int = 4
    """In MiB."""


def compare(reading: InputOptions, out: OutputOptions, options: TokenizerComparisonOptions) -> None:
    if options.language and len(options.language) != len(reading.input):
        raise UserError(f"--language takes one code for each of the {len(reading.input)} inputs.")
    names = list(dict.fromkeys(options.tokenizers))
    loaded = {label: load_tokenizer(name) for label, name in zip(_shorten_names(names), names, strict=True)}
    tokenizers = {name: (serialize_backend(tokenizer), tokenizer.unk_token_id) for name, tokenizer in loaded.items()}
    labels = options.language or [Path(spec).name.split(".")[0] or spec for spec in reading.input]
    labels = labels if len(set(labels)) == len(labels) else _shorten_names(reading.input)
    finders = [_make_word_finder(language) for language in options.language or [None] * len(labels)]  # type: ignore[list-item]
    settings = {"tokenizers": [[name, digest(tokenizer)] for name, tokenizer in tokenizers.items()]}
    inputs = discover_inputs(reading, out)
    sampling = {"labels": labels, "sample_size": options.sample_size}
    plan = plan_records(out.script, settings | sampling, reading, out, inputs=inputs)

    def work(folder: OutputDir) -> dict[str, Any]:
        rows, read = [], 0
        for found, label, finder in zip(inputs, labels, finders, strict=True):
            units = [unit for unit in plan.units if any(unit.parts[0].source is source for source in found.sources)]
            texts, room = [], options.sample_size << 20
            for record in (record for unit in units for record in read_records(unit, reading, lambda *_: None)):
                texts.append(record.plain_text()[:room])
                if (room := room - len(texts[-1].encode())) <= 0:
                    break
            words, read = [finder(text) for text in texts], read + len(texts)
            if not any(words):
                raise UserError(f"{found.spec} holds no words.")
            if finder is _find_spaced_words and len(_UNSPACED.findall(head := "".join(texts[:50]))) > len(head) / 3:
                raise UserError(f"{found.spec} is written without spaces. Give --language, so that words can be found.")
            for name, tokenizer in tokenizers.items():
                rows.append({"text": label, "tokenizer": name} | _measure(*tokenizer, texts, words))
        folder.write_text(TABLE, _format_results(rows))
        _plot(folder, rows, labels, list(tokenizers))
        return {"kind": "comparison", "results": rows, "counts": {"read": read, "written": read, "rejected": {}}}

    run_stage(plan.job, out, work)
    if find_manifest(out.output):
        print((out.output / TABLE).read_text("utf-8"), end="")


def _shorten_names(names: list[str]) -> list[str]:
    """Keep as few of the paths' last parts as tell them apart, so that the folders can move."""
    paths = [Path(name).absolute().parts[1:] if os.path.exists(name) else (name,) for name in names]
    for kept in range(1, max(map(len, paths), default=0) + 1):
        if len(set(short := ["/".join(parts[-kept:]) for parts in paths])) == len(names):
            return short
    return names


def _find_spaced_words(text: str) -> Spans:
    return [word.span() for word in _WORD.finditer(text)]


def _make_word_finder(language: str | None) -> Callable[[str], Spans]:
    """Take datatrove's splitter for a script without spaces. Elsewhere, one rule keeps languages comparable."""
    if language is None or not is_written_without_spaces(code := parse_language(language)):
        return _find_spaced_words
    from llm_foundry.shared.words.splitters import load_splitter  # the tokenizer extra alone has no datatrove

    splitter = load_splitter(code)

    def spans(text: str) -> Spans:
        found, end = [], 0
        for word in splitter.word_tokenize(text):
            if (start := text.find(word, end)) >= 0 and _WORD.search(word):
                found.append((start, end := start + len(word)))
        return found

    return spans


def _measure(backend: str, unknown: int | None, texts: list[str], words: list[Spans]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for text, spans in zip(texts, words, strict=True):
        encoding = load_backend(backend).encode(text, add_special_tokens=False)
        (starts, ends), (firsts, lasts) = (np.array(pairs, int).reshape(-1, 2).T for pairs in (encoding.offsets, spans))
        tokens_in_word = np.searchsorted(starts, lasts) - np.searchsorted(ends, firsts, side="right")
        totals.update(tokens=len(starts), words=len(spans), split=int((tokens_in_word > 1).sum()))
        totals.update(bytes=len(text.encode()), characters=len(text), unknown=encoding.ids.count(unknown))
    tokens, count = max(totals["tokens"], 1), totals["words"]
    values = (tokens / count, totals["bytes"] / tokens, totals["split"] / count, totals["characters"] / tokens)
    return dict(zip(COLUMNS, (*values, totals["unknown"]), strict=True))


def _format_results(rows: list[dict[str, Any]]) -> str:
    cells = ([f"{value:.3f}" if isinstance(value, float) else value for value in row.values()] for row in rows)
    return format_markdown_table(["Text", "Tokenizer", *COLUMNS.values()], cells, pad=True) + "\n"


def _plot(folder: OutputDir, rows: list[dict[str, Any]], labels: list[str], names: list[str]) -> None:
    with save_figure(folder, "comparison.png", (12, 2 + 0.3 * len(rows)), panels=3) as panels:
        height, places = 0.8 / len(names), np.arange(len(labels))
        for axes, (column, title) in zip(panels, COLUMNS.items(), strict=False):
            for number, name in enumerate(names):
                values = [row[column] for row in rows if row["tokenizer"] == name]
                axes.barh(places + number * height, values, height, label=name[-40:])
            axes.set(title=title, yticks=places + 0.4 - height / 2, yticklabels=labels)
        panels[0].invert_yaxis()
        panels[0].figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
