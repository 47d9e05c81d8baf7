"""The lock of an output, which lets one job at a time write to it.

The job holds an flock, and writes its Slurm job id into the file, for Lustre with `localflock` or without locks. There,
two cases go unnoticed: jobs that start at the same instant, and a first job outside Slurm.
"""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.stages.manifest import STATE_DIR
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

LOCK = f"{STATE_DIR}/lock"


@contextmanager
def lock_output(path: Path, output: Path) -> Iterator[None]:
    """Keep other jobs from writing to `output`. The holder may remove the lock's file."""
    # With preserve_lock_file it is always flock, which ends with its process. A lock that is a mere file would outlive
    # a killed job, and refuse the one that continues on another node.
    lock = FileLock(path.resolve(), blocking=False, preserve_lock_file=True)
    try:
        lock.acquire()
    except Timeout:
        raise _taken(output) from None
    except OSError:  # no flock, as on Lustre when mounted without it; each file system has its own error
        path.touch()  # raises if the fault was the file's
        log.warning(f"The file system of {output} has no locks: do not start a second job on it.")
    try:
        with path.open("a+b", buffering=0) as file, _record_slurm_job(file, output, lock.is_locked):
            yield
    finally:
        lock.release()


@contextmanager
def _record_slurm_job(file: BinaryIO, output: Path, has_locks: bool) -> Iterator[None]:
    """Name the Slurm job in the lock, since some file systems grant the same lock on every node."""
    here, this_job = socket.gethostname(), os.environ.get("SLURM_JOB_ID")
    file.seek(0)
    host, _, job = file.read().decode(errors="replace").partition(" ")
    unseen = job and job != this_job and (host != here or not has_locks)
    if unseen and any(found.state in ("RUNNING", "SUSPENDED") for found in slurm.find_job(job)):
        raise _taken(output, f" (Slurm job {job} on {host})")
    file.truncate(0)
    if this_job:
        file.write(f"{here} {this_job}".encode())
        os.fsync(file.fileno())
    try:
        yield
    finally:
        with suppress(OSError):
            file.truncate(0)


def _taken(output: Path, by: str = "") -> UserError:
    return UserError(f"Another job is writing to {output}{by}. Wait for it, or stop it.")


def is_locked(lock: Path) -> bool:
    """Tell whether a job holds the lock. Taking it with filelock would need the right to write there."""
    try:
        with lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
