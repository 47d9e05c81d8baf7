"""The hashes, formats and encodings of input files. A file is read for them again only when it has changed.

A remote file is known by the hash, ETag or time that its host lists, and is read whole at each start if there is none.
Of a text file on the Hub, the first 5 MiB are read once, for its encoding.
"""

import io
import posixpath
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from llm_foundry.shared.inputs.rows import DamagedFile, detect_damage
from llm_foundry.shared.inputs.sources import (
    COMPRESSED_ENDINGS,
    FORMATS,
    TEXT_FORMATS,
    WHOLE,
    InputFile,
    decompress,
    guess_format,
    open_raw,
)
from llm_foundry.shared.inputs.stored_hashes import StoredHashes
from llm_foundry.shared.utils.decoding import AUTO, SAMPLE_BYTES, UTF8, detect_bom, detect_encoding
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import HASHED_WHOLE_BYTES, digest, hash_samples
from llm_foundry.shared.utils.hashes import hash_file, hash_stream, is_settled, read_cache, stat_key, write_cache
from llm_foundry.shared.utils.remote_fs import canonical_url, open_fs

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2", b"\xfd7zXZ\x00": "xz"}
# What fsspec's listings have that changes with a file, the most telling first. The first is git's, on the Hub.
_VERSIONS = ("blob_id", "ETag", "etag", "md5Hash", "crc32c", "Content-MD5", "Digest", "CRC")
_TIMES = ("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "modify", "created")


class FileRef(NamedTuple):
    """A file that is still to be inspected."""

    location: str
    name: str
    size: int
    listed: str | None = None
    """For a local copy, the `get_remote_version` of its original."""
    encoding: str | None = AUTO
    """The value of --encoding. None for a stage's file, which is UTF-8 whatever that says."""


def get_remote_version(url: str) -> str | None:
    """Return KIND=VALUE, where the value changes with a remote file. None if its host tells nothing of the sort."""
    system, path = open_fs(url)
    entry = system.info(path)
    if large := entry.get("lfs"):  # on the Hub
        return f"{WHOLE}={large.sha256[:32]}"
    if (key := next((key for key in (*_VERSIONS, *_TIMES) if entry.get(key)), None)) is None:
        return None
    # A copy in another place has another time and maybe another tag, so those are compared within one place only.
    kind = key if key == "blob_id" else f"{key} at {digest(canonical_url(url).partition('?')[0])[:8]}"
    return f"{kind}={digest(str(entry[key]))}"


def inspect_source(location: str, name: str, size: int) -> InputFile:
    return inspect_files([FileRef(location, name, size)])[0]


def inspect_files(files: Sequence[FileRef], hashes: StoredHashes | None = None) -> list[InputFile]:
    """Hash files and detect how to read them. The cache has one table per folder, for corpora of a million files.

    Without an output's `hashes`, every large file is known by samples.
    """
    keys = {folder: _get_table_key(folder) for folder in {posixpath.dirname(file.location) for file in files}}
    stored = {key: read_cache("files", key) or {} for key in keys.values()}
    tables = {key: dict(table) for key, table in stored.items()}

    def inspect(file: FileRef) -> InputFile:
        with _Inspection(file, tables[keys[posixpath.dirname(file.location)]]) as inspection:
            return inspection.describe(hashes)

    try:
        with ThreadPoolExecutor(8) as pool:  # on Lustre and on object stores, the time goes into waiting
            return list(pool.map(inspect, files))
    finally:  # what was read before a failure is not read again
        for key, table in tables.items():
            if table != stored[key]:
                write_cache("files", key, table)


def _get_table_key(folder: str) -> str:
    """A Hub folder has one table for all its commits, since each entry has its file's version."""
    return re.sub(r"^(hf://[^@]*)@[^/]*", r"\1", canonical_url(folder or "."))


def _local_path(location: str) -> Path | None:
    if location.startswith(("file://", "local://")):
        return Path(canonical_url(location))
    return None if "://" in location else Path(location)


class _Inspection(ExitStack):
    """Describes one file, and reads only what neither its listing nor its folder's cached `table` tells."""

    def __init__(self, file: FileRef, table: dict[str, Any]) -> None:
        super().__init__()
        self.local, self.table = _local_path(file.location), table
        self.file = file = file if self.local else file._replace(listed=get_remote_version(file.location))
        self.version = stat_key(self.local) if self.local else [file.size, file.listed]
        self.can_be_cached = is_settled(self.version) if self.local else bool(file.listed)

    def __enter__(self) -> "_Inspection":
        return self

    def describe(self, hashes: StoredHashes | None) -> InputFile:
        file, name = self.file, posixpath.basename(self.file.location)
        kind, _, listed = (file.listed or "").partition("=")
        is_large = file.size > HASHED_WHOLE_BYTES
        if kind == WHOLE and (hashes and hashes.allows(file.size, listed) if is_large else not self.local):
            source = _make_source(file, self._tell_head(name), listed, file.listed if is_large else None)
        else:
            source = _make_source(file, *self._get_cached(name, self._hash))
            if hashes and hashes.has(file.size, checksum := source.checksum()):
                source = replace(source, hash=str(checksum))
        if (given := file.encoding) is None or source.format not in TEXT_FORMATS:
            return source
        encoding, is_guessed = self._get_cached([name, given], lambda: self._find_encoding(source, given))
        return replace(source, encoding=encoding, is_guessed=is_guessed)

    def _get_cached(self, name: Any, read: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        key = digest(name)  # a URL's query may be a secret
        if key in self.table and self.table[key][0] == self.version:
            return list(self.table[key][1:])
        found = read()
        if self.can_be_cached:
            self.table[key] = [self.version, *found]
        return found

    @cached_property
    def _raw(self) -> BinaryIO:
        """The file, of which one request fetches all that `_find_encoding` needs, or all if it is small."""
        needs_text = self.file.encoding is not None and guess_format(self.file.name) in (None, *TEXT_FORMATS)
        raw = self.enter_context(open_raw(self.file.location, SAMPLE_BYTES + (1 << 20) if needs_text else 0))
        return raw if self.local or self.file.size > 2 * HASHED_WHOLE_BYTES else io.BytesIO(raw.read())

    def _read_head(self) -> str:
        self._raw.seek(0)
        return self._raw.read(16).hex()

    def _tell_head(self, name: str) -> str:
        """Return first bytes that show the file's compression. A Parquet file's name tells them, and so does ours."""
        if guess_format(name) == "parquet" and not name.lower().endswith(COMPRESSED_ENDINGS):
            return b"PAR1".hex()
        if self.file.encoding is None and name.endswith(".jsonl.gz"):
            return b"\x1f\x8b".hex()
        return str(self._get_cached([name], lambda: [self._read_head()])[0])

    def _hash(self) -> tuple[str, str, str | None]:
        """Return the file's first bytes, its sampled hash, and its `content`."""
        file, head = self.file, self._read_head()
        if self.local or isinstance(self._raw, io.BytesIO):
            self._raw.seek(0)
            sampled = hash_samples(self._raw, file.size)
        else:
            with open_raw(file.location, read_ahead=0) as raw:
                sampled = hash_samples(raw, file.size)
        if file.size <= HASHED_WHOLE_BYTES or file.listed:
            return head, sampled, file.listed if file.size > HASHED_WHOLE_BYTES else None
        if self.local:
            return head, sampled, f"{WHOLE}={hash_file(self.local)}"
        with open_raw(file.location) as raw:
            return head, sampled, f"{WHOLE}={hash_stream(raw)}"

    def _find_encoding(self, source: InputFile, given: str) -> tuple[str, bool]:
        """Return the file's encoding, and whether that is a guess."""
        head = bytearray()
        self._raw.seek(0)
        # Damage is left for the reader to report, after the records before it.
        with suppress(DamagedFile), detect_damage(), decompress(self._raw, source.compression) as stream:
            while len(head) < (SAMPLE_BYTES if given == AUTO else 4) and (block := stream.read(1 << 16)):
                head += block
        if (marked := detect_bom(bytes(head[:4]))) or given != AUTO:
            return marked or given, False
        return (guess := detect_encoding(bytes(head))), guess != UTF8


def _make_source(file: FileRef, first_bytes: str, sampled: str, content: Any) -> InputFile:
    """Describe a file. Its compression is told by content, since browsers unpack silently."""
    head = bytes.fromhex(first_bytes)
    if head[:3] == b"BZh":  # the fourth byte is a block size
        head = head[:3] + b"9" + head[4:]
    compression = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    if file.size < 4 and file.name.lower().endswith(COMPRESSED_ENDINGS):
        compression = "stub"  # what a failed download leaves
    if not (kind := guess_format(file.name) or {b"PAR1": "parquet"}.get(head[:4], "jsonl" * (head[:1] == b"{"))):
        endings = ", ".join(f".{ending}" for ending in FORMATS)
        raise UserError(f"{file.location}: unknown format. Its name must end in one of {endings}.")
    return InputFile(file.location, file.name, file.size, sampled, kind, compression, content)
