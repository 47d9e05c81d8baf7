"""MinHash signatures, computed by datatrove and stored as sorted runs of one 128-bit key per bucket."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import xxhash
from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
from datatrove.utils.hashing import HashConfig
from numpy.typing import NDArray

from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.folder import WORK, Folder
from llm_foundry.shared.inputs.records import Record, read_records
from llm_foundry.shared.inputs.units import Unit

ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("document", "<i8")])
RUN_DOCUMENTS = 1 << 15
_SHINGLES_AT_ONCE = 4096  # each takes 8 bytes for every hash function


@dataclass(frozen=True)
class MinhashSettings:
    language: str
    n_grams: int = 5
    buckets: int = 14
    hashes_per_bucket: int = 8
    seed: int = 1


class Signer:
    def __init__(self, settings: MinhashSettings) -> None:
        config = MinhashConfig(
            n_grams=settings.n_grams,
            num_buckets=settings.buckets,
            hashes_per_bucket=settings.hashes_per_bucket,
            seed=settings.seed % 2**32,
            hash_config=HashConfig(precision=64, hash_fc="xxhash"),
        )
        self._block = MinhashDedupSignature("memory://unused", config, settings.language)

    def signature(self, text: str) -> NDArray[np.uint64] | None:
        """Return (buckets, hashes) minima, or None for a text with fewer words than one shingle."""
        shingles = self._block.get_shingles(text)
        starts = range(0, len(shingles), _SHINGLES_AT_ONCE)
        minima = [self._block.get_signature(shingles[start : start + _SHINGLES_AT_ONCE]) for start in starts]
        return np.array(minima, "<u8").min(axis=0) if minima else None


class Checksum:
    """Hashes the records that pass through. Removal is by position, so both readings must see the same."""

    def __init__(self) -> None:
        self._state = xxhash.xxh3_128()
        self._documents = 0

    def over(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self._state.update(f"{record.id}\0{record.text}\0".encode())
            self._documents += 1
            yield record

    def result(self) -> dict[str, Any]:
        return {"documents": self._documents, "checksum": self._state.hexdigest()}


@dataclass(frozen=True)
class SignUnit:
    """Writes a unit's signatures as files of (buckets, documents) entries, each bucket sorted by key."""

    settings: MinhashSettings
    reading: InputOptions

    def __call__(self, unit: Unit, folder: Folder, advance: Advance) -> dict[str, Any]:
        signer, checksum = Signer(self.settings), Checksum()
        runs: list[str] = []
        entries = bytearray()

        def write_run() -> None:
            runs.append(f"{WORK}/signatures/{unit.name}-{len(runs)}.npy")
            with folder.create(runs[-1]) as file:
                _write_sorted(file, entries, self.settings.buckets)
            entries.clear()

        for position, record in enumerate(checksum.over(read_records(unit, self.reading, None, advance))):
            if (signature := signer.signature(record.text)) is not None:
                for bucket in signature:
                    entries += xxhash.xxh3_128_digest(bucket.tobytes()) + position.to_bytes(8, "little")
                if len(entries) == RUN_DOCUMENTS * self.settings.buckets * ENTRY.itemsize:
                    write_run()
        if entries:
            write_run()
        return {"read": checksum.result(), "runs": runs}


def _write_sorted(file: BinaryIO, entries: bytearray, buckets: int) -> None:
    """Write a .npy file one bucket at a time, which spares a second copy of the run."""
    table = np.frombuffer(entries, ENTRY).reshape(-1, buckets).T
    np.lib.format.write_array_header_1_0(file, {"descr": ENTRY.descr, "fortran_order": False, "shape": table.shape})
    for bucket in table:
        file.write(bucket[bucket["high"].argsort()].tobytes())
