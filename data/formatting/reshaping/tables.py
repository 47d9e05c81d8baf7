"""Records as Parquet.

`id` and `text` are strings, and every other column is JSON. A schema guessed from values would lose or retype a field
that is first filled late, or holds another type in a later row.
"""

import json
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from llm_foundry.shared.files import allow_open_files
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput

_GROUP_BYTES = 16 << 20


class ParquetOutput(UnitOutput):
    """Keeps each file's rows on disk until the unit ends, when all its columns are known."""

    def __init__(self, folder: Folder, name: str, keep_rejected: str) -> None:
        super().__init__(folder, name, keep_rejected)
        self._spools: dict[str, tuple[IO[bytes], dict[str, bool]]] = {}

    def _store(self, record: Record, place: str) -> None:
        if place not in self._spools:
            allow_open_files(len(self._spools))
            file = self.enter_context(tempfile.TemporaryFile(dir=self.folder.work))  # noqa: SIM115
            self._spools[place] = file, {}
            self.push(lambda failure, *_: None if failure else self._write_table(place))
        spool, is_string = self._spools[place]
        row, is_first = record.to_row(), not is_string
        for name in {**is_string, **row}:  # a column that some row lacks is JSON too, where null says so
            is_string[name] = is_string.get(name, is_first and name in ("id", "text")) and isinstance(
                row.get(name), str
            )
        spool.write(record.to_line())

    def _write_table(self, place: str) -> None:
        spool, is_string = self._spools[place]
        schema = pyarrow.schema(
            (name, pyarrow.string() if plain else pyarrow.json_()) for name, plain in is_string.items()
        )
        name = f"{place}/{self.name}.parquet"
        with (
            self.folder.create(name) as file,
            pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer,
        ):
            for rows in _groups(spool):
                columns = [[_cell(row, name, plain) for row in rows] for name, plain in is_string.items()]
                writer.write_table(pyarrow.table(columns, schema=schema))


def _groups(spool: IO[bytes]) -> Iterator[list[dict[str, Any]]]:
    spool.seek(0)
    while lines := spool.readlines(_GROUP_BYTES):
        yield list(map(json.loads, lines))


def _cell(row: dict[str, Any], name: str, plain: bool) -> str | None:
    return None if name not in row else row[name] if plain else json.dumps(row[name], ensure_ascii=False)
