"""Parsers that turn one text format each into rows. What a row means is left to `records`.

A table's values stay text. Up to 19 title lines above its header are skipped if they have fewer columns than it.
"""

import csv
import gzip
import io
import json
import lzma
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, TextIO

import pyarrow

from llm_foundry.shared.inputs.sources import LimitedReader
from llm_foundry.shared.utils.decoding import detect_bom
from llm_foundry.shared.utils.errors import first_line

MAX_RECORD_CHARS = 64 << 20
MAX_RECORD_LINES = 1 << 20  # of a paragraph or a table's row; a line costs far more memory than a character
_BLOCK_CHARS = 1 << 20
_HEAD_CHARS = 1 << 20
_TITLE_LINES = 20
_BLANK = re.compile(r"\s*")


class DamagedFile(Exception):
    """The rest of the file cannot be read."""


class WrongFormat(Exception):
    """The file is whole, but not what the flags say it is."""


@contextmanager
def detect_damage() -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, pyarrow.ArrowInvalid, UnicodeError) as error:
        raise DamagedFile(first_line(error)) from None
    except OSError as error:
        # Codecs raise the bare class. Anything else is the disk or the network, and must never be skipped.
        if type(error) is not OSError or error.errno:
            raise
        raise DamagedFile(first_line(error)) from None


@dataclass(frozen=True)
class UnparsedRow:
    """The text of a row that could not be parsed, and why."""

    text: str
    problem: str


Row = tuple[int, dict[str, Any] | UnparsedRow]
"""The line on which a row starts (its number, in formats without lines), and its fields."""


def decode_stream(stream: Any, encoding: str) -> TextIO:
    """Decode a stream. Bad bytes become lone surrogates, so that they spoil only their own record.

    Lines end at CR and LF alone, never at U+2028 and its kin.
    """
    buffered = io.BufferedReader(LimitedReader(stream), 1 << 18)
    return io.TextIOWrapper(buffered, detect_bom(buffered.peek(4)) or encoding, "surrogateescape")


def too_long_error(hint: str = "") -> DamagedFile:
    return DamagedFile(f"a record is longer than the limit of {MAX_RECORD_CHARS:,} characters{hint}")


def iter_lines(text: TextIO) -> Iterator[str]:
    while line := text.readline(MAX_RECORD_CHARS + 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_long_error()
        yield line


class _LineBuffer:
    """The lines of one record, held to the limits."""

    def __init__(self, hint: str) -> None:
        self.lines: list[str] = []
        self._size, self._hint = 0, hint

    def add(self, line: str) -> str:
        self._size = (self._size if self.lines else 0) + len(line)
        self.lines.append(line)
        if self._size > MAX_RECORD_CHARS:
            raise too_long_error(self._hint)
        if len(self.lines) > MAX_RECORD_LINES:
            raise DamagedFile(f"a record is longer than the limit of {MAX_RECORD_LINES:,} lines{self._hint}")
        return line


def _fields(value: Any, source: str) -> dict[str, Any] | UnparsedRow:
    return value if isinstance(value, dict) else UnparsedRow(source, "it is not a JSON object")


def read_json_lines(text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter_lines(text), 1):
        # Files that were joined with `cat` have byte-order marks in the middle.
        if not (content := line.lstrip("\ufeff").strip()):
            continue
        try:
            yield number, _fields(json.loads(content), content)
        except json.JSONDecodeError as error:
            cut = error.pos == len(content) or error.msg.startswith("Unterminated")
            if cut and not line.endswith("\n") and content.startswith("{"):
                raise DamagedFile("it ends in the middle of a record") from None
            yield number, UnparsedRow(content, f"invalid JSON at column {error.colno}: {error.msg}")
        except (RecursionError, ValueError):
            yield number, UnparsedRow(content, "it is nested too deeply, or a number has thousands of digits")


def detect_json_layout(head: str, lines_expected: bool) -> str:
    """Tell "lines" from "values", which is an array or objects that are spread over several lines."""
    first, newline, _ = head.lstrip().partition("\n")
    if first.strip() in ("[", "{") or (first.startswith("[") and first[1:].lstrip().startswith("{")):
        return "values"
    if lines_expected or (first.startswith("{") and (first.rstrip().endswith("}") or not newline)):
        return "lines"
    return "values"


def read_json_values(text: TextIO) -> Iterator[Row]:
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
                raise DamagedFile(f"invalid JSON in line {bad_line}: {error.msg}") from None
            if (pending := len(buffer) - position) > MAX_RECORD_CHARS:
                raise too_long_error() from None
            # Doubling keeps a long record linear.
            more = text.read(min(max(_BLOCK_CHARS, pending), MAX_RECORD_CHARS + 1 - pending))
            buffer, position, at_end = buffer[position:] + more, 0, not more
        except (RecursionError, ValueError):
            raise DamagedFile(f"line {line} is nested too deeply, or has a number of thousands of digits") from None
        else:
            yield line, _fields(value, buffer[position:end])
            line += buffer.count("\n", position, end)
            position = end


def read_plain_text(text: TextIO, split: str, text_key: str) -> Iterator[Row]:
    """Yield the whole file, each paragraph or each line as one document."""
    if split == "file":
        if len(whole := text.read(MAX_RECORD_CHARS + 1)) > MAX_RECORD_CHARS:
            raise too_long_error("; for a file of many documents, use --split-text")
        if content := whole.rstrip():
            start = content.rfind("\n", 0, len(content) - len(content.lstrip())) + 1
            yield content.count("\n", 0, start) + 1, {text_key: content[start:]}
        return
    taken = _LineBuffer("; for a document in each line, use --split-text line")
    for number, line in enumerate(chain(iter_lines(text), [""]), 1):
        blank = not line.strip()
        if taken.lines and (blank or split == "line"):
            yield number - len(taken.lines), {text_key: "".join(taken.lines).rstrip()}
            taken.lines.clear()
        if not blank:
            taken.add(line)


def read_csv(text: TextIO, keys: Sequence[str]) -> Iterator[Row]:
    """Read a table with any common separator. Every value stays text, also `NA` and `007`.

    The header has a column named like one of `keys`, of which the first is the user's.
    """
    lines = iter_lines(text)
    if (first := next(((number, line) for number, line in enumerate(lines) if line.strip()), None)) is None:
        return
    blanks, head = first[0], [first[1]]
    while len(head) < _TITLE_LINES and len(head[-1]) <= _HEAD_CHARS and (line := next(lines, "")):
        head.append(line)
    csv.field_size_limit(MAX_RECORD_CHARS)
    header_line, separator, names = _find_header([line[:_HEAD_CHARS] for line in head], keys)
    spaced = head[header_line - 1].count(f"{separator} ") == len(names) - 1 > 0
    gathered = _LineBuffer("; perhaps a quote is not closed")
    taken, body = gathered.lines, map(gathered.add, chain(head[header_line:], lines))
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        number = blanks + header_line + reader.line_num + 1
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):  # an open quote has swallowed other rows
                raise DamagedFile(f"the quote in line {number} is not closed properly") from None
            yield number, UnparsedRow("".join(taken), f"a quote is misplaced ({error})")
            continue
        if separator == "\t" and len(taken) > 1 and all(line.count("\t") == len(names) - 1 > 0 for line in taken):
            raise DamagedFile(f"the quote in line {number} joins rows that look whole; double it and quote its cell")
        if [cell.lstrip("\ufeff").strip() for cell in cells] == names and len(names) > 1:
            continue  # files that were joined with `cat`
        if any(cell.strip() for cell in cells[len(names) :]):
            yield number, UnparsedRow("".join(taken), f"it has {len(cells)} cells under {len(names)} headings")
        elif any(cell.strip() for cell in cells):
            columns = enumerate(zip(names, cells, strict=False), 1)
            yield number, {name or f"column_{column}": cell for column, (name, cell) in columns if name or cell}


