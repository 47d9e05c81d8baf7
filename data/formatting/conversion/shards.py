"""Shards of a chosen size, in bytes or tokens, in two phases that both run in parallel and resume.

Each unit first writes its records as blocks, which are gzip members. Their sizes decide where the shards begin. A
shard of JSON lines is then a plain copy of its blocks, and a Parquet shard gets the columns of its whole subset.
"""

import gzip
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.data.formatting.conversion.parquet import Columns, merge_columns, write_table
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import TaskOptions
from llm_foundry.shared.inputs.records import Record, get_field
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import allow_open_files, open_gzip, read_json

_BLOCKS = f"{WORK}/blocks"
_MOST_BLOCK_BYTES = 4 << 20
_BLOCKS_IN_A_SHARD = 8  # at least


@dataclass(frozen=True)
class ShardLimit:
    """The most that a shard may hold."""

    most: int
    in_tokens: bool
    """Otherwise, in bytes on disk."""


# A block's end in its file, and what it adds to a shard's size.
_Block = tuple[int, int]
_Index = tuple[str, list[_Block], Columns]


@dataclass
class _Spool:
    name: str
    file: BinaryIO
    in_tokens: bool
    columns: Columns | None = None
    blocks: list[_Block] = field(default_factory=list)
    block: gzip.GzipFile | None = None
    tokens: int = 0
    """In the open block."""

    def end_block(self) -> None:
        if self.block:
            self.block.close()
            start, end = self.blocks[-1][0] if self.blocks else 0, self.file.tell()
            self.blocks.append((end, self.tokens if self.in_tokens else end - start))
            self.block, self.tokens = None, 0


class GzipBlockOutput(UnitOutput):
    """A unit's output as gzip blocks with an index, from which shards are cut."""

    def __init__(self, folder: OutputDir, name: str, keep_rejected: str, limit: ShardLimit) -> None:
        super().__init__(folder, name, keep_rejected)
        self._budget = limit
        self._spools: dict[str, _Spool] = {}
        self.push(lambda failure, *_: None if failure else self._write_index())

    def _store(self, record: Record, place: str) -> None:
        limit = self._budget
        if place not in self._spools:
            allow_open_files(len(self._spools))
            name = f"{_BLOCKS}/{self.name}-{len(self._spools)}.gz"
            self._spools[place] = _Spool(name, self.enter_context(self.folder.create(name)), limit.in_tokens)
            self.callback(self._spools[place].end_block)
        spool, tokens = self._spools[place], _get_token_count(record) if limit.in_tokens else 0
        if spool.tokens + tokens > limit.most:
            spool.end_block()
        spool.columns = merge_columns(spool.columns, record.to_row())
        spool.block = spool.block or open_gzip(spool.file)
        spool.block.write(record.to_line())
        spool.tokens += tokens
        taken = spool.tokens if limit.in_tokens else spool.block.tell()
        if taken >= limit.most // _BLOCKS_IN_A_SHARD or spool.block.tell() >= _MOST_BLOCK_BYTES:
            spool.end_block()

    def _write_index(self) -> None:
        index = {place: [spool.name, spool.blocks, spool.columns] for place, spool in self._spools.items()}
        self.folder.write_text(f"{_BLOCKS}/{self.name}.json", json.dumps(index))


def _get_token_count(record: Record) -> int:
    # A conversation's columns are not in its metadata, and pandas writes a column with gaps as 12.0.
    count = str(record.metadata.get("token_count", get_field(record.to_row(), "token_count"))).removesuffix(".0")
    if not count.isdecimal():
        raise UserError(f"--shard-tokens needs --tokenizer, since record {record.id} has no token_count.")
    return int(count)


@dataclass
class _Shard:
    name: str
    columns: Columns | None
    """Only for Parquet."""
    blocks: list[tuple[str, int, int]] = field(default_factory=list)
    size: int = 0

    def read(self, root: Path, advance: Callable[[float], None]) -> Iterator[bytes]:
        for number, (name, start, end) in enumerate(self.blocks):
            with (root / name).open("rb") as file:
                file.seek(start)
                yield file.read(end - start)
            advance((number + 1) / len(self.blocks))


def write_shards(plan: RecordPlan, folder: OutputDir, tasks: TaskOptions, most: int, parquet: bool) -> None:
    spools: dict[str, list[_Index]] = {}
    for unit in plan.units:
        for place, spool in read_json(folder.root / _BLOCKS / f"{unit.name}.json").items():
            spools.setdefault(place, []).append(spool)
    shards = [shard for place in sorted(spools) for shard in _plan_shards(place, spools[place], most, parquet)]
    items = [WorkItem(f"{number:05d}", plan.job.fingerprint, shard.size, shard) for number, shard in enumerate(shards)]
    run_units("shards", items, _write_shard, folder, tasks, [name for own in spools.values() for name, *_ in own])


def _plan_shards(place: str, spools: list[_Index], most: int, parquet: bool) -> list[_Shard]:
    columns = {name: all(own.get(name) for *_, own in spools) for name in {n: 0 for *_, own in spools for n in own}}
    shards: list[_Shard] = []
    for name, blocks, _ in spools:
        for (start, _), (end, size) in pairwise([(0, 0), *blocks]):
            if not shards or shards[-1].size + size > most:
                file = f"{place}/{len(shards):05d}.{'parquet' if parquet else 'jsonl.gz'}"
                shards.append(_Shard(file, columns if parquet else None))
            shards[-1].blocks.append((name, start, end))
            shards[-1].size += size
    return shards


def _write_shard(shard: _Shard, folder: OutputDir, advance: Callable[[float], None]) -> dict[str, Any]:
    blocks = shard.read(folder.root, advance)
    with folder.create(shard.name) as file:
        if shard.columns is None:
            file.writelines(blocks)
        else:
            write_table(file, shard.columns, (line for block in blocks for line in gzip.decompress(block).splitlines()))
    return {}
