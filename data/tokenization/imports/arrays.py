"""Readers of files that are one array of ids: datatrove's `.ds`, Megatron's `.bin` and OLMo's `.npy`.

They raise ValueError for a damaged file, and the stage adds its name.
"""

import csv
import gzip
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llm_foundry.data.tokenization.imports.chunks import CHUNK_TOKENS, Chunk, ImportOptions, SpecialIds
from llm_foundry.data.tokenization.stores import megatron
from llm_foundry.shared.tokens.dataset import BLOCK
from llm_foundry.shared.tokens.shards import DOCUMENT_END

_WIDTHS = (1, 2, 4, 8)


@dataclass(frozen=True)
class TokenArray:
    """A file's ids, mapped into memory, with what lies beside it."""

    ids: NDArray[Any]
    ends: Iterable[NDArray[Any]] | None = None
    """Each document's end, in blocks."""
    mask: NDArray[Any] | None = None
    states_length: bool = True
    """Whether a header or another file says how long it is, so that a cut would show."""


def list_companions(path: Path) -> dict[str, Path]:
    """Return the files beside an array that belong to it, by their role."""
    if path.suffix.lower() == ".ds":
        names = {"index": f"{path.name}.index", "mask": f"{path.name}.loss", "metadata": f"{path.name}.metadata"}
    elif path.suffix.lower() == ".npy":
        names = {"index": f"{path.stem}.csv.gz", "mask": path.name.replace("token_ids", "labels_mask")}
    else:
        names = {"index": f"{path.stem}.idx"} if path.suffix.lower() == ".bin" else {}
    found = {role: path.with_name(name) for role, name in names.items() if name != path.name}
    return {role: each for role, each in found.items() if each.exists()}


def open_array(path: Path, special: SpecialIds) -> TokenArray:
    opener = {".ds": _open_datatrove, ".bin": _open_megatron, ".npy": _open_numpy}[path.suffix.lower()]
    array = opener(path, list_companions(path), special)
    if array.ids.dtype.kind not in "iu" or array.ids.ndim not in (1, 2):
        raise ValueError(f"it holds {array.ids.dtype} in the shape {array.ids.shape}, and no token ids")
    if array.mask is not None and array.mask.shape != array.ids.shape:
        raise ValueError(f"it has {array.ids.size:,} tokens, and its mask has {array.mask.size:,}")
    return array


def _map(path: Path, dtype: Any) -> NDArray[Any]:
    size, width = path.stat().st_size, np.dtype(dtype).itemsize
    if size % width:
        raise ValueError(f"{path.name} has {size:,} bytes, which is no multiple of {width}: it may be cut short")
    return np.memmap(path, dtype, "r") if size else np.empty(0, dtype)


