"""Run a stage's units of work on the executor that the user chose."""

import importlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from llm_foundry.shared.executors.batch import PROGRESS_DIR, Work, WorkBatch
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.stages.output_dir import OutputDir, WorkItem
from llm_foundry.shared.stages.status import Phase
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress

T = TypeVar("T")

_MODULES = {"local": "local", "slurm": "slurm", "ray": "ray", "jobs": "hf_jobs"}


def run_units(
    phase: str,
    items: Sequence[WorkItem[T]],
    work: Work[T],
    folder: OutputDir,
    tasks: TaskOptions,
    reads: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Do the units that are not done yet, and return the results of all, in order.

    `reads` names the files of earlier phases that the work needs.
    """
    batch = WorkBatch(phase, items, work, folder.root, reads)
    results = {item.name: folder.get_result(batch.marker(item), item.key) for item in items}
    if pending := [item for item in items if results[item.name] is None]:
        if len(pending) < len(items):
            log.info(f"{phase}: continuing with {len(pending):,} of {len(items):,} units")
        for item in pending:
            folder.forget(batch.marker(item))
        executor = importlib.import_module(f"llm_foundry.shared.executors.{_MODULES[tasks.executor]}")
        total = sum(item.size for item in items)
        with _show_progress(phase, folder.root / PROGRESS_DIR, total, total - sum(item.size for item in pending)):
            executor.run(replace(batch, items=pending), tasks)
        results |= {item.name: folder.get_result(batch.marker(item), item.key) for item in pending}
    if None in results.values():
        raise (Phase.read(folder.root) or Phase(phase, [])).error(folder.root)
    return [result for result in results.values() if result is not None]


@contextmanager
def _show_progress(label: str, meters: Path, total: int, done_before: int) -> Iterator[None]:
    finished = threading.Event()

    def poll() -> None:
        while not finished.wait(1):
            with suppress(OSError, ValueError):
                report(done_before + sum(int(path.read_text()) for path in meters.iterdir()))

    with show_progress(label, total, done_before) as report:
        thread = threading.Thread(target=poll, daemon=True)
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()
