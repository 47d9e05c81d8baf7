"""datatrove's MinHash signatures, computed faster.

The files are the stock ones, so spellings are not folded.
"""

from typing import Any

import numpy as np
import xxhash
from datatrove.pipeline.dedup import minhash
from datatrove.utils.text import TextNormConfig
from numpy.typing import NDArray

from llm_foundry.data.filters.words.splitters import get_word_splitter

_PRIME = np.uint64((1 << 61) - 1)
_SHINGLES_AT_ONCE = 512  # so that their products with all hash functions stay in the CPU's cache


class MinhashDedupSignature(minhash.MinhashDedupSignature):
    """A faster signature block. With other hashing or normalising than FineWeb-2's, it runs the stock code."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        hashing = self.config.hash_config
        is_usual = (hashing.hash_fc, hashing.precision, self.config.norm_config) == ("xxhash", 64, TextNormConfig())
        self._splitter = get_word_splitter(self.language) if is_usual and isinstance(self.language, str) else None

    def get_shingles(self, text: str) -> NDArray[np.uint64]:
        if self._splitter is None:
            return np.asarray(super().get_shingles(text))
        return self.hash_shingles(self._splitter.tokenize_simplified(text))

    def hash_shingles(self, words: list[str]) -> NDArray[np.uint64]:
        shingles = map(" ".join, zip(*(words[start:] for start in range(self.config.n_grams)), strict=False))
        return np.fromiter(map(xxhash.xxh64_intdigest, map(str.encode, shingles)), np.uint64).reshape(-1, 1)

    def get_signature(self, shingles: NDArray[np.uint64]) -> list[list[int]]:
        if self._splitter is None:
            return list(super().get_signature(shingles))
        signature: list[list[int]] = self.compute_minima(shingles).tolist()
        return signature

    def compute_minima(self, shingles: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Return the signature as (buckets, hashes).

        A remainder modulo 2**61 - 1 is the low 61 bits plus at most 7, so those bits tell which shingle has the least,
        and only that one is divided. They would mislead about once in 10**15 documents.
        """
        factors, offsets = (values.reshape(-1, 1) for values in self.parameters)
        shifted_factors, shifted_offsets = factors << np.uint64(3), offsets << np.uint64(3)
        least = np.full(len(factors), _PRIME)
        for start in range(0, len(shingles), _SHINGLES_AT_ONCE):
            block = shingles[start : start + _SHINGLES_AT_ONCE, 0]
            low_bits = shifted_factors * block
            low_bits += shifted_offsets
            np.minimum(least, (block[low_bits.argmin(axis=1)] * factors[:, 0] + offsets[:, 0]) % _PRIME, out=least)
        return least.reshape(self.config.num_buckets, -1)
