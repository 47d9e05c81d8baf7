"""A token store's files, in datatrove's format: ids in `.ds`, each document's end in `.ds.index`, and
for conversations a byte for each token in `.ds.loss`, which is 1 where it is trained on.

Ours are `.ds.keys`, with a hash of the text that each document came from, `.ds.KEY.scores`, with a number from each
document's metadata, and every file's block checksums.

A key is the first 8 bytes of the text's SHA-256 (uint64), which all its windows share. A score is a float64, or NaN for
none: the `minhash_cluster_size`, or one of the manifest's `score_keys`. `.ds.metadata` is for datatrove's tools. In the
manifest, `tokenizer.hash` covers the vocabulary, and `first_documents` counts those before any --append.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens.checksums import ArrayFile, BlockWriter, create_with_checksums

DOCUMENT_END = KEY = np.dtype("<u8")
SCORE = np.dtype("<f8")  # NaN for a document that has none
CLUSTER_SIZE = "minhash_cluster_size"  # the score that a store keeps without being asked


def _get_scores_suffix(key: str) -> str:
    return f".{quote(key, safe='')}.scores"


def get_token_bytes(vocabulary_size: int) -> int:
    return 2 if vocabulary_size <= 1 << 16 else 4


@dataclass(frozen=True)
class Shard:
    """The files of one shard, open for reading."""

    documents: int
    ids: ArrayFile
    ends: ArrayFile
    loss: ArrayFile | None
    keys: ArrayFile | None
    scores: dict[str, ArrayFile]

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, name: str) -> "Shard":
        def file(suffix: str, dtype: np.dtype[Any]) -> ArrayFile:
            return ArrayFile.of(folder, manifest, name + suffix, dtype)

        sizes = manifest["files"]
        suffixes = {key: _get_scores_suffix(key) for key in (CLUSTER_SIZE, *manifest.get("score_keys", ()))}
        return cls(
            sizes[f"{name}.index"] // DOCUMENT_END.itemsize,
            file("", np.dtype(f"<u{manifest['token_bytes']}")),
            file(".index", DOCUMENT_END),
            file(".loss", np.dtype(bool)) if f"{name}.loss" in sizes else None,
            file(".keys", KEY) if f"{name}.keys" in sizes else None,
            {key: file(suffix, SCORE) for key, suffix in suffixes.items() if name + suffix in sizes},
        )

    @property
    def has_mask(self) -> bool:
        return self.loss is not None

    def mask(self, start: int, length: int) -> NDArray[np.bool_]:
        return self.loss.read(start, length) if self.loss else np.ones(length, bool)

    def tokens(self, start: int, length: int) -> NDArray[Any]:
        return self.ids.read(start, length)

    def bounds(self, first: int, stop: int) -> NDArray[np.int64]:
        """Return where documents first to stop - 1 start, and where the last of them ends."""
        return read_bounds(self.ends, first, stop)


def read_bounds(ends: ArrayFile, first: int, stop: int) -> NDArray[np.int64]:
    """Read a file of ends, in which the first start, 0, is not stored."""
    before = min(first, 1)
    found = ends.read(first - before, stop - first + before).astype(np.int64)
    return found if before else np.concatenate([np.zeros(1, np.int64), found])


class ShardWriter(ExitStack):
    """Writes one shard. If it is given no document, it leaves no file."""

    def __init__(self, folder: OutputDir, name: str, token_bytes: int, tokenizer_hash: str) -> None:
        super().__init__()
        self._folder, self._name, self._token_bytes = folder, f"data/{name}.ds", token_bytes
        self._tokenizer_hash = tokenizer_hash
        self.documents = self.tokens = 0
        self._files: dict[str, BlockWriter] = {}

    def write(
        self,
        documents: Sequence[Any],
        masks: Sequence[NDArray[np.bool_] | None] | None = None,
        keys: Sequence[int] | None = None,
        scores: Mapping[str, Sequence[float | None]] | None = None,
    ) -> None:
        """Add lists or arrays of ids. A document without a mask is trained on throughout."""
        if not documents:
            return
        if not self.documents:
            self.callback(self._write_metadata)
        ends = np.cumsum([len(ids) for ids in documents], dtype=DOCUMENT_END)
        if isinstance(documents[0], np.ndarray):
            self._file("").write(np.concatenate(documents).astype(f"<u{self._token_bytes}", copy=False))
        else:
            self._file("").write(np.fromiter(chain.from_iterable(documents), f"<u{self._token_bytes}", int(ends[-1])))
        self._write_masks(documents, masks or [None] * len(documents))
        self._file(".index").write(ends + np.uint64(self.tokens))
        if keys:
            self._file(".keys").write(np.array(keys, KEY))
        for key, values in (scores or {}).items():
            self._write_scores(_get_scores_suffix(key), np.array(values, SCORE))
        self.documents += len(documents)
        self.tokens += int(ends[-1])

    def _file(self, suffix: str) -> BlockWriter:
        if suffix not in self._files:
            self._files[suffix] = self.enter_context(create_with_checksums(self._folder, self._name + suffix))
        return self._files[suffix]

    def _write_masks(self, documents: Sequence[Any], masks: Sequence[NDArray[np.bool_] | None]) -> None:
        if ".loss" not in self._files:
            if all(mask is None for mask in masks):
                return
            for start in range(0, self.tokens, 1 << 24):  # for the plain texts that came before
                self._file(".loss").write(np.ones(min(1 << 24, self.tokens - start), bool))
        own = [np.ones(len(ids), bool) if mask is None else mask for ids, mask in zip(documents, masks, strict=True)]
        self._file(".loss").write(np.concatenate(own))

    def _write_scores(self, suffix: str, scores: NDArray[np.float64]) -> None:
        if suffix not in self._files:
            if np.isnan(scores).all():
                return
            self._file(suffix).write(np.full(self.documents, np.nan, SCORE))
        self._file(suffix).write(scores)

    def _write_metadata(self) -> None:
        # datatrove's tools read the token size and count from here.
        with self._folder.create(f"{self._name}.metadata") as file:
            file.write(f"{self._tokenizer_hash}|{self._token_bytes}\n{self.tokens}\n{self.tokens} T".encode())
