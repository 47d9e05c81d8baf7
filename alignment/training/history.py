"""Extending a run: which checkpoint of an earlier job it may continue from. Each job's steps are a stretch of it.

A job continues an earlier one in its output folder if only their lengths and learning rates differ, and it is longer or
the earlier one has diverged. The checkpoints say which job that was, so a kill at any moment loses no link.

The manifest's `stretches` has `first_step`, `last_step`, `training` and `data` for each.
"""

import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llm_foundry.alignment.training.checkpoints import CheckpointManager, TrlCheckpoint
from llm_foundry.shared.stages.decision import find_last_manifest
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.manifest import STATE_DIR
from llm_foundry.shared.stages.output_dir import WORK
from llm_foundry.shared.utils.files import digest

FINISHED = f"{STATE_DIR}/finished"  # like WORK/FINGERPRINT, with the last checkpoint alone
CHECKPOINTS, ENERGY = "checkpoints", "energy.json"
_MAY_DIFFER = re.compile(r"max_steps|num_train_epochs|learning_rate|lr_scheduler_.*|warmup_.*|max_grad_norm")


@dataclass(frozen=True)
class EarlierJob:
    """The job that has got furthest in an output folder."""

    scratch: Path
    newest: TrlCheckpoint

    @classmethod
    def find(cls, job: StageJob, root: Path) -> "EarlierJob | None":
        places = [place for place in (root / WORK).glob("*") if place.name != job.fingerprint]
        if finished := find_last_manifest(root):
            places.append(root / FINISHED / finished["fingerprint"])
        newest = ((place, CheckpointManager(place / CHECKPOINTS).find_newest()) for place in places)
        return next((cls(place, found) for place, found in newest if found and found.stretches), None)

    @property
    def is_finished(self) -> bool:
        return self.scratch.parent.match(FINISHED)

    def can_be_continued_by(self, job: StageJob, training: dict[str, Any]) -> bool:
        record, theirs = self.newest.record, self.newest.stretches[-1]
        if _hash_fixed_settings(theirs) != _hash_fixed_settings(job.identity()) or job.changed_inputs(theirs):
            return False
        if (steps := training.get("max_steps", -1)) <= 0:
            steps = math.ceil(training["num_train_epochs"] * record["steps_per_epoch"])
        return bool(steps > (record["last_good"] or 0 if record["diverged"] else record["max_steps"]))

    def find_start(self) -> TrlCheckpoint | None:
        """Return its last good checkpoint, checked. None if it diverged before it had one."""
        step = self.newest.record["last_good"] if self.newest.record["diverged"] else self.newest.step
        return None if step is None else CheckpointManager(self.scratch / CHECKPOINTS).find_newest_intact(up_to=step)

    def hand_over(self, start: TrlCheckpoint | None, scratch: Path) -> None:
        scratch.mkdir(exist_ok=True)
        _copy_energy(self.scratch, scratch)
        if start:
            own = CheckpointManager(scratch / CHECKPOINTS).adopt(start)
            # Until a new step is saved, any other rate may still be tried.
            own.update_record(diverged=self.newest.record["diverged"], last_good=own.step)
        if not self.is_finished:
            shutil.rmtree(self.scratch)


def append_stretch(job: StageJob, start: TrlCheckpoint | None, step: int) -> list[dict[str, Any]]:
    """Return the run's stretches once the job has trained from `start` to `step`."""
    earlier = list(start.stretches) if start else []
    if earlier and earlier[-1]["fingerprint"] == job.fingerprint:
        earlier.pop()
    own = {"first_step": earlier[-1]["last_step"] + 1 if earlier else 1, "last_step": step}
    return [*earlier, own | {"fingerprint": job.fingerprint} | job.record()]


def summarize_stretches(job: StageJob, last: TrlCheckpoint) -> list[dict[str, Any]]:
    """Return the stretches under the keys that pretraining gives them."""
    return [
        {key: each[key] for key in ("first_step", "last_step", "fingerprint")}
        | {"training": each["settings"]["training"], "data": each["inputs"]}
        for each in append_stretch(job, last, last.step)
    ]


def keep_last(last: TrlCheckpoint, scratch: Path, root: Path) -> None:
    """Put the last checkpoint where the end of the stage leaves it."""
    shutil.rmtree(place := root / FINISHED / scratch.name, ignore_errors=True)
    CheckpointManager(place / CHECKPOINTS).adopt(last)
    _copy_energy(scratch, place)


def drop_superseded(root: Path, fingerprint: str) -> None:
    for place in (root / FINISHED).glob("*"):
        if place.name != fingerprint:
            shutil.rmtree(place)


def _copy_energy(source: Path, target: Path) -> None:
    if (source / ENERGY).exists():
        shutil.copyfile(source / ENERGY, target / ENERGY)


def _hash_fixed_settings(job: dict[str, Any]) -> str:
    training = {key: value for key, value in job["settings"]["training"].items() if not _MAY_DIFFER.fullmatch(key)}
    return digest([job["script"], job["settings"] | {"training": training}, job["inputs"]])
