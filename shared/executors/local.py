"""--executor local."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from datatrove.executor.local import LocalPipelineExecutor

from llm_foundry.shared.executors.batch import WorkBatch, quiet_datatrove
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.scheduler.environment import usable_cpus
from llm_foundry.shared.stages.output_dir import WORK
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.logs import log_to_console


def run(batch: WorkBatch[Any], options: TaskOptions) -> None:
    tasks = min(options.tasks or 8 * options.processes(), len(batch.items))
    batch.assign_tasks(tasks)
    books = str(batch.root.resolve() / WORK / "executor")
    _WatchedExecutor([batch], tasks, min(options.processes(), tasks), books, skip_completed=False).run()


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
        with quiet_datatrove():
            self._run_for_rank(rank)


def _start_worker(threads: int) -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    log_to_console()
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=end_with_parent, daemon=True).start()
