"""Checkpoints: one folder per step, complete from the moment that it has its name.

step-00000100/state/         weights and optimizer state, in torch's distributed checkpoint format
step-00000100/trainer.json   the format version, the run's progress and its settings
step-00000100/               also the model's config, the tokenizer and the metrics so far
"""

import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from llm_foundry.shared.errors import UserError, first_line
from llm_foundry.shared.files import read_json, sync, write_json
from llm_foundry.shared.logs import log
from llm_foundry.shared.manifest import check_version, sizes_on_disk

FORMAT_VERSION = 1
RECORD = "trainer.json"
_NAME = re.compile(r"step-(\d+)")

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of every one-process save


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        if not (folder / RECORD).is_file():
            raise UserError(f"{folder} is not a checkpoint: it has no {RECORD}.")
        record = read_json(folder / RECORD)
        check_version(record, FORMAT_VERSION, folder)
        for name, size in sizes_on_disk(folder, record["files"]).items():
            if size != record["files"][name]:
                raise UserError(
                    f"{folder / name} is missing or cut short. Restore it, or move {folder} away to use an older "
                    "checkpoint."
                )
        return cls(folder, record)

    @property
    def step(self) -> int:
        return int(self.record["progress"]["step"])

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        """Fill the tensors in place. One that the checkpoint lacks is an error."""
        try:
            dcp.load(tensors, checkpoint_id=self.folder / "state", no_dist=True)
        except CheckpointException as failure:
            raise UserError(f"{self.folder} does not fit this run: {first_line(_cause(failure))}.") from None


def _cause(failure: CheckpointException) -> BaseException:
    return next(iter(failure.failures.values()))[0]


def saved_steps(root: Path) -> list[Path]:
    """Return the complete checkpoints, oldest first."""
    found = {
        int(match[1]): path
        for path in root.glob("step-*")
        if (match := _NAME.fullmatch(path.name)) and (path / RECORD).is_file()
    }
    return [found[step] for step in sorted(found)]


def newest(root: Path) -> Checkpoint | None:
    steps = saved_steps(root)
    return Checkpoint.open(steps[-1]) if steps else None


class Saver:
    def __init__(self, root: Path, keep: int | None, add_files: Callable[[Path], None]) -> None:
        self.root, self._keep, self._add_files = root, keep, add_files
        self._partial = root / ".partial"

    def save(self, tensors: dict[str, torch.Tensor], record: dict[str, Any]) -> None:
        step = record["progress"]["step"]
        folder = self.root / f"step-{step:08d}"
        if folder.exists():
            raise UserError(f"{folder} is in the way, and is not a complete checkpoint. Move it.")
        shutil.rmtree(self._partial, ignore_errors=True)
        self._partial.mkdir(parents=True)
        self._add_files(self._partial)
        try:
            dcp.save(tensors, checkpoint_id=self._partial / "state", no_dist=True)
        except CheckpointException as failure:
            raise _cause(failure) from None
        files = [path for path in self._partial.rglob("*") if path.is_file()]
        for path in files:
            sync(path)
        sizes = sizes_on_disk(self._partial, sorted(path.relative_to(self._partial).as_posix() for path in files))
        write_json(self._partial / RECORD, {"format_version": FORMAT_VERSION, **record, "files": sizes})
        self._partial.rename(folder)
        sync(self.root)
        log.info(f"Saved {folder}")
        self._rotate()

    def _rotate(self) -> None:
        for folder in saved_steps(self.root)[: -self._keep] if self._keep else ():
            # Renamed first: a half-deleted folder must not look like a checkpoint.
            shutil.rmtree(folder.rename(self._partial))
