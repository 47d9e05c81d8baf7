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

from llm_foundry.shared.utils.files import HASHED_WHOLE_BYTES, atomic_write, cache_folder, digest, file_identity


def recall(kind: str, key: Any) -> Any:
    """Return what `remember` stored, or None."""
    try:
        return json.loads((cache_folder() / kind / f"{digest(key)}.json").read_bytes())
    except (OSError, ValueError):
        return None


def remember(kind: str, key: Any, value: Any) -> None:
    """Cache something that can be computed again. A cache that cannot be written only costs time."""
    with suppress(OSError), atomic_write(cache_folder() / kind / f"{digest(key)}.json") as file:
        file.write(json.dumps(value).encode())


def stamp(path: Path | str) -> list[Any]:
    """Return what any write to a file changes, and a move of its folder does not."""
    status = os.stat(path)
    return [os.path.basename(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_settled(file_stamp: list[Any]) -> bool:
    """Tell whether a further write would change the stamp. One in the same tick of the file system's clock may not."""
    changed = file_stamp[-1]
    tick = 2 * 10**9 if changed % 10**9 == 0 else 2 * 10**7  # Lustre keeps whole seconds
    return bool(time.time_ns() - changed > tick)


def stream_hash(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def checksum(path: Path) -> str:
    """Read and hash all of a file."""
    before = stamp(path)
    worth_caching = path.stat().st_size > HASHED_WHOLE_BYTES and is_settled(before)
    with path.open("rb") as file:
        found = stream_hash(file)
    if worth_caching:
        remember("hashes", before, found)
    return found


def cache_hash(path: Path) -> None:
    """Hash a large file that the caller has just written, and that nothing else is writing to."""
    if path.stat().st_size > HASHED_WHOLE_BYTES and not cached_hash(path):
        with path.open("rb") as file:
            remember("hashes", stamp(path), stream_hash(file))


def cached_hash(path: Path) -> str | None:
    return recall("hashes", stamp(path)) or None


def content_hash(path: Path) -> str:
    """Return the hash of all of a file. A large one is read only if it was written to since the last time."""
    return cached_hash(path) or checksum(path)


def content_hashes(folder: Path, names: Iterable[str]) -> dict[str, str]:
    names = list(names)
    with ThreadPoolExecutor(8) as pool:  # hashlib and the disk both let other threads run
        return dict(zip(names, pool.map(content_hash, (folder / name for name in names)), strict=True))


def forget_hash(path: Path) -> None:
    """Make the next `content_hash` read the file. A failing disk changes bytes, and leaves the times as they are."""
    with suppress(OSError):
        remember("hashes", stamp(path), None)


def file_content(path: Path) -> dict[str, str]:
    """Return the entry of `Job.contents` for a file that the fingerprint knows by its `file_identity`."""
    return {file_identity(path): content_hash(path)}


def files_hash(paths: Iterable[Path]) -> str:
    return digest(sorted([path.name, content_hash(path)] for path in paths))


def files_below(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (each for each in path.rglob("*") if each.is_file())
    return [each for each in found if not any(part.startswith((".", "__")) for part in each.relative_to(path).parts)]
