"""The pages of a WARC or WET file. Every page is yielded or refused with a reason, and none can exhaust memory.

What passes is as in datatrove's WarcReader. That reader takes a cut file for a whole one, and unpacks a page of any
size.

Where an archive records no payload types, HTML is known by `Content-Type` and its first tags, and not by libmagic.
"""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed
from warcio.statusandheaders import StatusAndHeadersParser, StatusAndHeadersParserException

from llm_foundry.data.cc.pages import bodies, markup, migration
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.inputs.rows import DamagedFile, detect_damage
from llm_foundry.shared.inputs.sources import InputFile, decompress, open_raw
from llm_foundry.shared.utils.download import PLAIN_CLIENT, HttpClient, RangesNotServed, RemoteFile, ResumableDownload

_MOST_HEADER_BYTES = 1 << 20
STREAMED_BLOCK_BYTES = 32 << 20
_PAGE_TYPES = ("response", "conversion", "resource", "warcinfo")
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_LOOKS_LIKE_HTML = re.compile(rb"<(!doctype\s+html|html|head|body|title)\b", re.IGNORECASE)
_CRAWL = re.compile(r"CC-MAIN-\d{4}-\d{2}(?!\d)")


@dataclass(slots=True)
class WarcPage:
    """A page from an archive, with the reason if it is rejected unread."""

    record: Record
    """Its text is the page's HTML, or the plain text of a WET record."""
    reject_reason: str | None = None
    is_html: bool = True
    headers: list[tuple[str, str]] = field(default_factory=list)
    """Those that `PageMarkup` takes."""


class _GuardedStream:
    """A stream for warcio, which by itself would swallow the error of a cut file and read a header for ever."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._position = stream, 0
        self._limit = _MOST_HEADER_BYTES
        self._cut: EOFError | None = None

    def allow(self, size: int) -> None:
        self._limit = self._position + size + _MOST_HEADER_BYTES

    def read(self, size: int) -> bytes:
        with detect_damage():
            data = self._read_up_to_cut(size)
        if (position := self._position + len(data)) > self._limit:
            raise DamagedFile(f"a record's header is longer than {_MOST_HEADER_BYTES >> 20} MiB")
        self._position = position
        return data

    def _read_up_to_cut(self, size: int) -> bytes:
        """Hand over what precedes a cut before its error. A wrong checksum, which faults those bytes, fails at once."""
        data, read = b"", getattr(self._stream, "read1", self._stream.read)
        try:
            while not self._cut and len(data) < size and (piece := read(size - len(data))):
                data += piece
        except EOFError as cut:
            self._cut = cut
        if self._cut and not data:
            raise self._cut
        return data

    def tell(self) -> int:
        return self._position


def _open_archive(location: str, client: HttpClient | None) -> tuple[Any, RemoteFile | ResumableDownload | None]:
    if client:  # a block at a time, so that hundreds of tasks can share a few connections
        with suppress(RangesNotServed):  # a plain mirror can only send the whole
            file = RemoteFile(location, client)
            return io.BufferedReader(file, min(file.size + 1, STREAMED_BLOCK_BYTES)), file
    if location.startswith(("http://", "https://")):
        return io.BufferedReader(stream := ResumableDownload(location, client=client or PLAIN_CLIENT), 1 << 20), stream
    return open_raw(location), None


def read_pages(
    source: InputFile,
    most_bytes: int,
    advance: Advance = lambda share: None,
    old_rules: bool = False,
    client: HttpClient | None = None,
) -> Iterator[WarcPage]:
    """Yield an archive's pages. Raises `DamagedFile` where the rest of the file cannot be read."""
    crawl = match[0] if (match := _CRAWL.search(source.name)) else None
    entries = read_entries(source, lambda entry: entry.rec_type in _PAGE_TYPES, most_bytes, advance, client)
    with detect_damage():
        for number, entry, body in entries:
            if entry.rec_type == "warcinfo":
                crawl = match[0] if (match := _CRAWL.search((body or b"").decode("latin-1"))) else crawl
            else:
                yield _parse_page(entry, body, most_bytes, source, number, crawl, old_rules)


