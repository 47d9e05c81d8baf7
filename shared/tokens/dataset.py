"""Token data sets: reads token stores, splits and packed rows as rows of pieces.

A piece is a run of one document's tokens in one shard. Splitting and packing copy no tokens: they write
pieces, and packing also says which pieces share a row. Anywhere else, each document is a row of its own.

An index's manifest lists its `stores`: each one's relative path, fingerprint, number of shards, a hash of their
document counts, and optionally one of their checksums (`content`). Half of a split may have `draws`, the seed and the
range of random numbers that selected it, with which it can be split again.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.inputs.slices import Slice, parse_slice
from llm_foundry.shared.stages.integrity import check_sizes, stat_sizes
from llm_foundry.shared.stages.manifest import STATE_DIR, Manifest, find_manifest, hash_stage, unfinished_error
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.tokens.checksums import ArrayFile, BlockWriter, create_with_checksums
from llm_foundry.shared.tokens.shards import Shard, read_bounds
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest

PIECE = np.dtype([("shard", "<u4"), ("length", "<u4"), ("start", "<u8")])
ROW_END = np.dtype("<u8")
PIECES_FILE, ROWS_FILE = "data/pieces.bin", "data/rows.bin"
IGNORE_INDEX = -100
BLOCK = 1 << 16  # pieces at a time, when streaming

Pieces = NDArray[np.void]


@dataclass(frozen=True)
class TokenStore:
    """The shards in one folder, as encode.py writes them."""

    folder: Path
    fingerprint: str
    shards: list[Shard]
    content: str | None
    """A hash of these shards alone, so that --append leaves it as it is. None if the store has no checksums."""

    @property
    def layout(self) -> str:
        """A store that was appended to can share its fingerprint with one whose shards are cut elsewhere."""
        return digest([shard.documents for shard in self.shards])


@dataclass(frozen=True)
class TokenDataset:
    """A map-style data set of rows of tokens, over a token store, a split or packed rows."""

    folder: Path
    manifest: Manifest = field(repr=False)
    stores: list[TokenStore] = field(repr=False)
    portion: Slice

    @property
    def packed(self) -> bool:
        return bool(self.manifest["kind"] == "packed")

    @property
    def seq_len(self) -> int | None:
        """The most tokens that a row can have, if it was packed or cut into windows."""
        return self.manifest.get("seq_len")

    @property
    def tokens_per_row(self) -> float:
        counts = self.manifest["counts"]
        return float(counts["tokens"] / counts["rows" if self.packed else "documents"])

    @property
    def is_validation(self) -> bool:
        """Tell whether it is the half of a split that was set aside."""
        return self.manifest["fingerprint"] == digest([self.manifest.get("split"), "validation"])

    @property
    def most_repeats(self) -> int:
        """How often its rows may hold one document, which is more than once after pack.py --rehydrate."""
        return self.manifest.get("most_repeats", 1)

    @property
    def unique_tokens(self) -> float | None:
        """Its tokens without their repeats. Of some rows of a rehydrated index, that is not recorded."""
        if self.most_repeats == 1:
            return len(self) * self.tokens_per_row
        return self.manifest["counts"].get("unique_tokens") if self.portion.whole else None

    @cached_property
    def shards(self) -> list[Shard]:
        return [shard for store in self.stores for shard in store.shards]

    @cached_property
    def _rows(self) -> range:
        return self.portion.of(self.manifest["counts"]["rows" if self.packed else "documents"])

    @cached_property
    def _shard_starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(shard.documents for shard in self.shards)])

    @cached_property
    def _pieces_file(self) -> ArrayFile:
        return ArrayFile.of(self.folder.resolve(), self.manifest, PIECES_FILE, PIECE)

    @cached_property
    def _row_ends(self) -> ArrayFile:
        return ArrayFile.of(self.folder.resolve(), self.manifest, ROWS_FILE, ROW_END)

    def __len__(self) -> int:
        return len(self._rows)

    def identity(self) -> dict[str, Any]:
        layout = {"layout": self.stores[0].layout} if self.manifest["kind"] == "tokens" and self.stores else {}
        return {"fingerprint": self.manifest["fingerprint"]} | layout | self.portion.identity()

    @property
    def key(self) -> str:
        """What a run knows this data by, wherever it lies."""
        return digest(self.identity())

    def contents(self) -> dict[str, str]:
        """Return the entries of `StageJob.contents`. A store or an index that is made again keeps its fingerprint."""
        stores = {store.fingerprint: store.content for store in self.stores if store.content}
        return stores if self.manifest["kind"] == "tokens" else stores | hash_stage(self.manifest)

    def documents(self) -> Iterator[Pieces]:
        """Stream the documents of a store or a split, in blocks."""
        for first in self._rows[::BLOCK]:
            yield self._pieces(first, min(first + BLOCK, self._rows.stop))

    def packed_rows(self) -> Iterator[tuple[Pieces, NDArray[np.int64]]]:
        """Stream packed rows in blocks: their pieces, and how many each row has."""
        for first in self._rows[::BLOCK]:
            bounds = read_bounds(self._row_ends, first, min(first + BLOCK, self._rows.stop))
            yield self._pieces(int(bounds[0]), int(bounds[-1])), np.diff(bounds)

    def rows(self) -> Iterator[list[NDArray[Any]]]:
        return map(self.row, range(len(self)))

    def row(self, index: int) -> list[NDArray[Any]]:
        """Return the tokens of each piece in a row."""
        return [shard.tokens(start, size) for shard, start, size in self._places(index)]

    def arrays(self, index: int) -> dict[str, NDArray[np.int64]]:
        """Return a row as transformers takes it, with the store's loss mask."""
        row = to_arrays(self.row(index))
        if self._has_masks:
            trained = np.concatenate([shard.mask(start, size) for shard, start, size in self._places(index)])
            row["labels"][~trained] = IGNORE_INDEX
        return row

    @cached_property
    def _has_masks(self) -> bool:
        return any(shard.has_mask for shard in self.shards)

    def _places(self, index: int) -> list[tuple[Shard, int, int]]:
        first = self._rows[index]
        stop = first + 1
        if self.packed:
            first, stop = read_bounds(self._row_ends, first, stop).tolist()
        return [(self.shards[shard], start, size) for shard, size, start in self._pieces(first, stop).tolist()]

    def _pieces(self, first: int, stop: int) -> Pieces:
        if self.manifest["kind"] != "tokens":
            return self._pieces_file.read(first, stop - first).copy()
        pieces = np.empty(stop - first, PIECE)
        done = first
        while done < stop:
            shard = int(np.searchsorted(self._shard_starts, done, side="right")) - 1
            before, end = int(self._shard_starts[shard]), min(stop, int(self._shard_starts[shard + 1]))
            bounds = self.shards[shard].bounds(done - before, end - before)
            block = pieces[done - first : end - first]
            block["shard"], block["start"], block["length"] = shard, bounds[:-1], np.diff(bounds)
            done = end
        return pieces


