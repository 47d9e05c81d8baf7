"""The parent's side of the tasks' processes."""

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
from llm_foundry.synthetic.agents.isolation.limits import CONTAINERS, OUT_OF_MEMORY, Limits
from llm_foundry.synthetic.agents.isolation.readable import check_apart, is_inside, readable_paths
from llm_foundry.synthetic.agents.isolation.sandbox import SANDBOXES, Sandbox
from llm_foundry.synthetic.agents.toolbox import PACKAGES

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
_TRIAL_SETUP: dict[str, Any] = {"task": "", "code_tags": ["<code>", "</code>"], "max_steps": 1}
_TRIAL_SETUP["interpreter"] = {"region": "", "edition": "", "seed": ""}
_TRIAL = """<code>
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
    def __init__(self, channel: _Stream, lifeline: _Stream, limits: Limits) -> None:
        self._channel, self._lifeline, self._limits = channel, lifeline, limits
        self._last_words = ""

    async def start(self, setup: dict[str, Any]) -> None:
        try:
            await self._exchange(setup, _START_SECONDS)
        except TaskFailed as failure:  # none of the agent's code has run, so the next task would fare no better
            where = f"--container {self._limits.container}" if self._limits.container else "A task's process"
            raise FoundryError(f"{where} did not start: {self._last_words or failure.args[1]}") from None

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
            *printed, code = (await reader.read()).decode(errors="replace").split("\n")
            self._last_words = next((line.strip() for line in reversed(printed) if re.search(r"\w\w\w", line)), "")
            return int(code)
        except (ValueError, OSError):
            return None
        finally:
            writer.close()


class TaskProcesses:
    """Starts a process for each task, once `start` has been awaited. `private` must stay out of the tasks' reach."""

    def __init__(self, limits: Limits, private: Sequence[str | Path] = ()) -> None:
        self._limits, self._private, self._starting = limits, private, asyncio.Semaphore(_STARTS_AT_ONCE)
        self._forker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self.sandbox: Sandbox | None = None
        for package in ["smolagents", "psutil", *(package for group in limits.tools for package in PACKAGES[group])]:
            if not find_spec(package):
                raise ModuleNotFoundError(name=package)

    async def start(self, sandboxes: Iterable[str] = SANDBOXES) -> None:
        """Choose the first sandbox that passes a trial on this machine."""
        self.close()
        if self._limits.guard and not self._limits.container:
            readable, faults = self._readable(), []
            for name in sandboxes:
                try:
                    self._start_forker(Sandbox.find(name, readable))
                    await self._try_sandbox()
                    return log.info(f"The agent's code is confined by {name}.")
                except (OSError, FoundryError, TaskFailed) as fault:
                    faults.append(f"{name}: {str(fault.args[-1]).rstrip('.')}")
                    self.close()
            message = "No sandbox works on this machine, so the agent's code could read and destroy your files"
            message += f" ({'; '.join(faults)})."
            if not self._limits.allow_unconfined:
                remedy = "Install bubblewrap or Apptainer, use --container, or accept the risk with --allow-unconfined."
                raise UserError(f"{message} {remedy}")
            log.warning(message)
        self._start_forker(None)

    def _readable(self) -> list[str]:
        readable = readable_paths(self._limits.libraries)
        check_apart([*self._private, Path.cwd(), os.path.expanduser("~"), tempfile.gettempdir()], readable)
        for folder in filter(os.path.isdir, environment(self._limits).get("PYTHONPATH", "").split(os.pathsep)):
            if not is_inside(folder, readable) and Path(folder).resolve() != ROOT:
                log.warning(f"The agent's code cannot import from {folder} on PYTHONPATH, unless --libraries names it.")
        return readable

    async def _try_sandbox(self) -> None:
        with tempfile.NamedTemporaryFile(prefix="foundry-trial-") as outside:
            async with self.task(_TRIAL_SETUP) as process:
                report = await process.step(_TRIAL.format(outside=outside.name))
        if "answer" not in report:
            raise FoundryError((report["error"] or "it let the code read a file outside its folder").splitlines()[-1])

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
        assert self._forker
        (channel, far_channel), (lifeline, far_lifeline) = socket.socketpair(), socket.socketpair()
        with far_channel, far_lifeline, contextlib.suppress(ConnectionError):  # which `start` then reports
            socket.send_fds(self._forker[1], [b"."], [far_channel.fileno(), far_lifeline.fileno()])
        return TaskProcess(await _stream(channel), await _stream(lifeline), self._limits)

    def _start_forker(self, sandbox: Sandbox | None) -> None:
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
        self._forker, self.sandbox = (forker, ours), sandbox
        settings = [dataclasses.asdict(self._limits), sandbox and dataclasses.asdict(sandbox)]
        ours.sendall(json.dumps(settings).encode() + b"\n")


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
