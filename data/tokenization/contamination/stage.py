"""The stage that removes records in which a benchmark's item occurs."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from llm_foundry.data.filters.words.spellings import fold_spellings
from llm_foundry.data.tokenization.contamination.benchmarks import AgainstOptions, iter_texts, read_items
from llm_foundry.data.tokenization.contamination.matching import NgramIndex, Passage
from llm_foundry.data.tokenization.contamination.token_stores import filter_stores, open_stores
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.record_stage import UnitOutput, map_records, plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.upgrades import keeps_old_rules
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import hash_content

_FOLDED = {"spellings": "folded"}


@dataclass(frozen=True)
class MatchOptions:
    """How much of an item a record must hold to count as contaminated."""

    ALWAYS_RECORDED = ("window", "min_words", "allow_substitution")

    window: int = 13
    min_words: int = 6
    allow_substitution: bool = False
    remove_copies: bool = False


def decontaminate(
    reading: InputOptions,
    out: OutputOptions,
    tasks: TaskOptions,
    benchmarks: AgainstOptions,
    options: MatchOptions,
    tokenizer: str | None = None,
) -> None:
    if reading.download_only and tokenizer:
        load_tokenizer(tokenizer)
    stores = None if reading.download_only else open_stores(reading.input, tokenizer)
    fold = not keeps_old_rules(out, _FOLDED, "misses an item in other spellings, such as Arabic letters in Persian")
    items: list[tuple[str, str]] = []
    passages: list[Passage] = []
    copies: dict[int, int] = {}
    spans, content = {}, hashlib.sha256()
    numbers: dict[tuple[str, str], int] = {}
    missing = set(map(str.casefold, benchmarks.against_keys or ()))
    for spec in dict.fromkeys(benchmarks.against):
        first = len(items)
        for name, item, row in read_items(spec, benchmarks, reading.download_only):
            number = numbers.setdefault((spec, name), len(numbers))
            texts = iter_texts(row, named=bool(benchmarks.against_keys))
            own = [Passage(number, len(items), text, alone) for text, alone in texts]
            missing -= set(map(str.casefold, row))
            content.update(repr((name, item, own)).encode(errors="backslashreplace"))
            passages += own
            if options.remove_copies and own:
                copies[_hash_text("\n".join(passage.text for passage in own), fold)] = len(items)
            items.append((name, item))
        spans[spec] = range(first, len(items))
    if missing and items:
        raise UserError(f"--against-keys {min(missing)}: no item has that field.")
    index = NgramIndex(passages, options.window, options.min_words, options.allow_substitution, fold)
    can_be_found = {passage.item for passage in passages} if options.remove_copies else set(index.items.tolist())
    for spec, span in spans.items() if not reading.download_only else ():
        findable = len(can_be_found.intersection(span))
        if not findable:
            advice = "Check --against-keys and --min-words."
            raise UserError(f"--against {spec} has {len(span):,} item(s), and none with a text to look for. {advice}")
        say = log.info if findable == len(span) else log.warning
        say(f"{spec}: {findable:,} of {len(span):,} items are long and distinct enough to look for")
    settings = settings_of(options) | {"benchmarks": content.hexdigest()[:32]} | (_FOLDED if fold else {})
    indexed = {"items": len(items), "findable": len(can_be_found)}
    finder = _ContaminationFilter(index, items, copies)
    if stores and tokenizer:
        filter_stores(stores, tokenizer, finder.find, settings, benchmarks.against, out, tasks, index=indexed)
    else:
        plan = plan_records(out.script, settings, reading, out, benchmarks.against)
        map_records(plan, finder, out, tasks, batched=True, kind="records", index=indexed)


def _hash_text(text: str, fold: bool) -> int:
    return hash_content((fold_spellings(text) if fold else text).encode(errors="backslashreplace"))


@dataclass(frozen=True)
class _ContaminationFilter:
    index: NgramIndex
    items: list[tuple[str, str]]
    copies: dict[int, int]
    """From the key of an item's whole text to its number."""

    def _find_copy(self, text: str) -> tuple[int, str] | None:
        item = self.copies.get(_hash_text(text, self.index.fold)) if self.copies else None
        return None if item is None else (item, text[:200])

    def find(self, text: str) -> dict[str, str] | None:
        if not (found := self.index.find(text) or self._find_copy(text)):
            return None
        benchmark, item = self.items[found[0]]
        return {"benchmark": benchmark, "benchmark_item": item, "benchmark_words": found[1]}

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> dict[str, Any]:
        by_benchmark: Counter[str] = Counter()
        for record in records:
            text = record.text if record.fields is None else "\n".join(text for text, _ in iter_texts(record.fields))
            if found := self.find(text):
                record.annotate(found)
                by_benchmark[found["benchmark"]] += 1
                output.reject(record, "contaminated")
            else:
                output.write(record)
        return {"benchmarks": dict(by_benchmark)}
