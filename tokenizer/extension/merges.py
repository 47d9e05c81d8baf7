"""BPE training that starts from words which are already split into tokens.

The trainer of tokenizers can start only from characters, and cannot be told to pass over a pair. Here all words lie in
one linked list, and a merge is a few NumPy calls on the positions of its pair. A merge only lowers the counts of older
pairs, so a pair is counted again when it reaches the top of the heap, and not before.

Memory grows by about 70 bytes for each old token of the distinct words.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.integer]
BOUNDARY = -1
"""Stands before and after every word."""


def learn_merges(
    symbols: Array, weights: Array, first_id: int, min_frequency: int, accept: Callable[[int, int, Array], bool]
) -> Iterator[tuple[int, int, int]]:
    """Yield each merge's left id, right id and count, the most frequent first. New ids count up from `first_id`.

    `weights[i]` says how often the word at position i occurs in each of several texts. The first is trained on.
    `accept` gets a pair and its counts in all of them. `symbols` is overwritten.
    """
    following, preceding = np.arange(1, len(symbols) + 1), np.arange(-1, len(symbols) - 1)
    heap: list[tuple[int, int, int, Array]] = []

    def push_pairs(starts: Array) -> None:
        starts = starts[(symbols[starts] != BOUNDARY) & (symbols[following[starts]] != BOUNDARY)]
        pairs = symbols[starts].astype(np.int64) << 32 | symbols[following[starts]]
        order = np.argsort(pairs, kind="stable")
        pairs, starts = pairs[order], starts[order]
        edges = np.flatnonzero(np.diff(pairs, prepend=-1, append=-1))
        counts = np.add.reduceat(weights[starts, 0], edges[:-1], dtype=np.int64)
        for group in np.flatnonzero(counts >= min_frequency).tolist():
            left, right = divmod(int(pairs[edges[group]]), 1 << 32)
            heapq.heappush(heap, (-int(counts[group]), left, right, starts[edges[group] : edges[group + 1]]))

    push_pairs(np.arange(len(symbols) - 1))
    new_id = first_id
    while heap:
        priority, left, right, starts = heapq.heappop(heap)
        starts = starts[(symbols[starts] == left) & (symbols[following[starts]] == right)]
        merged = _drop_overlaps(starts, following) if left == right else starts
        counts = weights[merged].sum(axis=0, dtype=np.int64)
        if (count := int(counts[0])) < -priority:
            if count >= min_frequency:
                heapq.heappush(heap, (-count, left, right, starts))
        elif accept(left, right, counts):
            yield left, right, count
            symbols[merged], symbols[following[merged]] = new_id, BOUNDARY
            following[merged] = following[following[merged]]
            preceding[following[merged]] = merged
            before = preceding[merged]
            push_pairs(np.concatenate([before[symbols[before] != new_id], merged]))
            new_id += 1


def _drop_overlaps(starts: Array, following: Array) -> Array:
    """Keep every other pair in a run of one token, from the left, as encoding does."""
    index = np.arange(len(starts))
    begins_run = np.roll(following[starts], 1) != starts
    kept: Array = starts[(index - np.maximum.accumulate(index * begins_run)) % 2 == 0]
    return kept
