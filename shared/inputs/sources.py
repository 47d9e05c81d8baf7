"""One input file: its identity, its format, and its bytes."""

import bz2
import gzip
import io
import lzma
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO

import fsspec
import pyarrow

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import sampled_hash

FORMATS = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "csv": "csv",
    "tsv": "csv",
    "txt": "text",
    "text": "text",
    "md": "text",
    "rst": "text",
    "pdf": "pdf",
    "warc": "warc",
    "wet": "warc",
}
_COMPRESSED_ENDINGS = ("gz", "gzip", "zst", "zstd", "bz2", "xz")
_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2", b"\xfd7zXZ\x00": "xz"}


@dataclass(frozen=True)
class Source:
    location: str
    """A local path or a URL. It is no part of the identity."""
    name: str
    """The path below the input that it was found in."""
    size: int
    hash: str
    format: str
    compression: str | None

    def identity(self) -> dict[str, Any]:
        return {"name": self.name, "size": self.size, "hash": self.hash}


def file_system(location: str) -> tuple[Any, str]:
    """Return fsspec's file system for a location, and the path within it."""
    if "://" not in location:
        return fsspec.filesystem("file"), location
    try:
        system, path = fsspec.core.url_to_fs(location)
    except (ValueError, ImportError) as error:
        raise UserError(f"{location} cannot be opened: {error}.") from None
    return system, path


def canonical(location: str) -> str:
    """Return one spelling for all that name the same place. For a place on this machine, it is the real path."""
    location = location.rsplit("::", 1)[-1] if "://" in location else location  # the end of a chain holds the bytes
    if location.startswith(("http://", "https://")):
        return location
    system, path = file_system(location)
    protocol = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    if protocol == "file":
        return os.path.realpath(os.path.expanduser(path))
    return f"{protocol}://{system.storage_options.get('host', '')}{posixpath.normpath('/' + path.lstrip('/'))}"


def open_raw(location: str) -> BinaryIO:
    if "://" not in location:
        return open(location, "rb")
    system, path = file_system(location)
    file: BinaryIO = system.open(path, "rb")
    return file


def format_by_name(name: str) -> str | None:
    endings = name.lower().rsplit("/", 1)[-1].split(".")[1:]
    if endings and endings[-1] in _COMPRESSED_ENDINGS:
        endings.pop()
    return FORMATS.get(endings[-1]) if endings else None


def inspect_source(location: str, name: str, size: int) -> Source:
    """Hash a file and find its format. Compression is told by content, since browsers unpack silently."""
    with open_raw(location) as file:
        head = file.read(16)
        file.seek(0)
        content_hash = sampled_hash(file, size)
    if head[:3] == b"BZh":  # the fourth byte is a block size
        head = head[:3] + b"9" + head[4:]
    compression = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    if size < 4 and name.lower().endswith(_COMPRESSED_ENDINGS):
        compression = "stub"  # what a failed download leaves
    if not (kind := format_by_name(name) or {b"PAR1": "parquet"}.get(head[:4], "jsonl" * (head[:1] == b"{"))):
        endings = ", ".join(f".{ending}" for ending in FORMATS)
        raise UserError(f"{location}: unknown format. Its name must end in one of {endings}.")
    return Source(location, name, size, content_hash, kind, compression)


@contextmanager
def unpacked(raw: BinaryIO, compression: str | None) -> Iterator[Any]:
    """Decompress a stream. Each of these readers raises on a stream that is cut short."""
    if compression == "stub":
        raise EOFError("the file is too short to be compressed data")
    if compression == "zstd":  # the zstandard package takes a cut stream for a whole one
        with pyarrow.CompressedInputStream(Window(raw), "zstd") as stream:
            yield stream
    elif compression:
        openers: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}
        with openers[compression](raw) as stream:
            yield stream
    else:
        yield raw


class Window(io.RawIOBase):
    """The next `size` bytes of any readable stream, or all of them, as a stream that `io` can wrap."""

    def __init__(self, stream: Any, size: int | None = None) -> None:
        self._stream, self._left = stream, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer) if self._left is None else min(len(buffer), self._left))
        if self._left is not None:
            self._left -= len(data)
        buffer[: len(data)] = data
        return len(data)
