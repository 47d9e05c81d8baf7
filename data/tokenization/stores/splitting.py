"""The stage that divides documents into training and validation, as two indexes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.files import digest, write_json
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.hashes import checksum
from llm_foundry.shared.manifest import FORMAT_VERSION, MANIFEST
from llm_foundry.shared.progress import progress
from llm_foundry.shared.quantities import count_among
from llm_foundry.shared.seeds import derive_seed, permute
from llm_foundry.shared.stage import Job, run_stage
from llm_foundry.shared.tokens.dataset import PIECE, PIECES_FILE, Pool

HALVES = ("train", "validation")


def split(inputs: Sequence[str], out: OutputOptions, validation: float, seed: int) -> None:
    """Set aside `validation` documents, or that share of them if it is below 1."""
    pool = Pool(inputs)
    total = len(pool)
    held_out = count_among(total, validation)
    if held_out >= total:
        raise UserError(
            f"--validation {validation} leaves nothing to train on: the input has {total:,} document(s). "
            "Give a smaller number, or a share such as 0.01."
        )
    settings = {"validation": held_out, "seed": seed}
    job = Job("data/tokenization/split.py", settings, pool.identities(), pool.folders())

    def work(folder: Folder) -> dict[str, Any]:
        tokens, done = dict.fromkeys(HALVES, 0), 0
        with (
            folder.create(f"train/{PIECES_FILE}") as train_file,
            folder.create(f"validation/{PIECES_FILE}") as validation_file,
            progress("split", total) as report,
        ):
            for block in pool.documents():
                chosen = permute(np.arange(done, done + len(block)), total, derive_seed(seed, "split")) < held_out
                for half, file, pieces in zip(
                    HALVES, (train_file, validation_file), (block[~chosen], block[chosen]), strict=True
                ):
                    file.write(pieces.tobytes())
                    tokens[half] += int(pieces["length"].sum(dtype=np.int64))
                report(done := done + len(block))
        documents = {"train": total - held_out, "validation": held_out}
        for half in HALVES:
            manifest = {
                "format_version": FORMAT_VERSION,
                "fingerprint": digest([job.fingerprint, half]),
                "script": job.script,
                "kind": "documents",
                "split": job.fingerprint,
                "counts": {"documents": documents[half], "tokens": tokens[half]},
                "files": {PIECES_FILE: documents[half] * PIECE.itemsize},
                "checksums": {PIECES_FILE: checksum(folder.root / half / PIECES_FILE, just_written=True)},
            }
            write_json(
                folder.reserve(f"{half}/{MANIFEST}"), manifest | pool.index_entries(folder.root / half), folder.work
            )
        return {"kind": "split", "counts": {"read": total, "written": total, "rejected": {}} | documents}

    run_stage(job, out, work)
