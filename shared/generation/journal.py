"""Journals and block files: work in progress on disk. A unit's records are cut into blocks, which tasks share out.

An open block has a journal, which gets a line as soon as a reply or a record's outcomes are there. Lines name their
record by its position, since ids and prompts can repeat. When all its records have outcomes, the block is sealed: one
file with a line of counts, then its records in order, already compressed. The stage's files are those parts end to end.

So memory holds only the blocks that have requests in flight, and a restart repeats only those requests.
"""

import io
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.shared.generation.workflow import WorkflowResult
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.serving.client import FAILED
from llm_foundry.shared.serving.protocol import ChatReply
from llm_foundry.shared.stages.manifest import STATE_DIR
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.files import atomic_write, open_gzip

BLOCKS = f"{STATE_DIR}/blocks-v1"  # not among the stage's other work, since --retry-failed needs it after the end


@dataclass(frozen=True)
class BlockFile:
    """The file of a sealed block: a JSON header, then gzipped records."""

    path: Path

    def read_header(self) -> dict[str, Any] | None:
        try:
            with self.path.open("rb") as file:
                return dict(json.loads(file.readline()))
        except FileNotFoundError:
            return None

    def read_parts(self) -> Iterator[tuple[str, bytes]]:
        """Yield the gzipped lines for data/, rejected/ and so on, a piece at a time."""
        with self.path.open("rb") as file:
            for place, size in json.loads(file.readline())["parts"].items():
                for start in range(0, size, 1 << 20):
                    yield place, file.read(min(1 << 20, size - start))


class BlockFileWriter(UnitOutput):
    """Gathers a block's records, which `seal` writes as a `BlockFile`."""

    def __init__(self, folder: OutputDir, keep_rejected: str) -> None:
        super().__init__(folder, "", keep_rejected)
        self._parts: dict[str, BinaryIO] = {}

    def add(self, outcome: WorkflowResult) -> None:
        if outcome.reason:
            self.reject(outcome.record, outcome.reason)
        else:
            self.write(outcome.record)
        self.totals.update(outcome.counts)
        for place, record in outcome.beside.items():
            self.totals[place] += 1
            self._store(record, place)

    def copy_lines(self, place: str, lines: bytes) -> None:
        self._file(place).write(lines)

    def seal(self, sealed: BlockFile, **entries: Any) -> None:
        for file in self._files.values():
            file.close()
        counts = {"read": self.read, "written": self.written, "rejected": dict(self.rejected), **self.totals}
        header = {"counts": counts, "parts": {place: part.tell() for place, part in self._parts.items()}} | entries
        with atomic_write(sealed.path) as file:
            file.write(json.dumps(header).encode() + b"\n")
            for part in self._parts.values():
                part.seek(0)
                shutil.copyfileobj(part, file)

    def _file(self, kind: str) -> BinaryIO:
        if kind not in self._files:
            part: Any = tempfile.SpooledTemporaryFile(1 << 20, dir=str(self.folder.work))  # noqa: SIM115
            self._parts[kind] = self.enter_context(part)
            self._files[kind] = self.enter_context(io.BufferedWriter(open_gzip(part), 1 << 16))
        return self._files[kind]


@dataclass(frozen=True)
class RecordBlock:
    """A range of a unit's records, which one task generates and seals together."""

    folder: str
    """Of its unit, below the stage's."""
    positions: range
    """Among the unit's usable records."""

    def get_file(self, root: Path) -> BlockFile:
        return BlockFile(root / self.folder / f"{self.positions.start}.block")

    def is_done(self, root: Path, retry: int) -> bool:
        header = self.get_file(root).read_header()
        return header is not None and (header["retry"] >= retry or FAILED not in header["counts"]["rejected"])


class Journal:
    """The append-only log of an open block's replies and results."""

    def __init__(self, root: Path, block: RecordBlock) -> None:
        self.root, self.block = root, block
        self._path = block.get_file(root).path.with_suffix(".journal")
        self._file = self._path.open("a+b")
        self._replies: dict[str, int] = {}
        self._outcomes: dict[int, int] = {}
        self._load_index()

    def _load_index(self) -> None:
        """Index what an earlier run left. A record with a failure is open again."""
        self._file.seek(offset := 0)
        for line in self._file:
            try:
                entry = json.loads(line)
            except ValueError:  # cut by a crash or a full disk
                entry = {}
            if "reply" in entry:
                self._replies[entry["request"]] = offset
            elif entry and all(outcome["reason"] != FAILED for outcome in entry["outcomes"]):
                self._outcomes[entry["position"]] = offset
            offset += len(line)
        if offset and not line.endswith(b"\n"):
            self._file.write(b"\n")

    def has(self, position: int) -> bool:
        return position in self._outcomes

    @property
    def is_full(self) -> bool:
        return len(self._outcomes) == len(self.block.positions)

    def get_reply(self, request: str) -> ChatReply | None:
        return ChatReply(**self._read(self._replies[request])["reply"]) if request in self._replies else None

    def add_reply(self, request: str, reply: ChatReply) -> None:
        self._append({"request": request, "reply": reply})

    def add_outcomes(self, position: int, outcomes: list[WorkflowResult], totals: Counter[str]) -> None:
        self._outcomes[position] = self._append({"position": position, "outcomes": outcomes, "totals": totals})

    def seal(self, keep_rejected: str, retry: int) -> None:
        with BlockFileWriter(OutputDir(self.root), keep_rejected) as output:
            for position in self.block.positions:
                entry = self._read(self._outcomes[position])
                output.read += 1
                output.totals.update(entry["totals"])
                for stored in entry["outcomes"]:
                    beside = {place: Record(**record) for place, record in stored["beside"].items()}
                    output.add(
                        WorkflowResult(Record(**stored["record"]), stored["reason"], beside, stored.get("counts", {}))
                    )
            output.seal(self.block.get_file(self.root), retry=retry)
        self.close()
        if FAILED not in output.rejected:
            self._path.unlink()

    def close(self) -> None:
        with suppress(OSError):  # only what a full disk has already refused is unwritten
            self._file.close()

    def _append(self, entry: dict[str, Any]) -> int:
        """Return where the line has landed, which is not where the file ended before if anything else wrote to it."""
        line = json.dumps(entry, ensure_ascii=False, default=_shallow_asdict).encode() + b"\n"
        self._file.seek(0, io.SEEK_END)
        self._file.write(line)
        self._file.flush()
        return os.lseek(self._file.fileno(), 0, os.SEEK_CUR) - len(line)

    def _read(self, offset: int) -> Any:
        self._file.seek(offset)
        return json.loads(self._file.readline())


def _shallow_asdict(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields. `asdict` would copy every nested value."""
    return {each.name: getattr(value, each.name) for each in fields(value)}
