"""Finding, checking and loading pretraining's checkpoints. shared/models/checkpoints.py describes their folders.

Beside `format_version`, trainer.json has the `run`, its `settings`, `rewinds`, `stretches`, `progress`, `ranks` and
`total_steps`; `contents`, the hashes of the data and the initial weights; `files` with their sizes, their `checksums`,
and its own `record_checksum`; `streams`, which fix each step's rows, and the data's `paths`; and with phases, `phases`,
`batch_ranks` and `later_streams`.

With LoRA, an adapted layer has `lora_A`, `lora_B` and `lora_scale` beside its frozen `weight`, and stands for weight +
scale x B A. Tensors whose names end in `_new_rows` repeat rows of their matrix. `routing.load` has the last step's
choices of experts per token.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from llm_foundry.shared.models import checkpoints
from llm_foundry.shared.training.stream import DataStream, Skips, get_stream_at
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

LOCK = ".lock"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder with its record, trainer.json."""

    folder: Path
    record: dict[str, Any]
    damaged: dict[Path, str] = field(default_factory=dict)
    """The later checkpoints that this one stands in for, with what is wrong with each."""

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, checkpoints.read_record(folder))

    @property
    def step(self) -> int:
        return int(self.record["progress"]["step"])

    @property
    def streams(self) -> list[DataStream]:
        return [DataStream(**stream) for stream in self.record["streams"]]

    def get_stream_at(self, step: int) -> DataStream:
        """Return the stream of any step, also in a phase that is still to come."""
        streams = self.streams
        later = [DataStream(**stream) for stream in self.record.get("later_streams", ())]
        return get_stream_at([*streams, *(replace(each, skipped=streams[-1].skipped) for each in later)], step)

    @property
    def has_diverged(self) -> bool:
        return bool(self.record["progress"].get("divergence", {}).get("diverged"))

    def with_skips(self, skips: Skips, rewinds: int) -> "Checkpoint":
        *earlier, stream = self.streams
        streams = [asdict(each) for each in (*earlier, replace(stream, skipped=skips))]
        return replace(self, record=self.record | {"streams": streams, "rewinds": rewinds})

    def check(self, world: World | None = None) -> None:
        """Compare every file with its checksum. The ranks share the reading, and all raise if one finds damage."""
        world, problem = world or World(torch.device("cpu")), None
        try:
            checkpoints.check_files(self.folder, self.record, world.rank, world.size)
        except checkpoints.DamagedCheckpoint as damage:
            problem = damage.problem
        if problem := next(filter(None, world.all_gather(problem, long_timeout=True)), None):
            raise checkpoints.DamagedCheckpoint(problem)

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        checkpoints.load_tensors(self.folder, tensors)


def find_newest(
    root: Path, check: Callable[[Checkpoint], None] = lambda _: None, until: float = math.inf
) -> Checkpoint | None:
    """Return the newest checkpoint up to step `until` whose record and sizes are right, and that passes `check`."""
    damaged: dict[Path, str] = {}
    latest = None
    for folder in reversed(checkpoints.list_step_folders(root).values()):
        try:
            found = Checkpoint.open(folder)
            latest = latest or found
            if found.step > until:
                continue
            check(found)
        except checkpoints.DamagedCheckpoint as damage:
            damaged[folder] = damage.problem
            continue
        if latest.record["rewinds"] > found.record["rewinds"]:  # the batches that were left out stay out
            found = found.with_skips(latest.streams[-1].skipped, latest.record["rewinds"])
        return replace(found, damaged=damaged)
    if damaged:
        advice = "Restore it from a copy, or start anew with another --checkpoint."
        raise UserError(f"{next(iter(damaged.values()))}, and {root} has no earlier checkpoint that is whole. {advice}")
    return None


def read_newest_record(root: Path) -> tuple[Path, bytes] | None:
    """Return what changes whenever a checkpoint is saved or a run is rewound."""
    steps = checkpoints.list_checkpoints(root)
    return (steps[-1], (steps[-1] / checkpoints.RECORD).read_bytes()) if steps else None


def roll_back_to(checkpoint: Checkpoint, reason: str) -> None:
    """Store its record, and move all later checkpoints to a subfolder `reason-N`. The caller holds the lock."""
    root = checkpoint.folder.parent
    checkpoints.write_record(checkpoint.folder, checkpoint.record)
    folders = list(checkpoints.list_step_folders(root).values())
    if later := folders[folders.index(checkpoint.folder) + 1 :]:
        aside = next(path for number in count(1) if not (path := root / f"{reason}-{number}").exists())
        aside.mkdir()
        for folder in later:  # the newest last, so that a rerun after a kill starts from the same state
            folder.rename(aside / folder.name)
        log.info(f"Moved {len(later)} later checkpoint(s) to {aside}")


def get_step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def find_checkpoint(path: Path, step: int | None = None) -> Checkpoint:
    """Open a checkpoint, or from a folder of them that of `step`, or else the newest. No other stands in for it."""
    folders = checkpoints.list_step_folders(path)
    if not folders:
        checkpoint = Checkpoint.open(path)
        if step not in (None, checkpoint.step):
            raise UserError(f"{path} is the checkpoint of step {checkpoint.step}, not {step}.")
        return checkpoint
    if step is not None and step not in folders:
        kept = ", ".join(map(str, list(folders)[-20:]))
        raise UserError(f"{path} has no checkpoint of step {step}. It has: {kept}.")
    return Checkpoint.open(folders[max(folders) if step is None else step])
