"""A batch of work: the units of one phase of a stage, and how a task runs its share of them on any executor.

datatrove marks whole tasks as done, which goes wrong when the number of tasks changes. Here each unit has
its own marker, and tasks only share the units out.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from datatrove.utils.logging import logger as datatrove_log

from llm_foundry.shared.models.text_encoder import redo_if_ids_differ
from llm_foundry.shared.scheduler.environment import get_job_dir
from llm_foundry.shared.scheduler.preemption import check_stop
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.stages.status import FAILURES, Failure, Phase, TaskRecord
from llm_foundry.shared.utils.files import write_json
from llm_foundry.shared.utils.logs import log, log_to_file

T = TypeVar("T")

Advance = Callable[[float], None]
"""Told the share of a unit that is done, from 0 to 1."""

Work = Callable[[T, OutputDir, Advance], dict[str, Any]]
"""Does one unit, writes its files through the folder, and returns a JSON result. It must pickle."""

PROGRESS_DIR = f"{WORK}/progress"


def task_log(number: int) -> str:
    return f"logs/task_{number:05d}.log"


@dataclass(frozen=True)
class WorkBatch(Generic[T]):
    """The units of one phase, and the function that does each."""

    phase: str
    items: Sequence[WorkItem[T]]
    work: Work[T]
    root: Path
    reads: Sequence[str] = ()
    """The files in the stage's folder that the work needs."""

    def marker(self, item: WorkItem[T]) -> str:
        return f"{self.phase}-{item.name}"

    def assign_tasks(self, tasks: int, log_of: Callable[[int], str] = task_log) -> None:
        """Record which task has which units."""
        shares = [TaskRecord(n, [self.marker(item) for item in self.items[n::tasks]], log_of(n)) for n in range(tasks)]
        (self.root / PROGRESS_DIR).mkdir(exist_ok=True)
        for stale in (self.root / PROGRESS_DIR).iterdir():
            stale.unlink()
        Phase(self.phase, shares).write(self.root)

    def run_task(self, rank: int, world_size: int) -> None:
        self.run_items(rank, self.items[rank::world_size])

    def run_items(self, rank: int, items: Sequence[WorkItem[T]]) -> None:
        meter = _ProgressFile(self.root / PROGRESS_DIR / str(rank))
        failure = self.root / FAILURES / f"{rank}.json"
        failure.unlink(missing_ok=True)  # of a start before the time limit
        try:
            with quiet_datatrove(), log_to_file(OutputDir(self.root).reserve(task_log(rank))):
                for item in items:
                    folder, name = OutputDir(self.root), self.marker(item)
                    if folder.get_result(name, item.key) is None:  # a scheduler may start a task twice
                        with _within_time_limit():
                            log.debug(f"{name}: started")
                            work = partial(self.work, item.unit, folder, meter.start(item.size))
                            folder.mark_done(name, item.key, redo_if_ids_differ(work))
                        log.debug(f"{name}: done")
        except Exception as error:
            with suppress(OSError):
                write_json(failure, asdict(Failure.of(error)))
            raise
        meter.write(meter.started)


@contextmanager
def _within_time_limit() -> Iterator[None]:
    """Do a unit, or stop if the job's longest so far would no longer fit. A job does at least one, and so advances."""
    if not (job := get_job_dir()) or not job.is_dir():  # a Ray actor may outlive the job that started it
        yield
        return
    times, started = job / "unit-seconds", time.monotonic()  # the names of its files
    times.mkdir(exist_ok=True)
    if seconds := os.listdir(times):
        check_stop(1.2 * max(map(int, seconds)))
    yield
    (times / f"{time.monotonic() - started:.0f}").touch()


@contextmanager
def quiet_datatrove() -> Iterator[None]:
    """Silence datatrove, which would print a traceback with the values of variables for a user's mistake."""
    datatrove_log.disable("datatrove")
    try:
        yield
    finally:
        datatrove_log.enable("datatrove")


class _ProgressFile:
    """A task's progress, kept in a file so that any process can read it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.started = 0
        self._next_write = 0.0

    def start(self, size: int) -> Advance:
        before = self.started
        self.started += size

        def advance(share: float) -> None:
            if time.monotonic() >= self._next_write:
                self.write(before + int(size * share))

        return advance

    def write(self, done: int) -> None:
        self._next_write = time.monotonic() + 1
        # Written in place at a fixed width: a reader never finds the file emptied.
        with open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(f"{done:020d}")
