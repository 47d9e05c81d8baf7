"""The checkpoint writer and loader of post-training. A checkpoint is atomic, and loads on any number of ranks.

Trainer's own are written in place, so a kill leaves half of one as the newest. They also lack a reference model that
follows the policy. These hold only what changes: under LoRA, the adapters.

`checkpoint.json` has each file's size and checksum. The first release stored neither, nor a run's stretches.

Checkpoints lie in OUT/.foundry/work/. If the newest is damaged, the run resumes from the one before. The last one
before a divergence is kept beyond `save_total_limit`. A step is saved before it is evaluated, so a kill in between
leaves its line of metrics without the `eval_` values.

GRPO samples new completions after a restart under vLLM, on another number of ranks, or in the middle of a batch that
`num_iterations` or `steps_per_generation` spreads over several steps.
"""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from llm_foundry.shared.models import checkpoints
from llm_foundry.shared.stages.integrity import stat_sizes
from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.stages.versions import check_version
from llm_foundry.shared.training.world import World, reshard
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.files import digest, fsync
from llm_foundry.shared.utils.logs import log

FORMAT_VERSION = 1
_RECORD, _TENSORS = "checkpoint.json", "tensors"
_EVALUATED = f"evaluated/{METRICS}"
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass(frozen=True)
class TrlCheckpoint:
    """A checkpoint's folder with its record, checkpoint.json."""

    folder: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "TrlCheckpoint | None":
        """Read the record alone. None if that is damaged."""
        try:
            record = json.loads((folder / _RECORD).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        if (written := record.pop("record_checksum", None)) and written != digest(record):
            return None
        check_version(record, FORMAT_VERSION, folder / _RECORD)
        return cls(folder, record)

    @property
    def step(self) -> int:
        return int(self.record["step"])

    @property
    def stretches(self) -> list[dict[str, Any]]:
        return list(self.record.get("stretches", ()))

    @property
    def metrics(self) -> Path:
        return self.folder / (_EVALUATED if _EVALUATED in self.record.get("files", ()) else METRICS)

    def find_damaged_file(self) -> str | None:
        """Read all files, and name one that is not as it was written."""
        sizes = stat_sizes(self.folder, written := self.record.get("files", {}))
        if wrong := [name for name in written if sizes[name] != written[name]]:
            return str(wrong[0])
        found = checkpoints.read_checksums(self.folder, list(written))
        return next((name for name in found if found[name] != self.record["checksums"][name]), None)

    def update_record(self, **entries: Any) -> None:
        self.record.update(entries)
        checkpoints.write_record(self.folder, self.record, _RECORD)

    def add_evaluation(self, metrics: Path) -> None:
        """Add the metrics of the step's evaluation, which follows its save. They count once the record has them."""
        (copy := self.folder / _EVALUATED).parent.mkdir(exist_ok=True)
        fsync(shutil.copyfile(metrics, copy))
        files, checksums = {_EVALUATED: copy.stat().st_size}, checkpoints.read_checksums(self.folder, [_EVALUATED])
        self.update_record(files=self.record["files"] | files, checksums=self.record["checksums"] | checksums)

    def load(self, models: dict[str, Any], optimizer: Any, world: World) -> None:
        with self._explain_read_errors():
            dcp.load(_get_weights(models), checkpoint_id=self.folder / _TENSORS, process_group=world.saving_group)
            state = {"optimizer": get_optimizer_state_dict(models["model"], optimizer)}
            planner = dcp.DefaultLoadPlanner(allow_partial_load=True)  # a weight that got no gradient has no state
            dcp.load(state, checkpoint_id=self.folder / _TENSORS, planner=planner, process_group=world.saving_group)
        assert planner.metadata
        stored, wanted = _state_keys(planner.metadata.state_dict_metadata), _state_keys(planner.state_dict)
        if lost := (stored - wanted if stored else wanted):  # loading passes over both in silence
            raise FoundryError(
                f"{self.folder} does not fit this run's optimizer: {min(lost)} would not be restored. "
                "Continue with the libraries that wrote it, or remove it."
            )
        set_optimizer_state_dict(models["model"], optimizer, state["optimizer"])

    def load_unsharded(self, model: Any) -> None:
        """Put the trained weights into a whole model, without the other ranks."""
        weights = dict(model.named_parameters())
        with self._explain_read_errors():
            trained = {name: weights[name].detach() for name in self.record["trained"]}
            dcp.load({"model": trained}, checkpoint_id=self.folder / _TENSORS, no_dist=True)

    @contextmanager
    def _explain_read_errors(self) -> Iterator[None]:
        try:
            yield
        except dcp.CheckpointException as error:
            why = first_line(checkpoints.unwrap_error(error))
            raise FoundryError(f"{self.folder} cannot be read ({why}). Restore it, or remove it.") from None


@dataclass(frozen=True)
class CheckpointManager:
    """Saves, finds and rotates the checkpoints in one folder."""

    root: Path

    def list_steps(self) -> list[int]:
        return list(checkpoints.list_step_folders(self.root))

    def _folder(self, step: int) -> Path:
        return self.root / f"step-{step}"

    def find_newest(self) -> TrlCheckpoint | None:
        """Return the newest one whose record can be read. Its files are not checked."""
        folders = reversed(checkpoints.list_step_folders(self.root).values())
        return next(filter(None, map(TrlCheckpoint.open, folders)), None)

    def find_newest_intact(self, up_to: float = float("inf")) -> TrlCheckpoint | None:
        """Return the newest one whose files are as they were written. Refuses if there are only damaged ones."""
        problem = None
        for step in reversed([step for step in self.list_steps() if step <= up_to]):
            found = TrlCheckpoint.open(self._folder(step))
            if not (damaged := found.find_damaged_file() if found else _RECORD):
                return found
            log.warning(problem := f"{self._folder(step) / damaged} is missing or damaged.")
        if problem:
            raise UserError(f"{problem} No earlier one is left. Restore it, or remove {self.root} to start anew.")
        return None

    def find_resume_point(self) -> TrlCheckpoint | None:
        """Return the newest sound one, and move those after it out of the way."""
        if start := self.find_newest_intact():
            for step in (step for step in self.list_steps() if step > start.step):
                shutil.rmtree(aside := self.root / f"damaged-{step}", ignore_errors=True)
                self._folder(step).rename(aside)
        return start

    def adopt(self, other: TrlCheckpoint) -> TrlCheckpoint:
        """Add another job's checkpoint. Its files are shared where links work, since none is ever edited."""
        shutil.rmtree(partial := self.root / "partial", ignore_errors=True)
        shutil.copytree(other.folder, partial, copy_function=_link_or_copy)
        checkpoints.commit_checkpoint(partial, self._folder(other.step))
        return TrlCheckpoint(self._folder(other.step), dict(other.record))

    def rotate(self, keep: int | None, last_good: int | None) -> None:
        checkpoints.rotate_checkpoints(self.root, keep, lambda step, _: step == last_good, self.root / "old")

    @contextmanager
    def save(self, record: dict[str, Any], models: dict[str, Any], optimizer: Any, world: World) -> Iterator[Path]:
        """Write a checkpoint. All ranks add their small files to the yielded folder, which is then committed."""
        partial = self.root / "partial"
        if world.is_main:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        world.barrier()
        state = _get_weights(models) | {"optimizer": get_optimizer_state_dict(models["model"], optimizer)}
        try:
            dcp.save(state, checkpoint_id=partial / _TENSORS, process_group=world.saving_group)
        except dcp.CheckpointException as error:  # no Exception, and it hides a full disk
            raise checkpoints.unwrap_error(error) from None
        yield partial
        world.barrier()
        own = sorted(path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file())
        names = sorted({name for listed in world.all_gather(own) for name in listed})  # a node may not yet see all
        own_share = checkpoints.read_checksums(partial, names[world.rank :: world.size])
        shares = world.all_gather(own_share, long_timeout=True)
        if world.is_main:
            checksums = {name: found for share in shares for name, found in share.items()}
            saved = TrlCheckpoint(partial, {"format_version": FORMAT_VERSION, **record})
            saved.update_record(trained=list(state["model"]), files=stat_sizes(partial, names), checksums=checksums)
            checkpoints.commit_checkpoint(partial, self._folder(saved.step))
        world.barrier()


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        fsync(Path(shutil.copyfile(source, target)))


def _state_keys(flat: dict[str, Any]) -> set[str]:
    return {key for key in flat if key.startswith("optimizer.state.")}


def _get_weights(models: dict[str, Any]) -> dict[str, Any]:
    """Return the tensors themselves, so that loading fills them."""
    for model in models.values():
        reshard(model)

    def select(role: str, model: Any) -> dict[str, Any]:
        weights = [(name, each) for name, each in model.named_parameters() if each.requires_grad or role != "model"]
        return {_WRAPPERS.sub("", name): weight.detach() for name, weight in weights}

    return {role: select(role, model) for role, model in models.items()}
