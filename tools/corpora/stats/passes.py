"""The two passes over the units: the first counts all documents and draws the sample, and the second measures that.

The sample is the documents with the smallest seeded hashes, so it does not depend on how they are spread over files.
"""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from xxhash import xxh3_64_intdigest

from llm_foundry.data.filters.fineweb.rules import Measures, build_rules
from llm_foundry.data.filters.fineweb.thresholds import Thresholds
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs.records import Record, Reject, read_records, to_number
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.utils.files import read_json
from llm_foundry.tools.corpora.stats.corpus import REJECTED
from llm_foundry.tools.corpora.stats.tallies import NAME_CHARACTERS, Tally, classify, list_fields
from llm_foundry.tools.reporting.excerpts import HEAD_CHARACTERS

RARER = "rarer reasons"
_NO_SCORES = ("id", "measure", "limit", "line", "date", "token_count", "records_before")


@dataclass(frozen=True)
class CorpusUnit:
    """A unit of work, and the part of the corpus that it is of."""

    unit: Unit
    part: str
    label: str
    reading: InputOptions
    sampled: frozenset[int] = frozenset()
    """The positions of its documents that are measured."""

    def read(self, advance: Advance, reject: Reject | None = None) -> Iterator[Record]:
        return read_records(self.unit, self.reading, None if self.part == REJECTED else reject, advance)

    def save(self, folder: OutputDir, phase: str, value: Any) -> None:
        folder.write_text(f"{WORK}/{phase}/{self.unit.name}.json", json.dumps(value))

    def load(self, folder: OutputDir, phase: str) -> Any:
        return read_json(folder.work / phase / f"{self.unit.name}.json")


@dataclass(frozen=True)
class CountUnit:
    """Counts a unit's documents, and saves its candidates for the sample: those of each reason apart."""

    reasons: Collection[str]
    sample: int
    seed: int

    def __call__(self, unit: CorpusUnit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        tallies, unreadable = defaultdict[str, Tally](Tally), Counter[str]()
        totals = Counter(documents=0, bytes=0, tokens=0, with_tokens=0)
        drawn, seen = defaultdict[str, list[tuple[int, int]]](list), Counter[str]()
        for position, record in enumerate(unit.read(advance, lambda _, reason: unreadable.update([reason]))):
            text, fields = record.plain_text(), list_fields(record)
            content = text.encode()
            totals.update(documents=1, bytes=len(content))
            if (tokens := to_number(fields.get("token_count"))) is not None:
                totals.update(tokens=int(tokens), with_tokens=1)
            names = classify(fields, text)
            if unit.part == REJECTED and not text:  # as after an opt-out, whose text is not kept
                names["length"] = ""
            for table, name in names.items():
                tallies[table].add(name, 1, len(content))
            reason = str(fields.get("reason")) if unit.part == REJECTED else ""
            seen[stratum := reason if unit.part != REJECTED or reason in self.reasons else RARER] += 1
            draw = xxh3_64_intdigest(f"{self.seed}/{record.id}/".encode() + content)
            push = heapq.heappush if seen[stratum] <= self.sample else heapq.heappushpop
            push(drawn[stratum], (-draw, -position))
        unit.save(folder, "tallies", {table: vars(tally) for table, tally in tallies.items()})
        unit.save(folder, "drawn", {name: [(-draw, -place) for draw, place in heap] for name, heap in drawn.items()})
        return {"totals": dict(totals), "strata": dict(seen), "unreadable": dict(unreadable)}


@dataclass(frozen=True)
class SampledDocument:
    """A document of the sample. Its text, id and URL are not masked yet."""

    id: str
    url: str
    head: str
    characters: int
    measures: list[float]
    """One for each rule; NaN where the text has no lines or words to count. None at all if it was rejected for
    something else, such as its language, since no threshold would save it."""
    scores: dict[str, float]
    reason: str = ""
    """Why its stage rejected it. The next two are what that recorded."""
    measure: float | None = None
    limit: float | None = None
    weight: float = 1
    """How many documents it stands for."""


@dataclass(frozen=True)
class MeasureUnit:
    """Measures a unit's part of the sample by all rules."""

    language: str
    thresholds: Thresholds

    def __call__(self, unit: CorpusUnit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        rules, measured = build_rules(self.thresholds), {}
        for position, record in enumerate(islice(unit.read(advance), max(unit.sampled) + 1)):
            if position in unit.sampled:
                text, fields = record.plain_text(), list_fields(record)
                measures = Measures(text, self.language)
                name, url = (str(each or "")[:HEAD_CHARACTERS] for each in (record.id, fields.get("url")))
                is_judged = unit.part != REJECTED or fields.get("reason") in ("empty", *(it.reason for it in rules))
                values = [float(rule.measure(measures)) for rule in rules if is_judged]
                found = SampledDocument(name, url, text[:HEAD_CHARACTERS], len(text), values, _list_scores(fields))
                if unit.part == REJECTED:
                    measure, limit = (to_number(fields.get(key)) for key in ("measure", "limit"))
                    found = replace(found, reason=str(fields.get("reason")), measure=measure, limit=limit)
                measured[position] = vars(found)
        unit.save(folder, "measured", measured)
        return {}


def _list_scores(fields: dict[str, Any]) -> dict[str, float]:
    """Return the numbers that describe a document. A table holds them as text, so there the name has to tell."""
    scores = {}
    for key, value in fields.items():
        is_number = type(value) in (int, float) or (isinstance(value, str) and "score" in key)
        is_wanted = is_number and key not in _NO_SCORES and not key.endswith(("_id", "_"))
        if is_wanted and (number := to_number(value)) is not None:
            scores[key[:NAME_CHARACTERS]] = number
    return scores
