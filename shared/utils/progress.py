"""Progress of long work: a bar on a terminal, plain periodic lines in a job log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from llm_foundry.shared.utils.logs import log

SECONDS_BETWEEN_LINES = 15.0


class ProgressCallback(Protocol):
    """The function through which work reports its progress."""

    def __call__(self, done: float, note: str = "") -> None:
        """Say how much of the total is done."""


@contextmanager
def show_progress(label: str, total: float, done: float = 0, quiet: bool = False) -> Iterator[ProgressCallback]:
    """Show progress towards `total`. What an earlier run had `done` is left out of the estimate."""
    if quiet:
        yield lambda done, note="": None
        return
    if not sys.stderr.isatty():
        yield _log_periodically(label, total, done, time.monotonic)
        return
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[note]}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=int(done), note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)


def _log_periodically(label: str, total: float, before: float, clock: Callable[[], float]) -> ProgressCallback:
    started = last_line = clock()

    def report(done: float, note: str = "") -> None:
        nonlocal last_line
        if (now := clock()) - last_line < SECONDS_BETWEEN_LINES:
            return
        last_line = now
        parts = [f"{label}: {done / max(total, 1):.0%}", note]
        if done > before:
            seconds_left = (now - started) * max(total - done, 0) / (done - before)
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        log.info(", ".join(filter(None, parts)))

    return report
