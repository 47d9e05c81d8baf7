"""The stage that turns other programs' tokens into a token store, one shard per file."""

import csv
import lzma
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from llm_foundry.data.tokenization.imports.arrays import list_companions, open_array, read_array
from llm_foundry.data.tokenization.imports.checks import TokenizerCheck, show_documents
from llm_foundry.data.tokenization.imports.chunks import Chunk, ImportOptions, SpecialIds
from llm_foundry.data.tokenization.imports.listing import ARRAYS, list_token_files
from llm_foundry.data.tokenization.imports.rows import split_rows
from llm_foundry.data.tokenization.imports.tables import read_matrix, read_table
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import OutputOptions, TaskOptions
from llm_foundry.shared.models.tokenizer import hash_vocabulary, load_tokenizer, serialize_backend
from llm_foundry.shared.stages.fingerprint import StageJob, settings_of
from llm_foundry.shared.stages.manifest import add_counts
from llm_foundry.shared.stages.output_dir import OutputDir, WorkItem
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.checksums import CRC_SUFFIX, BlockWriter
from llm_foundry.shared.tokens.dataset import PIECE
from llm_foundry.shared.tokens.shards import DOCUMENT_END, ShardWriter, get_token_bytes
from llm_foundry.shared.utils.errors import UserError, first_line
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.hashes import hash_files
from llm_foundry.shared.utils.logs import log

_CHUNKS_TRIED = 6  # enough to miss EOS before any job is queued
_LONGEST_DOCUMENT = np.iinfo(PIECE["length"]).max


def import_tokens(
    inputs: Sequence[str],
    tokenizer_name: str,
    out: OutputOptions,
    tasks: TaskOptions,
    options: ImportOptions,
    show: int,
) -> None:
    if tasks.executor == "jobs":
        raise UserError("Hugging Face Jobs cannot reach local files. Choose another --executor.")
    files = list_token_files(inputs, out.output)
    tokenizer = load_tokenizer(tokenizer_name)
    special = SpecialIds.of(tokenizer, options)
    importer = _FileImporter(serialize_backend(tokenizer), hash_vocabulary(tokenizer), special, options)
    for chunk in list(islice(importer.read(files[0], Counter()), _CHUNKS_TRIED))[:1]:
        log.info(f"{files[0]}: documents are found by {chunk.found_by}.")
        show_documents(chunk, importer.backend, show)

    settings = settings_of(options, without=["eos", "round_trip"])  # checks change no result
    settings |= {"tokenizer": importer.vocabulary, "bos": special.bos, "eos": special.eos, "pad": special.pad}
    settings |= {"chat_tokens": special.of_chats, "chat_openings": special.chat_openings}
    groups = [[path, *list_companions(path).values()] for path in files]
    reads = [path for group in groups for path in group]
    hashes = hash_files(Path(), map(str, reads))
    identities = {path: {"name": path.name, "size": path.stat().st_size, "hash": hashes[str(path)]} for path in reads}
    items = []
    for number, group in enumerate(groups):
        name, key = f"{number:05d}", digest([out.script, settings, number, [identities[path] for path in group]])
        items.append(WorkItem(name, key, group[0].stat().st_size, (name, group[0].absolute())))
    keys = frozenset(item.key for item in items)
    job = StageJob(out.script, settings, list(identities.values()), [*reads, Path(tokenizer_name)], keys)

    def work(folder: OutputDir) -> dict[str, Any]:
        counts = add_counts(run_units("import", items, importer, folder, tasks))
        if not counts["documents"]:
            raise UserError(f"The input is empty: {', '.join(inputs)} holds no tokens.")
        if unsplit := counts.get("unsplit_rows"):
            log.warning(
                f"{unsplit:,} rows are conversations with EOS inside, and each stays one document. If several share a "
                "row, they will see each other: import the unpacked rows, or give --boundaries eos or bos."
            )
        spec, width = {"hash": importer.vocabulary, "vocab_size": special.vocab_size}, importer.token_bytes
        return {"kind": "tokens", "counts": counts, "tokenizer": spec, "token_bytes": width, "seq_len": None}

    run_stage(job, out, work)


