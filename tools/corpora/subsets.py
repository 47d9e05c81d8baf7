"""The stage that chooses packed rows up to a budget of tokens, and writes them as an index of their own.

Each method puts all rows into an order, and takes from its front. So a smaller subset lies inside a larger one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.dataset import BLOCK, ROW_END, ConcatDataset, create_row_index
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed, permute

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its fraction, times 2**64


def subset(inputs: Sequence[str], out: OutputOptions, budget: int, method: str, seed: int) -> None:
    pool = ConcatDataset(inputs, packed=True)
    if len(widths := sorted({dataset.seq_len or 0 for dataset in pool.datasets})) > 1:
        found = f"rows of {widths[0]:,} and of {widths[-1]:,} tokens"
        raise UserError(f"The inputs have {found}. Give those of one length.")
    settings = {"tokens": budget, "method": method} | ({"seed": seed} if method == "shuffled" else {})
    job = StageJob(out.script, settings, pool.identities(), pool.folders(), contents=pool.contents())

    def work(folder: OutputDir) -> dict[str, Any]:
        lengths = np.concatenate(
            [np.add.reduceat(block["length"], sizes.cumsum() - sizes, dtype=np.uint32) for block, sizes in pool.rows()]
        )
        chosen = _choose(lengths, budget, _order_rows(len(lengths), method, seed))
        pieces = _write_index(pool, chosen, folder)
        rows, tokens = int(chosen.sum()), int(lengths[chosen].sum(dtype=np.int64))
        counts = {"read": len(chosen), "written": rows, "pieces": pieces, "rows": rows, "tokens": tokens}
        rejected = {"over_budget": len(chosen) - rows} if rows < len(chosen) else {}
        entries = {"kind": "packed", "counts": counts | {"rejected": rejected}, "fill": tokens / (rows * widths[0])}
        return pool.index_entries(folder.root) | entries

    run_stage(job, out, work)


def _order_rows(rows: int, method: str, seed: int) -> NDArray[np.int64]:
    if method == "spread":  # multiples of the golden ratio: each next row falls into one of the widest gaps
        return np.argsort(np.arange(rows, dtype=np.uint64) * _GOLDEN_RATIO)
    order = np.arange(rows)
    for first in range(0, rows if method == "shuffled" else 0, BLOCK):
        order[first : first + BLOCK] = permute(order[first : first + BLOCK], rows, derive_seed(seed, "subset"))
    return order


def _choose(lengths: NDArray[np.uint32], budget: int, order: NDArray[np.int64]) -> NDArray[np.bool_]:
    totals = np.cumsum(lengths[order], dtype=np.int64)
    if not totals[0] <= budget <= totals[-1]:
        raise UserError(
            f"--tokens is {budget:,}. It must be from one row's {totals[0]:,} to the input's {totals[-1]:,}. "
            "For more, give the trainer several epochs."
        )
    chosen = np.zeros(len(lengths), bool)
    chosen[order[: np.searchsorted(totals, budget, side="right")]] = True
    return chosen


def _write_index(pool: ConcatDataset, chosen: NDArray[np.bool_], folder: OutputDir) -> int:
    """Keep the input's order, which the trainer shuffles anyway. Returns the number of pieces."""
    done = pieces = 0
    with create_row_index(folder) as (pieces_file, rows_file), show_progress("subset", len(chosen)) as report:
        for block, sizes in pool.rows():
            wanted = chosen[done : done + len(sizes)]
            pieces_file.write(block[np.repeat(wanted, sizes)])
            rows_file.write((pieces + sizes[wanted].cumsum()).astype(ROW_END))
            pieces += int(sizes[wanted].sum())
            report(done := done + len(sizes))
    return pieces