def normalize_key(name: str) -> str:
    """Return one spelling for `Correct answer`, ` correct-answer` and `correct_answer`."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().replace("-", " ").split())


def _find_header(head: list[str], keys: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line, separator and names.

    It names the text's column, and fills more cells than any title above it. So a data row in which some
    cell happens to read `text` is never taken for it.
    """

    def split(line: str, mark: str) -> list[str]:
        return [name.strip() for name in next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])]

    if re.fullmatch(r"sep=.", head[0].strip(" \r\n")):  # Excel's hint is no title, and no header
        head = ["", *head[1:]]
    tables = {mark: [split(line, mark) for line in head] for mark in ",;\t|"}
    found: list[tuple[int, str, list[str]]] = []
    for separator, table in tables.items():
        widest = 0
        for number, names in enumerate(table, 1):
            filled = sum(map(bool, names))
            if filled > widest and not {*map(normalize_key, keys)}.isdisjoint(map(normalize_key, names)):
                found.append((number, separator, names))
            widest = max(widest, filled)
    if not found:
        # In a single column, a title cannot be told from a header.
        if normalize_key(keys[0]) in (normalize_key(line.strip().strip('"')) for line in head):
            raise WrongFormat(f"no column is named '{keys[0]}', but a later line is. Delete any title above that line.")
        lines = (max(cuts, key=len) for cuts in zip(*tables.values(), strict=True))
        names = next(
            (names for names in lines if sum(map(bool, names)) > 1), [next(filter(None, map(str.strip, head)), "")]
        )
        columns = ", ".join(name[:30] for name in names[:20])
        raise WrongFormat(f"no column is named '{keys[0]}'. Set --text-key to one of: {columns}.")
    # A title such as `Conversations` is no header, if there is another.
    own = normalize_key(keys[0])
    found = [each for each in found if sum(map(bool, each[2])) > 1 or own in map(normalize_key, each[2])] or found
    number, separator, names = min(found, key=lambda header: (header[0], -len(header[2])))
    if sum(map(bool, names)) == 1:  # perhaps a title, padded to the width of the table
        below = (header for header in found if header[0] > number and header[1] == separator)
        as_wide = (header for header in below if len(header[2]) == len(names))
        number, separator, names = next(as_wide, (number, separator, names))
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise WrongFormat(f"two columns are named '{repeated[0]}'. Rename one.")
    return number, separator, names