def read_entries(
    source: InputFile,
    is_wanted: Callable[[Any], bool],
    most_bytes: int,
    advance: Advance,
    client: HttpClient | None = None,
) -> Iterator[tuple[int, Any, bytes | None]]:
    """Yield each wanted record's number, warcio's record, and its block unless that is too large."""
    raw, download = _open_archive(source.location, client)
    with detect_damage(), raw, decompress(raw, source.compression) as stream:
        try:
            for number, entry in enumerate(WARCIterator(guard := _GuardedStream(stream), no_record_parse=True)):
                if entry.length is None or not entry.rec_headers.get_header("Content-Length", "").isdecimal():
                    raise DamagedFile(f"record {number + 1} has no length")
                guard.allow(entry.length)
                wanted = is_wanted(entry)
                body = entry.raw_stream.read() if wanted and entry.length <= most_bytes else None
                while entry.raw_stream.read(1 << 20):
                    pass
                if entry.raw_stream.limit:
                    raise DamagedFile("it ends in the middle of a record")
                guard.allow(0)
                if wanted:
                    yield number, entry, body
                advance(min(raw.tell() / ((download and download.size) or max(source.size, 1)), 1))
        except ArchiveLoadFailed as error:
            raise DamagedFile(" ".join(str(error).split())[:200].encode("ascii", "backslashreplace").decode()) from None


def _parse_page(
    entry: Any, body: bytes | None, most_bytes: int, source: InputFile, number: int, crawl: str | None, old_rules: bool
) -> WarcPage:
    rules = migration if old_rules else bodies
    header = entry.rec_headers.get_header
    metadata = {"source": crawl, "url": header("WARC-Target-URI", ""), "date": header("WARC-Date", "")}
    metadata["file_path"] = header("Foundry-File-Path", source.name)
    metadata["source"] = header("Foundry-Source", crawl) or None
    metadata |= {"license": license} if (license := header("Foundry-License")) else {}
    record = Record(header("WARC-Record-ID") or f"{source.name}/{number}", "", metadata)
    is_text, declared = entry.rec_type == "conversion", header("Content-Type", "")
    identified = header("WARC-Identified-Payload-Type")
    if identified and identified not in (*_HTML_TYPES, *(["text/plain"] if is_text else [])):
        return WarcPage(record, "not_html")
    kept = []
    if body is not None and entry.rec_type == "response":
        try:
            headers = StatusAndHeadersParser([], verify=False).parse(stream := io.BytesIO(body))
            body, declared = (
                rules.unpack_body(headers, stream.read(), most_bytes),
                headers.get_header("Content-Type", ""),
            )
        except (EOFError, ValueError, StatusAndHeadersParserException, bodies.BadBody):
            return WarcPage(record, "bad_response")
        kept = [(name.lower(), value) for name, value in headers.headers if name.lower() in markup.HEADERS]
    if body is None or len(body) > most_bytes:
        return WarcPage(record, "too_large")
    if not (identified or is_text or declared.lower().startswith(_HTML_TYPES) or _LOOKS_LIKE_HTML.search(body[:4096])):
        return WarcPage(record, "not_html")
    if (text := rules.decode_body(body, declared)) is None:
        return WarcPage(record, "undecodable")
    record.text = text
    return WarcPage(record, None if text else "no_text", not is_text, kept)


def to_warc_record(page: Record) -> bytes:
    """Return a page as `read_pages` will read it again."""
    body, about = page.text.encode(), page.metadata
    fields = {"WARC-Type": "resource", "WARC-Record-ID": page.id, "WARC-Target-URI": about["url"]}
    fields |= {"WARC-Date": about["date"], "Foundry-File-Path": about["file_path"], "Foundry-Source": about["source"]}
    fields |= {"Foundry-License": about.get("license"), "Content-Type": "text/html", "Content-Length": len(body)}
    head = "".join(f"{name}: {' '.join(str(value).splitlines())}\r\n" for name, value in fields.items() if value)
    return f"WARC/1.0\r\n{head}\r\n".encode() + body + b"\r\n\r\n"
