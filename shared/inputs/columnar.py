"""Parquet and Arrow files as rows.

Dates and decimals become text, bytes become base64, and NaN becomes null.
"""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow
import pyarrow.parquet

from llm_foundry.shared.inputs.conversations import NESTED_KEYS
from llm_foundry.shared.inputs.rows import MAX_RECORD_CHARS, Row, WrongFormat, normalize_key, too_long_error
from llm_foundry.shared.inputs.sources import LimitedReader

_BATCH_ROWS = 256
_MOST_BYTES_A_CHARACTER = 4


def read_parquet(file: BinaryIO, span: tuple[int, int] | None) -> Iterator[Row]:
    """Read a range of row groups, or all."""
    table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    groups = range(*span or [table.num_row_groups])
    before = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
    sizes = ((group, _safe_batch(table.metadata.row_group(group))) for group in groups)
    batches = (batch for group, size in sizes for batch in table.iter_batches(size, [group], use_threads=False))
    return _rows(batches, before)


def _safe_batch(group: Any) -> int:
    """Return how many rows to unpack at once. A row group states its sizes, though not those of its rows."""
    size, average = group.total_byte_size, group.total_byte_size // max(group.num_rows, 1)
    if average > _MOST_BYTES_A_CHARACTER * MAX_RECORD_CHARS:
        raise too_long_error()
    packed = sum(group.column(number).total_compressed_size for number in range(group.num_columns))
    # What packs this well may be one long value that a dictionary gives to every row.
    longest = size if size > 100 * packed else average
    return min(max(MAX_RECORD_CHARS // max(longest, 1), 1), _BATCH_ROWS)


def read_arrow(stream: Any, compressed: bool) -> Iterator[Row]:
    buffered = io.BufferedReader(LimitedReader(stream))
    if buffered.peek(6).startswith(b"ARROW1"):
        if compressed:
            raise WrongFormat("an Arrow file of this kind is read from its end. Unpack it first.")
        file = pyarrow.ipc.open_file(stream)
        yield from _rows(map(file.get_batch, range(file.num_record_batches)))
    else:
        yield from _rows(_batches_of_streams(buffered))


def _batches_of_streams(buffered: "io.BufferedReader[LimitedReader]") -> Iterator[pyarrow.RecordBatch]:
    """Read all streams of a file in which several were joined. Arrow's reader ends with the first."""
    yield from pyarrow.ipc.open_stream(buffered)
    while buffered.peek(1):
        yield from pyarrow.ipc.open_stream(buffered)


def _rows(batches: Iterable[pyarrow.RecordBatch], before: int = 0) -> Iterator[Row]:
    number = before
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            rows = batch.slice(start, _BATCH_ROWS)
            yield from enumerate(_one_by_one(rows) if _is_large(rows) else _python_rows(rows), number + 1)
            number += rows.num_rows


def _is_large(rows: pyarrow.RecordBatch) -> bool:
    """Tell whether rows would exceed the limit in Python, where each gets its own copy of a dictionary's value."""
    size = 0
    for column in rows.columns:
        if pyarrow.types.is_dictionary(column.type):
            size += len(column) * column.dictionary.get_total_buffer_size()
        else:
            try:
                size += column.nbytes
            except pyarrow.ArrowException:  # it cannot measure a slice of string views
                size += column.get_total_buffer_size()
    return size > MAX_RECORD_CHARS


def _one_by_one(rows: pyarrow.RecordBatch) -> Iterator[dict[str, Any]]:
    for number in range(rows.num_rows):
        (fields,) = _python_rows(rows.slice(number, 1))
        if _characters(fields) > MAX_RECORD_CHARS:
            raise too_long_error()
        yield fields


def _characters(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return 1


def _python_rows(rows: pyarrow.RecordBatch) -> Iterator[dict[str, Any]]:
    as_json = [field.name for field in rows.schema if isinstance(field.type, pyarrow.JsonType)]
    of_chats = [
        field.name for field in rows.schema if field.type.num_fields and normalize_key(field.name) in NESTED_KEYS
    ]
    for values in zip(*map(_python_values, rows.columns), strict=True):
        row = dict(zip(rows.schema.names, values, strict=True))
        for name in as_json:  # null there is a field that the row lacks
            if (text := row.pop(name)) is not None:
                row[name] = _json_or_text(text)
        yield row | {name: _drop_absent_keys(row[name]) for name in of_chats}


def _drop_absent_keys(value: Any) -> Any:
    """Return objects as they were written. A struct has the keys of all rows, and a model would learn their nulls."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return {key: _drop_absent_keys(item) for key, item in value}
    if isinstance(value, dict):
        return {key: _drop_absent_keys(item) for key, item in value.items() if item is not None}
    return [_drop_absent_keys(item) for item in value] if isinstance(value, list) else value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _python_values(column: pyarrow.Array) -> list[Any]:
    """Convert a column. Times that Python's datetime cannot hold, too fine or too far, become text."""
    if not (pyarrow.types.is_timestamp(column.type) and column.type.unit == "ns"):
        with suppress(OverflowError):
            return list(column.to_pylist())
    return list(column.cast(pyarrow.string()).to_pylist())
