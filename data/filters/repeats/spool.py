"""The two passes over a unit. The first hashes its records, and the second writes them, given each key's first.

In between, the records wait in the work folder. So the input is read and parsed once, and cannot change meanwhile.
They are not compressed, which would add a quarter to the time.

The outputs are compressed with ISA-L, which is five times as fast as zlib and gives files that are 5% larger. Another
kind of CPU may compress the same records to other bytes.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar

import numpy as np
import orjson
from isal import igzip

from llm_foundry.data.filters.duplicates.sources import OutputBySource, SourceLabel, SourceNames
from llm_foundry.data.filters.repeats.firsts import KeyRun, KeyWriter, Numbers, iter_firsts
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record, read_with_reasons
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import BATCH_CHARS, RecordPlan
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.utils.batching import batch_by_size

T = TypeVar("T")

_BATCH_RECORDS = 256


class FoundKeys(NamedTuple):
    """What matching found for the keys of one batch of records."""

    start: int
    """The position of the batch's first key."""
    first: Numbers
    size: Numbers


class FastOutput(OutputBySource):
    """Writes with orjson and ISA-L. The standard library would take most of these stages' time."""

    @staticmethod
    def serialize(record: Record) -> bytes:
        try:
            return orjson.dumps(record.to_row(), option=orjson.OPT_APPEND_NEWLINE)
        except orjson.JSONEncodeError:  # a number of more than 64 bits
            return record.to_line()

    @staticmethod
    def compress(file: BinaryIO) -> Any:
        return igzip.IGzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class HashUnit(Generic[T]):
    """The first pass."""

    reading: InputOptions
    keys_folder: str
    hash_batch: Callable[[Unit, list[Record]], tuple[bytes, Numbers, T]]
    """Returns the records' keys, the count of each, and anything that the second pass needs."""

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        writer, batches = KeyWriter(folder, f"{self.keys_folder}/{unit.name}"), 0
        rows = read_with_reasons(unit, self.reading, advance)
        with folder.create(name := f"{WORK}/records/{unit.name}.pickle") as file:
            for batch in batch_by_size(rows, lambda row: len(row[0].text), BATCH_CHARS, _BATCH_RECORDS):
                keys, counts, notes = self.hash_batch(unit, [record for record, reason in batch if not reason])
                writer.add(keys, counts)
                plain = [(record.id, record.text, record.metadata, reason) for record, reason in batch]
                file.write(pickle.dumps((plain, len(counts), notes)))
                batches += 1
        return {"records": name, "batches": batches, "runs": writer.finish()}


@dataclass(frozen=True)
class _HashedUnit:
    name: str
    records: str
    batches: int
    runs: Sequence[KeyRun]
    label: SourceLabel


@dataclass(frozen=True)
class WriteUnit(Generic[T]):
    """The second pass."""

    keep_rejected: str
    matches: Sequence[str]
    write_batch: Callable[[list[Record], T, FoundKeys, FastOutput], None]

    def run(
        self,
        plan: RecordPlan,
        hashed: Sequence[dict[str, Any]],
        runs: Sequence[Sequence[KeyRun]],
        sources: SourceNames,
        folder: OutputDir,
        tasks: TaskOptions,
    ) -> list[dict[str, Any]]:
        """Write all units, given what the first pass returned for each. Returns their counts."""
        items, reads = [], list(self.matches)
        for unit, result, own in zip(plan.units, hashed, runs, strict=True):
            each = _HashedUnit(unit.name, result["records"], result["batches"], own, sources.labels[unit.name])
            items.append(WorkItem(unit.name, plan.job.fingerprint, unit.size, each))
            reads += [each.records, *(str(run.file) for run in own)]
        return run_units("removal", items, self, folder, tasks, reads)

    def __call__(self, unit: _HashedUnit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        firsts, start = iter_firsts(folder.root, unit.runs, self.matches), unit.runs[0].start if unit.runs else 0
        first = size = np.empty(0, np.int64)
        with FastOutput(folder, unit.name, self.keep_rejected) as output:
            for rows, keys, notes in _read_batches(unit, folder, advance):
                if keys > len(first):  # a run ends where a batch does
                    first, size = next(firsts)
                records = output.count_rows((Record(name, text, about), reason) for name, text, about, reason in rows)
                found = FoundKeys(start, first[:keys], size[:keys])
                self.write_batch(list(map(unit.label.apply, records)), notes, found, output)
                start, first, size = start + keys, first[keys:], size[keys:]
        return output.counts()


def _read_batches(unit: _HashedUnit, folder: OutputDir, advance: Advance) -> Iterator[Any]:
    with (folder.root / unit.records).open("rb") as file:
        for number in range(unit.batches):
            yield pickle.load(file)
            advance(number / unit.batches)
