"""The stage that divides documents into training and validation, as two indexes.

Each document draws a number from its content and the seed, and those up to a limit are held out. So copies and windows
of a text stay together. Nothing that --append adds to a store moves the limit, so no document changes sides.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.data.tokenization.stores.draws import DocumentDraws
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.integrity import stat_sizes
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.stages.versions import FORMAT_VERSION
from llm_foundry.shared.tokens.checksums import CRC_SUFFIX, create_with_checksums
from llm_foundry.shared.tokens.dataset import PIECES_FILE, ConcatDataset, TokenDataset
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest, write_json
from llm_foundry.shared.utils.hashes import hash_files
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.progress import show_progress

HALVES = ("train", "validation")
_MOST_GROWTH, _MOST_SHARE = 10, 0.25  # of what a number of documents may come to, after --append


def split(inputs: Sequence[str], out: OutputOptions, validation: float, seed: int) -> None:
    """Set aside `validation` documents, or that share of them if it is below 1."""
    pool = ConcatDataset(inputs)
    total, first, draws = len(pool), list(map(_count_first_documents, pool.datasets)), DocumentDraws(pool, seed)
    if validation >= total:
        raise _make_empty_error(validation, total)
    settings: dict[str, Any] = {"validation": validation, "seed": seed, "by": "text" if draws.by_text else "tokens"}
    if validation >= 1 and sum(first) < total:
        _check_growth(validation, sum(first), total)
        settings["among"] = first
    job = StageJob(out.script, settings, pool.identities(), pool.folders(), contents=pool.contents())

    def work(folder: OutputDir) -> dict[str, Any]:
        low, high = _get_draw_range(pool, settings)
        limit = _find_limit(_iter_first_draws(pool, draws, first), validation, low, high)
        counts = _write_halves(draws, limit, folder, total)
        if not counts["train"]["documents"]:
            raise _make_empty_error(validation, total)
        for half, drawn in zip(HALVES, ([limit, high], [low, limit]), strict=True):
            root, files = folder.root / half, [PIECES_FILE, PIECES_FILE + CRC_SUFFIX]
            manifest = {
                "format_version": FORMAT_VERSION,
                "fingerprint": digest([job.fingerprint, half]),
                "script": job.script,
                "kind": "documents",
                "split": job.fingerprint,
                "draws": {"seed": seed, "by": settings["by"], "range": drawn},
                "counts": counts[half],
                "files": stat_sizes(root, files),
                "checksums": hash_files(root, files),
            }
            write_json(folder.reserve(f"{half}/{MANIFEST}"), manifest | pool.index_entries(root), folder.work)
        if validation >= 1:
            log.info(f"With these and other inputs, --validation {(limit - low) / (high - low)} keeps the same sides.")
        documents = {half: counts[half]["documents"] for half in HALVES}
        return {"kind": "split", "counts": {"read": total, "written": total, "rejected": {}} | documents}

    run_stage(job, out, work)


def _make_empty_error(validation: float, total: int) -> UserError:
    return UserError(
        f"--validation {validation} leaves nothing to train on: the input has {total:,} document(s), and copies and "
        "windows of a text stay together. Give a smaller number, or a share such as 0.01."
    )


def _count_first_documents(dataset: TokenDataset) -> int:
    """Return how many documents it had before any --append."""
    return int(dataset.manifest.get("first_documents", len(dataset))) if dataset.portion.whole else len(dataset)


def _check_growth(count: float, first: int, total: int) -> None:
    if total > _MOST_GROWTH * first or count > _MOST_SHARE * first:
        raise UserError(
            f"--validation {count} counts among the {first:,} documents from before --append, so that none changes "
            f"sides. That would set aside about {min(total, round(count * total / first)):,} of all {total:,}. "
            "Give a share instead: the one in the log of an earlier split keeps its sides."
        )


def _get_draw_range(pool: ConcatDataset, settings: dict[str, Any]) -> tuple[float, float]:
    """Half of a split with this seed holds only a part of the range, and a share is a share of that."""
    earlier = [dataset.manifest.get("draws", {}) for dataset in pool.datasets]
    if any(each.get(key) != settings[key] for each in earlier for key in ("seed", "by")):
        return 0.0, 1.0
    ends = [end for each in earlier for end in each["range"]]
    return min(ends), max(ends)


def _iter_first_draws(pool: ConcatDataset, draws: DocumentDraws, first: list[int]) -> Iterator[NDArray[np.float64]]:
    starts = np.cumsum([0, *map(len, pool.datasets)])
    done = 0
    for _, drawn in draws:
        number = int(starts.searchsorted(done, side="right")) - 1
        yield drawn[: max(0, starts[number] + first[number] - done)]
        done += len(drawn)


def _find_limit(blocks: Iterator[NDArray[np.float64]], validation: float, low: float, high: float) -> float:
    """Return the highest draw that is held out. Even the smallest share holds out one text."""
    count, by_share = (int(validation), -1.0) if validation >= 1 else (1, low + validation * (high - low))
    lowest = np.empty(0)
    for drawn in blocks:
        if (drawn <= by_share).any():
            return by_share
        if len(lowest := np.concatenate([lowest, drawn])) > count:
            lowest = np.partition(lowest, count)[:count]
    return float(lowest.max())


def _write_halves(draws: DocumentDraws, limit: float, folder: OutputDir, total: int) -> dict[str, dict[str, int]]:
    counts, done = {half: {"documents": 0, "tokens": 0} for half in HALVES}, 0
    train, validation = (create_with_checksums(folder, f"{half}/{PIECES_FILE}") for half in ("train", "validation"))
    with train as train_file, validation as validation_file, show_progress("split", total) as report:
        for block, drawn in draws:
            held = drawn <= limit
            for half, file, chosen in zip(HALVES, (train_file, validation_file), (~held, held), strict=True):
                file.write(pieces := block[chosen])
                counts[half]["documents"] += len(pieces)
                counts[half]["tokens"] += int(pieces["length"].sum(dtype=np.int64))
            report(done := done + len(block))
    return counts
