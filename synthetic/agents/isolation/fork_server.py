"""The fork server from which tasks start, and the monitor process that ends each of them.

To import smolagents and SymPy takes about a second, so it is done once, here, in a process that never saw the
user's environment. For each task this process forks a monitor, which forks the worker. The monitor runs none of the
agent's code, so it is always free to act. It waits for its lifeline, a socket to the parent, to close. That happens
even for a parent that was killed. Then it kills all that descends from it, and removes the task's folder.
"""

import contextlib
import dataclasses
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

from llm_foundry.synthetic.agents.isolation import network
from llm_foundry.synthetic.agents.isolation.libc import prctl
from llm_foundry.synthetic.agents.isolation.limits import SandboxLimits
from llm_foundry.synthetic.agents.isolation.sandbox import Sandbox
from llm_foundry.synthetic.agents.isolation.worker import run_agent
from llm_foundry.synthetic.agents.toolbox import PACKAGES

MAX_FILE_BYTES = 256 << 20
_CLEANUP_SECONDS = 60  # for a worker to remove its container
_PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_RESUME = """
import json, runpy, sys
sys.path[:] = json.loads(sys.argv.pop())
runpy.run_path(sys.argv.pop())
from llm_foundry.synthetic.agents.isolation.fork_server import resume
resume(sys.argv.pop())
"""


def serve() -> None:
    """Fork tasks. Standard input is a socket that brings the settings, then each task's channel and lifeline."""
    requests = _take_socket(0)
    limits, sandbox = _decode_settings(requests.makefile("rb", buffering=0).readline())
    _ignore_preemption_signals()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended monitors need no reaping
    for package in [] if limits.container else [package for group in limits.tools for package in PACKAGES[group]]:
        importlib.import_module(package)
    gc.freeze()  # or a collection in a task would copy every page that it shares
    while descriptors := socket.recv_fds(requests, 1, 2)[1]:
        with socket.socket(fileno=descriptors[0]) as channel, socket.socket(fileno=descriptors[1]) as lifeline:
            _fork(partial(_monitor_worker, channel, lifeline, limits, sandbox), requests)


def resume(settings: str) -> None:
    """Run the worker, in the new Python that a sandbox's program has started."""
    _ignore_preemption_signals()
    _run_confined(_take_socket(0), _take_socket(1), *_decode_settings(settings))


def _decode_settings(settings: str | bytes) -> tuple[SandboxLimits, Sandbox | None]:
    limits, sandbox = json.loads(settings)
    return SandboxLimits(**limits), sandbox and Sandbox(**sandbox)


def _take_socket(descriptor: int) -> socket.socket:
    taken = socket.socket(fileno=os.dup(descriptor))
    _redirect_to_devnull(descriptor)
    return taken


def _redirect_to_devnull(descriptor: int) -> None:
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), descriptor)


def _ignore_preemption_signals() -> None:
    """Slurm signals every process of a job. A task that died of that would be recorded as a crash."""
    for number in _PREEMPTION_SIGNALS:
        signal.signal(number, lambda *_: None)


def _fork(function: Callable[[], None], *closing: socket.socket) -> int:
    if pid := os.fork():
        return pid
    try:
        for each in closing:
            each.close()
        function()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    finally:
        os._exit(0)


def _monitor_worker(
    channel: socket.socket, lifeline: socket.socket, limits: SandboxLimits, sandbox: Sandbox | None
) -> None:
    """Fork the worker, and end it. The lifeline takes what it prints as it fails to start, then its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a process that leaves the task's group still ends up as our child
    os.dup2(lifeline.fileno(), 2)
    gateway, far_gateway = socket.socketpair()
    with tempfile.TemporaryDirectory(prefix="foundry-task-", ignore_cleanup_errors=True) as scratch:
        (folder := Path(scratch, "work").resolve()).mkdir()
        worker = _fork(partial(_become_worker, channel, far_gateway, str(folder), limits, sandbox), lifeline, gateway)
        _redirect_to_devnull(2)
        channel.close()
        far_gateway.close()
        if sandbox and "web" in limits.tools:
            network.serve(gateway)
        lifeline.recv(1)
        if limits.container:
            os.kill(worker, signal.SIGINT)
            deadline = time.monotonic() + _CLEANUP_SECONDS
            while not _has_ended(worker) and time.monotonic() < deadline:
                time.sleep(0.05)
        exit_code = _kill_all(worker)
    if sandbox and sandbox.program and exit_code - 128 in signal.valid_signals():  # which is how it tells of a signal
        exit_code = 128 - exit_code
    with contextlib.suppress(OSError):
        lifeline.sendall(f"\n{exit_code}".encode())


def _become_worker(
    channel: socket.socket, gateway: socket.socket, folder: str, limits: SandboxLimits, sandbox: Sandbox | None
) -> None:
    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(folder)
    channel.set_inheritable(False)
    if limits.container:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # `Container.run` lets it through during a step
        _redirect_to_devnull(2)
        return run_agent(channel, limits)
    os.environ.update(HOME=folder, TMPDIR=folder, USER="agent")
    with contextlib.suppress(OSError):  # if the job's memory runs out, a task is killed and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    if sandbox and sandbox.program:
        _exec_in_sandbox(channel, gateway, limits, sandbox)
    _run_confined(channel, gateway, limits, sandbox)


def _exec_in_sandbox(channel: socket.socket, gateway: socket.socket, limits: SandboxLimits, sandbox: Sandbox) -> None:
    """Replace this process by one that calls `resume`. Of the checkout it sees the modules alone."""
    ours = [module for name, module in sys.modules.items() if name.startswith("llm_foundry.")]
    python, checkout = os.path.realpath(sys.executable), sys.argv[1]
    files = [python, checkout, *(module.__file__ for module in ours if module.__file__)]
    settings = json.dumps([dataclasses.asdict(limits), dataclasses.asdict(sandbox) | {"readable": []}])
    argv = sandbox.build_command(os.getcwd(), files, [python, "-Pc", _RESUME, settings, checkout, json.dumps(sys.path)])
    os.dup2(channel.fileno(), 0)
    os.dup2(gateway.fileno(), 1)
    for number in _PREEMPTION_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # a handler would not outlast the exec
    os.execv(argv[0], argv)


def _run_confined(
    channel: socket.socket, gateway: socket.socket, limits: SandboxLimits, sandbox: Sandbox | None
) -> None:
    tempfile.tempdir = folder = os.getcwd()
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    _set_rlimit(resource.RLIMIT_DATA, limits.task_memory << 20)
    _set_rlimit(resource.RLIMIT_FSIZE, MAX_FILE_BYTES)
    _set_rlimit(resource.RLIMIT_CORE, 0)
    if sandbox:
        sandbox.enter(folder)
        if "web" in limits.tools:
            network.patch_sockets(gateway)
    _redirect_to_devnull(2)
    run_agent(channel, limits)


def _set_rlimit(kind: int, limit: int) -> None:
    _, hard = resource.getrlimit(kind)
    limit = limit if hard == resource.RLIM_INFINITY else min(limit, hard)
    with contextlib.suppress(ValueError):  # macOS refuses a limit on memory
        resource.setrlimit(kind, (limit, limit))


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
    if sys.platform == "linux":
        prctl(option, value)
