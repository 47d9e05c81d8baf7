"""Experiment trackers: Weights & Biases, Trackio and the Hub behind one interface. None of them can stop a run.

`metrics.jsonl` is the history. A restart gives each tracker all of it: one that stores locally replaces its
run with that, and a server is sent only the steps that it lacks.

After rewind.py, each gets a new run with the history up to that step. Trackio stores locally unless TRACKIO_SPACE_ID or
TRACKIO_SERVER_URL is set. An offline run's files are for `wandb sync`, or `TRACKIO_DIR=… trackio show`.
"""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_foundry.shared.models.checkpoints import parse_step, read_metrics_for_upload
from llm_foundry.shared.models.files import list_exported_files
from llm_foundry.shared.stages.versions import read_versioned
from llm_foundry.shared.training.tracking_config import TrackingConfig
from llm_foundry.shared.utils.errors import first_line
from llm_foundry.shared.utils.files import write_json
from llm_foundry.shared.utils.hub import hub_repo
from llm_foundry.shared.utils.hub_limits import WINDOW_SECONDS, limit_waiting
from llm_foundry.shared.utils.install import install_command
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.requirements import require_attributes

FORMAT_VERSION = 1


@dataclass(frozen=True)
class TrackedRun:
    """A run as the trackers know it."""

    settings: dict[str, Any]
    tracking: TrackingConfig
    folder: Path
    """For the trackers' own files."""

    @cached_property
    def id(self) -> str:
        """A random id, as two runs can share settings. A server cannot forget steps, so a rewind gets a new one."""
        path = self.folder / f"id-{self.settings.get('rewinds', 0)}.json"
        if not path.exists():
            write_json(path, {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex})
        return str(read_versioned(path, FORMAT_VERSION)["id"])

    @property
    def name(self) -> str:
        return self.tracking.run_name or f"run-{self.id[:8]}"


class Tracker:
    """The interface of a tracker. Each method does nothing by default."""

    def log(self, step: int, values: dict[str, float]) -> None:
        """Take one step's numbers."""

    def log_model(self, name: str, folder: Path, files: list[str]) -> None:
        """Take an exported model: a milestone named `step-N`, or the finished one named `main`."""

    def close(self) -> None:
        """Send what is left."""


