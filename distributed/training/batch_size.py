"""The size of the global batch, from the config and from the run so far."""

from llm_foundry.distributed.checkpointing.loader import Checkpoint
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def plan_batch_rows(
    config: PretrainingConfig, seq_len: int, ranks: int, start: Checkpoint | None, is_branching: bool
) -> int:
    """Return the rows in a global batch. A run keeps them when it moves to another number of ranks."""
    training, groups = config.training, ranks // config.parallel.context  # each group of ranks has rows of its own
    kept = start.record["streams"][-1]["batch_rows"] if start else None
    if tokens := training.global_batch_tokens:
        if tokens != (kept or 0) * seq_len:
            _check_divides(tokens, training.per_device_train_batch_size, seq_len, groups)
        return tokens // seq_len
    rows = training.micro_batch_rows * groups * (training.gradient_accumulation_steps or 1)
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


def _check_divides(tokens: int, micro_rows: int | None, seq_len: int, groups: int) -> None:
    """Refuse a batch of broken rows or micro-batches. An automatic micro-batch suits any number of rows."""
    if tokens % (unit := seq_len * (micro_rows * groups if micro_rows else 1)):
        product = "per_device_train_batch_size x row length x ranks with rows of their own"
        what = (
            f"{product} ({micro_rows} x {seq_len} x {groups} = {unit:,})"
            if micro_rows
            else f"the row length ({unit:,})"
        )
        raise UserError(f"training.global_batch_tokens ({tokens:,}) must be a multiple of {what}.")
