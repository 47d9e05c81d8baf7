"""Pools of processes on this machine, and how one large unit is shared among several of them.

A compressed file can only be read from its start. So one process reads it and writes the results, in order, and the
work in between goes in batches to helper processes. The output does not depend on how many there are.

A unit of 8 MiB or more gets a share of --workers by its size: one process for each 4 MiB, and at most 32. Ray and
Hugging Face Jobs give a unit one process.
"""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.stages.output_dir import WorkItem
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.logs import log_to_console

T = TypeVar("T")
R = TypeVar("R")

BYTES_PER_PROCESS = 4 << 20  # of input; with less, a process does not earn back its start
MAX_PROCESSES = 32  # for one unit; its reader cannot feed more
_QUEUED, _PENDING = 2, 8  # batches for each process: handed to helpers, and in memory altogether

_function = b""


@contextmanager
def open_pool(workers: int, threads: int, function: bytes = b"") -> Iterator[ProcessPoolExecutor]:
    """Start processes as they are needed. They end with their parent, and at once on an error."""
    others = set(multiprocessing.active_children())
    context = multiprocessing.get_context("spawn")  # a fork would inherit the libraries' thread pools
    with ProcessPoolExecutor(workers, context, _start_worker, (threads, function)) as pool:
        try:
            yield pool
        except BrokenProcessPool:
            raise FoundryError(
                "A worker was killed, most likely for lack of memory. "
                "Run the command again with fewer --workers; finished work is kept."
            ) from None
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            raise


def _start_worker(threads: int, function: bytes) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    global _function
    _function = function
    log_to_console()
    for variable in ("RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"):
        os.environ.setdefault(variable, str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=end_with_parent, daemon=True).start()


@cache
def _load_function() -> Any:
    return pickle.loads(_function)


def _call_function(batch: Any, path: Path) -> Path:
    """Leave the result in a file: a pool waits for ever for the rest of a long message whose sender was killed."""
    path.write_bytes(pickle.dumps(_load_function()(batch)))
    return path


def _take(future: Future[Any]) -> Any:
    if isinstance(result := future.result(), Path):
        content = result.read_bytes()
        result.unlink()
        return pickle.loads(content)
    return result


@dataclass(frozen=True)
class BatchMapper(Generic[T, R]):
    """Applies a function to a unit's batches, in as many processes as the unit was given."""

    function: Callable[[T], R]
    processes: dict[str, int] = field(default_factory=dict)
    """Of the units that have more than one, by name."""
    pickled: bytes = b""
    """The function before its first call, which may load what does not pickle."""

    @classmethod
    def plan(
        cls, function: Callable[[T], R], items: Sequence[WorkItem[Any]], tasks: TaskOptions
    ) -> tuple["BatchMapper[T, R]", TaskOptions]:
        """Give each unit its share of the cores. Also returns `tasks` with the workers that this leaves."""
        is_local, total = tasks.executor == "local", max(sum(item.size for item in items), 1)
        cores = tasks.count_workers() if is_local else (tasks.cpus or 1) if tasks.executor == "slurm" else 1
        processes: dict[str, int] = {}
        for rank, item in enumerate(sorted(items, key=lambda item: -item.size)):
            # Only the largest is rounded up, so that the shares never add up to more than the cores.
            share = int(cores * item.size / total + (0 if rank else 0.5)) if is_local else cores
            if (count := min(share, item.size // BYTES_PER_PROCESS, MAX_PROCESSES)) > 1:
                processes[item.name] = count
        if is_local and processes:
            tasks = replace(tasks, workers=cores - sum(processes.values()) + len(processes))
        return cls(function, processes, pickle.dumps(function) if processes else b""), tasks

    def map(self, unit: str, batches: Iterable[T]) -> Generator[R, None, None]:
        """Yield the results in order. While the helpers have enough to do, this process takes batches too."""
        if (processes := self.processes.get(unit, 1)) == 1:
            yield from map(self.function, batches)
            return
        pending: deque[Future[Any]] = deque()
        with tempfile.TemporaryDirectory() as folder, open_pool(processes - 1, 1, self.pickled) as pool:
            for number, batch in enumerate(batches):
                if sum(not result.done() for result in pending) < _QUEUED * processes - 1:
                    pending.append(pool.submit(_call_function, batch, Path(folder, str(number))))
                else:
                    pending.append(Future())
                    pending[-1].set_result(self.function(batch))
                while pending and (pending[0].done() or len(pending) > _PENDING * processes):
                    yield _take(pending.popleft())
            while pending:
                yield _take(pending.popleft())
