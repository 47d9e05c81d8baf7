"""Checkpoints: one folder per step, complete from the moment that it has its name.

step-00000100/state/         weights and optimizer state, in torch's distributed checkpoint format
step-00000100/trainer.json   the format version, the run's progress and its settings
step-00000100/               also the model's config, the tokenizer and the metrics so far
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from llm_foundry.distributed.feeding.stream import Stream
from llm_foundry.shared.errors import UserError, first_line
from llm_foundry.shared.files import read_json
from llm_foundry.shared.manifest import check_version, sizes_on_disk

FORMAT_VERSION = 1
RECORD, LOCK = "trainer.json", ".lock"
_NAME = re.compile(r"step-(\d+)")

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of every use by one process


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

    @property
    def streams(self) -> list[Stream]:
        return [Stream(**stream) for stream in self.record["streams"]]

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        """Fill the tensors in place; each rank reads its own shards. One that the checkpoint lacks is an error."""
        try:
            dcp.load(tensors, checkpoint_id=self.folder / "state", no_dist=True)
        except CheckpointException as failure:
            raise UserError(f"{self.folder} does not fit this run: {first_line(cause(failure))}.") from None


def cause(failure: CheckpointException) -> BaseException:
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


def folder_of(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def find_checkpoint(path: Path, step: int | None = None) -> Checkpoint:
    """Open a checkpoint, or from a folder of them that of `step`, or else the newest."""
    steps = saved_steps(path)
    if not steps:
        checkpoint = Checkpoint.open(path)
        if step not in (None, checkpoint.step):
            raise UserError(f"{path} is the checkpoint of step {checkpoint.step}, not {step}.")
        return checkpoint
    if step is not None and folder_of(path, step) not in steps:
        kept = ", ".join(folder.name.removeprefix("step-").lstrip("0") for folder in steps[-20:])
        raise UserError(f"{path} has no checkpoint of step {step}. It has: {kept}.")
    return Checkpoint.open(steps[-1] if step is None else folder_of(path, step))
