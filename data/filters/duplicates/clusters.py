"""From signatures to clusters. Documents are numbered in input order, and a cluster's lowest number stays."""

from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.data.filters.duplicates.signatures import ENTRY
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.folder import WORK, Folder

MEMBER = np.dtype([("document", "<i8"), ("first", "<i8"), ("size", "<i8")])
MEMBERS_FILE = f"{WORK}/members.npy"
KEYS_AT_ONCE = 1 << 24  # a bucket with more keys is matched in several ranges, which caps its memory


@dataclass(frozen=True)
class KeyRange:
    bucket: int
    part: int
    parts: int

    @property
    def name(self) -> str:
        return f"{self.bucket:03d}-{self.part:05d}"

    def within(self, sorted_keys: NDArray[np.uint64]) -> slice:
        start, stop = (
            len(sorted_keys)
            if part == self.parts
            else np.searchsorted(sorted_keys, np.uint64((part << 64) // self.parts))
            for part in (self.part, self.part + 1)
        )
        return slice(start, stop)


def key_ranges(buckets: int, documents: int) -> list[KeyRange]:
    parts = documents // KEYS_AT_ONCE + 1
    return [KeyRange(bucket, part, parts) for bucket in range(buckets) for part in range(parts)]


@dataclass(frozen=True)
class MatchRange:
    """Writes the pairs of documents that share a key."""

    runs: list[tuple[str | Path, int]]
    """Each signature file, in this stage's folder or another's, with the number of documents before its unit."""

    def __call__(self, keys: KeyRange, folder: Folder, advance: Advance) -> dict[str, Any]:
        blocks = [np.empty(0, ENTRY)]
        for number, (name, before) in enumerate(self.runs):
            bucket = np.load(folder.root / name, mmap_mode="r")[keys.bucket]
            blocks.append(np.array(bucket[keys.within(bucket["high"])]))
            blocks[-1]["document"] += before
            advance(number / len(self.runs))
        entries = np.concatenate(blocks)
        entries = entries[np.lexsort((entries["low"], entries["high"]))]
        same = (entries["high"][1:] == entries["high"][:-1]) & (entries["low"][1:] == entries["low"][:-1])
        name = f"{WORK}/pairs/{keys.name}.npy"
        with folder.create(name) as file:
            np.save(file, np.stack([entries["document"][:-1][same], entries["document"][1:][same]]))
        return {"pairs": name}


def write_clusters(pair_files: list[str], folder: Folder, advance: Advance) -> dict[str, Any]:
    """Write every document that has a duplicate, in order, with its cluster's first document and size."""
    documents = first = np.empty(0, np.int64)
    waiting: list[NDArray[np.int64]] = []
    for number, name in enumerate(pair_files, 1):
        waiting.append(np.load(folder.root / name))
        # Most pairs recur in every bucket. Folding them in as they come keeps memory near one bucket's.
        if number == len(pair_files) or sum(pairs.shape[1] for pairs in waiting) > len(documents):
            documents, first = _components(np.concatenate([np.stack([documents, first]), *waiting], axis=1))
            waiting = []
        advance(number / len(pair_files))
    members = np.empty(len(documents), MEMBER)
    _, cluster, sizes = np.unique(first, return_inverse=True, return_counts=True)
    members["document"], members["first"], members["size"] = documents, first, sizes[cluster]
    with folder.create(MEMBERS_FILE) as file:
        np.save(file, members)
    return {"clusters": len(sizes)}


def _components(pairs: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the documents in `pairs`, sorted, and for each the lowest that it is connected to."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    documents, nodes = np.unique(pairs.ravel(), return_inverse=True)
    edges = (np.ones(pairs.shape[1], bool), tuple(nodes.reshape(2, -1)))
    _, labels = connected_components(coo_array(edges, shape=(len(documents),) * 2), directed=False)
    _, lowest = np.unique(labels, return_index=True)
    return documents, documents[lowest[labels]]


def members_between(root: Path, start: int, stop: int) -> NDArray[np.void]:
    """Map the cluster members among documents start to stop - 1."""
    members: NDArray[np.void] = np.load(root / MEMBERS_FILE, mmap_mode="r")
    # numpy's own search would first copy the whole column.
    return members[bisect_left(members["document"], start) : bisect_left(members["document"], stop)]
