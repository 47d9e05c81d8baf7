"""MinHash signatures, kept in a stage's output as sorted runs of one 128-bit key per bucket.

A document can have keys for more than one `Spelling`. They lie in the same runs, and a match of any makes a duplicate.
"""

import shutil
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Literal

import numpy as np
import xxhash
from datatrove.pipeline.dedup.minhash import MinhashConfig
from datatrove.utils.hashing import HashConfig
from numpy.typing import NDArray

from llm_foundry.data.filters.duplicates.blocks import MinhashDedupSignature
from llm_foundry.data.filters.duplicates.clusters import ENTRY, ID_KEY
from llm_foundry.data.filters.duplicates.copies import count_all_copies
from llm_foundry.data.filters.words.spellings import fold_spellings, resplit_arabic
from llm_foundry.data.filters.words.splitters import get_word_splitter
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.pool import BatchMapper
from llm_foundry.shared.flags import InputOptions
from llm_foundry.shared.inputs.records import Record, read_records
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import BATCH_CHARS, BATCH_RECORDS
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.batching import batch_by_size
from llm_foundry.shared.utils.files import digest

RUN_DOCUMENTS = 1 << 15

Keys = list[bytes]
Spelling = Literal["folded", "as_written"]
"""The form of a text that is signed. The first release, like datatrove, signed it as written."""


@dataclass(frozen=True)
class MinhashSettings:
    """The language and the parameters of MinHash."""

    ALWAYS_RECORDED: ClassVar = ("n_grams", "buckets", "hashes_per_bucket", "seed")

    language: str
    n_grams: int = 5
    buckets: int = 14
    hashes_per_bucket: int = 8
    seed: int = 1

    def get_hash_settings(self) -> dict[str, int]:
        """Return what two sets of signatures must share to be compared. Each key includes its language."""
        return settings_of(self, without=["language"])


class MinHasher:
    """Computes a text's signature, and from it one key for each bucket."""

    def __init__(self, settings: MinhashSettings, spellings: Sequence[Spelling] = ("folded",)) -> None:
        config = MinhashConfig(
            n_grams=settings.n_grams,
            num_buckets=settings.buckets,
            hashes_per_bucket=settings.hashes_per_bucket,
            seed=settings.seed % 2**32,
            hash_config=HashConfig(precision=64, hash_fc="xxhash"),
        )
        self._block = MinhashDedupSignature("memory://unused", config, settings.language)
        self._seed = xxhash.xxh64_intdigest(settings.language.encode())
        self._splitter, self._spellings = get_word_splitter(settings.language), spellings
        self._is_arabic_script = settings.language.endswith("_Arab")

    def signature(self, text: str, spelling: Spelling = "folded") -> NDArray[np.uint64] | None:
        """Return (buckets, hashes) minima, or None for a text with fewer words than one shingle."""
        words = self._splitter.tokenize_simplified(fold_spellings(text) if spelling == "folded" else text)
        if spelling == "folded" and self._is_arabic_script:
            words = resplit_arabic(words)
        shingles = self._block.hash_shingles(words)
        return self._block.compute_minima(shingles) if len(shingles) else None

    def compute_keys(self, text: str) -> list[bytes]:
        """Return a key for each bucket, once for each spelling that has another signature."""
        signatures = (self.signature(text, spelling) for spelling in self._spellings)
        distinct = {each.tobytes(): each for each in signatures if each is not None}
        return [xxhash.xxh3_128_digest(row.tobytes(), self._seed) for each in distinct.values() for row in each]


@dataclass(frozen=True)
class BatchHasher:
    """Computes the keys of a batch of texts."""

    settings: MinhashSettings
    spellings: Sequence[Spelling]

    @cached_property
    def _hasher(self) -> MinHasher:
        return MinHasher(self.settings, self.spellings)

    def __call__(self, texts: list[str]) -> list[Keys]:
        return [self._hasher.compute_keys(text) for text in texts]


