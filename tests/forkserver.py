"""Real Python processes that start at once, as forks of a server that has imported the heavy libraries.

A trainer's imports take ten seconds, and a fork a fiftieth of one. The project's own modules are not preloaded, so a
script still imports what it needs. All forks share one hash seed. A test of imports, of hash seeds or of peak memory
needs a new interpreter: `subprocess` with `helpers.command`.
"""

import gc
import multiprocessing
import multiprocessing.forkserver
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from threading import Thread
from unittest.mock import patch

PRELOADED = [
    "torch._dynamo.backends.common",
    "torch._functorch.aot_autograd",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "trl.trainer.dpo_trainer",
    "trl.trainer.grpo_trainer",
    "trl.trainer.reward_trainer",
    "trl.trainer.sft_trainer",
    "datatrove.executor.local",
    "spacy",
    "pytest",
]
# Python or a preloaded library reads these as it starts, so a fork would not see a change.
_READ_ON_IMPORT = re.compile(r"PYTHON\w+|HOME|XDG_\w+|OMP_\w+|HF_(HOME|ENDPOINT|\w*(CACHE|OFFLINE)|HUB_DISABLE_XET)")
_CONTEXT = multiprocessing.get_context("forkserver")
_server_environment = {}


def use_environment(environment):
    """Set the variables with which the server will start."""
    _server_environment.update(environment)
    _CONTEXT.set_forkserver_preload(PRELOADED)


def python(file, *words, env=None, cwd=None, stderr=subprocess.STDOUT):
    """Start `python FILE WORDS` with `env` added, and return it as a Popen whose output is piped as text.

    It is a new interpreter if a fork could not honour the environment.
    """
    words, env = [str(file), *map(str, words)], os.environ | (env or {})
    changed = {name for name, _ in env.items() ^ _server_environment.items()}
    if any(map(_READ_ON_IMPORT.fullmatch, changed)):
        pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
        return subprocess.Popen([sys.executable, *words], env=env, cwd=cwd, **pipes)
    return Fork(words, env, cwd or os.getcwd(), stderr)


class Fork:
    """A forked script, with the part of Popen's interface that tests use."""

    def __init__(self, args, env, cwd, stderr):
        with patch.dict(os.environ, _server_environment, clear=True):
            multiprocessing.forkserver.ensure_running()
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(1 if stderr == subprocess.STDOUT else 2)]
        self._process = _CONTEXT.Process(target=_run_as_main, args=(args, env, cwd, pipes[0][1], pipes[-1][1]))
        self._process.start()
        self.args, self.pid, self._outputs = args, self._process.pid, [Future() for _ in pipes]
        for (reader, writer), output in zip(pipes, self._outputs, strict=True):
            writer.close()
            Thread(target=_read_to_end, args=(reader, output), daemon=True).start()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=None):
        """Return stdout and stderr, once the process and all children that share its pipes have ended."""
        stdout, stderr, *_ = *(output.result(timeout) for output in self._outputs), None
        self._process.join(timeout)
        return stdout, stderr

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def kill_all():
    """Kill the forks that failed tests left running, for which multiprocessing would wait at exit."""
    for process in multiprocessing.active_children():
        process.kill()


def _read_to_end(reader, output):
    with reader, open(reader.fileno(), errors="replace", closefd=False) as file:
        output.set_result(file.read())


def _run_as_main(words, env, cwd, stdout, stderr):
    gc.freeze()  # a collection would copy every page of the server
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    stdout.close()
    stderr.close()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)  # or a data loader's workers would start a server of their own
    tempfile.tempdir = None  # it remembers TMPDIR
    sys.dont_write_bytecode = False  # the server inherits -B, which conftest.py cannot take back
    sys.argv, sys.path[0] = words, str(Path(words[0]).parent)
    runpy.run_path(words[0], run_name="__main__")
