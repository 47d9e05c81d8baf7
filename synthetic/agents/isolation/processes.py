"""Launching the tasks' processes and talking to them, from the parent."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llm_foundry.shared.serving.client import FAILED
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.files import allow_open_files
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log
from llm_foundry.synthetic.agents.isolation import readable_paths
from llm_foundry.synthetic.agents.isolation.limits import CONTAINERS, OUT_OF_MEMORY, SandboxLimits
from llm_foundry.synthetic.agents.isolation.sandbox import SANDBOXES, Sandbox
from llm_foundry.synthetic.agents.toolbox import PACKAGES

_INHERITED_VARIABLES = ["PATH", "PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "TMPDIR", "TZ"]
_INHERITED_VARIABLES += ["SSL_CERT_DIR", "SSL_CERT_FILE"]
_FIXED_VARIABLES = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_START_SECONDS = 900  # a container's image may have to be built
_MAX_CONCURRENT_STARTS = 16  # hundreds would fill the fork server's socket, which blocks the event loop
_MAX_LINE_BYTES = 1 << 28
_OPEN_FILES = 1 << 16  # each task takes two here, beside its request and its journal
_SERVE = """
import runpy, sys
runpy.run_path(sys.argv[1])
from llm_foundry.synthetic.agents.isolation.fork_server import serve
serve()
"""
BLANK_SETUP: dict[str, Any] = {"task": "", "code_tags": ["<code>", "</code>"], "max_steps": 1}
BLANK_SETUP["interpreter"] = {"region": "", "edition": "", "seed": ""}
_SELF_TEST = """<code>
import os, smolagents
for module in (os, smolagents):
    open(module.__file__).close()
open("own", "w").close()
try:
    open({outside!r})
except OSError:
    final_answer(True)
</code>"""

_Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class TaskFailed(Exception):
    """A task cannot go on. The arguments are the reason to count, and what happened."""


class TaskProcess:
    """The parent's handle on one task's process."""

    def __init__(self, channel: _Stream, lifeline: _Stream, limits: SandboxLimits) -> None:
        self._channel, self._lifeline, self._limits = channel, lifeline, limits
        self._last_error = ""

    async def start(self, setup: dict[str, Any]) -> None:
        try:
            await self._exchange(setup, _START_SECONDS)
        except TaskFailed as failure:  # none of the agent's code has run, so the next task would fare no better
            where = f"--container {self._limits.container}" if self._limits.container else "A task's process"
            raise FoundryError(f"{where} did not start: {self._last_error or failure.args[1]}") from None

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
        """End the task. Return the exit code, once its processes and its folder are gone."""
        reader, writer = self._lifeline
        try:
            self._channel[1].transport.abort()
            writer.write_eof()
            *printed, code = (await reader.read()).decode(errors="replace").split("\n")
            self._last_error = next((line.strip() for line in reversed(printed) if re.search(r"\w\w\w", line)), "")
            return int(code)
        except (ValueError, OSError):
            return None
        finally:
            writer.close()


class TaskLauncher:
    """Starts a process for each task, once `start` has been awaited. `private` must stay out of the tasks' reach."""

    def __init__(self, limits: SandboxLimits, private: Sequence[str | Path] = ()) -> None:
        self._limits, self._private, self._start_slots = limits, private, asyncio.Semaphore(_MAX_CONCURRENT_STARTS)
        self._fork_server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self.sandbox: Sandbox | None = None
        for package in ["smolagents", "psutil", *(package for group in limits.tools for package in PACKAGES[group])]:
            if not find_spec(package):
                raise ModuleNotFoundError(name=package)

    async def start(self, sandboxes: Iterable[str] = SANDBOXES) -> None:
        """Choose the first sandbox that passes a trial on this machine."""
        self.close()
        if self._limits.guard and not self._limits.container:
            readable, errors = self._find_readable(), []
            for name in sandboxes:
                try:
                    self._start_fork_server(Sandbox.find(name, readable))
                    await self._test_sandbox()
                    return log.info(f"The agent's code is confined by {name}.")
                except (OSError, FoundryError, TaskFailed) as error:
                    errors.append(f"{name}: {str(error.args[-1]).rstrip('.')}")
                    self.close()
            message = "No sandbox works on this machine, so the agent's code could read and destroy your files"
            message += f" ({'; '.join(errors)})."
            if not self._limits.allow_unconfined:
                remedy = "Install bubblewrap or Apptainer, use --container, or accept the risk with --allow-unconfined."
                raise UserError(f"{message} {remedy}")
            log.warning(message)
        self._start_fork_server(None)

    def _find_readable(self) -> list[str]:
        readable = readable_paths.find_readable_paths(self._limits.libraries)
        private = [*self._private, Path.cwd(), os.path.expanduser("~"), tempfile.gettempdir()]
        readable_paths.check_unreadable(private, readable)
        for folder in filter(os.path.isdir, get_task_env(self._limits).get("PYTHONPATH", "").split(os.pathsep)):
            if not readable_paths.find_parent_folder(folder, readable) and Path(folder).resolve() != ROOT:
                log.warning(f"The agent's code cannot import from {folder} on PYTHONPATH, unless --libraries names it.")
        return readable

    async def _test_sandbox(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="foundry-trial-") as outside:
            async with self.start_task(BLANK_SETUP) as process:
                report = await process.step(_SELF_TEST.format(outside=outside.name))
        if "answer" not in report:
            raise FoundryError((report["error"] or "it let the code read a file outside its folder").splitlines()[-1])

    @contextlib.asynccontextmanager
    async def start_task(self, setup: dict[str, Any]) -> AsyncIterator[TaskProcess]:
        async with contextlib.AsyncExitStack() as stack:
            async with self._start_slots:
                process = await self._fork()
                stack.push_async_callback(process.end)
                await process.start(setup)
            yield process

    def close(self) -> None:
        if self._fork_server:
            self._fork_server[1].close()
            self._fork_server[0].wait()
        self._fork_server = None

    async def _fork(self) -> TaskProcess:
        assert self._fork_server
        (channel, far_channel), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        with far_channel, far_lifeline, contextlib.suppress(ConnectionError):  # which `start` then reports
            socket.send_fds(self._fork_server[1], [b"."], [far_channel.fileno(), far_lifeline.fileno()])
        return TaskProcess(await _open_stream(channel), await _open_stream(lifeline), self._limits)

    def _start_fork_server(self, sandbox: Sandbox | None) -> None:
        allow_open_files(_OPEN_FILES)
        ours, theirs = socket.socketpair()
        with theirs:
            fork_server = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, ROOT / "shared/checkout.py"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=get_task_env(self._limits),
                start_new_session=True,
            )
        self._fork_server, self.sandbox = (fork_server, ours), sandbox
        settings = [dataclasses.asdict(self._limits), sandbox and dataclasses.asdict(sandbox)]
        ours.sendall(json.dumps(settings).encode() + b"\n")


async def _open_stream(end: socket.socket) -> _Stream:
    return await asyncio.open_unix_connection(sock=end, limit=_MAX_LINE_BYTES)


def get_task_env(limits: SandboxLimits) -> dict[str, str]:
    names = list(_INHERITED_VARIABLES)
    if limits.container:  # the code then runs elsewhere, and the container's client needs its credentials
        names += ["HOME", *(name for name in os.environ if name.startswith(CONTAINERS[limits.container]))]
    passed = {name: os.environ[name] for name in names if name in os.environ}
    if "PYTHONPATH" in passed:  # a task has another working folder
        passed["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, filter(None, passed["PYTHONPATH"].split(":"))))
    return passed | _FIXED_VARIABLES
