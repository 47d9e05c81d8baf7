"""Which source each record is from, where several inputs are deduplicated into one output, and what each lost.

A record's own `source` stays, unless --source moves it to `source_`. Only the names of --source enter the fingerprint.
Otherwise an input is named by its file or folder, without endings or `data`, with parent folders where two names are
equal. A numbered shard, whose name has no letter or five digits in a row, takes its folder's.
"""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from llm_foundry.shared.inputs.discovery import ResolvedInput
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.sources import COMPRESSED_ENDINGS, FORMATS
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput
from llm_foundry.shared.utils.errors import UserError

WRITTEN, REMOVED = "written_by_source", "removed_by_source"  # tables of the manifest's counts
MOST_SOURCES, OTHERS = 100, "(others)"  # in one unit, since some data sets have each page's URL as its `source`
_ENDINGS = re.compile(rf"(\.({'|'.join([*FORMATS, *COMPRESSED_ENDINGS])}))+$", re.IGNORECASE)
_SHARD = re.compile(r"[\W\d_]*|.*\d{5}.*")


@dataclass(frozen=True)
class SourceLabel:
    """The name that one input's records get as their `source`, if any."""

    name: str | None = None
    is_given: bool = False
    """A name that the user gave also replaces a record's own."""

    def apply(self, record: Record) -> Record:
        if self.name and (own := get_source(record)) != self.name:
            if own is None:
                record.metadata["source"] = self.name
            elif self.is_given:
                record.annotate({"source": self.name})
        return record


NO_LABEL = SourceLabel()


@dataclass(frozen=True)
class SourceNames:
    """The labels of a job's units. An output with only one source gets none, until another is appended."""

    labels: Mapping[str, SourceLabel]
    only_source: str | None = None
    """The name that its records will get then."""
    of_earlier: SourceLabel = NO_LABEL
    """What the records of the output that this job adds to get now."""

    @classmethod
    def of(cls, plan: RecordPlan, inputs: Sequence[ResolvedInput], can_infer: bool = True) -> "SourceNames":
        """`inputs` are those that `name_inputs` returned."""
        by_file: dict[int, SourceLabel] = {}  # by object, since two portions of one file may have two names
        for found, inferred in zip(inputs, infer_names([found.spec for found in inputs]), strict=True):
            given = found.identities[0].get("source")
            label = SourceLabel(given or (inferred if can_infer else None), bool(given))
            by_file |= dict.fromkeys(map(id, found.sources), label)
        labels = {unit.name: by_file[id(unit.parts[0].source)] if unit.parts else NO_LABEL for unit in plan.units}
        earlier = SourceLabel(plan.earlier.get("only_source")) if plan.earlier else NO_LABEL
        if plan.earlier and not earlier.name:
            return cls(labels)
        first, *others = {*labels.values(), earlier} - {NO_LABEL} or {NO_LABEL}
        if not (others or first.is_given):
            return cls(dict.fromkeys(labels, NO_LABEL), first.name)
        return cls(labels, None, earlier if any(_count_unnamed(plan).values()) else NO_LABEL)

    def entries(self) -> dict[str, Any]:
        return {"only_source": self.only_source} if self.only_source else {}

    def count_earlier(self, plan: RecordPlan) -> list[dict[str, Any]]:
        """Return what to add to the counts for the earlier records that get their label now."""
        name = self.of_earlier.name
        return [{table: {name: count} for table, count in _count_unnamed(plan).items()}] if name else []


def _count_unnamed(plan: RecordPlan) -> dict[str, int]:
    if not plan.earlier:
        return {}
    counts = plan.earlier["counts"]
    totals = {WRITTEN: counts["written"], REMOVED: counts["rejected"].get("duplicate", 0)}
    return {table: total - sum(counts.get(table, {}).values()) for table, total in totals.items()}


def name_inputs(inputs: Sequence[ResolvedInput], names: Sequence[str] | None) -> list[ResolvedInput]:
    """Add the names of --source to the inputs' identities, and so to the fingerprint."""
    if not names:
        return list(inputs)
    if len(names) not in (1, len(inputs)) or not all(names):
        raise UserError(f"--source needs one name, or one for each --input, of which there are {len(inputs)}.")
    return [
        replace(found, identities=[identity | {"source": name} for identity in found.identities])
        for found, name in zip(inputs, list(names) * (len(inputs) // len(names)), strict=True)
    ]


def infer_names(specs: Sequence[str]) -> list[str]:
    """Name each input by as much of the end of its path as tells it from the others."""
    paths = [_split_path(spec) for spec in specs]
    endings = Counter(path[start:] for path in set(paths) for start in range(len(path)))
    unique = ((path[start:] for start in reversed(range(len(path))) if endings[path[start:]] == 1) for path in paths)
    return ["/".join(next(each, path)) or "input" for each, path in zip(unique, paths, strict=True)]


def _split_path(spec: str) -> tuple[str, ...]:
    """Return a path's parts, without those that name no source: a numbered shard, wildcards and a stage's `data`."""
    if "://" in spec:  # its query or its user may be a secret
        parts = [urlsplit(spec).hostname or "", *urlsplit(spec).path.split("/")]
    else:
        parts = os.fsencode(os.path.abspath(os.path.expanduser(spec))).decode(errors="backslashreplace").split("/")
    if (stem := _ENDINGS.sub("", parts[-1])) != parts[-1]:
        parts[-1] = "" if _SHARD.fullmatch(stem) else stem
    parts = [name for part in parts if (name := part.replace("*", "").strip("-_."))]
    return tuple(parts[:-1] if parts[-1:] == ["data"] else parts)


def get_source(record: Record) -> str | None:
    return None if (source := record.metadata.get("source")) in (None, "") else str(source)


class OutputBySource(UnitOutput):
    """Also counts what each source kept and lost. A record without a source is in neither table."""

    def write(self, record: Record, subset: str | None = None) -> None:
        super().write(record, subset)
        self.count_by_source(record, {WRITTEN: 1, REMOVED: 0})

    def reject(self, record: Record, reason: str, measure: float | None = None, limit: float | None = None) -> None:
        super().reject(record, reason, measure, limit)
        self.count_by_source(record, {WRITTEN: 0, REMOVED: 1})

    def count_by_source(self, record: Record, amounts: Mapping[str, int]) -> None:
        if name := get_source(record):
            for table, amount in amounts.items():
                counts = self.tables[table]
                counts[name if name in counts or len(counts) < MOST_SOURCES else OTHERS] += amount
