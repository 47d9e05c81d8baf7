"""What a classifier learns from: records with scores, or good examples and a sample of the pool.

Each side is sampled by a hash of its texts, the pool up to ten for each positive, and both weigh the same. So that
length, headers and markup cannot stand in for quality, training passages come from anywhere in a text's first 20,000
characters, have the same lengths in both classes, and are read on one line without roles. A text of the pool that
equals a positive, but for case and white space, is rejected as `in_positives`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score

from llm_foundry.data.filters.classifier.ngrams import fold_text
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.seeds import DRAWS, derive_seed, hash_content

_DEFAULT_SHARE, _MOST_HELD_OUT = 0.2, 20_000  # without --holdout
_FEWEST_EXAMPLES, _POOL_PER_POSITIVE, _TINY_POOL = 20, 10, 200
_KEPT_CHARACTERS = 20_000
_POOR_AUC = 0.7


def draw(text: str, seed: int) -> float:
    """Return a number from 0 to 1 that the text and the seed decide."""
    return hash_content(f"{seed}/{text}".encode()) / DRAWS


def choose_held_out(draws: NDArray[np.float64], holdout: float | None) -> NDArray[np.bool_]:
    """Hold out the lowest draws, and at least one. Copies of a text draw alike, so they stay together."""
    ordered = np.sort(draws)
    if holdout is None:
        limit = min(_DEFAULT_SHARE, ordered[:_MOST_HELD_OUT][-1])
    else:
        limit = holdout if holdout < 1 else ordered[: int(holdout)][-1]
    is_held: NDArray[np.bool_] = draws <= max(limit, ordered[0])
    if is_held.all():
        raise UserError(
            f"--holdout {holdout or _DEFAULT_SHARE} leaves none of {len(draws):,} records to train on. "
            "Copies of a text stay together. Give a smaller share, such as 0.1."
        )
    return is_held


@dataclass(frozen=True)
class ContrastedTexts:
    """Good texts and texts of the pool, each on one line."""

    good: list[str]
    pool: list[str]

    @property
    def texts(self) -> list[str]:
        return self.good + self.pool

    @property
    def is_good(self) -> NDArray[np.bool_]:
        return np.arange(len(self.good) + len(self.pool)) < len(self.good)

    def split(self, holdout: float | None, seed: int) -> tuple["ContrastedTexts", "ContrastedTexts"]:
        """Return the texts to train on, and the held-out ones. Both have some of each class."""

        def split_class(texts: list[str]) -> list[list[str]]:
            is_held = choose_held_out(np.array([draw(text, seed) for text in texts]), holdout)
            return [[texts[number] for number in np.flatnonzero(side)] for side in (~is_held, is_held)]

        training, held_out = map(ContrastedTexts, split_class(self.good), split_class(self.pool))
        return training, held_out

    def cut_to_like_lengths(self, longest: int, passages: int = 1) -> "ContrastedTexts":
        """Take passages from anywhere in each text, as long as the other class's text at the same quantile at most.

        Then neither a length, nor a page's header, nor a full stop at the end tells the classes apart.
        """

        def cut(texts: list[str], others: list[str]) -> Iterator[str]:
            lengths = np.array([len(text) for text in texts])
            quantiles = (lengths.argsort(kind="stable").argsort() + 0.5) / len(texts)
            limits = np.minimum(lengths, np.quantile([len(text) for text in others], quantiles, method="inverted_cdf"))
            for text, size in zip(texts, np.clip(limits * 0.9, 1, longest).astype(int).tolist(), strict=True):
                starts = (derive_seed("passage", number, text) % (len(text) - size + 1) for number in range(passages))
                yield from (text[start : start + size] for start in starts)

        return ContrastedTexts(list(cut(self.good, self.pool)), list(cut(self.pool, self.good)))

    def compute_auc(self, scores: Sequence[float] | NDArray[Any]) -> float:
        return float(roc_auc_score(self.is_good, scores))

    def compute_length_auc(self) -> float:
        """Return the AUC of preferring long texts or short ones, whichever is better."""
        auc = self.compute_auc([len(text) for text in self.texts])
        return max(auc, 1 - auc)

    def report(self, scores: NDArray[Any], scores_when_cut: NDArray[Any]) -> dict[str, Any]:
        """Log how well these held-out texts are ranked, and return the manifest's entries."""
        whole, cut, length = self.compute_auc(scores), self.compute_auc(scores_when_cut), self.compute_length_auc()
        sizes = f"{len(self.good):,} good texts against {len(self.pool):,} of the pool"
        log.info(f"Held-out AUC {whole:.3f} ({sizes}); cut to like lengths {cut:.3f}; of length alone {length:.3f}")
        if min(whole, cut) < _POOR_AUC:
            log.warning("The classifier hardly tells --positives from the pool. Give more of them, or better ones.")
        return {"held_out": len(scores), "auc": whole, "auc_like_lengths": cut, "auc_of_length": length}


class _TextSample:
    """The distinct texts with the lowest keys, which the order of the input does not affect."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._texts: dict[int, str] = {}

    def add(self, key: int, text: str) -> None:
        text = " ".join(text.split())[:_KEPT_CHARACTERS]
        self._texts[key] = min(text, self._texts.get(key, text))  # copies may differ in case
        if len(self._texts) > 2 * self.size:
            self._texts = dict(sorted(self._texts.items())[: self.size])

    def list_texts(self) -> list[str]:
        return [text for _, text in sorted(self._texts.items())[: self.size]]


def sample_texts(
    records: Iterable[tuple[Record, UnitOutput]], positive_units: set[str], most: int, seed: int, pool_share: float = 1
) -> ContrastedTexts:
    """Sample both classes from records of which the positives come first. A positive never stands for the pool.

    Of a pool that is not tiny, it takes `pool_share` at most.
    """
    good, pool, known, pool_size = _TextSample(most), _TextSample(most), set[int](), 0
    for record, output in records:
        text = record.plain_text().lstrip()
        key = derive_seed(seed, "sample", fold_text(text))
        if not text:
            output.reject(record, "no_text")
        elif output.name in positive_units:
            known.add(key)
            good.add(key, text)
        elif key in known:
            output.reject(record, "in_positives")
        else:
            pool.add(key, text)
            pool_size += 1
    taken = min(_POOL_PER_POSITIVE * len(known), max(int(pool_share * pool_size), _TINY_POOL))
    found = ContrastedTexts(good.list_texts(), pool.list_texts()[:taken])
    for flag, texts in (("--positives", found.good), ("--input, without the positives,", found.pool)):
        if len(texts) < _FEWEST_EXAMPLES:
            advice = "In a plain text file, --split-text paragraph makes each paragraph one."
            raise UserError(f"{flag} has {len(texts)} distinct texts, and {_FEWEST_EXAMPLES} are needed. {advice}")
    return found
