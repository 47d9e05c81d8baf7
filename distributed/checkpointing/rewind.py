"""Recovery from a loss spike: printing a step's batch, and rewinding the run to an earlier checkpoint."""

import json
import os
from pathlib import Path

from llm_foundry.distributed.checkpointing.loader import LOCK, Checkpoint, find_checkpoint, find_newest, roll_back_to
from llm_foundry.shared.models.checkpoints import list_checkpoints
from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.tokens.dataset import TokenDataset, open_dataset
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


def print_batch(root: Path, step: int, moved: list[str]) -> None:
    """Print a JSON line for each document of a step. `moved` names data that is no longer where it was."""
    from llm_foundry.distributed.checkpointing.export import load_saved_tokenizer

    checkpoint = find_newest(root) or find_checkpoint(root)
    stream = checkpoint.get_stream_at(step)
    given = {dataset.key: dataset for dataset in map(open_dataset, moved)}
    datasets = [given.get(name) or _open_source(checkpoint, name) for name in stream.names]
    tokenizer = load_saved_tokenizer(checkpoint)
    for source, row in stream.get_rows(step):
        for piece in datasets[source].row(row):
            ids = piece.tolist()
            content = {"input_ids": ids} if tokenizer is None else {"text": tokenizer.decode(ids)}
            place = {"step": step, "source": str(datasets[source].folder), "row": row}
            print(json.dumps(place | content, ensure_ascii=False))


def _open_source(checkpoint: Checkpoint, name: str) -> TokenDataset:
    spec = os.path.normpath(checkpoint.folder.resolve().parent / checkpoint.record["paths"][name])
    try:
        if (dataset := open_dataset(spec)).key == name:
            return dataset
    except UserError as error:
        raise UserError(f"{error} If the data has moved, name it in --datasets.") from None
    raise UserError(f"{spec} has changed since the run read it. Name the original in --datasets.")


def rewind(root: Path, to_step: int | None, skip: range | None) -> None:
    """Make the checkpoint of `to_step` the newest, and leave out the batches that the steps in `skip` had."""
    if not list_checkpoints(root):
        raise UserError(f"{root} holds no checkpoints. Give the folder that train.py had as --checkpoint.")
    with lock_output(root / LOCK, root):
        target = find_checkpoint(root, to_step)
        if skip and skip.start <= target.step:
            raise UserError(f"Step {skip.start} is already trained into {target.folder}. Choose an earlier --to-step.")
        target.check()
        latest = find_newest(root) or target
        skips = latest.streams[-1].skipped  # those made since the target stay
        for step in skip or ():
            skips = latest.get_stream_at(step).add_skips(step, skips)
        if skip:
            log.info(f"The rows of steps {skip[0]} to {skip[-1]} are left out. Later rows move up.")
        roll_back_to(target.with_skips(skips, latest.record["rewinds"] + 1), "abandoned")
        log.info(f"The training command now continues from step {target.step}.")