@contextmanager
def create_row_index(folder: OutputDir, prefix: str = "") -> Iterator[tuple[BlockWriter, BlockWriter]]:
    """Yield the writers of an index of packed rows: its pieces, and where each row ends."""
    pieces, rows = (create_with_checksums(folder, prefix + name) for name in (PIECES_FILE, ROWS_FILE))
    with pieces as pieces_file, rows as rows_file:
        yield pieces_file, rows_file


def get_max_length(datasets: Sequence[TokenDataset]) -> int:
    """Return the length that rows are padded to, for data sets that are packed or cut into windows."""
    return max(dataset.seq_len or 0 for dataset in datasets)


def refuse_repeats(datasets: Sequence[TokenDataset], use: str) -> None:
    """Refuse rehydrated rows where documents are held out or scored."""
    for dataset in datasets:
        if dataset.most_repeats > 1:
            raise UserError(
                f"{dataset.folder} repeats documents, so it cannot {use}. "
                "Validate on the validation half of its split, packed without --rehydrate."
            )


def hash_datasets(datasets: Sequence[TokenDataset]) -> dict[str, str]:
    return {name: content for dataset in datasets for name, content in dataset.contents().items()}


def to_arrays(pieces: Sequence[NDArray[Any]]) -> dict[str, NDArray[np.int64]]:
    """Return a row as transformers takes it. No label asks one piece to predict the next one's start."""
    input_ids = np.concatenate(pieces, dtype=np.int64)
    position_ids = np.concatenate([np.arange(len(piece)) for piece in pieces])
    labels = np.where(position_ids == 0, IGNORE_INDEX, input_ids)
    return {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}


