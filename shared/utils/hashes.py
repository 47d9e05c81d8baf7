"""Hashes of whole files, and the cache that spares an untouched file a second read."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from llm_foundry.shared.utils.files import HASHED_WHOLE_BYTES, atomic_write, digest, get_cache_dir, identify_file


def read_cache(kind: str, key: Any) -> Any:
    """Return what `write_cache` stored, or None."""
    try:
        return json.loads((get_cache_dir() / kind / f"{digest(key)}.json").read_bytes())
    except (OSError, ValueError):
        return None


def write_cache(kind: str, key: Any, value: Any) -> None:
    """Cache something that can be computed again. A cache that cannot be written only costs time."""
    with suppress(OSError), atomic_write(get_cache_dir() / kind / f"{digest(key)}.json") as file:
        file.write(json.dumps(value).encode())


def stat_key(path: Path | str) -> list[Any]:
    """Return what any write to a file changes, and a move of its folder does not."""
    status = os.stat(path)
    return [os.path.basename(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_settled(file_stamp: list[Any]) -> bool:
    """Tell whether a further write would change the stamp. One in the same tick of the file system's clock may not."""
    changed = file_stamp[-1]
    tick = 2 * 10**9 if changed % 10**9 == 0 else 2 * 10**7  # Lustre keeps whole seconds
    return bool(time.time_ns() - changed > tick)


def hash_stream(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def compute_checksum(path: Path) -> str:
    """Read and hash all of a file."""
    before = stat_key(path)
    worth_caching = path.stat().st_size > HASHED_WHOLE_BYTES and is_settled(before)
    with path.open("rb") as file:
        found = hash_stream(file)
    if worth_caching:
        write_cache("hashes", before, found)
    return found


def store_hash(path: Path) -> None:
    """Hash a large file that the caller has just written, and that nothing else is writing to."""
    if path.stat().st_size > HASHED_WHOLE_BYTES and not lookup_hash(path):
        with path.open("rb") as file:
            write_cache("hashes", stat_key(path), hash_stream(file))


def lookup_hash(path: Path) -> str | None:
    return read_cache("hashes", stat_key(path)) or None


def hash_file(path: Path) -> str:
    """Return the hash of all of a file. A large one is read only if it was written to since the last time."""
    return lookup_hash(path) or compute_checksum(path)


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    with ThreadPoolExecutor(8) as pool:  # hashlib and the disk both let other threads run
        return dict(zip(names, pool.map(hash_file, (folder / name for name in names)), strict=True))


def forget_hash(path: Path) -> None:
    """Make the next `hash_file` read the file. A failing disk changes bytes, and leaves the times as they are."""
    with suppress(OSError):
        write_cache("hashes", stat_key(path), None)


def hash_by_identity(path: Path) -> dict[str, str]:
    """Return the entry of `StageJob.contents` for a file that the fingerprint knows by its `identify_file`."""
    return {identify_file(path): hash_file(path)}


def digest_files(paths: Iterable[Path]) -> str:
    return digest(sorted([path.name, hash_file(path)] for path in paths))


def list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (each for each in path.rglob("*") if each.is_file())
    return [each for each in found if not any(part.startswith((".", "__")) for part in each.relative_to(path).parts)]
