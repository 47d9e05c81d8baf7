"""The process from which tasks are forked, and the keeper that ends each of them.

To import smolagents and SymPy takes about a second, so it is done once, here, in a process that never saw the
user's environment. For each task this process forks a keeper, and the keeper forks the worker. The keeper runs none of
the agent's code, so it is always free to act. It waits for its lifeline to the parent to close, which the kernel does
even for a parent that was killed. Then it kills all that descends from it, and removes the task's folder.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import resource
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from llm_foundry.synthetic.agents.isolation.limits import Limits
from llm_foundry.synthetic.agents.isolation.worker import work
from llm_foundry.synthetic.agents.toolbox import PACKAGES

MOST_FILE_BYTES = 256 << 20
_CLEANUP_SECONDS = 60  # for a worker to remove its container
_WARNINGS = (signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def serve() -> None:
    """Standard input is a socket that brings the limits, and then each task's channel and lifeline."""
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    limits = Limits(**json.loads(requests.makefile("rb", buffering=0).readline()))
    # Slurm warns every process of a job. A task that died of it would be recorded as a crash.
    for warning in _WARNINGS:
        signal.signal(warning, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended keepers need no reaping
    for package in [] if limits.container else [package for group in limits.tools for package in PACKAGES[group]]:
        importlib.import_module(package)
    gc.freeze()  # or a collection in a task would copy every page that it shares
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        with socket.socket(fileno=descriptors[0]) as channel, socket.socket(fileno=descriptors[1]) as lifeline:
            _fork(partial(_keep, channel, lifeline, limits), closing=requests)


def _fork(function: Callable[[], None], closing: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        closing.close()
        function()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)


def _keep(channel: socket.socket, lifeline: socket.socket, limits: Limits) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a process that leaves the task's group still ends up as our child
    with tempfile.TemporaryDirectory(prefix="foundry-task-", ignore_cleanup_errors=True) as folder:
        worker = _fork(partial(_become_worker, channel, os.path.realpath(folder), limits), closing=lifeline)
        channel.close()
        lifeline.recv(1)
        if limits.container:
            os.kill(worker, signal.SIGINT)
            deadline = time.monotonic() + _CLEANUP_SECONDS
            while not _has_ended(worker) and time.monotonic() < deadline:
                time.sleep(0.05)
        exit_code = _kill_all(worker)
    with contextlib.suppress(OSError):
        lifeline.sendall(str(exit_code).encode())


def _become_worker(channel: socket.socket, folder: str, limits: Limits) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    channel.set_inheritable(False)
    if limits.container:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # `Container.run` lets it through during a step
    else:
        os.environ.update(HOME=folder, TMPDIR=folder)
        tempfile.tempdir = folder
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        with contextlib.suppress(OSError):  # if the job's memory runs out, a task is killed and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")
        _limit(resource.RLIMIT_DATA, limits.task_memory << 20)
        _limit(resource.RLIMIT_FSIZE, MOST_FILE_BYTES)
        _limit(resource.RLIMIT_CORE, 0)
    work(channel, limits)


def _limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    with contextlib.suppress(ValueError):  # macOS refuses a limit on memory
        resource.setrlimit(kind, (most, most))


def _has_ended(pid: int) -> bool:
    """The process is not reaped, so its number cannot pass to another before we have killed its group."""
    return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def _kill_all(worker: int) -> int:
    """Return the worker's exit code."""
    for kill in (os.kill, os.killpg):  # a worker that has just been forked has no group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(worker, signal.SIGKILL)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    with contextlib.suppress(ChildProcessError):  # none is left
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for stray in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        stray.kill()
                time.sleep(0.01)
    return exit_code


def _prctl(option: int, value: int) -> None:
    if _LIBC:
        _LIBC.prctl(option, ctypes.c_ulong(value), 0, 0, 0)
