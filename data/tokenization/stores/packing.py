"""The stage that writes an index of packed rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from llm_foundry.data.tokenization.stores.layouts import best_fit, concatenate
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.logs import log
from llm_foundry.shared.progress import progress
from llm_foundry.shared.stage import Job, run_stage
from llm_foundry.shared.tokens.dataset import PIECES_FILE, ROW_END, ROWS_FILE, Pieces, Pool

STRATEGIES = {"bfd": best_fit, "concat": concatenate}


def pack(inputs: Sequence[str], out: OutputOptions, seq_len: int, strategy: str) -> None:
    pool = Pool(inputs)
    job = Job(
        "data/tokenization/pack.py", {"seq_len": seq_len, "strategy": strategy}, pool.identities(), pool.folders()
    )

    def work(folder: Folder) -> dict[str, Any]:
        counts = {"read": 0, "written": len(pool), "documents_split": 0, "pieces": 0, "rows": 0, "tokens": 0}

        def counted_documents() -> Iterator[Pieces]:
            with progress("pack", len(pool)) as report:
                for block in pool.documents():
                    lengths = block["length"].astype(np.int64)
                    used = (counts["tokens"] + np.cumsum(lengths) - lengths) % seq_len if strategy == "concat" else 0
                    counts["documents_split"] += int((used + lengths > seq_len).sum())
                    counts["tokens"] += int(lengths.sum())
                    counts["read"] += len(block)
                    yield block
                    report(counts["read"])

        with folder.create(PIECES_FILE) as pieces_file, folder.create(ROWS_FILE) as rows_file:
            for pieces, ends in STRATEGIES[strategy](counted_documents(), seq_len):
                pieces_file.write(pieces.view(np.uint8).data)
                rows_file.write((ends + counts["pieces"]).astype(ROW_END).data)
                counts["pieces"] += len(pieces)
                counts["rows"] += len(ends)
        fill = counts["tokens"] / (counts["rows"] * seq_len)
        log.info(f"Rows of {seq_len:,} tokens are {fill:.2%} full.")
        entries = {"kind": "packed", "counts": counts | {"rejected": {}}, "seq_len": seq_len, "fill": fill}
        return pool.index_entries(folder.root) | entries

    run_stage(job, out, work)
