"""Hashes of whole files. A sampled hash would miss a change to one tensor, or to one answer."""

import hashlib
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from llm_foundry.shared.files import HASHED_WHOLE_BYTES, atomic_write, cache_folder, digest

_CLOCK_GRAIN_SECONDS = 2  # within it, a second change to a file may leave its times as they are


def hash_memo(path: Path) -> Path:
    """A large file's hash is remembered here until the file is written to, so that a second run need not read it."""
    status = path.stat()
    stamp = [str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return cache_folder() / "hashes" / digest(stamp)


def content_hash(path: Path) -> str:
    status, memo = path.stat(), hash_memo(path)
    settled = status.st_size > HASHED_WHOLE_BYTES and time.time() - status.st_ctime > _CLOCK_GRAIN_SECONDS
    if settled and memo.is_file():
        return memo.read_text()
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    if settled:
        with suppress(OSError), atomic_write(memo) as out:  # a cache that cannot be written only costs time
            out.write(found.encode())
    return found


def files_hash(paths: Iterable[Path]) -> str:
    return digest(sorted([path.name, content_hash(path)] for path in paths))


def files_below(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = (each for each in path.rglob("*") if each.is_file())
    return [each for each in found if not any(part.startswith((".", "__")) for part in each.relative_to(path).parts)]