class RecordChecksum:
    """Hashes the records that pass through. Removal is by position, so both readings must see the same."""

    def __init__(self) -> None:
        self._state = xxhash.xxh3_128()
        self.documents = 0

    def add(self, record: Record) -> None:
        self._state.update(f"{record.text}\0".encode())  # not the id, which may be made from a name
        self.documents += 1

    def track(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            self.add(record)
            yield record

    def result(self) -> dict[str, Any]:
        return {"documents": self.documents, "checksum": self._state.hexdigest()}


class SignatureWriter:
    """Writes a unit's signatures as files of (buckets, documents) entries, each bucket sorted by key."""

    def __init__(self, folder: OutputDir, unit: str, buckets: int) -> None:
        self._folder, self._unit, self._buckets = folder, unit, buckets
        self._checksum, self._entries = RecordChecksum(), bytearray()
        self._runs: list[str] = []
        self._copies = array("q")  # pairs of a document that stands for several, and their number

    def add(self, record: Record, hasher: MinHasher) -> None:
        self.add_keys(hasher.compute_keys(record.text), self._checksum.documents)
        self._checksum.add(record)

    def add_all(self, records: Iterable[Record], sign: Callable[[Iterator[list[str]]], Iterator[list[Keys]]]) -> None:
        counts = deque[int]()

        def iter_texts() -> Iterator[str]:
            for record in self._checksum.track(records):
                counts.append(count_all_copies(record))
                yield record.text

        batches = sign(batch_by_size(iter_texts(), len, BATCH_CHARS, BATCH_RECORDS))
        for document, keys in enumerate(keys for batch in batches for keys in batch):
            self.add_keys(keys, document)
            if (copies := counts.popleft()) > 1 and keys:  # copies without a signature would not have matched
                self._copies.extend((document, copies))

    def add_keys(self, keys: list[bytes], document: int) -> None:
        position = document.to_bytes(8, "little")
        for key in keys:
            self._entries += key + position
        if len(self._entries) >= RUN_DOCUMENTS * self._buckets * ENTRY.itemsize:
            self._write_run()

    def copy(self, stored: "StoredSignatures") -> None:
        for path in stored.runs:
            with path.open("rb") as source, self._create_run() as copy:
                shutil.copyfileobj(source, copy)
        if stored.copies:
            self._copies.frombytes(np.load(stored.copies).tobytes())

    def finish(self) -> dict[str, Any]:
        if self._entries:
            self._write_run()
        result = {"read": self._checksum.result(), "runs": self._runs}
        if not self._copies:
            return result
        with self._folder.create(name := f"signatures/{self._unit}-copies.npy") as file:
            np.save(file, np.frombuffer(self._copies, np.int64).reshape(-1, 2))
        return result | {"copies": name}

    def _write_run(self) -> None:
        with self._create_run() as file:
            _write_sorted(file, self._entries, self._buckets)
        self._entries.clear()

    def _create_run(self) -> AbstractContextManager[BinaryIO]:
        self._runs.append(f"signatures/{self._unit}-{len(self._runs)}.npy")
        return self._folder.create(self._runs[-1])


def _write_sorted(file: BinaryIO, entries: bytearray, buckets: int) -> None:
    """Write a .npy file one bucket at a time, which spares a second copy of the run."""
    table = np.frombuffer(entries, ENTRY).reshape(-1, buckets).T
    np.lib.format.write_array_header_1_0(file, {"descr": ENTRY.descr, "fortran_order": False, "shape": table.shape})
    for bucket in table:
        file.write(bucket[bucket["high"].argsort(kind="stable")].tobytes())


@dataclass(frozen=True)
class StoredSignatures:
    """The signatures of one unit of an earlier output."""

    content: str | None
    read: dict[str, Any]
    runs: list[Path]
    all_bytes: str | None = None
    """A hash of all of its large files, of which `content` has only samples. The first release stored none."""
    spellings: Sequence[Spelling] = ("as_written",)
    """Those for which every document has keys."""
    copies: Path | None = None
    """The counts of the documents that exact.py found copies of."""
    first_id: int | None = None
    """Where its output is joined, the number that its first document has in that output's cluster ids."""


@dataclass(frozen=True)
class ComputeSignatures:
    """Writes one unit's signatures, or copies them from an earlier output."""

    settings: MinhashSettings
    reading: InputOptions
    spellings: Sequence[Spelling]
    known: Mapping[str, StoredSignatures] = field(default_factory=dict)
    """Signatures that need no computing, by the name of the unit."""
    mapper: BatchMapper[list[str], list[Keys]] | None = None

    def content(self, unit: Unit) -> str:
        """Name a unit by what it holds, whatever its file's name and its place among the inputs."""
        parts = [[part.source.size, part.source.hash, part.span, part.select] for part in unit.parts]
        return digest([parts, self.settings.language, self.reading.settings()])

    def find_reusable(self, units: Iterable[Unit], stored: Iterable[StoredSignatures]) -> dict[str, StoredSignatures]:
        """Return the stored signatures that are those of one of the units, by its name."""
        by_content = {(each.content, each.all_bytes): each for each in stored if each.spellings == self.spellings}
        return {
            unit.name: found
            for unit in units
            for all_bytes in (None, _hash_all_bytes(unit))
            if (found := by_content.get((self.content(unit), all_bytes)))
        }

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        writer = SignatureWriter(folder, unit.name, self.settings.buckets)
        if not (stored := self.known.get(unit.name)):
            mapper = self.mapper or BatchMapper(BatchHasher(self.settings, self.spellings))
            writer.add_all(read_records(unit, self.reading, None, advance), partial(mapper.map, unit.name))
            about = {"content": self.content(unit), "all_bytes": _hash_all_bytes(unit), "spellings": self.spellings}
            return about | writer.finish()
        writer.copy(stored)
        # A joined output may lack a spelling. Only the documents that it kept can still be signed with it.
        missing = [spelling for spelling in self.spellings if spelling not in stored.spellings]
        if missing and stored.first_id is not None:
            hasher = MinHasher(self.settings, missing)
            for record in read_records(unit, self.reading, None, advance):
                writer.add_keys(hasher.compute_keys(record.text), record.metadata[ID_KEY] - stored.first_id)
        kept = {"content": stored.content, "all_bytes": stored.all_bytes, "spellings": stored.spellings}
        return {**kept, **writer.finish(), "read": stored.read}


def _hash_all_bytes(unit: Unit) -> str:
    return digest([part.source.content for part in unit.parts])
