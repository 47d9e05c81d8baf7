"""The size of the global batch, from the config and from the run so far."""

from llm_foundry.distributed.checkpointing.loader import Checkpoint
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

MAX_PADDING = 0.25


def plan_batch_rows(
    config: PretrainingConfig, seq_len: int, ranks: int, start: Checkpoint | None, is_branching: bool
) -> int:
    """Return the rows in a global batch. A run keeps them when it moves to another number of ranks."""
    training, groups = config.training, ranks // config.parallel.context  # each group of ranks has rows of its own
    kept = start.record["streams"][-1]["batch_rows"] if start else None
    if tokens := training.global_batch_tokens:
        if tokens != (kept or 0) * seq_len:
            check_global_batch(tokens, seq_len, groups)
        return tokens // seq_len
    rows = training.count_batch_rows(groups)
    if start and kept:
        before = start.record["settings"]["training"]
        per_rank = before["per_device_train_batch_size"] * (before["gradient_accumulation_steps"] or 1)
        unchanged = per_rank * groups == rows
        if unchanged or (start.record["ranks"] != ranks and not is_branching):
            if not unchanged and rows != kept:
                advice = "To change it, set training.global_batch_tokens."
                log.warning(f"On other ranks, the global batch stays at {kept} rows. {advice}")
            return int(kept)
    return rows


def check_global_batch(tokens: int, seq_len: int, groups: int) -> None:
    """Refuse a batch of broken rows, or one that leaves much of the ranks' work to padding."""
    if tokens % seq_len:
        raise UserError(
            f"training.global_batch_tokens ({tokens:,}) must be a multiple of the row length ({seq_len:,})."
        )
    if (padding := count_padding(tokens // seq_len, groups)) > MAX_PADDING:
        raise UserError(
            f"training.global_batch_tokens ({tokens:,}) gives {groups} ranks {tokens // seq_len:,} row(s), so "
            f"{padding:.0%} of their work would be padding. Take other ranks, or a multiple of {groups * seq_len:,}."
        )


def count_padding(rows: int, groups: int) -> float:
    """Return the share of padding among the rows, once all groups of ranks have equally many."""
    return 1 - rows / (-(-rows // groups) * groups)
