"""The trainer's checkpoints, as any domain may read them: one folder per step, complete once it has its name.

step-00000100/state/         weights and optimizer state, in torch's distributed checkpoint format
step-00000100/trainer.json   the format version, the run's progress and its settings
step-00000100/               also the model's config, the tokenizer and the metrics so far

Only reading weights imports torch.
"""

import json
import re
import warnings
from pathlib import Path
from typing import Any

from llm_foundry.shared.errors import UserError, first_line
from llm_foundry.shared.manifest import read_versioned, sizes_on_disk
from llm_foundry.shared.tracking.metrics import METRICS

FORMAT_VERSION = 1
RECORD = "trainer.json"
_NAME = re.compile(r"step-(\d+)")

warnings.filterwarnings("ignore", "torch.distributed is disabled")  # said of every use by one process


def saved_steps(root: Path) -> list[Path]:
    """Return the complete checkpoints, oldest first."""
    found = {
        int(match[1]): path
        for path in root.glob("step-*")
        if (match := _NAME.fullmatch(path.name)) and (path / RECORD).is_file()
    }
    return [found[step] for step in sorted(found)]


def read_record(folder: Path) -> dict[str, Any]:
    """Return a checkpoint's record, after checking that its files are whole."""
    if not (folder / RECORD).is_file():
        raise UserError(f"{folder} is not a checkpoint: it has no {RECORD}.")
    record = read_versioned(folder / RECORD, FORMAT_VERSION)
    for name, size in sizes_on_disk(folder, record["files"]).items():
        if size != record["files"][name]:
            raise UserError(
                f"{folder / name} is missing or cut short. Restore it, or move {folder} away to use an older "
                "checkpoint."
            )
    return record


def metrics_to_upload(folder: Path) -> dict[str, bytes]:
    """A checkpoint is saved before its step is logged. Its branch needs that step's tokens for evaluation's curves."""
    if not (folder / RECORD).is_file():
        return {}
    progress = read_versioned(folder / RECORD, FORMAT_VERSION)["progress"]
    own = json.dumps({"step": progress["step"], "tokens": progress["tokens"]})
    return {METRICS: (folder / METRICS).read_bytes() + f"{own}\n".encode()}


def read_weights(folder: Path) -> dict[str, Any]:
    """Return the model's whole tensors, under its own names. A tied weight appears once."""
    import torch
    import torch.distributed.checkpoint as dcp

    stored: dict[str, Any] = dcp.FileSystemReader(folder / "state").read_metadata().state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in stored.items()
        if name.startswith("model.")
    }
    try:
        dcp.load(tensors, checkpoint_id=folder / "state", no_dist=True)
    except dcp.CheckpointException as failure:
        raise UserError(f"{folder} cannot be read: {first_line(cause(failure))}.") from None
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def cause(failure: Any) -> BaseException:
    """Return what is behind torch's CheckpointException."""
    error: BaseException = next(iter(failure.failures.values()))[0]
    return error
