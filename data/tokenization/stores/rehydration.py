"""Rehydration: how often each document is packed, by its cluster size or another score.

A document below the table's first score is packed once, and so is one without a score. Windows share their text's
score. Where MinHash ran on documents that had a size already, the larger counts. The published weights are those of
FineWeb-2's commit d0defb2.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.data.filters.fineweb.thresholds import download_published
from llm_foundry.shared.inputs.slices import parse_slice
from llm_foundry.shared.tokens.dataset import ConcatDataset, Pieces
from llm_foundry.shared.tokens.shards import CLUSTER_SIZE
from llm_foundry.shared.utils.config import parse_config, read_config
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.languages import parse_language

RepeatTable = list[tuple[float, int]]
"""Rising scores, each with the repeats of documents from that score up to the next."""

FINEWEB2_TABLE: RepeatTable = [(1, 1), (2, 2), (3, 3), (5, 5), (100, 8), (1000, 1)]
MOST_REPEATS = 100


@dataclass(frozen=True)
class RehydrationOptions:
    """The flags of pack.py that repeat documents."""

    rehydrate: bool = False
    score_key: str = CLUSTER_SIZE
    repeats: str | None = None
    language: str | None = None
    max_repeats: int | None = None

    def check(self, inputs: Sequence[str]) -> None:
        """Refuse what is wrong without opening the inputs, which a recipe has yet to make."""
        for spec in inputs if self.rehydrate else ():
            if Path(parse_slice(spec)[0]).name == "validation":
                raise _make_validation_error(spec)
        if not self.rehydrate and self != RehydrationOptions():
            raise UserError("--score-key, --repeats, --language and --max-repeats need --rehydrate.")
        if self.repeats is not None and self.language:
            raise UserError("--repeats and --language each give the table of repeats. Give one of them.")
        if self.max_repeats and not self.language:
            raise UserError("--max-repeats chooses among FineWeb-2's tables for a --language. Give that too.")
        if self.language:
            parse_language(self.language)
        if self.repeats is not None:
            parse_table(self.repeats)
        elif self.score_key != CLUSTER_SIZE:
            raise UserError("FineWeb-2's tables are for cluster sizes. Give --score-key its --repeats, as 0:1,3.5:2.")

    def load_table(self) -> RepeatTable:
        if self.language:
            return _fetch_table(parse_language(self.language), self.max_repeats or 10)
        return FINEWEB2_TABLE if self.repeats is None else parse_table(self.repeats)


def _fetch_table(language: str, max_repeats: int) -> RepeatTable:
    """Return FineWeb-2's weights for one language, which follow how well each cluster size passed its filters."""
    path = download_published(
        f"misc/rehydration/weights/up_to_{max_repeats:02d}_reps.json",
        "FineWeb-2's rehydration weights",
        "Give --repeats, or run the same command with --download-only where there is a network.",
        lambda content, url: parse_config(content, ".json", url),
    )
    if (weights := read_config(path).get(language)) is None:
        raise UserError(f"FineWeb-2 has no weights for {language}. Leave --language out to take its general ones.")
    return sorted((int(size), int(repeats)) for size, repeats in weights.items())


def parse_table(text: str) -> RepeatTable:
    """Read pairs such as 1:1,2:3. FineWeb-2's tables can be pasted with their braces and quotes."""
    table: dict[float, int] = {}
    for pair in re.sub(r"""[{}"']""", "", text).strip(" ,").split(","):
        try:
            left, right = pair.split(":")
            score, repeats = float(left), int(right)
        except ValueError:
            raise UserError(f"--repeats: {pair.strip()!r} is not a score and a whole number, as in 1:1,2:3.") from None
        if not math.isfinite(score) or score in table or not 0 <= repeats <= MOST_REPEATS:
            raise UserError(f"--repeats: {pair.strip()!r} needs a score of its own, and 0 to {MOST_REPEATS} repeats.")
        table[score] = repeats
    return sorted(table.items())


class Rehydrator:
    """Looks up the repeats of a pool's documents. One below the table's first score, or without any, is packed once."""

    def __init__(self, pool: ConcatDataset, key: str, table: RepeatTable) -> None:
        self._pool, self._key = pool, key
        self._limits, self._repeats = [float(score) for score, _ in table], [repeats for _, repeats in table]
        self._of_shard = lru_cache(maxsize=1)(self._read)
        self._check_pool()

    def settings(self) -> dict[str, Any]:
        return {"rehydrate": {"key": self._key, "from": self._limits, "repeats": self._repeats}}

    def contents(self) -> dict[str, str]:
        """Return its entry of `StageJob.contents`, since a store's own hash leaves the scores out."""
        files = [shard.scores.get(self._key) for shard in self._pool.shards]
        return {self._key: digest([file and file.version for file in files])}

    def get_scores(self, documents: Pieces) -> NDArray[np.float64]:
        found = [np.empty(0)]
        for pieces in np.split(documents, np.flatnonzero(np.diff(documents["shard"])) + 1) if len(documents) else ():
            starts, scores = self._of_shard(int(pieces["shard"][0]))
            found.append(scores[starts.searchsorted(pieces["start"].astype(np.int64))])
        return np.concatenate(found)

    def get_repeats(self, scores: NDArray[np.float64]) -> NDArray[np.int64]:
        repeats = np.array([1, *self._repeats])[np.searchsorted(self._limits, scores, side="right")]
        return np.where(np.isnan(scores), 1, repeats)

    def _read(self, number: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        shard = self._pool.shards[number]
        file = shard.scores.get(self._key)
        scores = file.read(0, shard.documents) if file else np.full(shard.documents, np.nan)
        return shard.bounds(0, shard.documents)[:-1], scores

    def _check_pool(self) -> None:
        pool, key = self._pool, self._key
        for dataset in pool.datasets:
            if dataset.is_validation:
                raise _make_validation_error(dataset.folder)
        advice = "Encode the records into a new --output" + f" with --keep-scores {key}" * (key != CLUSTER_SIZE)
        for store in pool.stores:
            if not all(shard.keys for shard in store.shards):
                raise UserError(
                    f"{store.folder} has shards that were imported, or encoded by the first release, and so hold no "
                    f"{key}. {advice}, and split that. Or pack this store without --rehydrate."
                )
        if not any(key in shard.scores for shard in pool.shards):
            source = "minhash.py and download_fineweb2.py give records one. " * (key == CLUSTER_SIZE)
            raise UserError(f"No document of {pool.stores[0].folder} has a {key}. {source}{advice}, and split that.")


def _make_validation_error(folder: object) -> UserError:
    return UserError(f"{folder} is validation data, which is never repeated. Pack it without --rehydrate.")
