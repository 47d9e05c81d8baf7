"""Checking stored outputs against their checksums, by reading every byte."""

import gzip
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from llm_foundry.evals.results.store import SCORES
from llm_foundry.shared.models.checkpoints import RECORD
from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, find_manifest
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.files import digest, read_json
from llm_foundry.shared.utils.formatting import format_list
from llm_foundry.shared.utils.hashes import compute_checksum


@dataclass
class StoredOutput:
    """A stage, a checkpoint or a single file, and what was recorded of its files."""

    place: Path
    sizes: dict[Path, int | None] = field(default_factory=dict)
    checksums: dict[Path, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_finished: bool = True

    @classmethod
    def of(cls, folder: Path, record: Mapping[str, Any]) -> "StoredOutput":
        sizes, checksums = ({folder / name: value for name, value in record.get(key, {}).items()} for key in _KEYS)
        return cls(folder, sizes, checksums)


_KEYS = ("files", "checksums")


def verify(root: Path) -> None:
    if not root.is_dir():
        raise UserError(f"{root}: no such folder.")
    damaged, count = [], 0
    with ThreadPoolExecutor(8) as pool:
        for output in _find_outputs(root):
            problems = [*output.problems, *filter(None, pool.map(partial(_check_file, output), output.sizes))]
            print(f"{output.place}: {'DAMAGED' if problems else _verdict(output)}", flush=True)
            for problem in problems:
                print(f"  {problem}")
            damaged += [str(output.place)] * bool(problems)
            count += 1
    if not count:
        raise UserError(f"{root} holds no stage's output and no checkpoint.")
    if damaged:
        raise FoundryError(
            f"Damaged: {format_list(damaged, 8)}. Restore those files from a copy, or run a stage's command again with "
            "--overwrite. Training passes over a damaged checkpoint."
        )


def _verdict(output: StoredOutput) -> str:
    if not output.is_finished:
        return "unfinished, so not checked"
    unchecked = sum(path not in output.checksums and path.suffix != ".gz" for path in output.sizes)
    return f"{len(output.sizes):,} file(s) intact" + f"; {unchecked:,} of them have no checksum" * bool(unchecked)


def _check_file(output: StoredOutput, path: Path) -> str | None:
    if not path.is_file():
        return f"{path} is missing."
    if (size := output.sizes[path]) not in (None, path.stat().st_size):
        return f"{path} has {path.stat().st_size:,} bytes where {size:,} were written."
    try:
        if path in output.checksums:
            is_intact = compute_checksum(path) == output.checksums[path]
            return None if is_intact else f"{path} has other bytes than were written."
        if path.suffix == ".gz":  # which has a checksum of its own
            with gzip.open(path) as file:
                while file.read(1 << 20):
                    pass
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        return f"{path} cannot be read: {first_line(error)}."
    return None


def _find_outputs(root: Path) -> Iterator[StoredOutput]:
    seen = set()
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if (real := folder.resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        try:
            yield from _outputs_in(folder, folders, files)
        except UserError as error:
            yield StoredOutput(folder, problems=[str(error)])
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        for path in sorted(folder.glob(f"{STATE_DIR}/*/*/checkpoints/step-*")):  # those of post-training
            yield _read_checkpoint(path / "checkpoint.json")


def _read_checkpoint(path: Path) -> StoredOutput:
    try:
        record = json.loads(path.read_bytes())
        if "checksums" not in record or record.pop("record_checksum") == digest(record):
            return StoredOutput.of(path.parent, record)
    except (OSError, ValueError, KeyError):
        pass
    return StoredOutput(path.parent, problems=[f"{path} is missing or damaged."])


def _outputs_in(folder: Path, folders: list[str], files: list[str]) -> Iterator[StoredOutput]:
    if SCORES in files and "results" in folders:
        scores = sorted([*folder.glob("results/[!.]*"), *folder.glob("entries/[!.]*")])
        yield StoredOutput(folder, dict.fromkeys(scores))
    elif manifest := find_manifest(folder):
        if manifest["kind"] != "documents":  # half of a split, whose files are in the manifest above it
            yield StoredOutput.of(folder, manifest)
    elif STATE_DIR in folders:
        problems = [f"{folder / MANIFEST} is damaged."] if MANIFEST in files else []
        yield StoredOutput(folder, problems=problems, is_finished=False)
    if RECORD in files:
        yield _read_checkpoint(folder / RECORD)
    elif "state" in folders and folder.match("step-*"):
        yield StoredOutput(folder, problems=[f"{folder / RECORD} is missing."])
    for name in sorted(files):
        if name.startswith(".") and name.endswith(f".{MANIFEST}"):
            path, manifest = folder / name[1:].removesuffix(f".{MANIFEST}"), read_json(folder / name)
            checksums = {path: manifest["checksum"]} if "checksum" in manifest else {}
            yield StoredOutput(path, {path: int(manifest["file"].partition(":")[0])}, checksums)
