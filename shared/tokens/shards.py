"""A token store's files, in datatrove's format: ids in `.ds`, each document's end in `.ds.index`, and
for conversations a byte for each token in `.ds.loss`, which is 1 where it is trained on.
"""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from llm_foundry.shared.folder import Folder

DOCUMENT_END = np.dtype("<u8")


def token_bytes(vocabulary_size: int) -> int:
    return 2 if vocabulary_size <= 1 << 16 else 4


@functools.lru_cache(maxsize=256)  # each map holds a file descriptor, and a store may have 100,000 shards
def _mapped(path: Path, dtype: np.dtype[Any], version: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, mode="r"))


def mapped(path: Path, dtype: DTypeLike, fingerprint: str) -> NDArray[Any]:
    """Map a stage's file. The fingerprint tells it from a file that had the path before."""
    return _mapped(path, np.dtype(dtype), fingerprint)


def unmap_all() -> None:
    _mapped.cache_clear()


@dataclass(frozen=True)
class Shard:
    path: Path
    token_bytes: int
    documents: int
    fingerprint: str
    has_mask: bool = False

    def mask(self, start: int, length: int) -> NDArray[np.bool_]:
        if not self.has_mask:
            return np.ones(length, bool)
        return mapped(Path(f"{self.path}.loss"), bool, self.fingerprint)[start : start + length]

    def tokens(self, start: int, length: int) -> NDArray[Any]:
        return mapped(self.path, f"<u{self.token_bytes}", self.fingerprint)[start : start + length]

    def bounds(self, first: int, stop: int) -> NDArray[np.int64]:
        """Return where documents first to stop - 1 start, and where the last of them ends."""
        before = min(first, 1)
        offset = (first - before) * DOCUMENT_END.itemsize
        ends = np.fromfile(f"{self.path}.index", DOCUMENT_END, stop - first + before, offset=offset)
        return np.concatenate([np.zeros(1 - before, np.int64), ends.astype(np.int64)])


class ShardWriter(ExitStack):
    """Writes one shard. If it is given no document, it leaves no file."""

    def __init__(self, folder: Folder, name: str, token_bytes: int, tokenizer_hash: str) -> None:
        super().__init__()
        self._folder, self._name, self._token_bytes = folder, f"data/{name}.ds", token_bytes
        self._tokenizer_hash = tokenizer_hash
        self.documents = self.tokens = 0
        self._loss: BinaryIO | None = None

    def write(self, documents: Sequence[Any], masks: Sequence[NDArray[np.bool_] | None] | None = None) -> None:
        """Add lists or arrays of ids. A document without a mask is trained on throughout."""
        if not documents:
            return
        if not self.documents:
            self._ids = self.enter_context(self._folder.create(self._name))
            self._ends = self.enter_context(self._folder.create(f"{self._name}.index"))
            self.callback(self._write_metadata)
        ends = np.cumsum([len(ids) for ids in documents], dtype=DOCUMENT_END)
        if isinstance(documents[0], np.ndarray):
            self._ids.write(np.concatenate(documents).data)
        else:
            self._ids.write(np.fromiter(chain.from_iterable(documents), f"<u{self._token_bytes}", int(ends[-1])).data)
        self._write_masks(documents, masks or [None] * len(documents))
        self._ends.write((ends + np.uint64(self.tokens)).data)
        self.documents += len(documents)
        self.tokens += int(ends[-1])

    def _write_masks(self, documents: Sequence[Any], masks: Sequence[NDArray[np.bool_] | None]) -> None:
        if self._loss is None and any(mask is not None for mask in masks):
            self._loss = self.enter_context(self._folder.create(f"{self._name}.loss"))
            for start in range(0, self.tokens, 1 << 24):  # for the plain texts that came before
                self._loss.write(b"\1" * min(1 << 24, self.tokens - start))
        for ids, mask in zip(documents, masks, strict=True) if self._loss else ():
            assert self._loss
            self._loss.write(b"\1" * len(ids) if mask is None else mask.tobytes())

    def _write_metadata(self) -> None:
        # datatrove's tools read the token size and count from here.
        with self._folder.create(f"{self._name}.metadata") as file:
            file.write(f"{self._tokenizer_hash}|{self._token_bytes}\n{self.tokens}\n{self.tokens} T".encode())
