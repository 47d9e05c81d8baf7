"""Parsers that turn one file format each into rows. What a row means is left to `records`."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow

from llm_foundry.shared.inputs.sources import Window

MAX_RECORD_CHARS = 64 << 20
_BLOCK_CHARS = 1 << 20
_TITLE_LINES = 20
_BLANK = re.compile(r"\s*")


class Damage(Exception):
    """The rest of the file cannot be read."""


class WrongShape(Exception):
    """The file is whole, but not what the flags say it is."""


@dataclass(frozen=True)
class Unparsed:
    text: str
    problem: str


Row = tuple[int, dict[str, Any] | Unparsed]
"""The line on which a row starts (its number, in formats without lines), and its fields."""


def detect_encoding(head: bytes, default: str) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if len(head) >= 4 and head[:4].count(0) == 2 and head[0] != head[1]:
        return "utf-16-le" if head[0] else "utf-16-be"
    return default


def decoded(stream: Any, encoding: str) -> TextIO:
    """Decode a stream. Bad bytes become lone surrogates, so that they spoil only their own record.

    Lines end at CR and LF alone, never at U+2028 and its kin.
    """
    buffered = io.BufferedReader(Window(stream), 1 << 18)
    return io.TextIOWrapper(buffered, detect_encoding(buffered.peek(4), encoding), "surrogateescape")


def _too_long(hint: str = "") -> Damage:
    return Damage(f"a record is longer than the limit of {MAX_RECORD_CHARS:,} characters{hint}")


def _lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_CHARS + 1):
        if len(line) > MAX_RECORD_CHARS:
            raise _too_long()
        yield line


def _fields(value: Any, source: str) -> dict[str, Any] | Unparsed:
    return value if isinstance(value, dict) else Unparsed(source, "it is not a JSON object")


def json_lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(_lines(text), 1):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if not (content := line.lstrip("\ufeff").strip()):
            continue
        try:
            yield number, _fields(json.loads(content), content)
        except json.JSONDecodeError as error:
            cut = error.pos == len(content) or error.msg.startswith("Unterminated")
            if cut and not line.endswith("\n") and content.startswith("{"):
                raise Damage("it ends in the middle of a record") from None
            yield number, Unparsed(content, f"invalid JSON at column {error.colno}: {error.msg}")
        except (RecursionError, ValueError):
            yield number, Unparsed(content, "it is nested too deeply, or a number has thousands of digits")


def json_layout(head: str, lines_expected: bool) -> str:
    """Tell "lines" from "values", which is an array or objects that are spread over several lines."""
    first, newline, _ = head.lstrip().partition("\n")
    if first.strip() in ("[", "{") or (first.startswith("[") and first[1:].lstrip().startswith("{")):
        return "values"
    if lines_expected or (first.startswith("{") and (first.rstrip().endswith("}") or not newline)):
        return "lines"
    return "values"


def json_values(text: TextIO) -> Iterator[Row]:
    """Stream the objects of top-level arrays, or objects that follow each other."""
    decoder = json.JSONDecoder()
    buffer, position, line, in_array, at_end = "", 0, 1, False, False
    while True:
        start = _BLANK.match(buffer, position).end()  # type: ignore[union-attr]
        line += buffer.count("\n", position, start)
        position, mark = start, buffer[start : start + 1]
        if mark and mark in (",]" if in_array else "["):
            position, in_array = position + 1, mark != "]"
            continue
        try:
            value, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            needs_more = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if at_end and not mark and not in_array:
                return
            if at_end or not needs_more:
                bad_line = line + buffer.count("\n", position, error.pos)
                raise Damage(f"invalid JSON in line {bad_line}: {error.msg}") from None
            if (pending := len(buffer) - position) > MAX_RECORD_CHARS:
                raise _too_long() from None
            more = text.read(max(_BLOCK_CHARS, pending))  # doubling keeps a long record linear
            buffer, position, at_end = buffer[position:] + more, 0, not more
        except (RecursionError, ValueError):
            raise Damage(f"line {line} is nested too deeply, or has a number of thousands of digits") from None
        else:
            yield line, _fields(value, buffer[position:end])
            line += buffer.count("\n", position, end)
            position = end


def plain_text(text: TextIO, split: str, text_key: str) -> Iterator[Row]:
    """Yield the whole file, each paragraph or each line as one document."""
    lines: list[str] = []
    start = size = 0
    for number, line in enumerate(chain(_lines(text), [""]), 1):
        blank = not line.strip()
        if lines and (not line or split == "line" or (split == "paragraph" and blank)):
            yield start, {text_key: "".join(lines).rstrip()}
            lines, size = [], 0
        if lines or not blank:
            start = start if lines else number
            lines.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARS:
                raise _too_long("; for a file of many documents, use --split-text")


def csv_rows(text: TextIO, text_key: str) -> Iterator[Row]:
    """Read a table with any common separator. Every value stays text, also `NA` and `007`."""
    lines = _lines(text)
    head = list(islice(lines, _TITLE_LINES))
    if not "".join(head).strip():
        return
    csv.field_size_limit(MAX_RECORD_CHARS)
    header_line, separator, names = _find_header(head, text_key)
    spaced = head[header_line - 1].count(f"{separator} ") == len(names) - 1 > 0
    taken: list[str] = []

    def remembered(source: Iterable[str]) -> Iterator[str]:
        for line in source:
            taken.append(line)
            yield line

    reader = csv.reader(
        remembered(chain(head[header_line:], lines)), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    while True:
        number = header_line + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):  # an open quote has swallowed other rows
                raise Damage(f"the quote in line {number} is not closed properly") from None
            yield number, Unparsed("".join(taken), f"a quote is misplaced ({error})")
            continue
        if separator == "\t" and len(taken) > 1 and all(line.count("\t") == len(names) - 1 > 0 for line in taken):
            raise Damage(f"the quote in line {number} joins rows that look whole; double it and quote its cell")
        if [cell.lstrip("\ufeff").strip() for cell in cells] == names and len(names) > 1:
            continue  # files that were joined with `cat`
        if any(cell.strip() for cell in cells[len(names) :]):
            yield number, Unparsed("".join(taken), f"it has {len(cells)} cells under {len(names)} headings")
        elif any(cell.strip() for cell in cells):
            yield (
                number,
                {
                    name or f"column_{column}": cell
                    for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1)
                    if name or cell
                },
            )


def _find_header(head: list[str], text_key: str) -> tuple[int, str, list[str]]:
    """Return the header's line, separator and names.

    It names the text's column, and fills more cells than any title above it. So a data row in which some
    cell happens to read `text` is never taken for it.
    """
    tables = {
        mark: [
            [name.strip() for name in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]
            for line in head
        ]
        for mark in ",;\t|"
    }
    found: list[tuple[int, str, list[str]]] = []
    for separator, table in tables.items():
        widest = 0
        for number, names in enumerate(table, 1):
            filled = sum(map(bool, names))
            if filled > widest and text_key.casefold() in map(str.casefold, names):
                found.append((number, separator, names))
            widest = max(widest, filled)
    if not found:
        lines = (max(cuts, key=len) for cuts in zip(*tables.values(), strict=True))
        names = next((names for names in lines if sum(map(bool, names)) > 1), [head[0].strip()])
        columns = ", ".join(name[:30] for name in names[:20])
        raise WrongShape(f"no column is named '{text_key}'. Set --text-key to one of: {columns}.")
    number, separator, names = min(found, key=lambda header: (header[0], -len(header[2])))
    if sum(map(bool, names)) == 1:  # perhaps a title, padded to the width of the table
        below = (header for header in found if header[0] > number and header[1] == separator)
        number, separator, names = next(
            (each for each in below if len(each[2]) == len(names)), (number, separator, names)
        )
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise WrongShape(f"two columns are named '{repeated[0]}'. Rename one.")
    return number, separator, names


def table_rows(batches: Iterable[pyarrow.RecordBatch], before: int = 0) -> Iterator[Row]:
    number = before
    for batch in batches:
        for start in range(0, batch.num_rows, 256):
            part = batch.slice(start, 256)
            as_json = [field.name for field in part.schema if isinstance(field.type, pyarrow.JsonType)]
            for values in zip(*map(_python_values, part.columns), strict=True):
                number += 1
                row = dict(zip(part.schema.names, values, strict=True))
                for name in as_json:  # null there is a field that the row lacks
                    if (text := row.pop(name)) is not None:
                        row[name] = _json_or_text(text)
                yield number, row


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _python_values(column: pyarrow.Array) -> list[Any]:
    """Times that Python's datetime cannot hold, too fine or too far, become text."""
    if not (pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns"):
        with suppress(OverflowError):
            return list(column.to_pylist())
    return list(column.cast(pyarrow.string()).to_pylist())
