"""The hashes and formats of input files. A file is read for them once, and again only when it has changed."""

import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from llm_foundry.shared.inputs.sources import COMPRESSED_ENDINGS, FORMATS, WHOLE, Source, format_by_name, open_raw
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import HASHED_WHOLE_BYTES, digest, sampled_hash
from llm_foundry.shared.utils.hashes import content_hash, is_settled, recall, remember, stamp, stream_hash
from llm_foundry.shared.utils.remote_fs import canonical, file_system

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bz2", b"\xfd7zXZ\x00": "xz"}
# What fsspec's listings have that changes with a file, the most telling first. The first is the Hub's hash.
_VERSIONS = ("blob_id", "ETag", "etag", "md5Hash", "crc32c", "Content-MD5", "Digest", "CRC")
_TIMES = ("Last-Modified", "LastModified", "last_modified", "mtime", "updated", "modify", "created")


class File(NamedTuple):
    location: str
    name: str
    size: int
    listed: str | None = None
    """For a local copy, the `listed_version` of its original."""


def listed_version(url: str) -> str | None:
    """Return KIND=VALUE, where the value changes with a remote file. None if its host tells nothing of the sort."""
    system, path = file_system(url)
    entry = system.info(path)
    if (key := next((key for key in (*_VERSIONS, *_TIMES) if entry.get(key)), None)) is None:
        return None
    # A copy in another place has another time and maybe another tag, so those are compared within one place only.
    kind = key if key == "blob_id" else f"{key} at {digest(canonical(url).partition('?')[0])[:8]}"
    return f"{kind}={digest(str(entry[key]))}"


def inspect_source(location: str, name: str, size: int) -> Source:
    return inspect_files([File(location, name, size)])[0]


def inspect_files(files: Sequence[File]) -> list[Source]:
    """What is found is cached in one table for each folder, since a corpus may have a million small files."""
    folders = {posixpath.dirname(file.location) for file in files}
    stored = {folder: recall("files", canonical(folder or ".")) or {} for folder in folders}
    tables = {folder: dict(table) for folder, table in stored.items()}

    def inspect(file: File) -> Source:
        folder, base = posixpath.split(file.location)
        table, key = tables[folder], digest(base)  # a URL's query may be a secret
        if (local := _local_path(file.location)) is None:
            file = file._replace(listed=listed_version(file.location))
        version = stamp(local) if local else file.listed and [file.size, file.listed]
        if key in table and table[key][0] == version:
            return _source(file, *table[key][1:])
        can_be_cached = is_settled(version) if local and version else bool(version)
        found = _read(file, local)
        if can_be_cached:
            table[key] = [version, *found]
        return _source(file, *found)

    with ThreadPoolExecutor(8) as pool:  # on Lustre and on object stores, the time goes into waiting
        sources = list(pool.map(inspect, files))
    for folder, table in tables.items():
        if table != stored[folder]:
            remember("files", canonical(folder or "."), table)
    return sources


def _local_path(location: str) -> Path | None:
    if location.startswith(("file://", "local://")):
        return Path(canonical(location))
    return None if "://" in location else Path(location)


def _read(file: File, local: Path | None) -> tuple[str, str, str | None]:
    """Return a file's first bytes, its sampled hash, and its `content`."""
    with open_raw(file.location) as raw:
        head = raw.read(16)
        raw.seek(0)
        sampled = sampled_hash(raw, file.size)
        if file.size <= HASHED_WHOLE_BYTES:
            return head.hex(), sampled, None
        raw.seek(0)
        return head.hex(), sampled, file.listed or f"{WHOLE}={content_hash(local) if local else stream_hash(raw)}"


def _source(file: File, first_bytes: str, sampled: str, content: Any) -> Source:
    """Compression is told by content, since browsers unpack silently."""
    head = bytes.fromhex(first_bytes)
    if head[:3] == b"BZh":  # the fourth byte is a block size
        head = head[:3] + b"9" + head[4:]
    compression = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), None)
    if file.size < 4 and file.name.lower().endswith(COMPRESSED_ENDINGS):
        compression = "stub"  # what a failed download leaves
    if not (kind := format_by_name(file.name) or {b"PAR1": "parquet"}.get(head[:4], "jsonl" * (head[:1] == b"{"))):
        endings = ", ".join(f".{ending}" for ending in FORMATS)
        raise UserError(f"{file.location}: unknown format. Its name must end in one of {endings}.")
    return Source(file.location, file.name, file.size, sampled, kind, compression, content)
