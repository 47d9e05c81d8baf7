"""Units of work. The input alone fixes them, so results do not depend on how they are shared out."""

import functools
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from llm_foundry.shared.inputs import rows
from llm_foundry.shared.inputs.columnar import arrow_rows, parquet_rows
from llm_foundry.shared.inputs.conversations import with_turns_parsed
from llm_foundry.shared.inputs.discovery import Input
from llm_foundry.shared.inputs.file_info import inspect_source
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.pdfs import pdf_rows
from llm_foundry.shared.inputs.sources import Source, Window, open_raw, unpacked
from llm_foundry.shared.utils.charsets import AUTO, guess_encoding, marked_encoding
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.hashes import recall, remember
from llm_foundry.shared.utils.logs import log

UNIT_BYTES = 128 << 20
TEXT_FILES_PER_UNIT = 1000  # one output file per small text file would swamp a cluster's file system
MAX_UNPACKED_PDF_BYTES = 256 << 20


@dataclass(frozen=True)
class Part:
    """A file, or a range of one."""

    source: Source
    span: tuple[int, int] | None = None
    """Bytes of JSON lines (a line belongs to the range in which it starts), or row groups of Parquet."""
    select: tuple[int, int] | None = None
    """The rows within that, where the input has a portion."""

    @property
    def size(self) -> int:
        if self.span is None:
            return self.source.size
        return min(UNIT_BYTES, self.source.size) if self.source.format == "parquet" else self.span[1] - self.span[0]


@dataclass(frozen=True)
class Unit:
    number: int
    parts: tuple[Part, ...]

    @property
    def name(self) -> str:
        return f"{self.number:05d}"

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def identity(self) -> list[Any]:
        return [self.number, [(part.source.identity(), part.span, part.select) for part in self.parts]]


def plan_units(inputs: Sequence[Input], options: InputOptions, first_number: int = 0) -> list[Unit]:
    groups: list[list[Part]] = []
    for found in inputs:
        parts = [part for source in found.sources for part in _cut(source, options)]
        if not found.portion.whole:
            parts = _select(parts, found, options)
        room = 0
        for part in parts:
            is_text = part.source.format in ("text", "pdf")
            if is_text and 0 < room >= part.size and len(groups[-1]) < TEXT_FILES_PER_UNIT:
                groups[-1].append(part)
                room -= part.size
            else:
                groups.append([part])
                room = UNIT_BYTES - part.size if is_text else 0
    return [Unit(number, tuple(parts)) for number, parts in enumerate(groups, first_number)]


def _cut(source: Source, options: InputOptions) -> list[Part]:
    if source.size <= UNIT_BYTES or source.compression:
        return [Part(source)]
    bounds: list[int] = []
    # A file that cannot be cut is one unit. Reading it reports the damage, under the user's tolerances.
    with suppress(rows.Damage), damage_detected(), open_raw(source.location) as raw:
        if source.format == "parquet":
            table, filled = pyarrow.parquet.ParquetFile(raw).metadata, UNIT_BYTES
            for group in range(table.num_row_groups):
                if filled >= UNIT_BYTES:
                    bounds, filled = [*bounds, group], 0
                filled += table.row_group(group).total_byte_size
            bounds.append(table.num_row_groups)
        elif source.format in ("json", "jsonl"):
            encoding = _encoding(source, options.encoding)
            if not encoding.startswith(("utf-16", "utf-32")) and _json_layout(raw, source, encoding) == "lines":
                bounds = [*range(0, source.size, UNIT_BYTES), source.size]
    return [Part(source, span) for span in pairwise(bounds)] or [Part(source)]


