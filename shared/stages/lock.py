"""One job at a time for an output."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


@contextmanager
def lock_output(lock: Path, guarded: Path) -> Iterator[None]:
    """Keep other jobs from writing to `guarded`. The lock ends with the process, however that ends.

    Its holder may remove the lock's file.
    """
    with lock.open("a+b", buffering=0) as file:
        has_locks = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _taken(guarded) from None
        except OSError:  # Lustre, when mounted without flock
            has_locks = False
            log.warning(f"The file system of {guarded} has no locks: do not start a second job on it.")
        if not (lock.exists() and os.path.samestat(lock.stat(), os.fstat(file.fileno()))):
            raise _taken(guarded)  # its holder removed it since it was opened
        with _signed(file, guarded, has_locks):
            yield


@contextmanager
def _signed(file: BinaryIO, guarded: Path, has_locks: bool) -> Iterator[None]:
    """Name the Slurm job in the lock, since some file systems grant the same lock on every node."""
    here, this_job = socket.gethostname(), os.environ.get("SLURM_JOB_ID")
    file.seek(0)
    host, _, job = file.read().decode(errors="replace").partition(" ")
    unseen = job and job != this_job and (host != here or not has_locks)
    if unseen and any(found.state in ("RUNNING", "SUSPENDED") for found in slurm.find_job(job)):
        raise _taken(guarded, f" (Slurm job {job} on {host})")
    file.truncate(0)
    if this_job:
        file.write(f"{here} {this_job}".encode())
        os.fsync(file.fileno())
    try:
        yield
    finally:
        with suppress(OSError):
            file.truncate(0)


def _taken(guarded: Path, by: str = "") -> UserError:
    return UserError(f"Another job is writing to {guarded}{by}. Wait for it, or stop it.")


def is_locked(lock: Path) -> bool:
    try:
        with lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
