"""Readers of Parquet, Arrow and JSON lines, which yield batches of rows as flat arrays."""

import io
import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.json
import pyarrow.parquet
from numpy.typing import NDArray

from llm_foundry.data.tokenization.imports.chunks import CHUNK_TOKENS
from llm_foundry.data.tokenization.imports.rows import COLUMNS, LENGTHS, ListColumn, Rows
from llm_foundry.shared.inputs.sources import guess_format

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_JSON_BLOCK_BYTES = 32 << 20  # which is also the longest line


def read_table(path: Path) -> Iterator[Rows]:
    reader = {"parquet": _read_parquet, "arrow": _read_arrow, "jsonl": _read_jsonl}[str(guess_format(path.name))]
    for batch in reader(path):
        _require_ids(batch.schema.names)
        tokens = int(_flatten(batch, "input_ids").lengths.sum())
        step = _count_rows_per_chunk(batch.num_rows, tokens)
        for first in range(0, batch.num_rows, step):
            rows = batch.slice(first, step)
            yield {name: _flatten(rows, name) for name in COLUMNS if name == "input_ids" or _has_column(batch, name)}


def read_matrix(ids: NDArray[Any], mask: NDArray[Any] | None) -> Iterator[Rows]:
    """Yield the rows of an array with two dimensions."""
    step = _count_rows_per_chunk(len(ids), ids.size)
    for first in range(0, len(ids), step):
        given = {"input_ids": ids} | ({} if mask is None else {"loss_mask": mask})
        parts = {name: array[first : first + step] for name, array in given.items()}
        yield {name: ListColumn(np.ravel(part), np.full(len(part), ids.shape[1])) for name, part in parts.items()}


def _count_rows_per_chunk(rows: int, tokens: int) -> int:
    return max(1, CHUNK_TOKENS * rows // max(tokens, rows, 1))


def _require_ids(names: list[str]) -> None:
    if "input_ids" not in names:
        raise ValueError(f"it has no column input_ids, only {', '.join(names[:10])}. For text, use encode.py")


def _has_column(batch: pyarrow.RecordBatch, name: str) -> bool:
    if name not in batch.schema.names or batch[name].null_count == batch.num_rows:
        return False
    return not (name == LENGTHS and pyarrow.types.is_integer(batch[name].type))  # one number is the row's own length


def _flatten(batch: pyarrow.RecordBatch, name: str) -> ListColumn:
    column = batch[name]
    if not column.type.num_fields or pyarrow.types.is_struct(column.type):
        raise ValueError(f"its column {name} holds {column.type}, and not lists")
    values = column.flatten()
    numbers = values.to_numpy(zero_copy_only=False) if len(values) else np.empty(0, np.int64)
    if values.null_count or numbers.dtype.kind not in ("iubf" if "mask" in name else "iu"):
        raise ValueError(f"its column {name} holds {'nulls' if values.null_count else values.type}, and not integers")
    return ListColumn(numbers, pyarrow.compute.list_value_length(column).fill_null(0).to_numpy().astype(np.int64))


def _read_parquet(path: Path) -> Iterator[pyarrow.RecordBatch]:
    settings = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
    with pyarrow.parquet.ParquetFile(path, **settings) as file:
        _require_ids(file.schema_arrow.names)
        columns = [name for name in file.schema_arrow.names if name in COLUMNS]
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            tokens = max(group.column(each).num_values for each in range(group.num_columns))
            step = _count_rows_per_chunk(group.num_rows, tokens)
            yield from file.iter_batches(step, [number], columns, use_threads=False)


def _read_arrow(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with pyarrow.memory_map(str(path)) as file:
        for batch in _read_ipc(file):
            batch.validate(full=True)  # Arrow has no checksums, and would follow a damaged offset
            yield batch


def _read_ipc(file: pyarrow.MemoryMappedFile) -> Iterator[pyarrow.RecordBatch]:
    if file.read_at(6, 0) == b"ARROW1":
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    if file.read_at(8, max(file.size() - 8, 0)) != _END_OF_STREAM:  # pyarrow accepts a cut between two batches
        raise ValueError("it does not end as an Arrow stream does: it may be cut short")
    while file.tell() < file.size():
        yield from pyarrow.ipc.open_stream(file)


def _open(path: Path) -> Any:
    return lzma.open(path) if path.suffix.lower() == ".xz" else pyarrow.input_stream(path)  # pyarrow lacks only xz


def _read_jsonl(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with io.BufferedReader(_open(path)) as file:
        line = next((line for line in iter(lambda: file.readline(_JSON_BLOCK_BYTES), b"") if line.strip()), None)
    if line is None:
        return
    try:
        first = json.loads(line)
    except ValueError:
        first = None
    if not isinstance(first, dict):
        raise ValueError(
            "its first line is no JSON object. It needs one on each line, plain or as .gz, .bz2, .xz or .zst"
        )
    _require_ids(list(first))
    types = dict.fromkeys(COLUMNS, pyarrow.list_(pyarrow.int64()))
    types |= {name: pyarrow.scalar(first[name]).type for name in COLUMNS if first.get(name)}
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=_JSON_BLOCK_BYTES)
    parsing = pyarrow.json.ParseOptions(pyarrow.schema(types), unexpected_field_behavior="ignore")
    with _open(path) as stream:
        yield from pyarrow.json.open_json(stream, reading, parsing)
