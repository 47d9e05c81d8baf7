"""Writing checkpoints while training goes on.

The loop waits only for a copy of the state in host memory. A thread writes that into a hidden folder, which
gets its name once every rank's files are on disk. Older checkpoints are removed only after that.
"""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from llm_foundry.distributed.saving.checkpoints import Checkpoint, folder_of
from llm_foundry.distributed.saving.export import export_weights
from llm_foundry.shared.checkpoints import FORMAT_VERSION, RECORD, cause, saved_steps
from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import sync, write_json
from llm_foundry.shared.logs import log
from llm_foundry.shared.manifest import read_versioned, sizes_on_disk
from llm_foundry.shared.tracking.metrics import METRICS
from llm_foundry.shared.world import World


class Saver:
    def __init__(
        self,
        root: Path,
        keep: int | None,
        world: World,
        metrics: Path | None,
        describers: list[Any],
        on_milestone: Callable[[Path], None],
    ) -> None:
        """`describers` are whatever has `save_pretrained`, such as the tokenizer. Only rank 0 has `metrics`."""
        self._root, self._keep, self._world, self._metrics = root, keep, world, metrics
        self._describers, self._on_milestone = describers, on_milestone
        self._partial = root / ".partial"
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None
        self.longest_seconds = 0.0

    def save(self, tensors: dict[str, torch.Tensor], record: dict[str, Any], rotate: bool = True) -> None:
        """Start a save. Every rank must call this."""
        self.wait()
        started, world = time.monotonic(), self._world
        folder = folder_of(self._root, record["progress"]["step"])
        if self._metrics and not folder.exists():
            shutil.rmtree(self._partial, ignore_errors=True)
            self._partial.mkdir()
            shutil.copyfile(self._metrics, self._partial / METRICS)
        if world.patiently.any(world.is_main and folder.exists()):  # also holds the others until the folder is ready
            raise UserError(f"{folder} is in the way, and is not a complete checkpoint. Move it.")
        # Copying ahead would open a CUDA context on GPU 0 from every rank's thread. The state is on the host by then.
        writer = dcp.FileSystemWriter(self._partial / "state", per_thread_copy_ahead=0)
        writing: Any = dcp.async_save(
            tensors, storage_writer=writer, process_group=world.saving_group, no_dist=world.size == 1
        )
        blocked = time.monotonic() - started

        def finish() -> None:
            try:
                writing.result()
            except CheckpointException as failure:
                raise cause(failure) from None
            if world.is_main:
                self._publish(folder, record)
                log.info(
                    f"Saved {folder} in {time.monotonic() - started:.2f} s, of which the loop waited {blocked:.2f} s"
                )
                self._rotate(self._keep if rotate else None)
                if record["milestone"]:
                    self._on_milestone(folder)
            self.longest_seconds = max(self.longest_seconds, time.monotonic() - started)

        self._pending = self._thread.submit(finish)

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that goes on."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _publish(self, folder: Path, record: dict[str, Any]) -> None:
        for describer in self._describers:
            describer.save_pretrained(self._partial)
        if record["milestone"]:
            export_weights(Checkpoint(self._partial, record), self._partial)
        files = sorted(path for path in self._partial.rglob("*") if path.is_file())
        for path in (*files, self._partial / "state"):
            sync(path)
        sizes = sizes_on_disk(self._partial, (path.relative_to(self._partial).as_posix() for path in files))
        write_json(self._partial / RECORD, {"format_version": FORMAT_VERSION, **record, "files": sizes})
        sync(self._partial)
        self._partial.rename(folder)
        sync(self._root)

    def _rotate(self, keep: int | None) -> None:
        for folder in saved_steps(self._root)[:-keep] if keep else ():
            if not read_versioned(folder / RECORD, FORMAT_VERSION)["milestone"]:
                # Renamed first: a half-deleted folder must not look like a checkpoint.
                shutil.rmtree(folder.rename(self._partial))
