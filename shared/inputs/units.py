"""Units of work. The input alone fixes them, so results do not depend on how they are shared out.

A unit is one file, a 128 MiB range of a larger uncompressed JSON lines file, a group of Parquet row groups, or up to
1,000 plain text files.
"""

import functools
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import pyarrow
import pyarrow.parquet

from llm_foundry.shared.inputs import rows
from llm_foundry.shared.inputs.columnar import read_arrow, read_parquet
from llm_foundry.shared.inputs.conversations import parse_turn_cells
from llm_foundry.shared.inputs.discovery import ResolvedInput
from llm_foundry.shared.inputs.file_info import inspect_source
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.pdfs import read_pdf
from llm_foundry.shared.inputs.rows import detect_damage
from llm_foundry.shared.inputs.sources import InputFile, LimitedReader, decompress, open_raw
from llm_foundry.shared.utils.decoding import has_utf8_passage
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.hashes import read_cache, write_cache
from llm_foundry.shared.utils.logs import log

UNIT_BYTES = 128 << 20
TEXT_FILES_PER_UNIT = 1000  # one output file per small text file would swamp a cluster's file system
MAX_UNPACKED_PDF_BYTES = 256 << 20


@dataclass(frozen=True)
class FilePart:
    """A file, or a range of one."""

    source: InputFile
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
    """A unit of work: the files, or the range of one, that give one output file."""

    number: int
    parts: tuple[FilePart, ...]

    @property
    def name(self) -> str:
        return f"{self.number:05d}"

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def identity(self) -> list[Any]:
        return [self.number, [(part.source.identity(), part.span, part.select) for part in self.parts]]


def plan_units(inputs: Sequence[ResolvedInput], options: InputOptions, first_number: int = 0) -> list[Unit]:
    groups: list[list[FilePart]] = []
    for found in inputs:
        parts = [part for source in found.sources for part in _split_file(source)]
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


def _split_file(source: InputFile) -> list[FilePart]:
    if source.size <= UNIT_BYTES or source.compression:
        return [FilePart(source)]
    # It takes requests to find a remote file's bounds, and they change only with its content.
    key = [source.record(), source.format, UNIT_BYTES]
    if "://" not in source.location:
        bounds = _find_bounds(source)
    elif (bounds := read_cache("bounds", key)) is None and (bounds := _find_bounds(source)):
        write_cache("bounds", key, bounds)
    return [FilePart(source, span) for span in pairwise(bounds)] or [FilePart(source)]


def _find_bounds(source: InputFile) -> list[int]:
    bounds: list[int] = []
    # A file that cannot be cut is one unit. Reading it reports the damage, under the user's tolerances.
    with suppress(rows.DamagedFile, rows.WrongFormat), detect_damage():
        if source.format == "parquet":
            table, filled = _read_footer(source), UNIT_BYTES
            for group in range(table.num_row_groups):
                if filled >= UNIT_BYTES:
                    bounds, filled = [*bounds, group], 0
                filled += table.row_group(group).total_byte_size
            bounds.append(table.num_row_groups)
        elif source.format in ("json", "jsonl") and not source.encoding.startswith(("utf-16", "utf-32")):
            with open_raw(source.location, read_ahead=1 << 20) as raw:
                if _json_layout(raw, source) == "lines":
                    bounds = [*range(0, source.size, UNIT_BYTES), source.size]
    return bounds


@functools.lru_cache(1)  # a file's parts are counted one after another
def _read_footer(source: InputFile) -> Any:
    with open_raw(source.location, read_ahead=0) as raw:
        return pyarrow.parquet.ParquetFile(raw).metadata


def _select(parts: list[FilePart], found: ResolvedInput, options: InputOptions) -> list[FilePart]:
    # Counting reads the whole input, so it is done once for these files and this way of reading them.
    files = [(part.source.record(), part.span) for part in parts]
    key = [files, options.settings(), options.expects, options.skip_damaged]
    if (counts := read_cache("row-counts", key)) is None:
        write_cache("row-counts", key, counts := [_count_rows(part, options) for part in parts])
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


def _count_rows(part: FilePart, options: InputOptions) -> int:
    count = 0
    try:
        if part.source.format == "parquet" and not part.source.compression:
            with detect_damage():
                table = _read_footer(part.source)
            return sum(table.row_group(group).num_rows for group in range(*part.span or [table.num_row_groups]))
        for _ in read_rows(part, options):
            count += 1
    except rows.DamagedFile as damage:
        if not options.skip_damaged:
            raise damage_error(part, damage) from None
    return count


def damage_error(part: FilePart, damage: rows.DamagedFile) -> UserError:
    advice = "Replace it, or pass --skip-damaged to keep what can be read and count the loss."
    return UserError(f"{part.source.location} is cut short or damaged: {damage}. {advice}")


