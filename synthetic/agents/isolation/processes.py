"""The parent's side of the tasks' processes."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from importlib.util import find_spec
from typing import Any

from llm_foundry.shared.cli import ROOT
from llm_foundry.shared.errors import FoundryError
from llm_foundry.shared.files import allow_open_files
from llm_foundry.synthetic.agents.isolation.limits import CONTAINERS, OUT_OF_MEMORY, Limits
from llm_foundry.synthetic.agents.toolbox import PACKAGES
from llm_foundry.synthetic.serving.client import FAILED

_PASSED_ON = ["PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "TMPDIR", "TZ"]
_PASSED_ON += ["SSL_CERT_DIR", "SSL_CERT_FILE"]
_FIXED = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_START_SECONDS = 900  # a container's image may have to be built
_STARTS_AT_ONCE = 16  # hundreds would fill the forker's socket, which blocks the event loop
_LONGEST_LINE = 1 << 28
_OPEN_FILES = 1 << 16  # each task takes two here, beside its request and its journal
_SERVE = """
import runpy, sys
runpy.run_path(sys.argv[1])
from llm_foundry.synthetic.agents.isolation.forking import serve
serve()
"""

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class TaskFailed(Exception):
    """A task cannot go on. The arguments are the reason to count, and what happened."""


class TaskProcess:
    def __init__(self, channel: _Stream, lifeline: _Stream, limits: Limits) -> None:
        self._channel, self._lifeline, self._limits = channel, lifeline, limits

    async def start(self, setup: dict[str, Any]) -> None:
        try:
            await self._exchange(setup, _START_SECONDS)
        except TaskFailed as failure:  # none of the agent's code has run, so the next task would fare no better
            where = f"--container {self._limits.container}" if self._limits.container else "A task's process"
            raise FoundryError(f"{where} did not start: {failure.args[1]}") from None

    async def step(self, reply: str) -> dict[str, Any]:
        """Give the agent the model's reply, and return what its code did. Only this time counts as the code's."""
        return await self._exchange(reply, self._limits.step_timeout)

    async def _exchange(self, message: Any, seconds: int) -> dict[str, Any]:
        reader, writer = self._channel
        try:
            async with asyncio.timeout(seconds):
                writer.write(json.dumps(message).encode() + b"\n")
                report: dict[str, Any] = json.loads(await reader.readline())
        except TimeoutError:
            raise TaskFailed("timeout", f"it ran for more than {seconds} s") from None
        except (ValueError, ConnectionError):
            code = await self.end()
            if code == OUT_OF_MEMORY:
                raise TaskFailed("out_of_memory", f"it needed more than {self._limits.task_memory} MiB") from None
            how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
            # A kill from outside need not be this task's fault, so it can be retried.
            raise TaskFailed(FAILED if code == -signal.SIGKILL else "crashed", f"its process ended: {how}") from None
        if "failed" in report:
            raise TaskFailed(FAILED if self._limits.container else "crashed", report["failed"])
        return report

    async def end(self) -> int | None:
        """Return the exit code, once the task's processes and its folder are gone."""
        reader, writer = self._lifeline
        try:
            self._channel[1].transport.abort()
            writer.write_eof()
            return int(await reader.read())
        except (ValueError, OSError):
            return None
        finally:
            writer.close()


class TaskProcesses:
    """Starts a process for each task. The process that forks them starts with the first."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._starting = limits, asyncio.Semaphore(_STARTS_AT_ONCE)
        self._forker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        for package in ["smolagents", "psutil", *(package for group in limits.tools for package in PACKAGES[group])]:
            if not find_spec(package):
                raise ModuleNotFoundError(name=package)

    @contextlib.asynccontextmanager
    async def task(self, setup: dict[str, Any]) -> AsyncIterator[TaskProcess]:
        async with contextlib.AsyncExitStack() as stack:
            async with self._starting:
                process = await self._fork()
                stack.push_async_callback(process.end)
                await process.start(setup)
            yield process

    def close(self) -> None:
        if self._forker:
            self._forker[1].close()
            self._forker[0].wait()
        self._forker = None

    async def _fork(self) -> TaskProcess:
        self._forker = self._forker or self._start_forker()
        (channel, far_channel), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        with far_channel, far_lifeline, contextlib.suppress(ConnectionError):  # which `start` then reports
            socket.send_fds(self._forker[1], [b"."], [far_channel.fileno(), far_lifeline.fileno()])
        return TaskProcess(await _stream(channel), await _stream(lifeline), self._limits)

    def _start_forker(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        allow_open_files(_OPEN_FILES)
        ours, theirs = socket.socketpair()
        with theirs:
            forker = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, ROOT / "shared/checkout.py"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment(self._limits),
                start_new_session=True,
            )
        ours.sendall(json.dumps(dataclasses.asdict(self._limits)).encode() + b"\n")
        return forker, ours


async def _stream(end: socket.socket) -> _Stream:
    return await asyncio.open_unix_connection(sock=end, limit=_LONGEST_LINE)


def environment(limits: Limits) -> dict[str, str]:
    names = list(_PASSED_ON)
    if limits.container:  # the code then runs elsewhere, and the container's client needs its credentials
        names += ["HOME", *(name for name in os.environ if name.startswith(CONTAINERS[limits.container]))]
    passed = {name: os.environ[name] for name in names if name in os.environ}
    if "PYTHONPATH" in passed:  # a task has another working folder
        passed["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, passed["PYTHONPATH"].split(":"))))
    return passed | _FIXED
