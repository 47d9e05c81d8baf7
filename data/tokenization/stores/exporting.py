"""The stage that writes rows as JSON lines or Parquet."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, BinaryIO

import numpy as np
import orjson

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.file_stage import run_file_stage
from llm_foundry.shared.files import gzipped
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.progress import progress
from llm_foundry.shared.stage import Job
from llm_foundry.shared.tokens.dataset import open_datasets

_JSON = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
_GROUP_TOKENS = 1 << 20

Row = dict[str, Any]


def export(inputs: Sequence[str], out: OutputOptions) -> None:
    name = out.output.name.lower()
    if not name.endswith((".jsonl", ".jsonl.gz", ".parquet")):
        raise UserError(f"--output {out.output} must end in .jsonl, .jsonl.gz or .parquet.")
    datasets = open_datasets(inputs)
    counts: dict[str, Any] = {"read": sum(map(len, datasets)), "written": 0, "rejected": {}, "tokens": 0}

    def rows() -> Iterator[Row]:
        with progress("export", counts["read"]) as report:
            for dataset in datasets:
                for row in map(dataset.arrays, dataset.indexes()):
                    yield row
                    counts["tokens"] += len(row["input_ids"])
                    counts["written"] += 1
                    report(counts["written"])

    def work(raw: BinaryIO) -> dict[str, Any]:
        if name.endswith(".parquet"):
            _write_parquet(raw, rows())
        else:
            packed = gzipped(raw) if name.endswith(".gz") else nullcontext(raw)
            with packed as file:
                file.writelines(orjson.dumps(row, option=_JSON) for row in rows())
        return {"counts": counts}

    run_file_stage(Job("data/tokenization/export.py", {}, [dataset.identity() for dataset in datasets]), out, work)


def _write_parquet(file: BinaryIO, rows: Iterator[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    names = ("input_ids", "labels", "position_ids", "seq_lengths")
    schema = pyarrow.schema((name, pyarrow.list_(pyarrow.int32())) for name in names)
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        group: list[Row] = []
        tokens = 0
        for row in rows:
            # TRL finds the documents of a row by this column.
            starts = np.flatnonzero(row["position_ids"] == 0)
            group.append(row | {"seq_lengths": np.diff(starts, append=len(row["input_ids"]))})
            if (tokens := tokens + len(row["input_ids"])) >= _GROUP_TOKENS:
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
                group, tokens = [], 0
        if group:
            writer.write_table(pyarrow.Table.from_pylist(group, schema))
