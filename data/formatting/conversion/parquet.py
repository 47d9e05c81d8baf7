"""Records as Parquet.

`id` and `text` are strings, and every other column is JSON. A schema guessed from values would lose or retype a field
that is first filled late, or holds another type in a later row.
"""

import json
import tempfile
from collections.abc import Iterable
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.batching import batch_by_size
from llm_foundry.shared.utils.files import allow_open_files

_GROUP_BYTES = 16 << 20

Columns = dict[str, bool]
"""Whether each is a string, and not JSON."""


class ParquetOutput(UnitOutput):
    """A unit's output as Parquet. Rows wait on disk until the unit ends, when all its columns are known."""

    def __init__(self, folder: OutputDir, name: str, keep_rejected: str) -> None:
        super().__init__(folder, name, keep_rejected)
        self._spools: dict[str, IO[bytes]] = {}
        self._columns: dict[str, Columns] = {}

    def _store(self, record: Record, place: str) -> None:
        if place not in self._spools:
            allow_open_files(len(self._spools))
            self._spools[place] = self.enter_context(tempfile.TemporaryFile(dir=self.folder.work))  # noqa: SIM115
            self.push(lambda failure, *_: None if failure else self._write_table(place))
        self._columns[place] = merge_columns(self._columns.get(place), record.to_row())
        self._spools[place].write(record.to_line())

    def _write_table(self, place: str) -> None:
        self._spools[place].seek(0)
        with self.folder.create(f"{place}/{self.name}.parquet") as file:
            write_table(file, self._columns[place], self._spools[place])


def merge_columns(earlier: Columns | None, row: dict[str, Any]) -> Columns:
    """Add a row's columns to the earlier ones. One that some row lacks is JSON too, where null says so."""
    before = {name: name in ("id", "text") for name in row} if earlier is None else earlier
    return {name: before.get(name, False) and isinstance(row.get(name), str) for name in {**before, **row}}


def write_table(file: IO[bytes], columns: Columns, lines: Iterable[bytes]) -> None:
    schema = pyarrow.schema((name, pyarrow.string() if plain else pyarrow.json_()) for name, plain in columns.items())
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in batch_by_size(lines, len, _GROUP_BYTES):
            rows = list(map(json.loads, group))
            cells = [[_format_cell(row, name, plain) for row in rows] for name, plain in columns.items()]
            writer.write_table(pyarrow.table(cells, schema=schema))


def _format_cell(row: dict[str, Any], name: str, plain: bool) -> str | None:
    return None if name not in row else row[name] if plain else json.dumps(row[name], ensure_ascii=False)
