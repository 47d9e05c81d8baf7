"""A random number from 0 to 1 for each document of a pool, made from its content and a seed."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.tokens.dataset import ConcatDataset, Pieces, TokenStore
from llm_foundry.shared.tokens.shards import KEY, Shard
from llm_foundry.shared.utils.seeds import DRAWS, derive_seed, hash_content, splitmix64


class DocumentDraws:
    """Iterates over blocks of documents, each with its random number."""

    def __init__(self, pool: ConcatDataset, seed: int) -> None:
        self._pool, self._salt = pool, np.uint64(derive_seed(seed, "split"))
        # If one shard has no keys, all go by their tokens, or its documents would be parted from their copies.
        self.by_text = all(shard.keys for shard in pool.shards)
        self._windows = [length for store in pool.stores for length in [_get_window_length(store)] * len(store.shards)]
        self._of_shard = lru_cache(maxsize=1)(self._read)

    def __iter__(self) -> Iterator[tuple[Pieces, NDArray[np.float64]]]:
        for block in self._pool.documents():
            for pieces in np.split(block, np.flatnonzero(np.diff(block["shard"])) + 1):
                starts, draws = self._of_shard(int(pieces["shard"][0]))
                yield pieces, draws[starts.searchsorted(pieces["start"].astype(np.int64))]

    def _read(self, number: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        shard = self._pool.shards[number]
        bounds = shard.bounds(0, shard.documents)
        if self.by_text and shard.keys:
            keys = shard.keys.read(0, shard.documents)
        else:
            keys = _hash_tokens(shard, bounds, self._windows[number])
        return bounds[:-1], splitmix64(keys ^ self._salt) / DRAWS


def _get_window_length(store: TokenStore) -> int | None:
    settings = (find_manifest(store.folder) or {}).get("settings", {})
    return None if settings.get("overlong") else settings.get("max_length")


def _hash_tokens(shard: Shard, bounds: NDArray[np.int64], window_length: int | None) -> NDArray[np.uint64]:
    """Nothing says where a text's windows end, so whatever follows a full window goes with it."""
    keys, previous = np.empty(shard.documents, KEY), 0
    for number, (start, length) in enumerate(zip(bounds[:-1].tolist(), np.diff(bounds).tolist(), strict=True)):
        follows = previous == window_length
        keys[number] = keys[number - 1] if follows else hash_content(shard.tokens(start, length).tobytes())
        previous = length
    return keys