@contextmanager
def _name_damaged_file(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (ValueError, EOFError, OSError, csv.Error, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} cannot be imported: {first_line(error)}.") from None


@dataclass(frozen=True)
class _FileImporter:
    backend: str
    vocabulary: str
    special: SpecialIds
    options: ImportOptions

    @property
    def token_bytes(self) -> int:
        return get_token_bytes(self.special.vocab_size)

    def read(self, path: Path, counts: Counter[str]) -> Iterator[Chunk]:
        check = TokenizerCheck(path, self.backend, self.special, self.options)
        with _name_damaged_file(path):
            array = open_array(path, self.special) if path.suffix.lower() in ARRAYS else None
            if array:
                check.check_width(array.ids.dtype)
            if array and array.ids.ndim == 1:
                chunks = read_array(array, self.special, self.options, counts)
            else:
                batches = read_matrix(array.ids, array.mask) if array else read_table(path)
                chunks = (split_rows(rows, self.special, self.options, counts) for rows in batches)
            yield from check.check_chunks(chunks)

    def _can_link(self, path: Path) -> bool:
        with _name_damaged_file(path):
            return path.suffix.lower() == ".ds" and open_array(path, self.special).ids.itemsize == self.token_bytes

    def __call__(self, unit: tuple[str, Path], folder: OutputDir, advance: Advance) -> dict[str, Any]:
        (name, path), counts = unit, Counter[str]()
        with _ChunkWriter(folder, name, self.token_bytes, self.vocabulary) as shard:
            for chunk in self.read(path, counts):
                if not shard.tokens and self._can_link(path):
                    shard.link(path)
                counts["masked_tokens"] += shard.write_chunk(chunk)
                advance(min(1, shard.tokens * self.token_bytes / path.stat().st_size))
            if 0 < counts["masked_tokens"] == shard.tokens - shard.documents:
                raise UserError(f"{path} has labels or masks that leave no token to train on.")
            shard.end_last_document()
        if not shard.tokens:
            log.warning(f"{path} is empty.")
        empty, documents = counts.pop("empty", 0), shard.documents
        totals = {"read": documents + empty, "written": documents, "rejected": {"empty": empty} if empty else {}}
        return totals | {"documents": documents, "tokens": shard.tokens} | +counts


class _ChunkWriter(ShardWriter):
    """Writes a shard from chunks, so that no document has to fit into memory."""

    _last_end = 0

    def link(self, source: Path) -> None:
        """Make the ids a link to a file that has them, and write only their checksums."""
        link = self._folder.reserve(self._name)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(source.resolve(), link.parent.resolve()))  # so that the two can move together
        crcs = self.enter_context(self._folder.create(self._name + CRC_SUFFIX))
        self._files[""] = BlockWriter(self.enter_context(Path(os.devnull).open("wb")), crcs)  # noqa: SIM115
        self.callback(self._files[""].finish)

    def write_chunk(self, chunk: Chunk) -> int:
        """Return how many of its tokens are masked."""
        if not self.tokens:
            self.callback(self._write_metadata)
        self._file("").write(chunk.ids.astype(f"<u{self._token_bytes}", copy=False))
        trained = chunk.trained | chunk.starts  # no first token is a target, and a text needs no mask to say so
        self._write_masks([chunk.ids], [None if trained.all() else trained])
        starts = np.flatnonzero(chunk.starts) + self.tokens
        self._write_ends(starts[starts > 0].tolist())
        self.documents += len(starts)
        self.tokens += len(chunk.ids)
        return int((~trained).sum())

    def end_last_document(self) -> None:
        self._write_ends([self.tokens] if self.tokens else [])

    def _write_ends(self, ends: list[int]) -> None:
        if ends:
            if np.diff(ends, prepend=self._last_end).max() > _LONGEST_DOCUMENT:
                raise UserError(f"A document has more than {_LONGEST_DOCUMENT:,} tokens. Check --boundaries.")
            self._file(".index").write(np.array(ends, DOCUMENT_END))
            self._last_end = ends[-1]
