"""Shards of a chosen size, in two phases that both run in parallel and resume.

Each unit first writes its records as blocks, which are gzip members. Their sizes decide where the shards begin. A
shard of JSON lines is then a plain copy of its blocks, and a Parquet shard gets the columns of its whole subset.
"""

import gzip
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.data.formatting.reshaping.tables import Columns, joined_columns, write_table
from llm_foundry.shared.files import allow_open_files, gzipped, read_json
from llm_foundry.shared.flags import TaskOptions
from llm_foundry.shared.folder import WORK, Folder, Item
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import Plan, UnitOutput
from llm_foundry.shared.tasks import run_units

_BLOCKS = f"{WORK}/blocks"
_MOST_BLOCK_BYTES = 4 << 20


@dataclass
class _Spool:
    name: str
    file: BinaryIO
    columns: Columns | None = None
    ends: list[int] = field(default_factory=list)
    block: gzip.GzipFile | None = None

    def end_block(self) -> None:
        if self.block:
            self.block.close()
            self.ends.append(self.file.tell())
            self.block = None


class BlockOutput(UnitOutput):
    def __init__(self, folder: Folder, name: str, keep_rejected: str, shard_bytes: int) -> None:
        super().__init__(folder, name, keep_rejected)
        self._block_bytes = min(shard_bytes // 8, _MOST_BLOCK_BYTES)
        self._spools: dict[str, _Spool] = {}
        self.push(lambda failure, *_: None if failure else self._write_index())

    def _store(self, record: Record, place: str) -> None:
        if place not in self._spools:
            allow_open_files(len(self._spools))
            name = f"{_BLOCKS}/{self.name}-{len(self._spools)}.gz"
            self._spools[place] = _Spool(name, self.enter_context(self.folder.create(name)))
            self.callback(self._spools[place].end_block)
        spool = self._spools[place]
        spool.columns = joined_columns(spool.columns, record.to_row())
        spool.block = spool.block or gzipped(spool.file)
        spool.block.write(record.to_line())
        if spool.block.tell() >= self._block_bytes:
            spool.end_block()

    def _write_index(self) -> None:
        index = {place: [spool.name, spool.ends, spool.columns] for place, spool in self._spools.items()}
        with self.folder.create(f"{_BLOCKS}/{self.name}.json") as file:
            file.write(json.dumps(index).encode())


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


def write_shards(plan: Plan, folder: Folder, tasks: TaskOptions, shard_bytes: int, parquet: bool) -> None:
    spools: dict[str, list[tuple[str, list[int], Columns]]] = {}
    for unit in plan.units:
        for place, spool in read_json(folder.root / _BLOCKS / f"{unit.name}.json").items():
            spools.setdefault(place, []).append(spool)
    shards = [shard for place in sorted(spools) for shard in _cut(place, spools[place], shard_bytes, parquet)]
    items = [Item(f"{number:05d}", plan.job.fingerprint, shard.size, shard) for number, shard in enumerate(shards)]
    run_units("shards", items, _write_shard, folder, tasks, [name for own in spools.values() for name, *_ in own])


def _cut(place: str, spools: list[tuple[str, list[int], Columns]], shard_bytes: int, parquet: bool) -> list[_Shard]:
    columns = {name: all(own.get(name) for *_, own in spools) for name in {n: 0 for *_, own in spools for n in own}}
    shards: list[_Shard] = []
    for name, ends, _ in spools:
        for start, end in zip([0, *ends], ends, strict=False):
            if not shards or shards[-1].size + end - start > shard_bytes:
                file = f"{place}/{len(shards):05d}.{'parquet' if parquet else 'jsonl.gz'}"
                shards.append(_Shard(file, columns if parquet else None))
            shards[-1].blocks.append((name, start, end))
            shards[-1].size += end - start
    return shards


def _write_shard(shard: _Shard, folder: Folder, advance: Callable[[float], None]) -> dict[str, Any]:
    blocks = shard.read(folder.root, advance)
    with folder.create(shard.name) as file:
        if shard.columns is None:
            file.writelines(blocks)
        else:
            write_table(file, shard.columns, (line for block in blocks for line in gzip.decompress(block).splitlines()))
    return {}