class Wandb(Tracker):
    """Reports to Weights & Biases."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it goes to a host that nobody asked for
        import wandb

        self._log_models = run.tracking.log_model
        offline = run.tracking.offline or os.environ.get("WANDB_MODE") in ("offline", "dryrun")
        for fragment in run.folder.glob(f"wandb/offline-run-*-{run.id}") if offline else ():
            shutil.rmtree(fragment)
        self._run = wandb.init(
            project=run.tracking.project,
            entity=run.tracking.entity,
            name=run.name,
            id=run.id,
            dir=run.folder,
            mode="offline" if offline else None,
            resume=None if offline else "allow",
            # The console and the command line can hold secrets.
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_git=True, quiet=True),
        )
        self._run.config.update(run.settings, allow_val_change=True)
        self._next_step = self._run.step if self._run.resumed else 0

    def log(self, step: int, values: dict[str, float]) -> None:
        if step >= self._next_step:
            self._run.log(values, step=step, commit=True)

    def log_model(self, name: str, folder: Path, files: list[str]) -> None:
        import wandb

        if self._log_models:
            artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
            for file in files:
                artifact.add_file(str(folder / file), name=file)
            self._run.log_artifact(artifact, aliases=["latest", name])

    def close(self) -> None:
        self._run.finish()


class Trackio(Tracker):
    """Reports to Trackio, locally or on a server."""

    def __init__(self, run: TrackedRun) -> None:
        os.environ.setdefault("TRACKIO_DIR", str(run.folder.absolute() / "trackio"))
        for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL") if run.tracking.offline else ():
            os.environ.pop(name, None)
        import trackio
        from trackio.sqlite_storage import SQLiteStorage

        self._log_models, self._sent, self._last_step = run.tracking.log_model, None, -1
        # The id is part of the name because a local run is replaced by name.
        project, name = run.tracking.project, f"{run.tracking.run_name or 'run'}-{run.id[:8]}"
        if os.environ.get("TRACKIO_SPACE_ID") or os.environ.get("TRACKIO_SERVER_URL"):
            self._sent = run.folder / f"trackio-{run.id}.step"
            self._last_step = int(self._sent.read_text() or -1) if self._sent.exists() else -1
        else:
            require_attributes(trackio.Run, "_get_username")
            SQLiteStorage.delete_run(project, name)
            trackio.Run._get_username = lambda run: None  # even a local run would ask the Hub for it
        self._run = trackio.init(project, name, config=run.settings, resume="allow", capture_console=False)

    def log(self, step: int, values: dict[str, float]) -> None:
        if step > self._last_step:
            self._run.log(values, step=step)
            if self._sent:
                self._sent.write_text(str(step))

    def log_model(self, name: str, folder: Path, files: list[str]) -> None:
        import trackio

        if self._log_models:
            artifact = trackio.Artifact(name=f"model-{self._run.id}", type="model")
            for file in files:
                artifact.add_file(folder / file, name=file)
            self._run.log_artifact(artifact, aliases=[name])

    def close(self) -> None:
        self._run.finish()


_HUB_WAIT_SECONDS = WINDOW_SECONDS + 10  # a job must not hold its GPUs for an hour's limit on commits


class Hub(Tracker):
    """Uploads models to a private repository, each milestone to a branch of its own."""

    def __init__(self, run: TrackedRun) -> None:
        self._repository = hub_repo(str(run.tracking.hub_model_id))
        with self._repository.translate_errors(), limit_waiting(_HUB_WAIT_SECONDS):
            if not self._repository.list_branches():  # now, so that a wrong token shows at the start
                self._repository.create()

    def log_model(self, name: str, folder: Path, files: list[str]) -> None:
        own = {file: folder / file for file in files}
        with limit_waiting(_HUB_WAIT_SECONDS):
            self._repository.upload_privately(own | read_metrics_for_upload(folder), name)


class TrackerGroup:
    """The trackers that a run asked for. One that cannot start is dropped, and a failed call is a warning."""

    def __init__(self, run: TrackedRun, history: Iterable[dict[str, Any]]) -> None:
        kinds: list[type[Any]] = [{"wandb": Wandb, "trackio": Trackio}[name] for name in run.tracking.report_to]
        kinds += [Hub] if run.tracking.hub_model_id and not run.tracking.offline else []
        self._trackers: list[Tracker] = []
        self._uploads = ThreadPoolExecutor(1, "uploads")  # a slow one must hold up neither steps nor saves
        self._warned: set[tuple[str, str]] = set()
        for kind in dict.fromkeys(kinds):
            try:
                run.folder.mkdir(exist_ok=True)
                self._trackers.append(kind(run))
            except Exception as error:
                warn_unavailable(kind.__name__, error)
        for line in history if self._trackers else ():
            self.log(line)

    def log(self, line: dict[str, Any]) -> None:
        numbers = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "step"}
        self._call_each("take metrics", lambda tracker: tracker.log(line["step"], numbers))

    def log_model(self, name: str, folder: Path) -> None:
        files = list(list_exported_files(folder))
        what = f"take the model {name}"
        self._uploads.submit(self._call_each, what, lambda each: each.log_model(name, folder, files))

    def log_milestone(self, folder: Path) -> None:
        self.log_model(f"step-{parse_step(folder.name)}", folder)

    def close(self) -> None:
        self._uploads.shutdown()
        self._call_each("finish", lambda tracker: tracker.close())

    def _call_each(self, what: str, call: Callable[[Tracker], None]) -> None:
        for tracker in self._trackers:
            try:
                call(tracker)
            except Exception as error:
                if (failure := (type(tracker).__name__, what)) not in self._warned:
                    self._warned.add(failure)
                    log.warning(f"{failure[0]} failed to {what}, and training goes on: {first_line(error)}.")


def warn_unavailable(name: str, error: Exception) -> None:
    fix = f" Install it with: {install_command('tracking')}" if isinstance(error, ImportError) else ""
    log.warning(f"{name} could not start, so training goes on without it: {first_line(error)}.{fix}")