def open_datasets(specs: Sequence[str]) -> list[TokenDataset]:
    """Open stores, splits or packed folders, which must come from one tokenizer."""
    datasets = [open_dataset(spec) for spec in specs]
    for other in datasets[1:]:
        if other.manifest["tokenizer"]["hash"] != datasets[0].manifest["tokenizer"]["hash"]:
            raise UserError(f"{datasets[0].folder} and {other.folder} were encoded with different tokenizers.")
    return datasets


def open_dataset(spec: str) -> TokenDataset:
    name, portion = parse_slice(spec)
    folder = Path(name).expanduser()
    manifest = _read_manifest(folder)
    if manifest["kind"] == "split":
        raise UserError(f"{folder} is a split. Give {folder / 'train'} or {folder / 'validation'}.")
    if manifest["kind"] not in ("tokens", "documents", "packed"):
        raise UserError(f"{folder} is the output of {manifest['script']}, not tokens. Run encode.py first.")
    if not manifest.get("stores"):  # a store, or packed rows with their own copy of the tokens
        stores = [_store(folder, manifest, manifest["fingerprint"])]
    else:
        stores = [_referenced_store(folder, reference) for reference in manifest["stores"]]
    dataset = TokenDataset(folder, manifest, stores, portion)
    if not len(dataset):
        raise UserError(f"{spec} holds no documents.")
    return dataset


def _read_manifest(folder: Path) -> Manifest:
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder. Give the output of encode.py, split.py or pack.py.")
    if (folder.parent / STATE_DIR).exists() and not (folder / STATE_DIR).exists() and not find_manifest(folder.parent):
        raise unfinished_error(folder.parent)  # one half of a split
    if (manifest := find_manifest(folder)) is None:
        raise unfinished_error(folder) if (folder / STATE_DIR).exists() else UserError(f"{folder} is no token store.")
    check_sizes(manifest, stat_sizes(folder, manifest["files"]), folder)
    return manifest


def _store(folder: Path, manifest: Manifest, fingerprint: str, shards: int | None = None) -> TokenStore:
    names = [name for name in manifest["files"] if name.endswith(".ds")][:shards]
    root, checksums = folder.resolve(), manifest.get("checksums", {})
    content = [checksums.get(name + suffix) for name in names for suffix in ("", ".index", ".loss")]
    opened = [Shard.of(root, manifest, name) for name in names]
    return TokenStore(root, fingerprint, opened, digest(content) if any(content) else None)


def _referenced_store(index: Path, reference: dict[str, Any]) -> TokenStore:
    folder = Path(os.path.normpath(index.resolve() / reference["path"]))
    if not folder.is_dir():
        raise UserError(
            f"{index} is an index into the token store {reference['path']}, relative to it, and there is no "
            f"{folder}. Move the two together."
        )
    manifest = _read_manifest(folder)
    # --append only adds shards, so an index of the store as it was stays valid.
    if reference["fingerprint"] in (manifest["fingerprint"], *manifest.get("extends", ())):
        store = _store(folder, manifest, reference["fingerprint"], reference["shards"])
        if store.layout == reference["layout"] and _has_content(store, manifest, reference.get("content")):
            return store
    raise UserError(f"{folder} has changed since {index} was made from it. Make {index} again.")


