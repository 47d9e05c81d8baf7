"""Made-up token stores, for benchmarks and tests."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.shards import DOCUMENT_END, ShardWriter, get_token_bytes
from llm_foundry.shared.utils.files import digest


def write_store(root: Path, shards: Iterable[Sequence[Sequence[int]]], vocab_size: int) -> Path:
    """Write a token store of given ids, which belong to no real tokenizer."""
    shards = list(shards)

    def write(folder: OutputDir) -> dict[str, int]:
        counts = {"documents": 0, "tokens": 0}
        for number, documents in enumerate(shards):
            shard = ShardWriter(folder, f"{number:05d}", get_token_bytes(vocab_size), digest(vocab_size))
            with shard:
                shard.write(documents, keys=[hash(tuple(ids)) % 2**64 for ids in documents])
            counts = {name: count + getattr(shard, name) for name, count in counts.items()}
        return counts

    return _write_stage(root, digest(shards), vocab_size, write)


def write_sparse_store(root: Path, shards: int, documents: int, length: int, vocab_size: int) -> Path:
    """Write a store whose tokens are all 0 and take no room on disk. Each shard has `documents` of `length`."""
    lengths = (np.full(documents, length) for _ in range(shards))
    return _write_sparse(root, digest([shards, documents, length]), vocab_size, lengths)


def write_lengths(root: Path, documents: int) -> Path:
    """Write a sparse store with log-normal lengths, as on the web: a median of 400 tokens and a long tail."""
    rng, per_shard = np.random.default_rng(0), 1_000_000
    sizes = (min(per_shard, documents - done) for done in range(0, documents, per_shard))
    lengths = (rng.lognormal(6, 1, size).astype(np.int64) + 1 for size in sizes)
    return _write_sparse(root, digest(documents), 32_000, lengths)


def _write_sparse(root: Path, identity: str, vocab_size: int, shards: Iterable[NDArray[np.int64]]) -> Path:
    def write(folder: OutputDir) -> dict[str, int]:
        counts = {"documents": 0, "tokens": 0}
        for number, lengths in enumerate(shards):
            with folder.create(f"data/{number:05d}.ds") as file:
                file.truncate((tokens := int(lengths.sum())) * get_token_bytes(vocab_size))
            with folder.create(f"data/{number:05d}.ds.index") as file:
                file.write(lengths.cumsum().astype(DOCUMENT_END).data)
            counts = {"documents": counts["documents"] + len(lengths), "tokens": counts["tokens"] + tokens}
        return counts

    return _write_stage(root, identity, vocab_size, write)


def _write_stage(root: Path, identity: str, vocab_size: int, write: Callable[[OutputDir], dict[str, int]]) -> Path:
    tokenizer = {"hash": digest(vocab_size), "vocab_size": vocab_size}
    entries: dict[str, Any] = {"kind": "tokens", "tokenizer": tokenizer, "token_bytes": get_token_bytes(vocab_size)}
    job = StageJob("made-up tokens", {"ids": identity}, [])
    run_stage(job, OutputOptions(root), lambda folder: entries | {"counts": write(folder)})
    return root