def _map_ids(path: Path, tokens: int | None, special: SpecialIds) -> NDArray[Any]:
    """Map a file without a header. Its width follows from its count of tokens, or else from its first ids."""
    size = path.stat().st_size
    if tokens is None:
        with path.open("rb") as file:
            head = file.read(1 << 16)
        # Two ids that are read as one are out of range, so the widest type that fits is the right one.
        able = [width for width in _WIDTHS if 256**width >= special.base_vocab_size]
        samples = {width: np.frombuffer(head, f"<u{width}", len(head) // width) for width in able}
        fitting = [width for width, ids in samples.items() if len(ids) and ids.max() < special.vocab_size]
        return _map(path, f"<u{max(fitting, default=able[0])}")
    if size not in [tokens * width for width in _WIDTHS]:
        raise ValueError(f"its {size:,} bytes are not the {tokens:,} tokens that are listed: a file may be cut short")
    return _map(path, f"<u{size // tokens if tokens else 4}")


def _in_blocks(ends: NDArray[Any]) -> Iterator[NDArray[Any]]:
    return (ends[first : first + BLOCK] for first in range(0, len(ends), BLOCK))


def _open_datatrove(path: Path, beside: dict[str, Path], special: SpecialIds) -> TokenArray:
    ends = _map(beside["index"], DOCUMENT_END) if "index" in beside else None
    tokens = None if ends is None else int(ends[-1:].sum())
    if "metadata" in beside:  # TOKENIZER|WIDTH, and then the count of tokens
        name, count, *_ = beside["metadata"].read_text("utf-8").splitlines()
        width, tokens = name.rpartition("|")[2], int(count)
        if width.isdecimal() and path.stat().st_size != tokens * int(width):
            raise ValueError(f"its .metadata lists {tokens:,} tokens of {width} bytes: it may be cut short")
    mask = _map(beside["mask"], np.uint8) if "mask" in beside else None
    blocks = None if ends is None else _in_blocks(ends)
    return TokenArray(_map_ids(path, tokens, special), blocks, mask, tokens is not None)


def _open_megatron(path: Path, beside: dict[str, Path], special: SpecialIds) -> TokenArray:
    if "index" not in beside:
        raise ValueError(f"Megatron's format needs {path.stem}.idx beside it")
    dtype, ends = megatron.read_index(beside["index"])
    return TokenArray(_map(path, dtype), ends)


def _has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX


def _open_numpy(path: Path, beside: dict[str, Path], special: SpecialIds) -> TokenArray:
    """OLMo's and Dolma's files are bare arrays, whatever their name says. Their .csv.gz has each document's span."""
    ends = mask = None
    if "index" in beside:
        with gzip.open(beside["index"], "rt", encoding="utf-8", newline="") as file:
            spans = np.fromiter(((int(start), int(end)) for start, end, *_ in csv.reader(file)), (np.int64, 2))
        if (spans[:, 0] != np.append(0, spans[:, 1])[:-1]).any():
            raise ValueError(f"the documents in {beside['index'].name} do not follow one another")
        ends = spans[:, 1]
    if "mask" in beside:
        mask = np.load(beside["mask"], "r") if _has_header(beside["mask"]) else _map(beside["mask"], np.uint8)
    blocks = None if ends is None else _in_blocks(ends)
    if _has_header(path):
        return TokenArray(np.load(path, "r"), blocks, mask)
    tokens = int(ends[-1:].sum()) if ends is not None else None if mask is None else mask.size
    return TokenArray(_map_ids(path, tokens, special), blocks, mask, tokens is not None)


def read_array(array: TokenArray, special: SpecialIds, options: ImportOptions, counts: Counter[str]) -> Iterator[Chunk]:
    """Yield the chunks of an array with one dimension."""
    ids, by_bos = array.ids, options.boundaries == "bos"

    def cut(at: int, starts: NDArray[np.bool_], found_by: str) -> Chunk:
        span = slice(at, at + len(starts))
        trained = np.ones(len(starts), bool) if array.mask is None else array.mask[span] != 0
        return Chunk(np.asarray(ids[span]), starts, trained, found_by)

    if array.ends is None or options.boundaries in ("eos", "bos"):
        for at in range(0, len(ids), CHUNK_TOKENS):
            before = min(at, 2)  # whether a token starts a document depends on the two before it
            window = ids[at - before : at + CHUNK_TOKENS]
            starts = special.find_starts(window, np.arange(len(window)) == 0, by_bos)
            yield cut(at, starts[before:], "BOS" if by_bos else "EOS")
        if not array.states_length and options.eos and not by_bos and len(ids) and ids[-1] != special.eos:
            raise ValueError("it does not end in EOS, so it seems to be cut short. If it is whole, give --no-eos")
        return
    done = 0
    for block in array.ends:
        bounds = np.append(done, block.astype(np.int64))
        lengths, done = np.diff(bounds), int(bounds[-1])
        if (lengths < 0).any():
            raise ValueError("its index is out of order")
        if done > len(ids):
            break
        counts["empty"] += int((lengths == 0).sum())
        firsts = bounds[:-1][lengths > 0]
        for at in range(int(bounds[0]), done, CHUNK_TOKENS):
            starts = np.zeros(min(CHUNK_TOKENS, done - at), bool)
            starts[firsts[(firsts >= at) & (firsts < at + len(starts))] - at] = True
            yield cut(at, starts, "the index")
    if done != len(ids):
        raise ValueError(f"it has {len(ids):,} tokens, and its index reaches {done:,}: one of them may be cut short")
