"""Sequence packing: best-fit decreasing and concatenation, by lengths alone. Both keep every token."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.tokens.dataset import BLOCK, PIECE, Pieces

Rows = tuple[Pieces, NDArray[np.int64]]
"""Pieces in row order, and for each row that ends among them, how many of them lie before its end."""


def cut_documents(documents: Pieces, first_room: NDArray[np.int64] | int, seq_len: int) -> Pieces:
    """Cut each document after `first_room` tokens, and from there after every `seq_len`."""
    lengths = documents["length"].astype(np.int64)
    used = np.broadcast_to(seq_len - first_room, lengths.shape)
    counts = (used + lengths + seq_len - 1) // seq_len
    ordinal = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    row_start = ordinal * seq_len - np.repeat(used, counts)  # relative to the document's start
    start = np.maximum(row_start, 0)
    pieces = np.repeat(documents, counts)
    pieces["length"] = np.minimum(row_start + seq_len, np.repeat(lengths, counts)) - start
    pieces["start"] += start.astype(np.uint64)
    return pieces


def concatenate(blocks: Iterable[Pieces], seq_len: int) -> Iterator[Rows]:
    """Lay documents end to end and cut full rows. Only the last row can be shorter."""
    tokens = 0
    for documents in blocks:
        lengths = documents["length"].astype(np.int64)
        starts = tokens + np.cumsum(lengths) - lengths
        pieces = cut_documents(documents, seq_len - starts % seq_len, seq_len)
        ends = tokens + np.cumsum(pieces["length"], dtype=np.int64)
        yield pieces, np.flatnonzero(ends % seq_len == 0) + 1
        tokens += int(lengths.sum())
    if tokens % seq_len:
        yield np.empty(0, PIECE), np.zeros(1, np.int64)


def pack_best_fit(blocks: Iterable[Pieces], seq_len: int) -> Iterator[Rows]:
    """Give long documents full rows, then pack what is left of all documents by best-fit decreasing."""
    short = bytearray()  # it grows in place, where joining arrays would double the memory
    for documents in blocks:
        pieces = cut_documents(documents, seq_len, seq_len)
        full = pieces["length"] == seq_len
        yield pieces[full], np.arange(1, full.sum() + 1)
        short += pieces[~full].tobytes()
    if not len(pieces := np.frombuffer(short, PIECE)):
        return
    rows = assign_rows(pieces["length"], seq_len)
    order, ends = np.argsort(rows, kind="stable"), np.cumsum(np.bincount(rows))
    for start in range(0, len(order), BLOCK):
        first, stop = ends.searchsorted([start, start + BLOCK], side="right")
        yield pieces[order[start : start + BLOCK]], ends[first:stop] - start


def assign_rows(lengths: NDArray[np.uint32], seq_len: int) -> NDArray[np.int64]:
    """Return each item's row: longest first, each into the row where it fits most tightly.

    Items of one length are placed together. A row that takes one is then tighter still, so it goes on taking
    them until it is full, and all rows with the same room can be filled in one array operation.
    """
    sizes, counts = np.unique(lengths, return_counts=True)
    order = np.argsort(lengths, kind="stable")
    rows = np.empty(len(lengths), np.int64)
    open_rows, opened, stop = _RowsByRoom(), 0, len(lengths)
    for size, count in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        items, stop = order[stop - count : stop], stop - count
        while len(items):
            room = open_rows.find_tightest(size) or seq_len
            each = min(room // size, len(items))
            if room < seq_len:
                taken = open_rows.take(room, len(items) // each)
            else:
                taken = np.arange(opened, opened + len(items) // each)
                opened += len(taken)
            rows[items[: len(taken) * each]] = np.repeat(taken, each)
            items = items[len(taken) * each :]
            open_rows.put(room - each * size, taken)
    return rows


class _RowsByRoom:
    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._rows: dict[int, list[NDArray[np.int64]]] = {}

    def find_tightest(self, size: int) -> int | None:
        index = bisect_left(self._rooms, size)
        return self._rooms[index] if index < len(self._rooms) else None

    def put(self, room: int, rows: NDArray[np.int64]) -> None:
        if room not in self._rows:
            insort(self._rooms, room)
        self._rows.setdefault(room, []).append(rows)

    def take(self, room: int, most: int) -> NDArray[np.int64]:
        stack = self._rows[room]
        rows = stack.pop()
        if len(rows) > most:
            stack.append(rows[most:])
        elif not stack:
            del self._rows[room], self._rooms[bisect_left(self._rooms, room)]
        return rows[:most]
