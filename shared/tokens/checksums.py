"""Files with a checksum for each block, so that any range can be checked as it is read.

`NAME.crc32` holds the CRC-32 of each 4 KiB of `NAME`, as uint32. The file itself stays a plain array.
"""

import functools
import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.hashes import forget_hash

BLOCK_BYTES = 4096  # a page, which is the least that a read costs anyway
CRC_SUFFIX, _CRC_BYTES = ".crc32", 4


def _crcs(data: bytes) -> bytes:
    view = memoryview(data)
    blocks = range(0, len(data), BLOCK_BYTES)
    return b"".join([zlib.crc32(view[at : at + BLOCK_BYTES]).to_bytes(_CRC_BYTES, "little") for at in blocks])


class BlockWriter:
    """Writes an array's file, and the checksums of its blocks."""

    def __init__(self, file: BinaryIO, crcs: BinaryIO) -> None:
        self._file, self._crcs, self._open_block = file, crcs, b""

    def write(self, items: NDArray[Any]) -> None:
        self._file.write(data := items.tobytes())
        data = self._open_block + data
        whole = len(data) - len(data) % BLOCK_BYTES
        self._crcs.write(_crcs(data[:whole]))
        self._open_block = data[whole:]

    def finish(self) -> None:
        self._crcs.write(_crcs(self._open_block))


@contextmanager
def create_with_checksums(folder: OutputDir, name: str) -> Iterator[BlockWriter]:
    with folder.create(name) as file, folder.create(name + CRC_SUFFIX) as crcs:
        yield (writer := BlockWriter(file, crcs))
        writer.finish()


class _Descriptor:
    """Closed by its last user, which may be another thread than the one that drops it from the cache."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)


@functools.lru_cache(maxsize=512)  # a store may have 100,000 shards, and a process 1,024 open files
def _open_cached(path: str, version: str) -> _Descriptor:
    return _Descriptor(path)


@dataclass(frozen=True, slots=True)
class ArrayFile:
    """An array in a stage's folder. It is read and not mapped, so that waiting for a disk never holds the GIL."""

    path: str
    dtype: np.dtype[Any]
    version: str
    """Tells it from a file that had the path before."""
    has_crcs: bool
    script: str

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, name: str, dtype: np.dtype[Any]) -> "ArrayFile":
        version = manifest.get("checksums", {}).get(name, manifest["fingerprint"])
        return cls(f"{folder}/{name}", dtype, version, name + CRC_SUFFIX in manifest["files"], manifest["script"])

    def read(self, first: int, count: int) -> NDArray[Any]:
        """Return `count` items, read-only, once the blocks that hold them have passed their check."""
        start, end = first * self.dtype.itemsize, (first + count) * self.dtype.itemsize
        block, stop = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        data = self._bytes(self.path, block * BLOCK_BYTES, stop * BLOCK_BYTES)
        if block * BLOCK_BYTES + len(data) < end or (
            self.has_crcs and _crcs(data) != self._bytes(self.path + CRC_SUFFIX, block * _CRC_BYTES, stop * _CRC_BYTES)
        ):
            raise self._damaged(block * BLOCK_BYTES, stop * BLOCK_BYTES)
        return np.frombuffer(data, self.dtype, count, start % BLOCK_BYTES)

    def _bytes(self, path: str, start: int, end: int) -> bytes:
        file = _open_cached(path, self.version)
        return os.pread(file.number, end - start, start)

    def _damaged(self, start: int, end: int) -> UserError:
        _open_cached.cache_clear()
        for path in (self.path, self.path + CRC_SUFFIX):
            forget_hash(Path(path))
        return UserError(
            f"{self.path} is damaged: bytes {start:,} to {end:,} are not those that were written. "
            f"Restore it and its {CRC_SUFFIX} file from a copy, or run {self.script} again with --overwrite."
        )
