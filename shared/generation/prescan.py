"""A first pass over the input, so that its faults cost no GPU time, and its records can be shared out evenly."""

import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.generation.journal import BLOCKS, BlockFile, BlockFileWriter, RecordBlock
from llm_foundry.shared.generation.numbered import NumberedUnit
from llm_foundry.shared.generation.workflow import Workflow
from llm_foundry.shared.inputs.records import Record, Reject, read_records
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import RecordPlan
from llm_foundry.shared.stages.output_dir import OutputDir, WorkItem
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress

# Enough blocks for many tasks to share a small input, and few enough for a cluster's file system.
_TARGET_BLOCKS, _MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 256, 4, 2048


@dataclass(frozen=True)
class ScannedUnit:
    """A unit after the first pass: its rejected records, and the blocks of its usable ones."""

    item: WorkItem[Unit]
    unusable: BlockFile
    blocks: list[RecordBlock]


def get_unit_folder(item: WorkItem[Unit]) -> str:
    return f"{BLOCKS}/{item.key}"


def read_usable_records(
    unit: Unit,
    reading: InputOptions,
    workflow: Workflow,
    reject: Reject | None = None,
    advance: Callable[[float], None] = lambda share: None,
) -> Iterator[Record]:
    records = unit.make_records() if isinstance(unit, NumberedUnit) else read_records(unit, reading, reject, advance)
    for record in records:
        if (problem := workflow.validate(record)) is None:
            yield record
        elif reject:
            reject(Record(record.id, "", {"error": problem, "row": record.fields}), "missing_field")


def scan_input(
    plan: RecordPlan, workflow: Workflow, folder: OutputDir, keep_rejected: str, limit: int | None
) -> list[ScannedUnit]:
    found, done, whole, left = [], 0, sum(item.size for item in plan.items), limit
    with show_progress("Checking the input", whole) as report:
        for item in plan.items:
            if left == 0:
                break
            sealed = BlockFile(folder.root / (unit_folder := get_unit_folder(item)) / "unusable.block")
            if (header := sealed.read_header()) and header.get("most") != left:  # an earlier file has changed
                shutil.rmtree(sealed.path.parent)
            if sealed.read_header() is None:
                with BlockFileWriter(folder, keep_rejected) as output:
                    usable = _count_usable(item.unit, plan.reading, workflow, output, left, report, done)
                    share = max(item.size / max(whole, 1), usable / limit if limit else 0)
                    size = math.ceil(usable / math.ceil(max(share * _TARGET_BLOCKS, 1)))
                    size = min(max(size, _MIN_BLOCK_SIZE), _MAX_BLOCK_SIZE)
                    output.seal(sealed, usable=usable, most=left, block_size=size)
            header = sealed.read_header() or {}
            usable, size = header["usable"], header["block_size"]
            blocks = [RecordBlock(unit_folder, range(usable)[at : at + size]) for at in range(0, usable, size)]
            found.append(ScannedUnit(item, sealed, blocks))
            done, left = done + item.size, left and left - usable
    return found


def _count_usable(
    unit: Unit,
    reading: InputOptions,
    workflow: Workflow,
    output: BlockFileWriter,
    most: int | None,
    report: Callable[[float], None],
    done: int,
) -> int:
    first: list[str] = []

    def reject(record: Record, reason: str) -> None:
        output.read += 1
        output.reject(record, reason)
        if reason == "missing_field" and not first:
            first.append(f"record {record.id} of {unit.parts[0].source.location}: {record.metadata['error']}")

    records = read_usable_records(unit, reading, workflow, reject, lambda share: report(done + share * unit.size))
    usable = sum(1 for _ in islice(records, most))
    if lacking := output.rejected["missing_field"]:
        message = f"{lacking:,} of {usable + lacking:,} records cannot be used, first {first[0]}."
        if reading.max_malformed < 1 and (not usable or lacking > max(reading.max_malformed * (usable + lacking), 1)):
            raise UserError(message + " To reject them and go on, raise --max-malformed." * bool(usable))
        log.warning(f"{message} They are rejected.")
    return usable
