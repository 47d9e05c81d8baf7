"""Megatron's indexed data set: ids in `.bin`, and their index in `.idx`.

After its header, the index has each sequence's length (int32) and byte offset (int64), and then the number of the
sequence at which each document starts, and one past the last (int64). A document may have a sequence for each sentence.
"""

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from llm_foundry.shared.tokens.dataset import BLOCK, TokenDataset
from llm_foundry.shared.utils.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT32, _UINT16, _INT32_FROM = 4, 8, 65_500  # the vocabulary size from which Megatron takes int32


def read_index(path: Path) -> tuple[np.dtype[Any], Iterator[NDArray[np.int64]]]:
    """Return the type of the ids, and each document's end in tokens, in blocks. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        magic, version, code, sequences, marks = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    if (magic, version) != (_MAGIC, _VERSION) or code not in _DTYPES:
        raise ValueError(f"{path.name} is no Megatron index of integer ids, in version {_VERSION}")
    dtype, size = np.dtype(_DTYPES[code]), _HEADER.size + 12 * sequences + 8 * marks
    if path.stat().st_size != size:
        raise ValueError(f"{path.name} should have {size:,} bytes: it is cut short, or of a multimodal data set")
    data = np.memmap(path, np.uint8, "r")
    lengths = np.frombuffer(data, "<i4", sequences, _HEADER.size)
    offsets = np.frombuffer(data, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(data, "<i8", marks, _HEADER.size + 12 * sequences)
    if not marks or (firsts[0], firsts[-1], firsts.min(), firsts.max()) != (0, sequences, 0, sequences):
        raise ValueError(f"the documents in {path.name} do not cover its sequences")
    total = 0
    for first in range(0, sequences, BLOCK):
        sizes = lengths[first : first + BLOCK].astype(np.int64)
        if (offsets[first : first + BLOCK] != (total + sizes.cumsum() - sizes) * dtype.itemsize).any():
            raise ValueError(f"the lengths and the offsets in {path.name} disagree")
        total += int(sizes.sum())

    def iter_ends() -> Iterator[NDArray[np.int64]]:
        for first in range(1, marks, BLOCK):
            following = firsts[first : first + BLOCK]
            ends, inside = np.full(len(following), total), following < sequences
            ends[inside] = offsets[following[inside]] // dtype.itemsize
            yield ends

    return dtype, iter_ends()


def write_dataset(datasets: Sequence[TokenDataset], ids: BinaryIO, index: BinaryIO) -> Iterator[int]:
    """Write each document as one sequence. Yields the count of documents that are written, as it goes."""
    code = _UINT16 if datasets[0].manifest["tokenizer"]["vocab_size"] < _INT32_FROM else _INT32
    dtype, count, done = np.dtype(_DTYPES[code]), sum(map(len, datasets)), 0
    index.write(_HEADER.pack(_MAGIC, _VERSION, code, count, count + 1))
    for dataset in datasets:
        for block in dataset.documents():
            if block["length"].max() > np.iinfo(np.int32).max:
                raise UserError(f"{dataset.folder} has a document that is too long for Megatron's format.")
            sizes = block["length"].astype("<i8")
            offsets = ids.tell() + (sizes.cumsum() - sizes) * dtype.itemsize
            index.seek(_HEADER.size + 4 * done)
            index.write(sizes.astype("<i4").tobytes())
            index.seek(_HEADER.size + 4 * count + 8 * done)
            index.write(offsets.astype("<i8").tobytes())
            for shard, size, start in block.tolist():
                ids.write(dataset.shards[shard].tokens(start, size).astype(dtype).tobytes())
            yield (done := done + len(block))
    for first in range(0, count + 1, BLOCK):
        index.write(np.arange(first, min(first + BLOCK, count + 1), dtype="<i8").tobytes())
