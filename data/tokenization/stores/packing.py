"""The stage that writes an index of packed rows, or a shuffled copy of them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from llm_foundry.data.tokenization.stores.bin_packing import concatenate, pack_best_fit
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.dataset import (
    BLOCK,
    PIECE,
    PIECES_FILE,
    ROW_END,
    ROWS_FILE,
    ConcatDataset,
    Pieces,
    create_row_index,
)
from llm_foundry.shared.tokens.shards import ShardWriter
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress
from llm_foundry.shared.utils.seeds import derive_seed, permute

STRATEGIES = {"bfd": pack_best_fit, "concat": concatenate}
SHARD_TOKENS = 300_000_000
_TOKENS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class PackOptions:
    """Settings of pack.py."""

    seq_len: int
    strategy: str = "bfd"
    overlong: str | None = None
    """For conversations: drop, or split."""
    max_tokens: int | None = None
    materialize: bool = False
    seed: int = 0


def pack(inputs: Sequence[str], out: OutputOptions, options: PackOptions) -> None:
    pool, seq_len = ConcatDataset(inputs), options.seq_len
    has_chats = any(shard.has_mask for shard in pool.shards)
    if has_chats and options.strategy == "concat" and options.overlong != "split":
        advice = "Use bfd, or accept it with --overlong split."
        raise UserError(f"--strategy concat would cut answers off their prompts. {advice}")
    settings: dict[str, Any] = {"seq_len": seq_len, "strategy": options.strategy}
    settings |= {"overlong": options.overlong or "drop"} if has_chats else {}
    settings |= {"max_tokens": options.max_tokens} if options.max_tokens else {}
    settings |= {"materialize": True, "seed": options.seed} if options.materialize else {}
    job = StageJob(out.script, settings, pool.identities(), pool.folders(), contents=pool.contents())

    def work(folder: OutputDir) -> dict[str, Any]:
        counts = dict.fromkeys(["read", "written", "documents_split", "pieces", "rows", "tokens"], 0)
        rejected: Counter[str] = Counter()
        documents = _select_documents(pool, options, settings.get("overlong") == "drop", counts, rejected)
        place = f"{WORK}/" if options.materialize else ""
        with create_row_index(folder, place) as (pieces_file, rows_file):
            for pieces, ends in STRATEGIES[options.strategy](documents, seq_len):
                pieces_file.write(pieces)
                rows_file.write((ends + counts["pieces"]).astype(ROW_END))
                counts["pieces"] += len(pieces)
                counts["rows"] += len(ends)
        if not counts["rows"]:
            raise UserError("No document is left. Raise --seq-len or --max-tokens.")
        if rejected["too_long"]:
            log.warning(f"{rejected['too_long']:,} conversations are longer than a row, and are left out.")
        fill = counts["tokens"] / (counts["rows"] * seq_len)
        log.info(f"Rows of {seq_len:,} tokens are {fill:.2%} full.")
        entries = {"kind": "packed", "counts": counts | {"rejected": dict(+rejected)}, "seq_len": seq_len, "fill": fill}
        copied = _materialize(pool, folder, options.seed) if options.materialize else {}
        return pool.index_entries(folder.root) | entries | copied

    run_stage(job, out, work)


def _select_documents(
    pool: ConcatDataset, options: PackOptions, drops: bool, counts: dict[str, int], rejected: Counter[str]
) -> Iterator[Pieces]:
    """Yield the documents to pack, and count them and the others."""
    room = options.max_tokens or np.inf
    with show_progress("pack", len(pool)) as report:
        for block in pool.documents():
            counts["read"] += len(block)
            if drops:
                overlong = np.flatnonzero(block["length"] > options.seq_len)
                chats = [number for number in overlong if not pool.is_all_trained(block[number])]
                block, rejected["too_long"] = np.delete(block, chats), rejected["too_long"] + len(chats)
            totals = np.cumsum(block["length"], dtype=np.int64)
            within = int(np.count_nonzero(totals <= room))
            rejected["over_budget"] += len(block) - within
            room -= totals[-1] if len(block) else 0
            lengths = (block := block[:within])["length"].astype(np.int64)
            starts = counts["tokens"] + totals[:within] - lengths
            used = starts % options.seq_len if options.strategy == "concat" else 0
            counts["documents_split"] += int((used + lengths > options.seq_len).sum())
            counts["tokens"] += int(lengths.sum())
            counts["written"] += within
            yield block
            report(counts["read"])


def _shuffle_rows(folder: OutputDir, seed: int) -> Iterator[list[tuple[int, int, int]]]:
    pieces, ends = np.memmap(folder.work / PIECES_FILE, PIECE, "r"), np.memmap(folder.work / ROWS_FILE, ROW_END, "r")
    with show_progress("copying", len(ends)) as report:
        for first in range(0, len(ends), BLOCK):
            for row in permute(np.arange(first, min(first + BLOCK, len(ends))), len(ends), derive_seed(seed, "pack")):
                yield pieces[int(ends[row - 1]) if row else 0 : int(ends[row])].tolist()
            report(first)


def _materialize(pool: ConcatDataset, folder: OutputDir, seed: int) -> dict[str, Any]:
    """Copy the rows' tokens into shards of this folder, in which each piece is a document."""
    spec = pool.datasets[0].manifest
    width, rows = pool.shards[0].ids.dtype.itemsize, _shuffle_rows(folder, seed)
    masked, count, number = any(shard.has_mask for shard in pool.shards), 0, 0
    at_once = max(1, _TOKENS_AT_ONCE // int(np.memmap(folder.work / PIECES_FILE, PIECE, "r")["length"].max()) // 8)
    with create_row_index(folder) as (pieces_file, rows_file):
        while batch := list(islice(rows, at_once)):
            writer = ShardWriter(folder, f"{number:05d}", width, spec["tokenizer"]["hash"])
            with writer:
                while batch:
                    places = [(pool.shards[shard], start, size) for row in batch for shard, size, start in row]
                    copies = np.empty(len(places), PIECE)
                    copies["shard"], copies["length"] = number, (sizes := np.array([size for *_, size in places]))
                    copies["start"] = writer.tokens + sizes.cumsum() - sizes
                    masks = [shard.mask(start, size) for shard, start, size in places] if masked else None
                    writer.write([shard.tokens(start, size) for shard, start, size in places], masks)
                    pieces_file.write(copies)
                    rows_file.write((count + np.cumsum(list(map(len, batch)))).astype(ROW_END))
                    count += len(places)
                    batch = list(islice(rows, at_once)) if writer.tokens < SHARD_TOKENS else []
            number += 1
    return {"stores": [], "token_bytes": width}
