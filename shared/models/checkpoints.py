"""Checkpoint folders: how both trainers commit and rotate them, and how any domain reads those of pretraining.

A checkpoint is written into a temporary folder, and is complete once that is renamed to step-N. Pretraining's, which
distributed/checkpointing/saver.py writes, are laid out as below. alignment/training/checkpoints.py has post-training's.

step-00000100/state/         weights and optimizer state, in torch's distributed checkpoint format
step-00000100/trainer.json   the format version, the run's progress and settings, and each file's size and checksum
step-00000100/               also the model's config, the tokenizer and the metrics so far

Only checking files and reading weights import torch.
"""

import json
import pickle
import re
import shutil
import sys
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from enum import EnumType
from pathlib import Path, PurePosixPath
from typing import Any, cast

from llm_foundry.shared.stages.integrity import stat_sizes
from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.stages.versions import check_version, read_versioned
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import digest, fsync, write_json
from llm_foundry.shared.utils.hashes import hash_stream

FORMAT_VERSION = 2
"""Version 2 adds LoRA, which a reader of version 1 would pass over. A checkpoint without it is written as 1."""
RECORD = "trainer.json"
# Endings of the names of tensors that a stock model lacks. The new rows are in their matrices as well.
LORA, NEW_ROWS = (".lora_A", ".lora_B", ".lora_scale"), "_new_rows"

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of every use by one process


class DamagedCheckpoint(UserError):
    """A checkpoint has a file that is missing or not as it was written."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Restore it from a copy, or take an earlier checkpoint.")
        self.problem = problem


def parse_step(name: str) -> int | None:
    """Return the N of a folder's name `step-N`, and None for any other name."""
    return int(match[1]) if (match := re.fullmatch(r"step-(\d+)", name)) else None


def list_step_folders(root: Path) -> dict[int, Path]:
    """Return all folders that are named as checkpoints, by step, oldest first."""
    found = ((step, path) for path in root.glob("step-*") if (step := parse_step(path.name)) is not None)
    return {step: path for step, path in sorted(found) if path.is_dir()}


def list_checkpoints(root: Path) -> list[Path]:
    """Return the complete checkpoints, oldest first."""
    return [path for path in list_step_folders(root).values() if (path / RECORD).is_file()]


def commit_checkpoint(partial: Path, folder: Path) -> None:
    """Sync a written checkpoint to disk, then rename it, so that it appears whole or not at all."""
    for path in [*partial.rglob("*"), partial]:
        fsync(path)
    partial.rename(folder)
    fsync(folder.parent)


def rotate_checkpoints(root: Path, keep: int | None, is_spared: Callable[[int, Path], bool], trash: Path) -> None:
    """Remove all but the newest `keep` checkpoints and the spared ones."""
    for step, folder in list(list_step_folders(root).items())[:-keep] if keep else ():
        if not is_spared(step, folder):
            shutil.rmtree(trash, ignore_errors=True)
            shutil.rmtree(folder.rename(trash))  # a half-deleted folder must not look like a checkpoint


def write_record(folder: Path, record: dict[str, Any], name: str = RECORD) -> None:
    write_json(folder / name, record | {"record_checksum": _record_checksum(record)})


def _record_checksum(record: dict[str, Any]) -> str:
    return digest({key: value for key, value in record.items() if key != "record_checksum"})


