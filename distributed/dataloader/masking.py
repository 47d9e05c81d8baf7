"""Masking for masked language modelling, as RoBERTa does it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.tokens.dataset import IGNORE_INDEX
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import derive_seed


@dataclass(frozen=True)
class MlmMasker:
    """Chooses tokens to predict, and masks 80% of them, replaces 10% and keeps 10%."""

    probability: float
    seed: int
    mask_id: int
    special_ids: NDArray[np.int64]
    ordinary_ids: NDArray[np.int64]

    @classmethod
    def from_tokenizer(cls, tokenizer: Any | None, probability: float, seed: int) -> "MlmMasker":
        if tokenizer is None or tokenizer.mask_token_id is None:
            raise UserError("A masked language model needs a --tokenizer that has a mask token.")
        added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
        special = np.union1d(tokenizer.all_special_ids, added).astype(np.int64)
        ordinary = np.setdiff1d(list(tokenizer.get_vocab().values()), special)
        return cls(probability, seed, tokenizer.mask_token_id, special, ordinary)

    def __call__(self, ids: NDArray[np.int64], *where: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the inputs and targets of a row. They depend on the seed and `where` alone: step and row."""
        random = np.random.default_rng(derive_seed(self.seed, "masks", *where))
        chance, treatment, replacement = random.random((3, len(ids)))
        chosen = (chance < self.probability) & ~np.isin(ids, self.special_ids)
        random_ids = self.ordinary_ids[(replacement * len(self.ordinary_ids)).astype(np.int64)]
        corrupted = np.select([treatment < 0.8, treatment < 0.9], [self.mask_id, random_ids], ids)
        return np.where(chosen, corrupted, ids), np.where(chosen, ids, IGNORE_INDEX)
