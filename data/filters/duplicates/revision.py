"""After --append, bringing the output's earlier records up to date with their clusters.

New documents make clusters grow, and one that resembles two kept documents makes the later of them a duplicate. The
affected files are written anew in the work folder and swapped in last. They keep their names, so that a later stage's
--append refuses them as changed, and does not take them for more records.
"""

import gzip
import json
import shutil
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from llm_foundry.data.filters.duplicates.clusters import ID_KEY, MEMBERS_FILE, SIZE_KEY, ClusterTable
from llm_foundry.data.filters.duplicates.outputs import MinhashOutput
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import SAMPLE_PER_REASON
from llm_foundry.shared.stages.lock import LOCK, lock_output
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import fsync, open_gzip

_REVISED, _SUPERSEDED = f"{WORK}/revised", f"{WORK}/superseded"


def revise(
    own: MinhashOutput, first_id: int, stop_id: int, key: str, folder: OutputDir, tasks: TaskOptions
) -> list[dict[str, Any]]:
    """Rewrite the files of `own`, whose documents are numbered from `first_id`. Returns what to add to its counts."""
    clusters, files = ClusterTable(folder.root), defaultdict(list)
    for name in own.manifest["files"]:
        if name.startswith(("data/", "rejected/")):
            files[Path(name).name.removesuffix(".jsonl.gz")].append(name)
    # The first release, which has no first_id, left the sizes of its own appends stale.
    is_stale = "extends" in own.manifest and "first_id" not in own.manifest["signatures"]
    grown = np.unique(clusters.members(0 if is_stale else first_id + own.documents, stop_id)["first"])
    items, start = [], first_id
    for number, unit in enumerate(own.units):
        name, stop = f"{number:05d}", start + unit.read["documents"]
        firsts = clusters.members(start, stop)["first"]
        if (grown.searchsorted(firsts, "right") > grown.searchsorted(firsts)).any():
            items.append(WorkItem(name, key, stop - start, (name, files[name])))
        start = stop
    reads = [MEMBERS_FILE, *(name for item in items for name in item.unit[1])]
    each = _ReviseUnit(own.manifest["settings"]["keep_rejected"], "tokens" in own.manifest["counts"])
    revised = run_units("revision", items, each, folder, tasks, reads)
    _swap([name for result in revised for name in result["files"]], own, folder)
    return [result["counts"] for result in revised]


def _swap(names: Sequence[str], own: MinhashOutput, folder: OutputDir) -> None:
    """Swap the revised files in. The old ones stay until the manifest is written, for `undo_revision`."""
    for name in names:
        if name in own.manifest["files"]:
            (kept := folder.root / _SUPERSEDED / name).parent.mkdir(parents=True, exist_ok=True)
            (folder.root / name).replace(kept)
        else:
            folder.reserve(name)
        (folder.root / _REVISED / name).replace(folder.root / name)


def undo_revision(out: OutputOptions) -> None:
    """Put back the files of an append that was killed between swapping them and writing its manifest."""
    root, kept = out.output, out.output / _SUPERSEDED
    if out.dry_run or not kept.exists() or (root / MANIFEST).exists():
        return
    with lock_output(root / LOCK, root):
        if kept.exists() and not (root / MANIFEST).exists():
            names = [path.relative_to(kept) for path in kept.rglob("*") if path.is_file()]
            for name in names:
                (kept / name).replace(root / name)
            for parent in {(root / name).parent for name in names}:
                fsync(parent)
            shutil.rmtree(kept)


@dataclass(frozen=True)
class _ReviseUnit:
    keep_rejected: str
    counts_tokens: bool

    def __call__(self, unit: tuple[str, list[str]], folder: OutputDir, advance: Advance) -> dict[str, Any]:
        name, files = unit
        clusters, rejected = ClusterTable(folder.root), f"rejected/{name}.jsonl.gz"
        removed: list[Record] = []
        subsets = Counter[str]()

        def revised(file: str) -> Iterator[Record]:
            for record in _read_records(folder.root / file):
                if (old_id := record.metadata.get(ID_KEY)) is not None:  # a malformed record has no cluster
                    record.metadata[ID_KEY], record.metadata[SIZE_KEY] = clusters.get_cluster(old_id)
                if file == rejected or record.metadata[ID_KEY] == old_id:  # a kept document's number is its cluster id
                    yield record
                else:
                    removed.append(record)
                    subsets.subtract(file.split("/")[1:-1])

        written = [file for file in files if file != rejected]
        for file in written:
            _write(folder, file, revised(file))
        if rejected in files or (removed and self.keep_rejected != "none"):
            before = revised(rejected) if rejected in files else iter(())
            _write(folder, rejected, self._sample_rejected(chain(before, map(_mark_duplicate, removed))))
            written.append(rejected)
        return {"files": written, "counts": self._count_changes(removed, subsets) if removed else {}}

    def _count_changes(self, removed: Sequence[Record], subsets: Counter[str]) -> dict[str, Any]:
        counts: dict[str, Any] = {"written": -len(removed), "rejected": {"duplicate": len(removed)}}
        if self.counts_tokens:
            counts["tokens"] = -sum(record.metadata["token_count"] for record in removed)
        return counts | ({"subsets": dict(subsets)} if subsets else {})

    def _sample_rejected(self, rejected: Iterable[Record]) -> Iterator[Record]:
        seen = Counter[str]()
        for record in rejected:
            seen[reason := record.metadata["reason"]] += 1
            if self.keep_rejected == "all" or seen[reason] <= SAMPLE_PER_REASON:
                yield record


def _mark_duplicate(record: Record) -> Record:
    own = {"reason_": record.metadata["reason"]} if "reason" in record.metadata else {}
    return replace(record, metadata=record.metadata | {"reason": "duplicate"} | own)


def _read_records(path: Path) -> Iterator[Record]:
    try:
        with gzip.open(path) as file:
            yield from (Record(**json.loads(line)) for line in file)
    except (EOFError, gzip.BadGzipFile, zlib.error, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Restore it from a copy.") from None


def _write(folder: OutputDir, name: str, records: Iterable[Record]) -> None:
    with folder.create(f"{_REVISED}/{name}") as raw, open_gzip(raw) as file:
        file.writelines(record.to_line() for record in records)
