"""Serialises a batch for tasks on other machines, as a pickle that holds no secret."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llm_foundry.shared.executors.batch import WorkBatch
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.inputs.slices import parse_slice
from llm_foundry.shared.stages.output_dir import WORK
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import atomic_write
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log_to_console, redact

BOOTSTRAP = Path(__file__).with_name("bootstrap.py")
DEFAULT_MAX_TASKS = 200


def count_tasks(batch: WorkBatch[Any], options: TaskOptions) -> int:
    return min(options.tasks or DEFAULT_MAX_TASKS, len(batch.items))


def check_for_secrets(content: bytes, options: TaskOptions) -> bytes:
    for word in options.argv:
        # Up to any pattern, which the files' own names replace.
        if redact(word) != word and os.fsencode(parse_slice(word)[0].split("*")[0].rstrip("/")) in content:
            raise UserError(
                f"--executor {options.executor} would store the credential of {redact(word)} in a file. "
                "Run the command with --download-only first, or give credentials through the environment."
            )
    return content


def store_batch(batch: WorkBatch[Any], options: TaskOptions) -> list[str]:
    """Pickle a batch for tasks that see the same file system. Returns the first arguments of `run_remote_task`."""
    path = batch.root.resolve() / WORK / f"{batch.phase}.pickle"
    with atomic_write(path) as file:
        file.write(check_for_secrets(pickle.dumps((os.getcwd(), batch)), options))
    return [str(ROOT), __name__, str(path)]


def run_task(path: str, rank: int, world_size: int) -> None:
    with exit_on_error():
        working_folder, batch = pickle.loads(Path(path).read_bytes())
        os.chdir(working_folder)
        batch.run_task(rank, world_size)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """End a task's process with one message for a foreseen failure."""
    log_to_console()
    try:
        yield
    except FoundryError as error:
        if os.environ.get("DATATROVE_EXECUTOR") == "RAY":  # its pool would wait for ever for a process that exits
            raise RuntimeError(redact(str(error))) from None
        print(f"error: {redact(str(error))}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None
