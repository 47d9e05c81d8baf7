"""The proxies that a fit rests on: the weights that each was trained with, and its bits per byte."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.evals.reporting.leaderboard import read_leaderboard
from llm_foundry.evals.results.store import ScoreStore
from llm_foundry.evals.scoring.models import find_models
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.tokens.dataset import TokenDataset, hash_datasets
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log


@dataclass(frozen=True)
class ProxyScores:
    """One finished proxy."""

    weights: list[float]
    losses: dict[str, float]


def read_proxies(
    models: Sequence[Path], scores: Sequence[Path], datasets: list[TokenDataset], targets: dict[str, float]
) -> tuple[list[ProxyScores], dict[str, float]]:
    """Return the proxies that have all `targets` (or else all tasks), and the targets as the scores spell them."""
    by_hash, found, lengths = _read_losses(scores), {}, set()
    for folder in models:
        if (manifest := find_manifest(folder)) is None:
            log.warning(f"{folder} is not finished, and is left out.")
            continue
        data = manifest["settings"].get("data") if manifest["script"] == "distributed/train.py" else None
        if not data or not all(weight for _, weight, _ in data):
            raise UserError(f"--models {folder} is no output of train.py with a weight for each data set.")
        given, contents = {key: weight for key, weight, _ in data}, manifest["contents"]
        is_remade = any(contents.get(name, now) != now for name, now in hash_datasets(datasets).items())
        if is_remade or given.keys() - {dataset.key for dataset in datasets}:
            log.warning(f"{folder} was trained on other data than --input, and is left out.")
            continue
        weights = [given.get(dataset.key, 0) / sum(given.values()) for dataset in datasets]
        found[folder] = ProxyScores(weights, by_hash.get(find_models(str(folder), list(by_hash))[0].weights, {}))
        lengths.add(manifest["counts"]["steps"])
    if len(lengths) > 1:
        raise UserError(f"--models has runs of {min(lengths):,} and of {max(lengths):,} steps. Give those of one size.")
    tasks = sorted({task for proxy in found.values() for task in proxy.losses})
    # A task is named after its file, whose accents may be stored in another way than those that were typed.
    spellings = {unicodedata.normalize(form, task): task for form in ("NFC", "NFD") for task in tasks}
    targets = {name if name in tasks else spellings.get(name, name): share for name, share in targets.items()}
    if tasks and (unknown := [name for name in targets if name not in tasks]):
        raise UserError(f"The target '{unknown[0]}' has no score in bits per byte. These have: {', '.join(tasks)}.")
    wanted, usable = list(targets) or tasks, []
    for folder, proxy in found.items():
        if wanted and proxy.losses.keys() >= set(wanted):
            usable.append(ProxyScores(proxy.weights, {name: proxy.losses[name] for name in wanted}))
        else:
            log.warning(f"{folder} has no score in bits per byte on some target, and is left out.")
    return usable, targets


def _read_losses(folders: Sequence[Path]) -> dict[str, dict[str, float]]:
    """Return bits per byte by a model's hash, so that the scores of a model that was replaced count for nothing."""
    losses: dict[str, dict[str, float]] = {}
    for folder in folders:
        hashes = {entry.key: entry.weights for entry in ScoreStore(folder).entries()}
        for model in read_leaderboard([folder], None).models if hashes else ():
            for name, cell in model.cells.items():
                if bits := cell.as_bits():
                    losses.setdefault(hashes[cell.key], {})[name] = bits.value
    return losses
