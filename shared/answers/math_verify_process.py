"""Math-Verify in a process of its own, which starts at the first call and lasts as long as this one.

Its own timeout is an alarm, which works only on the main thread and cannot interrupt the arithmetic of a power tower.
The child is a plain subprocess, since a pool's daemonic worker may have no children through `multiprocessing`.

A comparison that passes its limits ends the child and counts as a timeout, and the next starts another. Math-Verify
gets only LaTeX from a fixed list of commands. Its parser of plain expressions, which calls `eval`, is not used.
"""

import atexit
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from llm_foundry.shared.answers.numbers import WorkLimitExceeded
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.install import install_command
from llm_foundry.shared.utils.requirements import installed_version, read_extras

CPU_SECONDS = 5.0  # for one comparison. They are not the clock's, so a busy machine changes no score.
MEMORY_BYTES = 1 << 30


@functools.cache
def require_math_verify() -> None:
    """Raise `UserError` unless Math-Verify is installed, with a parser runtime that it can use."""
    for requirement in read_extras()["math"]:
        if (version := installed_version(requirement.name)) is None or version not in requirement.specifier:
            raise UserError(
                f"Judging maths answers needs {requirement}, and {version or 'none'} is installed. "
                f"Install it with: {install_command('math')}"
            )


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def compare(self, expected: str, given: str) -> bool | None:
        """Return None for a comparison that passes the limits."""
        with self._lock:
            for _ in range(2):  # a signal to the whole job, such as Slurm's warning, ends the child too
                try:
                    if reply := self._ask(json.dumps([expected, given]).encode() + b"\n"):
                        return bool(json.loads(reply))
                except BaseException:  # or the next question would get this one's answer
                    self.stop()
                    raise
                if (code := self.stop()) == -signal.SIGPROF:
                    return None
        raise FoundryError(f"Math-Verify's process ended with code {code}.")

    def _ask(self, line: bytes) -> bytes:
        if self._process is None:
            require_math_verify()
            program = Path(__file__).with_name("math_verify_worker.py")
            command = [sys.executable, "-P", str(program), str(CPU_SECONDS), str(MEMORY_BYTES)]
            variables = os.environ | {"PYTHONHASHSEED": "0"}  # SymPy's path depends on the order of sets
            self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables)
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(line)
        if not (reply := self._process.stdout.readline()):
            self._process.wait()
        return reply

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with process:
            process.kill()
        return process.returncode

    def forget(self) -> None:
        """Leave the child to the parent of a fork. Its pipe must close here, or it would outlive that parent."""
        process, self._process, self._lock = self._process, None, threading.Lock()
        if process:
            with process:  # it is no child of this process, so nothing is waited for
                pass


_worker = _Worker()
atexit.register(_worker.stop)
os.register_at_fork(after_in_child=_worker.forget)
_compare = functools.lru_cache(maxsize=4096)(_worker.compare)  # a group of completions has few answers


def verify_with_deadline(expected: str, given: str) -> bool:
    """Tell whether Math-Verify finds two LaTeX formulas equal. Raises `WorkLimitExceeded`."""
    if (verdict := _compare(expected, given)) is None:
        raise WorkLimitExceeded
    return verdict
