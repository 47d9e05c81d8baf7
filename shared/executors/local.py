"""--executor local: tasks in a pool of processes on this machine.

datatrove's own pool would wait for ever for a worker that the kernel killed, and its workers would go on writing after
the parent is killed.
"""

from concurrent.futures import as_completed
from typing import Any

from llm_foundry.shared.executors.batch import WorkBatch
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.executors.pool import open_pool
from llm_foundry.shared.scheduler.environment import count_cpus
from llm_foundry.shared.scheduler.job_logs import UNFINISHED


def run(batch: WorkBatch[Any], options: TaskOptions) -> None:
    tasks = min(options.tasks or 8 * options.count_workers(), len(batch.items))
    batch.assign_tasks(tasks)
    if (workers := min(options.count_workers(), tasks)) == 1:
        for rank in range(tasks):
            batch.run_task(rank, tasks)
        return
    with open_pool(workers, max(1, count_cpus() // workers)) as pool:
        futures = [pool.submit(batch.run_task, rank, tasks) for rank in range(tasks)]
        for task in as_completed(futures):
            # If one stops for the time limit, the others still finish their units.
            if getattr(task.exception(), "exit_code", None) != UNFINISHED:
                task.result()
        for task in futures:
            task.result()
