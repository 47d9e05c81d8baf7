"""The stage that writes rows as JSON lines."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, BinaryIO

import orjson

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.file_stage import run_file_stage
from llm_foundry.shared.files import gzipped
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.progress import progress
from llm_foundry.shared.stage import Job
from llm_foundry.shared.tokens.dataset import open_datasets, row_arrays

_JSON = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE


def export(inputs: Sequence[str], out: OutputOptions) -> None:
    name = out.output.name.lower()
    if not name.endswith((".jsonl", ".jsonl.gz")):
        raise UserError(f"--output {out.output} must end in .jsonl or .jsonl.gz.")
    datasets = open_datasets(inputs)
    total = sum(map(len, datasets))

    def work(raw: BinaryIO) -> dict[str, Any]:
        written = tokens = 0
        packed = gzipped(raw) if name.endswith(".gz") else nullcontext(raw)
        with packed as file, progress("export", total) as report:
            for dataset in datasets:
                for pieces in dataset.rows():
                    row = row_arrays(pieces)
                    file.write(orjson.dumps(row, option=_JSON))
                    tokens += len(row["input_ids"])
                    report(written := written + 1)
        return {"counts": {"read": total, "written": written, "rejected": {}, "tokens": tokens}}

    run_file_stage(Job("data/tokenization/export.py", {}, [dataset.identity() for dataset in datasets]), out, work)
