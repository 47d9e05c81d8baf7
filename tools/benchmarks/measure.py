"""What benchmarks share: made-up token stores, and the time and memory of a child process."""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from llm_foundry.shared.errors import FoundryError
from llm_foundry.shared.files import digest
from llm_foundry.shared.flags import OutputOptions, usable_cpus
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.stage import Job, run_stage
from llm_foundry.shared.tokens.shards import ShardWriter, token_bytes

# A child's peak starts at its parent's size, so a small process in between starts the measured one.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


def peak_mebibytes(arguments: Sequence[object]) -> float:
    """Run Python with these arguments, and return the most resident memory that one of its processes had."""
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=output, text=True)
        if result.returncode:
            output.seek(0)
            raise FoundryError(f"{arguments[0]} failed:\n{output.read()[-3000:]}")
    return int(result.stdout) / (2**20 if sys.platform == "darwin" else 2**10)


def write_store(root: Path, shards: Iterable[Sequence[Sequence[int]]], vocab_size: int) -> Path:
    """Write a token store of given ids, which belong to no real tokenizer."""
    described = {"hash": digest(vocab_size), "vocab_size": vocab_size}
    shards = list(shards)

    def work(folder: Folder) -> dict[str, Any]:
        counts = {"documents": 0, "tokens": 0}
        for number, documents in enumerate(shards):
            shard = ShardWriter(folder, f"{number:05d}", token_bytes(vocab_size), digest(vocab_size))
            with shard:
                shard.write(documents)
            counts = {name: count + getattr(shard, name) for name, count in counts.items()}
        return {"kind": "tokens", "tokenizer": described, "token_bytes": token_bytes(vocab_size), "counts": counts}

    run_stage(Job("made-up tokens", {"ids": digest(shards)}, []), OutputOptions(root), work)
    return root


def machine() -> str:
    name = platform.machine()
    if os.path.exists("/proc/cpuinfo"):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), name)
    return f"{usable_cpus()} x {name}"
