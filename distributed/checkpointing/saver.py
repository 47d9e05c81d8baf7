"""The checkpoint writer of pretraining, which saves asynchronously while training goes on.

The loop waits only for a copy of the state in host memory. A thread writes that into a hidden folder and
hashes its own rank's files. The folder gets its name once all are on disk. Older checkpoints go only after that.
"""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from llm_foundry.distributed.checkpointing.export import ModelArtifacts, export_weights
from llm_foundry.distributed.checkpointing.loader import Checkpoint, get_step_folder
from llm_foundry.shared.models import checkpoints
from llm_foundry.shared.stages.integrity import stat_sizes
from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.training.divergence import DivergenceDetector
from llm_foundry.shared.training.driver import MetricsLogger
from llm_foundry.shared.training.world import World
from llm_foundry.shared.utils.errors import StoppedEarly, UserError
from llm_foundry.shared.utils.logs import log


class CheckpointSaver(AbstractContextManager[object]):
    """Writes, commits and rotates checkpoints in a thread. Leaving its `with` block waits for the last one."""

    def __init__(
        self, root: Path, keep: int | None, world: World, logger: MetricsLogger, artifacts: ModelArtifacts
    ) -> None:
        self._root, self._keep, self._world = root, keep, world
        self._logger, self._artifacts = logger, artifacts
        self._partial = root / ".partial"
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None
        self._last_step, self._rotated_for = max(checkpoints.list_step_folders(root), default=0), (0, 0)
        self.longest_seconds = 0.0

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Finish the save under way, which after a failure is the last good state."""
        if error is None or isinstance(error, StoppedEarly):
            self.wait()
            self._world.barrier()  # a launcher ends all ranks with the first, and rank 0 may still be committing
        else:
            with suppress(Exception):  # the first error is the one to show
                self.wait()

    def save(self, tensors: dict[str, torch.Tensor], record: dict[str, Any]) -> None:
        """Start a save. Every rank must call this."""
        self.wait()
        started, world = time.monotonic(), self._world
        self._last_step = record["progress"]["step"]
        folder = get_step_folder(self._root, self._last_step)
        if world.is_main and not folder.exists():
            shutil.rmtree(self._partial, ignore_errors=True)
            self._partial.mkdir()
            shutil.copyfile(self._logger.path, self._partial / METRICS)
        # This also holds the other ranks until the folder is ready.
        if world.any(world.is_main and folder.exists(), long_timeout=True):
            raise UserError(f"{folder} is in the way, and is not a complete checkpoint. Move it.")
        # per_thread_copy_ahead would open a CUDA context on GPU 0 from every rank. The state is on the host by then.
        writer = dcp.FileSystemWriter(self._partial / "state", per_thread_copy_ahead=0)
        group = world.saving_group
        writing: Any = dcp.async_save(tensors, storage_writer=writer, process_group=group, no_dist=world.size == 1)
        blocked = time.monotonic() - started

        def finish() -> None:
            try:
                writing.result()
            except CheckpointException as failure:
                raise checkpoints.unwrap_error(failure) from None
            checksums = self._gather_checksums()
            if world.is_main:
                self._commit(folder, record | {"checksums": checksums})
                seconds = time.monotonic() - started
                log.info(f"Saved {folder} in {seconds:.2f} s, of which the loop waited {blocked:.2f} s")
                if record["milestone"]:
                    self._logger.log_milestone(folder)
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)

        self._pending = self._thread.submit(finish)

    def rotate(self, divergence: DivergenceDetector) -> None:
        """After the save under way, remove all but the `keep` newest, the last good one and those kept for good."""
        state = (self._last_step, min(divergence.good_step, self._last_step + 1))  # rotate only if this changed
        if self._keep and self._world.is_main and state != self._rotated_for:
            self._rotated_for = state
            self._pending = self._thread.submit(self._remove_older, self._keep, replace(divergence), self._pending)

    def raise_if_failed(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that goes on."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _gather_checksums(self) -> dict[str, str]:
        """Return the checksums of all ranks' files. Each hashes its own, which its node still has in memory."""
        own = (f"state/{path.name}" for path in self._partial.glob(f"state/__{self._world.rank}_*"))
        world = replace(self._world, host_group=self._world.saving_group)
        gathered = world.all_gather(checkpoints.read_checksums(self._partial, own))
        return {name: checksum for checksums in gathered for name, checksum in checksums.items()}

    def _commit(self, folder: Path, record: dict[str, Any]) -> None:
        """Add the model's files and the record to the written state, and rename the folder into place."""
        self._artifacts.save(self._partial)
        if record["milestone"]:
            export_weights(Checkpoint(self._partial, {}), self._partial, self._artifacts)
        files = sorted(path for path in self._partial.rglob("*") if path.is_file())
        sizes = stat_sizes(self._partial, (path.relative_to(self._partial).as_posix() for path in files))
        rest = checkpoints.read_checksums(self._partial, sorted(sizes.keys() - record["checksums"]))
        record = record | {"files": sizes, "checksums": record["checksums"] | rest}
        version = checkpoints.FORMAT_VERSION if "lora" in record["settings"]["training"] else 1
        checkpoints.write_record(self._partial, {"format_version": version, **record})
        checkpoints.commit_checkpoint(self._partial, folder)

    def _remove_older(self, keep: int, divergence: DivergenceDetector, saving: Future[None] | None) -> None:
        if saving:
            saving.result()  # re-raises a failed save, so that nothing is deleted
        folders = checkpoints.list_step_folders(self._root)
        spared = {divergence.find_last_good(folders), *_find_permanent_steps(folders)}
        checkpoints.rotate_checkpoints(self._root, keep, lambda step, _: step in spared, self._partial)


def _find_permanent_steps(folders: dict[int, Path]) -> Iterator[int]:
    """Yield the milestones and the ends of phases."""
    for step, folder in folders.items():
        try:
            record = checkpoints.read_record(folder)
        except checkpoints.DamagedCheckpoint:  # it is left for the user to look at
            yield step
            continue
        yield from [step] if record["milestone"] else ()
        yield from (phase["last_step"] for phase in record.get("phases", ()))
