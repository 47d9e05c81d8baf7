"""Sending a batch to other processes, as a pickle that holds no secret."""

import functools
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from datatrove.utils.logging import logger as datatrove_log

from llm_foundry.shared.executors.batch import WorkBatch
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.inputs.slices import parse_slice
from llm_foundry.shared.stages.output_dir import WORK
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import atomic_write
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log_to_console, redact

DEFAULT_MAX_TASKS = 200


def count_tasks(batch: WorkBatch[Any], options: TaskOptions) -> int:
    return min(options.tasks or DEFAULT_MAX_TASKS, len(batch.items))


def arrival(code: str, module: str, parcel: str) -> Callable[..., None]:
    """Return a pipeline step that calls `module.run_task(parcel, rank, world_size)` with this very code."""
    arrive = runpy.run_path(str(Path(__file__).with_name("bootstrap.py")))["arrive"]
    return functools.partial(arrive, code, module, parcel)


def check_for_secrets(content: bytes, options: TaskOptions) -> bytes:
    for word in options.words:
        # Up to any pattern, which the files' own names replace.
        if redact(word) != word and os.fsencode(parse_slice(word)[0].split("*")[0].rstrip("/")) in content:
            raise UserError(
                f"--executor {options.executor} would store the credential of {redact(word)} in a file. "
                "Run the command with --download-only first, or give credentials through the environment."
            )
    return content


def shared_step(batch: WorkBatch[Any], options: TaskOptions) -> Callable[..., None]:
    """Store a batch for tasks that see the same file system, and return the step that runs it."""
    path = batch.root.resolve() / WORK / f"{batch.phase}.pickle"
    with atomic_write(path) as file:
        file.write(check_for_secrets(pickle.dumps((os.getcwd(), batch)), options))
    return arrival(str(ROOT), __name__, str(path))


def run_task(parcel: str, rank: int, world_size: int) -> None:
    with task_errors():
        working_folder, batch = pickle.loads(Path(parcel).read_bytes())
        os.chdir(working_folder)
        batch(None, rank, world_size)


@contextmanager
def task_errors() -> Iterator[None]:
    """End a task's process with one message for a foreseen failure."""
    log_to_console()
    datatrove_log.disable("datatrove")
    try:
        yield
    except FoundryError as error:
        if os.environ.get("DATATROVE_EXECUTOR") == "RAY":  # its pool would wait for ever for a process that exits
            raise RuntimeError(redact(str(error))) from None
        print(f"error: {redact(str(error))}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None


class PickledAsStock:
    """For a subclass that changes only how tasks are launched. The copy that they get is of the stock class."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        stock: Any = object.__new__(type(self).__bases__[-1])
        stock.__dict__ = {name: deepcopy(value, memo) for name, value in vars(self).items() if name != "launcher"}
        return stock
