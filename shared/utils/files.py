"""Durable writes and content identities."""

import errno
import glob
import gzip
import hashlib
import json
import os
import resource
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.shared.utils.errors import UserError, find_disk_full

HASHED_WHOLE_BYTES = 4 << 20
_SAMPLES, _SAMPLE_BYTES = 8, 64 << 10


def digest(value: Any) -> str:
    """Hash JSON data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def hash_samples(file: BinaryIO, size: int) -> str:
    """Hash a small file whole, and a large one at evenly spaced places from its head to its tail."""
    state = hashlib.sha256()
    if size <= HASHED_WHOLE_BYTES:
        state.update(file.read())
    else:
        for sample in range(_SAMPLES):
            file.seek((size - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            state.update(file.read(_SAMPLE_BYTES))
    return state.hexdigest()[:32]


def identify_file(path: Path) -> str:
    """Return what tells a local file's content from another's, wherever it is moved."""
    size = path.stat().st_size
    with path.open("rb") as file:
        return f"{size}:{hash_samples(file, size)}"


def find_existing_prefix(pattern: str) -> str:
    """Return the longest start of a path that exists. In a glob, its brackets are just brackets."""
    while pattern and not os.path.exists(pattern):
        pattern = os.path.dirname(pattern)
    return pattern


def escape_glob(pattern: str) -> str:
    return glob.escape(start := find_existing_prefix(pattern)) + pattern.removeprefix(start)


def fsync(path: Path) -> None:
    """Force a file, or a folder's list of names, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot sync folders
            raise
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. `scratch` must be on the same file system."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            yield file
        fsync(partial)
        partial.replace(path)
    except OSError as error:
        if find_disk_full(error):  # a failed write does not say which disk is full
            error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def open_gzip(file: BinaryIO) -> gzip.GzipFile:
    """Compress into `file` with no name and no time in the header, so that equal content gives equal bytes."""
    return gzip.GzipFile(filename="", mode="wb", compresslevel=4, fileobj=file, mtime=0)


def write_json(path: Path, value: Any, scratch: Path | None = None) -> None:
    with atomic_write(path, scratch) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def read_json(path: Path) -> Any:
    """Read a JSON file that this project wrote."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None


def allow_open_files(count: int) -> None:
    """Raise the process's limit if `count` files would come near it. It often starts at 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < count + 256:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count + 1024 if hard < 0 else min(count + 1024, hard), hard))


def get_cache_dir() -> Path:
    """Return where downloads are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-foundry"
    return Path(os.environ.get("LLM_FOUNDRY_CACHE") or default)


def is_offline() -> bool:
    """Tell whether downloads are forbidden, as they are in jobs on a cluster without the internet."""
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