def _select(parts: list[Part], found: Input, options: InputOptions) -> list[Part]:
    # Counting reads the whole input, so it is done once for these files and this way of reading them.
    files = [(part.source.record(), part.span) for part in parts]
    key = [files, options.settings(), options.expects, options.skip_damaged]
    if (counts := recall("row-counts", key)) is None:
        remember("row-counts", key, counts := [_count_rows(part, options) for part in parts])
    wanted = found.portion.of(sum(counts))
    selected, before = [], 0
    for part, count in zip(parts, counts, strict=True):
        start, stop = max(wanted.start - before, 0), min(wanted.stop - before, count)
        if start < stop:
            selected.append(part if stop - start == count else replace(part, select=(start, stop)))
        before += count
    if not selected:
        raise UserError(f"The portion of {found.spec} has none of its {sum(counts):,} records.")
    return selected


def _count_rows(part: Part, options: InputOptions) -> int:
    count = 0
    try:
        if part.source.format == "parquet" and not part.source.compression:
            with damage_detected(), open_raw(part.source.location) as raw:
                table = pyarrow.parquet.ParquetFile(raw).metadata
            return sum(table.row_group(group).num_rows for group in range(*part.span or [table.num_row_groups]))
        for _ in read_rows(part, options):
            count += 1
    except rows.Damage as damage:
        if not options.skip_damaged:
            raise damaged(part, damage) from None
    return count


def damaged(part: Part, damage: rows.Damage) -> UserError:
    return UserError(
        f"{part.source.location} is cut short or damaged: {damage}. "
        "Replace it, or pass --skip-damaged to keep what can be read and count the loss."
    )


@contextmanager
def damage_detected() -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, pyarrow.ArrowInvalid, UnicodeError) as error:
        raise rows.Damage(first_line(error)) from None
    except OSError as error:
        # Codecs raise the bare class. Anything else is the disk or the network, and must never be skipped.
        if type(error) is not OSError or error.errno:
            raise
        raise rows.Damage(first_line(error)) from None


def read_rows(
    part: Part, options: InputOptions, advance: Callable[[float], None] = lambda share: None
) -> Iterator[rows.Row]:
    """Stream a part's rows. Raises `Damage` where the rest cannot be read."""
    start = part.span[0] if part.span and part.source.format != "parquet" else 0
    with damage_detected(), open_raw(part.source.location) as raw:
        try:
            for count, row in enumerate(islice(_parse(part, raw, options), *part.select or [None])):
                if count % 16 == 0:
                    advance(min((raw.tell() - start) / max(part.size, 1), 1))
                yield row
        except rows.WrongShape as error:
            raise UserError(f"{part.source.location}: {error}") from None
        except MemoryError:
            raise FoundryError(
                f"{part.source.location} has a record, or a batch of rows, that does not fit in memory. "
                "Remove it, or give the job more memory."
            ) from None


def lines_of(path: Path) -> Iterator[tuple[int, str]]:
    """Stream the numbered lines of a list that may be too long for a config file, whatever its name."""
    source = inspect_source(str(path), "list.txt", path.stat().st_size)
    try:
        for number, fields in read_rows(Part(source), InputOptions([str(path)], split_text="line")):
            assert isinstance(fields, dict)
            yield number, fields["text"]
    except rows.Damage as damage:
        raise UserError(f"{path} is cut short or damaged: {damage}.") from None


def _parse(part: Part, raw: BinaryIO, options: InputOptions) -> Iterator[rows.Row]:
    source = part.source
    if source.format == "parquet":
        if source.compression:
            raise rows.WrongShape("a Parquet file is compressed inside. Unpack the outer layer first.")
        yield from parquet_rows(raw, part.span)
    elif source.format == "pdf":
        yield from pdf_rows(_seekable(raw, source), source.name, options.text_key)
    elif source.format == "arrow":
        with unpacked(raw, source.compression) as stream:
            yield from arrow_rows(stream, source.compression is not None)
    else:
        yield from _parse_text(part, raw, options)


