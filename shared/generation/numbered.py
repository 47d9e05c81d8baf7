"""The work of a workflow that reads no input: a number of empty records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.shared.flags import InputOptions, OutputOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import RecordPlan
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import WorkItem
from llm_foundry.shared.utils.files import digest

RECORDS_PER_UNIT = 100_000


@dataclass(frozen=True)
class NumberedUnit(Unit):
    """A unit whose records have nothing but their number."""

    ids: range

    @property
    def size(self) -> int:
        return len(self.ids)

    def make_records(self) -> Iterator[Record]:
        return (Record(str(number), "", {}) for number in self.ids)


def plan_numbered(
    count: int, settings: dict[str, Any], out: OutputOptions, also_reads: Sequence[str], contents: Mapping[str, str]
) -> RecordPlan:
    settings = settings | {"keep_rejected": out.keep_rejected}
    starts = enumerate(range(0, count, RECORDS_PER_UNIT))
    units: list[Unit] = [NumberedUnit(number, (), range(count)[at : at + RECORDS_PER_UNIT]) for number, at in starts]
    items = [WorkItem(unit.name, digest([out.script, settings, unit.identity()]), unit.size, unit) for unit in units]
    keys, reads = frozenset(item.key for item in items), [Path(place) for place in also_reads]
    return RecordPlan(
        StageJob(out.script, settings, [], reads, keys, contents=contents), InputOptions([]), items, [], None
    )
