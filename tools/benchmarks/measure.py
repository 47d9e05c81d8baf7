"""What benchmarks share: running scripts, reading their rows, and measuring a child process's memory."""

import gzip
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llm_foundry.shared.scheduler.environment import count_cpus, find_free_port
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.tools.pipeline.scripts import Script

# A child's peak starts at its parent's size, so a small process in between starts the measured one.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def measure_peak_memory(arguments: Sequence[object], python: str = sys.executable, name: str = "") -> float:
    """Run Python with these arguments, and return the most resident MiB that one of its processes had."""
    command = [sys.executable, "-c", _LAUNCHER, python, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=output, text=True)
        if result.returncode:
            output.seek(0)
            raise FoundryError(f"{name or arguments[0]} failed:\n{output.read()[-3000:]}")
    return int(result.stdout) / (2**20 if sys.platform == "darwin" else 2**10)


def time_process(*arguments: object) -> tuple[float, float]:
    """Run Python with these arguments, and return its seconds on the clock and of CPU, with its children's."""
    started, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        raise FoundryError(f"A measured process failed:\n{result.stderr[-3000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def read_rows(*paths: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for path in paths for line in gzip.decompress(path.read_bytes()).split(b"\n") if line]


def get_torchrun_args(ranks: int) -> list[object]:
    """Return the arguments with which Python starts a script on ranks that meet on loopback."""
    meeting = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting]


def describe_machine() -> str:
    name = platform.machine()
    if os.path.exists("/proc/cpuinfo"):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), name)
    return f"{count_cpus()} x {name}"


def run_script(name: str, **flags: object) -> None:
    """Run one of the project's scripts in this process."""
    words: list[object] = []
    for flag, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"--{flag.replace('_', '-')}", *values]
    Script(f"{name}.py").run(*words)


def to_overrides(section: str, **values: object) -> list[str]:
    """Return what follows `--set`."""
    return [f"{section}.{key}={value}" for key, value in values.items()]