def _seekable(raw: BinaryIO, source: Source) -> BinaryIO:
    """PDFium jumps about in a file."""
    if not source.compression:
        return raw
    with unpacked(raw, source.compression) as stream:
        content = stream.read(MAX_UNPACKED_PDF_BYTES + 1)
    if len(content) > MAX_UNPACKED_PDF_BYTES:
        raise rows.Damage(f"it unpacks to more than the limit of {MAX_UNPACKED_PDF_BYTES >> 20} MiB")
    return io.BytesIO(content)


def _parse_text(part: Part, raw: BinaryIO, options: InputOptions) -> Iterator[rows.Row]:
    source, encoding = part.source, _encoding(part.source, options.encoding)
    if part.span:
        start, stop = (_line_start(raw, offset) for offset in part.span)
        raw.seek(start)
        yield from rows.json_lines(rows.decoded(Window(raw, stop - start), encoding))
        return
    layout = _json_layout(raw, source, encoding) if source.format in ("json", "jsonl") else None
    with unpacked(raw, source.compression) as stream:
        text = rows.decoded(stream, encoding)
        if layout:
            yield from rows.json_lines(text) if layout == "lines" else rows.json_values(text)
        elif source.format == "csv":
            table = rows.csv_rows(text, _header_keys(options))
            yield from map(with_turns_parsed, table) if options.may_talk or options.expects == "rows" else table
        else:
            yield from rows.plain_text(text, options.split_text, options.text_key)


def _header_keys(options: InputOptions) -> list[str]:
    """Return the columns of which a table's header has at least one."""
    talks = options.may_talk or (options.expects == "rows" and options.text_key == "prompt")
    others = ["instruction", "messages", "conversations"] if talks else []
    return [options.text_key, *others, *(["prompt", "chosen"] if talks and options.expects == "any" else [])]


@functools.lru_cache(TEXT_FILES_PER_UNIT)
def _encoding(source: Source, given: str) -> str:
    """One answer for the whole file, whichever part of it is read."""
    found = "utf-8" if given == AUTO else given
    # Damage is left for the reader to report, after the records before it.
    with (
        suppress(rows.Damage),
        damage_detected(),
        open_raw(source.location) as raw,
        unpacked(raw, source.compression) as stream,
    ):
        buffered = io.BufferedReader(Window(stream))
        if marked := marked_encoding(buffered.peek(4)):
            return marked
        if given == AUTO and (found := guess_encoding(buffered)) != "utf-8":
            log.warning(f"{source.location} is not UTF-8, and is read as Windows-1252. --encoding sets that.")
    return found


def _json_layout(raw: BinaryIO, source: Source, encoding: str) -> str:
    """Go by content: people save lines as .json and arrays as .jsonl. Leaves the file at its start."""
    raw.seek(0)
    with unpacked(raw, source.compression) as stream:
        head = rows.decoded(stream, encoding).read(4096)
    raw.seek(0)
    return rows.json_layout(head, source.format == "jsonl")


def _line_start(raw: BinaryIO, offset: int) -> int:
    """Return where the first line at or after `offset` starts."""
    if offset == 0:
        return 0
    position = raw.seek(offset - 1)
    while (block := raw.read(1 << 16)) and b"\n" not in block:
        position += len(block)
    return position + block.find(b"\n") + 1


def lines_before(part: Part) -> int:
    """Return what to add to a part's line numbers. It reads the file, so call it only for a bad line."""
    if part.span is None or part.source.format == "parquet" or (offset := part.span[0]) == 0:
        return 0
    starts = range(0, offset - 1, UNIT_BYTES)
    # The newline that ends the previous part is at or after offset - 1.
    return 1 + sum(_newlines(part.source, start, min(start + UNIT_BYTES, offset - 1)) for start in starts)


@functools.cache
def _newlines(source: Source, start: int, stop: int) -> int:
    with open_raw(source.location) as raw:
        raw.seek(start)
        window = Window(raw, stop - start)
        return sum(block.count(b"\n") for block in iter(lambda: window.read(1 << 20), b""))
