"""The size of the global batch, from the config and from the run so far."""

from llm_foundry.distributed.checkpointing.loader import Checkpoint
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def plan_batch_rows(
    config: PretrainingConfig, seq_len: int, ranks: int, start: Checkpoint | None, is_branching: bool
) -> int:
    """Return the rows in a global batch. A run keeps them when it moves to another number of ranks."""
    training = config.training
    rows_per_pass = training.per_device_train_batch_size * ranks
    kept = start.record["streams"][-1]["batch_rows"] if start else None
    if tokens := training.global_batch_tokens:
        if tokens % (rows_per_pass * seq_len) and tokens != (kept or 0) * seq_len:
            raise UserError(
                f"training.global_batch_tokens ({tokens:,}) must be a multiple of per_device_train_batch_size x "
                f"row length x ranks ({training.per_device_train_batch_size} x {seq_len} x {ranks} = "
                f"{rows_per_pass * seq_len:,})."
            )
        return tokens // seq_len
    rows = rows_per_pass * (training.gradient_accumulation_steps or 1)
    if start and kept:
        before = start.record["settings"]["training"]
        per_rank = before["per_device_train_batch_size"] * (before["gradient_accumulation_steps"] or 1)
        unchanged = per_rank * ranks == rows
        if unchanged or (start.record["ranks"] != ranks and not is_branching):
            if not unchanged and rows != kept:
                advice = "To change it, set training.global_batch_tokens."
                log.warning(f"On other ranks, the global batch stays at {kept} rows. {advice}")
            return int(kept)
    return rows