def read_rows(
    part: FilePart, options: InputOptions, advance: Callable[[float], None] = lambda share: None
) -> Iterator[rows.Row]:
    """Stream a part's rows. Raises `DamagedFile` where the rest cannot be read."""
    start = part.span[0] if part.span and part.source.format != "parquet" else 0
    with detect_damage(), open_raw(part.source.location) as raw:
        try:
            for count, row in enumerate(islice(_parse(part, raw, options), *part.select or [None])):
                if count % 16 == 0:
                    advance(min((raw.tell() - start) / max(part.size, 1), 1))
                yield row
        except rows.WrongFormat as error:
            raise UserError(f"{part.source.location}: {error}") from None
        except MemoryError:
            raise FoundryError(
                f"{part.source.location} has a record, or a batch of rows, that does not fit in memory. "
                "Remove it, or give the job more memory."
            ) from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Stream the numbered lines of a list that may be too long for a config file, whatever its name."""
    source = inspect_source(str(path), "list.txt", path.stat().st_size)
    if source.is_guessed:
        log.warning(f"{path} is not UTF-8, and is read as {source.encoding}. If that is wrong, save it as UTF-8.")
    try:
        for number, fields in read_rows(FilePart(source), InputOptions([str(path)], split_text="line")):
            assert isinstance(fields, dict)
            yield number, fields["text"]
    except rows.DamagedFile as damage:
        raise UserError(f"{path} is cut short or damaged: {damage}.") from None


def _parse(part: FilePart, raw: BinaryIO, options: InputOptions) -> Iterator[rows.Row]:
    source = part.source
    if source.format == "parquet":
        if source.compression:
            raise rows.WrongFormat("a Parquet file is compressed inside. Unpack the outer layer first.")
        yield from read_parquet(raw, part.span)
    elif source.format == "pdf":
        yield from read_pdf(_seekable(raw, source), source.name, options.text_key)
    elif source.format == "arrow":
        with decompress(raw, source.compression) as stream:
            yield from read_arrow(stream, source.compression is not None)
    else:
        yield from _parse_text(part, raw, options)


def _seekable(raw: BinaryIO, source: InputFile) -> BinaryIO:
    """Return the file unpacked into memory if it is compressed, since PDFium jumps about in it."""
    if not source.compression:
        return raw
    with decompress(raw, source.compression) as stream:
        content = stream.read(MAX_UNPACKED_PDF_BYTES + 1)
    if len(content) > MAX_UNPACKED_PDF_BYTES:
        raise rows.DamagedFile(f"it unpacks to more than the limit of {MAX_UNPACKED_PDF_BYTES >> 20} MiB")
    return io.BytesIO(content)


def _parse_text(part: FilePart, raw: BinaryIO, options: InputOptions) -> Iterator[rows.Row]:
    source = part.source
    if part.span:
        start, stop = (_line_start(raw, offset) for offset in part.span)
        raw.seek(start)
        yield from rows.read_json_lines(_decode(LimitedReader(raw, stop - start), source))
        return
    layout = _json_layout(raw, source) if source.format in ("json", "jsonl") else None
    with decompress(raw, source.compression) as stream:
        text = _decode(stream, source)
        if layout:
            yield from rows.read_json_lines(text) if layout == "lines" else rows.read_json_values(text)
        elif source.format == "csv":
            table = rows.read_csv(text, _header_keys(options))
            has_turns = options.accepts_conversations or options.expects == "rows"
            yield from map(parse_turn_cells, table) if has_turns else table
        else:
            yield from rows.read_plain_text(text, options.split_text, options.text_key)


def _header_keys(options: InputOptions) -> list[str]:
    """Return the columns of which a table's header has at least one."""
    talks = options.accepts_conversations or (options.expects == "rows" and options.text_key == "prompt")
    others = ["instruction", "messages", "conversations"] if talks else []
    return [options.text_key, *others, *(["prompt", "chosen"] if options.accepts_conversations else [])]


def _decode(stream: Any, source: InputFile) -> TextIO:
    may_be_joined = source.is_guessed and not source.encoding.startswith("utf")
    return rows.decode_stream(_Utf8Guard(stream, source.encoding) if may_be_joined else stream, source.encoding)


@dataclass(frozen=True)
class _Utf8Guard:
    """A stream that fails where it turns into UTF-8, since its encoding was guessed from its start alone."""

    stream: Any
    encoding: str

    def read(self, size: int) -> bytes:
        block: bytes = self.stream.read(size)
        if has_utf8_passage(block):
            advice = "Give the files that it was joined from, or name its one encoding with --encoding."
            raise rows.WrongFormat(f"it starts in {self.encoding} and goes on in UTF-8. {advice}")
        return block


def _json_layout(raw: BinaryIO, source: InputFile) -> str:
    """Detect JSON lines by content, since people save them as .json and arrays as .jsonl. Rewinds the file."""
    raw.seek(0)
    with decompress(raw, source.compression) as stream:
        head = _decode(stream, source).read(4096)
    raw.seek(0)
    return rows.detect_json_layout(head, source.format == "jsonl")


def _line_start(raw: BinaryIO, offset: int) -> int:
    """Return where the first line at or after `offset` starts."""
    if offset == 0:
        return 0
    position = raw.seek(offset - 1)
    while (block := raw.read(1 << 16)) and b"\n" not in block:
        position += len(block)
    return position + block.find(b"\n") + 1


def count_lines_before(part: FilePart) -> int:
    """Return what to add to a part's line numbers. It reads the file, so call it only for a bad line."""
    if part.span is None or part.source.format == "parquet" or (offset := part.span[0]) == 0:
        return 0
    starts = range(0, offset - 1, UNIT_BYTES)
    # The newline that ends the previous part is at or after offset - 1.
    return 1 + sum(_newlines(part.source, start, min(start + UNIT_BYTES, offset - 1)) for start in starts)


@functools.cache
def _newlines(source: InputFile, start: int, stop: int) -> int:
    with open_raw(source.location) as raw:
        raw.seek(start)
        window = LimitedReader(raw, stop - start)
        return sum(block.count(b"\n") for block in iter(lambda: window.read(1 << 20), b""))
