"""What benchmarks share: made-up token stores, and the time and memory of a child process."""

import gzip
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.scheduler.environment import usable_cpus
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.shards import DOCUMENT_END, ShardWriter, token_bytes
from llm_foundry.shared.utils.errors import FoundryError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.ports import find_free_port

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


def rows_in(*paths: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for path in paths for line in gzip.decompress(path.read_bytes()).split(b"\n") if line]


def write_store(root: Path, shards: Iterable[Sequence[Sequence[int]]], vocab_size: int) -> Path:
    """Write a token store of given ids, which belong to no real tokenizer."""
    shards = list(shards)

    def write(folder: OutputDir) -> dict[str, int]:
        counts = {"documents": 0, "tokens": 0}
        for number, documents in enumerate(shards):
            shard = ShardWriter(folder, f"{number:05d}", token_bytes(vocab_size), digest(vocab_size))
            with shard:
                shard.write(documents, keys=[hash(tuple(ids)) % 2**64 for ids in documents])
            counts = {name: count + getattr(shard, name) for name, count in counts.items()}
        return counts

    return _store(root, digest(shards), vocab_size, write)


def write_sparse_store(root: Path, shards: int, documents: int, length: int, vocab_size: int) -> Path:
    """Write a store whose tokens are all 0 and take no room on disk. Each shard has `documents` of `length`."""
    lengths = (np.full(documents, length) for _ in range(shards))
    return _sparse_store(root, digest([shards, documents, length]), vocab_size, lengths)


def write_lengths(root: Path, documents: int) -> Path:
    """Write a sparse store with log-normal lengths, as on the web: a median of 400 tokens and a long tail."""
    rng, per_shard = np.random.default_rng(0), 1_000_000
    sizes = (min(per_shard, documents - done) for done in range(0, documents, per_shard))
    lengths = (rng.lognormal(6, 1, size).astype(np.int64) + 1 for size in sizes)
    return _sparse_store(root, digest(documents), 32_000, lengths)


def _sparse_store(root: Path, identity: str, vocab_size: int, shards: Iterable[NDArray[np.int64]]) -> Path:
    def write(folder: OutputDir) -> dict[str, int]:
        counts = {"documents": 0, "tokens": 0}
        for number, lengths in enumerate(shards):
            with folder.create(f"data/{number:05d}.ds") as file:
                file.truncate((tokens := int(lengths.sum())) * token_bytes(vocab_size))
            with folder.create(f"data/{number:05d}.ds.index") as file:
                file.write(lengths.cumsum().astype(DOCUMENT_END).data)
            counts = {"documents": counts["documents"] + len(lengths), "tokens": counts["tokens"] + tokens}
        return counts

    return _store(root, identity, vocab_size, write)


def _store(root: Path, identity: str, vocab_size: int, write: Callable[[OutputDir], dict[str, int]]) -> Path:
    tokenizer = {"hash": digest(vocab_size), "vocab_size": vocab_size}
    entries: dict[str, Any] = {"kind": "tokens", "tokenizer": tokenizer, "token_bytes": token_bytes(vocab_size)}
    job = StageJob("made-up tokens", {"ids": identity}, [])
    run_stage(job, OutputOptions(root), lambda folder: entries | {"counts": write(folder)})
    return root


def torchrun(ranks: int) -> list[object]:
    """Return the arguments with which Python starts a script on ranks that meet on loopback."""
    meeting = ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting]


def machine() -> str:
    name = platform.machine()
    if os.path.exists("/proc/cpuinfo"):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), name)
    return f"{usable_cpus()} x {name}"