def _has_content(store: TokenStore, manifest: Manifest, content: str | None) -> bool:
    if content:
        return store.content in (content, None)
    # The store had no checksums then. Made again since, it has the same tokens unless its input spells out a tag.
    return not (store.shards[0].keys and manifest["counts"].get("with_typed_tags"))


def _overlap(one: TokenDataset, other: TokenDataset) -> bool:
    if one.manifest["fingerprint"] == other.manifest["fingerprint"]:
        return one.portion.overlaps(other.portion)
    if one.packed:
        return False  # which documents its rows hold is not recorded
    if one.manifest.get("split") and one.manifest["split"] == other.manifest.get("split"):
        return False  # the two halves of one split
    return bool({store.folder for store in one.stores} & {store.folder for store in other.stores})


class ConcatDataset:
    """The documents or packed rows of several data sets in a row, with shards numbered as one index needs them."""

    def __init__(self, specs: Sequence[str], packed: bool = False) -> None:
        self.datasets = open_datasets(specs)
        for number, dataset in enumerate(self.datasets):
            if packed and not dataset.packed:
                raise UserError(f"{dataset.folder} is not packed. Run pack.py first, which also has --max-tokens.")
            if dataset.packed and not packed:
                raise UserError(f"{dataset.folder} is already packed. Give the tokens that it was made from.")
            for other in self.datasets[:number]:
                if _overlap(dataset, other):
                    raise UserError(f"Documents of {other.folder} are given twice: {dataset.folder} has them too.")
        self.stores = [store for dataset in self.datasets for store in dataset.stores]
        self.shards = [shard for store in self.stores for shard in store.shards]

    def is_all_trained(self, piece: Any) -> bool:
        """Tell a text from a conversation."""
        shard = self.shards[piece["shard"]]
        return not shard.has_mask or bool(shard.mask(int(piece["start"]), int(piece["length"])).all())

    def __len__(self) -> int:
        return sum(map(len, self.datasets))

    def identities(self) -> list[dict[str, Any]]:
        return [dataset.identity() for dataset in self.datasets]

    def contents(self) -> dict[str, str]:
        return hash_datasets(self.datasets)

    def folders(self) -> list[Path]:
        return [*(dataset.folder for dataset in self.datasets), *(store.folder for store in self.stores)]

    def documents(self) -> Iterator[Pieces]:
        shards_before = 0
        for dataset in self.datasets:
            for block in dataset.documents():
                block["shard"] += shards_before
                yield block
            shards_before += len(dataset.shards)

    def rows(self) -> Iterator[tuple[Pieces, NDArray[np.int64]]]:
        shards_before = 0
        for dataset in self.datasets:
            for block, sizes in dataset.packed_rows():
                block["shard"] += shards_before
                yield block, sizes
            shards_before += len(dataset.shards)

    def index_entries(self, index: Path) -> dict[str, Any]:
        """Return what the manifest of an index in the folder `index` says about its tokens."""
        references = [
            {
                "path": os.path.relpath(store.folder, index.resolve()),
                "fingerprint": store.fingerprint,
                "shards": len(store.shards),
                "layout": store.layout,
                "content": store.content,
            }
            for store in self.stores
        ]
        lengths = [dataset.seq_len or 0 for dataset in self.datasets]
        seq_len = max(lengths) if all(lengths) else None
        repeats = {"most_repeats": most} if (most := max(each.most_repeats for each in self.datasets)) > 1 else {}
        return {"tokenizer": self.datasets[0].manifest["tokenizer"], "stores": references, "seq_len": seq_len} | repeats
