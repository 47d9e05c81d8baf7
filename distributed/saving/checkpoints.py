"""Checkpoints, as the trainer finds and loads them. shared/checkpoints.py describes their folders."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from llm_foundry.distributed.feeding.stream import Stream
from llm_foundry.shared.checkpoints import cause, read_record, saved_steps
from llm_foundry.shared.errors import UserError, first_line

LOCK = ".lock"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, read_record(folder))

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
