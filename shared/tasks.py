"""Run units of work on datatrove's local executor.

datatrove marks whole tasks as done, which goes wrong when the number of tasks changes. Here each unit has
its own marker, and tasks only share the units out.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from datatrove.executor.local import LocalPipelineExecutor
from datatrove.pipeline.base import PipelineStep
from datatrove.utils.logging import logger as datatrove_log

from llm_foundry.shared.errors import FoundryError
from llm_foundry.shared.flags import TaskOptions, usable_cpus
from llm_foundry.shared.folder import Folder, Item
from llm_foundry.shared.logs import log, log_to_console, log_to_file
from llm_foundry.shared.progress import progress

T = TypeVar("T")

Advance = Callable[[float], None]
"""Told the share of a unit that is done, from 0 to 1."""

Work = Callable[[T, Folder, Advance], dict[str, Any]]
"""Does one unit, writes its files through the folder, and returns a JSON result. It must pickle."""


def run_units(
    phase: str, items: Sequence[Item[T]], work: Work[T], folder: Folder, tasks: TaskOptions
) -> list[dict[str, Any]]:
    """Do the units that are not done yet, and return the results of all, in order."""
    pending = [item for item in items if folder.result(f"{phase}-{item.name}", item.key) is None]
    if len(pending) < len(items):
        log.info(f"{phase}: continuing with {len(pending):,} of {len(items):,} units")
    if pending:
        count = min(tasks.tasks or 8 * tasks.processes(), len(pending))
        step = _UnitStep(phase, pending, work, folder.root)
        executor = _WatchedExecutor(
            [step],
            tasks=count,
            workers=min(tasks.processes(), count),
            logging_dir=str(folder.work.resolve() / "executor"),
            skip_completed=False,
        )
        total = sum(item.size for item in items)
        with _show_progress(phase, step.progress_folder, total, total - sum(item.size for item in pending)):
            executor.run()
    results = [folder.result(f"{phase}-{item.name}", item.key) for item in items]
    if None in results:
        raise FoundryError(f"Files in {folder.root} changed during the run. Run the same command again.")
    return [result for result in results if result is not None]


class _UnitStep(PipelineStep, Generic[T]):
    type = "LLM Foundry"

    def __init__(self, phase: str, items: Sequence[Item[T]], work: Work[T], root: Path) -> None:
        self.name = phase
        super().__init__()
        self.items, self.work, self.root = items, work, root
        self.progress_folder = Folder(root).work / "progress"

    def run(self, data: Any = None, rank: int = 0, world_size: int = 1) -> None:
        meter = _Meter(self.progress_folder / str(rank))
        with log_to_file(Folder(self.root).reserve(f"logs/task_{rank:05d}.log")):
            for item in self.items[rank::world_size]:
                folder, name = Folder(self.root), f"{self.name}-{item.name}"
                log.debug(f"{name}: started")
                folder.mark_done(name, item.key, self.work(item.unit, folder, meter.start(item.size)))
                log.debug(f"{name}: done")
        meter.write(meter.started)


class _Meter:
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


@contextmanager
def _show_progress(label: str, meters: Path, total: int, done_before: int) -> Iterator[None]:
    meters.mkdir(exist_ok=True)
    for stale in meters.iterdir():
        stale.unlink()
    finished = threading.Event()

    def poll() -> None:
        while not finished.wait(1):
            with suppress(OSError, ValueError):
                report(done_before + sum(int(path.read_text()) for path in meters.iterdir()))

    with progress(label, total, done_before) as report:
        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


class _WatchedExecutor(LocalPipelineExecutor):
    """The local executor, with a pool that notices deaths.

    The stock pool waits for ever for a worker that the kernel killed, and its workers go on writing after
    the parent is killed.
    """

    def run(self) -> None:
        if self.workers == 1:
            for rank in range(self.tasks):
                self.run_task(rank)
            return
        others = set(multiprocessing.active_children())
        threads = max(1, usable_cpus() // self.workers)
        context = multiprocessing.get_context("spawn")  # a fork would inherit the libraries' thread pools
        with ProcessPoolExecutor(self.workers, context, _start_worker, (threads,)) as pool:
            try:
                for task in as_completed([pool.submit(self.run_task, rank) for rank in range(self.tasks)]):
                    task.result()
            except BrokenProcessPool:
                raise FoundryError(
                    "A worker was killed, most likely for lack of memory. "
                    "Run the command again with fewer --workers; finished work is kept."
                ) from None
            except BaseException:
                for worker in set(multiprocessing.active_children()) - others:
                    worker.kill()
                raise

    def run_task(self, rank: int) -> None:
        # datatrove would print a traceback, with the values of variables, for a user's mistake.
        datatrove_log.disable("datatrove")
        try:
            self._run_for_rank(rank)
        finally:
            datatrove_log.enable("datatrove")


def _start_worker(threads: int) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    log_to_console()
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=end_with_parent, daemon=True).start()