def read_record(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's record, after checking it and the sizes of its files."""
    path = folder / RECORD
    if not path.is_file():
        if parse_step(folder.name) is not None and folder.is_dir():
            raise DamagedCheckpoint(f"{path} is missing")
        raise UserError(f"{folder} is not a checkpoint: it has no {RECORD}.")
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:  # no damage, so nothing may fall back
            check_version(record, FORMAT_VERSION, path)
        sizes = stat_sizes(folder, record["files"])
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{path} is damaged") from None
    if "checksums" in record and record.get("record_checksum") != _record_checksum(record):
        raise DamagedCheckpoint(f"{path} is damaged or was edited")
    for name, size in sizes.items():
        if size != record["files"][name]:
            raise DamagedCheckpoint(f"{folder / name} is missing or cut short")
    return record


def read_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Hash files side by side, and never from the cache: a failing disk leaves their times as they are."""

    def read(name: str) -> tuple[str, str]:
        with (folder / name).open("rb") as file:
            return name, hash_stream(file)

    with ThreadPoolExecutor(8, "checksums") as pool:
        return dict(pool.map(read, names))


def check_files(folder: Path, record: dict[str, Any], rank: int = 0, ranks: int = 1) -> None:
    """Compare a rank's share of the files with their checksums. The first release stored none."""
    written = record.get("checksums", {})
    share = sorted(written, key=lambda name: (-record["files"][name], name))[rank::ranks]
    try:
        found = read_checksums(folder, share)
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{error.filename} is missing") from None
    for name in share:
        if found[name] != written[name]:
            raise DamagedCheckpoint(f"{folder / name} is damaged: its checksum is not the one that was written")
    if rank == 0:
        _check_metadata(folder)


def read_metrics_for_upload(folder: Path) -> dict[str, bytes]:
    """Return a checkpoint's metrics with a line for its own step, which is logged only after the save."""
    if not (folder / RECORD).is_file():
        return {}
    progress = read_versioned(folder / RECORD, FORMAT_VERSION)["progress"]
    own = json.dumps({"step": progress["step"], "tokens": progress["tokens"]})
    return {METRICS: (folder / METRICS).read_bytes() + f"{own}\n".encode()}


def read_weights(folder: Path) -> dict[str, Any]:
    """Return the model's whole tensors, under its own names. A tied weight appears once."""
    check_files(folder, read_record(folder))
    tensors = _read_tensors(folder, lambda name: name.startswith("model.") and not name.endswith((*LORA, NEW_ROWS)))
    merge_lora(folder, tensors)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def merge_lora(folder: Path, tensors: dict[str, Any]) -> None:
    """Add a checkpoint's LoRA, if it has any, to the whole weights that were loaded from it."""
    lora = _read_tensors(folder, lambda name: name.startswith("model.") and name.endswith(LORA))
    for layer in {name.rpartition(".")[0] for name in lora}:
        weight = tensors[f"{layer}.weight"]
        a, b, scale = (lora[layer + ending].to(weight.device) for ending in LORA)
        weight += b @ a * scale


def _read_tensors(folder: Path, wanted: Callable[[str], bool]) -> dict[str, Any]:
    import torch
    import torch.distributed.checkpoint as dcp

    stored: dict[str, Any] = dcp.FileSystemReader(folder / "state").read_metadata().state_dict_metadata
    entries = {name: entry for name, entry in stored.items() if wanted(name)}
    tensors = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    if tensors:
        load_tensors(folder, tensors)
    return tensors


def load_tensors(folder: Path, tensors: dict[str, Any]) -> None:
    """Fill tensors in place; each rank reads its own shards. One that the checkpoint lacks is an error."""
    import torch.distributed.checkpoint as dcp

    try:
        dcp.load(tensors, checkpoint_id=folder / "state", no_dist=True)
    except dcp.CheckpointException as failure:
        raise UserError(f"{folder} does not fit this model or run: {first_line(unwrap_error(failure))}.") from None


def _check_metadata(folder: Path) -> None:
    """Refuse metadata that does more than describe tensors. torch unpickles it, which could run any code."""
    path = folder / "state/.metadata"
    try:
        with path.open("rb") as file:
            _MetadataUnpickler(file).load()
    except Exception as error:  # unpickling raises many kinds
        raise DamagedCheckpoint(f"{path} is no description of tensors ({first_line(error)})") from None


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        import torch
        import torch.distributed.checkpoint

        if module.startswith("pathlib") and name == "PosixPath":
            return PurePosixPath
        if module in ("torch", "torch.serialization") or module.startswith("torch.distributed.checkpoint."):
            found = vars(sys.modules[module]).get(name)
            is_data = isinstance(found, torch.dtype | EnumType) or is_dataclass(found)
            # torch would unpickle an entry of bytes as well.
            if (is_data and name != "BytesStorageMetadata") or name in ("Size", "_get_layout"):
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def unwrap_error(failure: Any) -> BaseException:
    """Return what is behind torch's CheckpointException."""
    return cast(BaseException, next(iter(failure.failures.values()))[0])
