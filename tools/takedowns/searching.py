"""Finding documents in records, in token stores and their indexes, and in the rows that a model was given."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llm_foundry.data.filters.duplicates.clusters import ID_KEY, SIZE_KEY
from llm_foundry.shared.executors.pool import open_pool
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.options import InputOptions
from llm_foundry.shared.inputs.records import Record, read_with_reasons
from llm_foundry.shared.inputs.units import Unit, plan_units
from llm_foundry.shared.stages.manifest import Manifest
from llm_foundry.shared.tokens.dataset import BLOCK, TokenDataset
from llm_foundry.shared.training.stream import DataStream
from llm_foundry.shared.utils.seeds import hash_content
from llm_foundry.tools.takedowns.lists import TakedownList, name_record

Places = dict[int, set[str]]
"""From a position in a file, a shard or an index to the ids of the listed documents there."""

_Address = tuple[str | None, str]
"""A record's URL and id. The id alone would not do, since two sources may number their records alike."""

_BYTES_PER_WORKER = 16 << 20


class _Hit(NamedTuple):
    row: int
    address: _Address
    text_hash: int
    name: str
    """The id under which the document was first found."""
    is_copy: bool
    cluster: int | None
    """Its MinHash cluster, if that has other documents too."""


@dataclass
class SearchedFile:
    """A file of records: how many it has, and where the listed ones are."""

    rows: int = 0
    places: Places = field(default_factory=dict)


@dataclass
class RecordSearch:
    """Finds listed records, and remembers them: a later stage may change a document's address or its text."""

    listed: TakedownList
    workers: int
    by_address: dict[_Address, str] = field(default_factory=dict)
    by_text: dict[int, str] = field(default_factory=dict)
    """From a text's hash, as token stores keep it, to the id under which the document was first found."""
    copies: set[str] = field(default_factory=set)
    """The ids of unlisted pages that have a listed one's text, or nearly."""
    clusters: set[int] = field(default_factory=set)
    """The MinHash clusters of what was found. Their numbers are one stage's, so clear it before the next."""
    files: dict[tuple[int, str], SearchedFile] = field(default_factory=dict)
    """By size and hash, as a manifest's `sources` name them."""

    def search(self, reading: InputOptions, with_ids: bool, clusters: frozenset[int] = frozenset()) -> set[str]:
        """Return the ids of the listed documents in an input, and of all in these MinHash `clusters`.

        Without `with_ids`, its ids are another corpus's.
        """
        units = plan_units(discover_inputs(reading), reading)
        find, found = _UnitSearch(self.listed, self.by_address, self.by_text, reading, with_ids, clusters), set()
        files: dict[str, SearchedFile] = {}
        for unit, results in zip(units, self._map(find, units), strict=True):
            for part, (rows, hits) in zip(unit.parts, results, strict=True):
                file = files.setdefault(part.source.location, SearchedFile())
                for hit in hits:
                    file.places[file.rows + hit.row] = {hit.name}
                    self.by_address.setdefault(hit.address, hit.name)
                    self.by_text.setdefault(hit.text_hash, hit.name)
                    self.copies.update([hit.name] * hit.is_copy)
                    self.clusters.update([] if hit.cluster is None else [hit.cluster])
                    found.add(hit.name)
                file.rows += rows
        sliced = {part.source.location for unit in units for part in unit.parts if part.select}
        sources = {part.source for unit in units for part in unit.parts if part.source.location not in sliced}
        self.files |= {(source.size, source.hash): files[source.location] for source in sources}
        return found

    def _map(self, find: "_UnitSearch", units: list[Unit]) -> list[list[tuple[int, list[_Hit]]]]:
        workers = min(self.workers, len(units), sum(unit.size for unit in units) // _BYTES_PER_WORKER)
        if workers < 2:
            return list(map(find, units))
        with open_pool(workers, 1) as pool:
            return list(pool.map(find, units))

    def get_sources(self, manifest: Manifest) -> list[SearchedFile] | None:
        """Return the files that a stage read, if all of them were searched."""
        files = [self.files.get((source["size"], source["hash"])) for source in manifest.get("sources", ())]
        return [file for file in files if file] if files and all(files) else None


@dataclass(frozen=True)
class _UnitSearch:
    listed: TakedownList
    by_address: dict[_Address, str]
    by_text: dict[int, str]
    reading: InputOptions
    with_ids: bool
    clusters: frozenset[int]

    def __call__(self, unit: Unit) -> list[tuple[int, list[_Hit]]]:
        return [self._search(Unit(unit.number, (part,))) for part in unit.parts]

    def _search(self, unit: Unit) -> tuple[int, list[_Hit]]:
        """Return the number of rows, and the listed ones."""
        rows, hits = 0, []
        for rows, (record, _) in enumerate(read_with_reasons(unit, self.reading, lambda _: None, warn=False), 1):
            if not (text := record.plain_text()):
                continue
            url, key = self.listed.get_url(record), hash_content(text.encode())
            address, own, cluster = (url, record.id), name_record(record), _get_cluster(record)
            if self.listed.match_url(url) or (self.with_ids and self.listed.match_id(record)):
                hits.append(_Hit(rows - 1, address, key, own, False, cluster))
            elif url and (key in self.by_text or address in self.by_address):
                hits.append(_Hit(rows - 1, address, key, own, True, cluster))
            elif name := self.by_text.get(key) or (self.with_ids and self.by_address.get(address)):
                hits.append(_Hit(rows - 1, address, key, name, False, cluster))
            elif cluster in self.clusters:
                hits.append(_Hit(rows - 1, address, key, own, True, cluster))
        return rows, hits


def _get_cluster(record: Record) -> int | None:
    number = record.metadata.get(ID_KEY)
    return number if isinstance(number, int) and record.metadata.get(SIZE_KEY) != 1 else None


def search_store(store: TokenDataset, search: RecordSearch) -> list[Places] | None:
    """Return the listed documents of each shard, or None if nothing tells which documents it holds."""
    found: list[Places] = []
    if all(shard.keys for shard in store.shards):
        wanted = np.array(list(search.by_text), np.uint64)
        for keys in (shard.keys.read(0, shard.documents) for shard in store.shards if shard.keys):
            numbers = np.flatnonzero(np.isin(keys, wanted)).tolist()
            found.append({number: {search.by_text[int(keys[number])]} for number in numbers})
        return found
    # The first release kept no hashes. But if each record became one document, their positions are the same.
    files, counts = search.get_sources(store.manifest), store.manifest["counts"]
    if not files or not sum(file.rows for file in files) == counts["written"] == counts["documents"]:
        return None
    found, starts, before = [{} for _ in store.shards], np.cumsum([0, *(each.documents for each in store.shards)]), 0
    for file in files:
        for row, names in file.places.items():
            shard = int(starts.searchsorted(before + row, side="right")) - 1
            found[shard][before + row - int(starts[shard])] = names
        before += file.rows
    return found


def search_rows(dataset: TokenDataset, shards: list[Places]) -> Places:
    """Return the rows that hold any token of a listed document, given those of each of the data set's shards."""
    spans = {}
    for number, (shard, places) in enumerate(zip(dataset.shards, shards, strict=True)):
        if documents := sorted(places):
            bounds, names = shard.bounds(0, shard.documents), [places[each] for each in documents]
            spans[number] = bounds[documents], bounds[np.add(documents, 1)], names
    found: Places = defaultdict(set)
    for pieces, rows in _iter_pieces(dataset) if spans else ():
        for number in spans.keys() & set(np.unique(pieces["shard"]).tolist()):
            (starts, ends, names), own = spans[number], np.flatnonzero(pieces["shard"] == number)
            offsets = pieces["start"][own].astype(np.int64)
            nearest = starts.searchsorted(offsets, side="right") - 1
            inside = (nearest >= 0) & (offsets < ends[nearest])
            for row, document in zip(rows[own[inside]].tolist(), nearest[inside].tolist(), strict=True):
                found[row] |= names[document]
    return dict(found)


def _iter_pieces(dataset: TokenDataset) -> Iterator[tuple[NDArray[np.void], NDArray[np.int64]]]:
    """Stream blocks of pieces, with each one's row."""
    done = 0
    unpacked = ((block, np.ones(len(block), np.int64)) for block in dataset.documents())
    for pieces, sizes in dataset.packed_rows() if dataset.packed else unpacked:
        yield pieces, done + np.repeat(np.arange(len(sizes)), sizes)
        done += len(sizes)


def search_drawn_rows(dataset: TokenDataset, places: Places, drawn: int, seed: int) -> set[str]:
    """Return the listed documents in the first `drawn` rows of the trainer's order."""
    found: set[str] = set()
    for used in range(0, drawn if drawn < len(dataset) and places else 0, BLOCK):
        stream = DataStream(1, min(BLOCK, drawn - used), seed, [dataset.key], [len(dataset)], [1], [used])
        found.update(name for _, row in stream.get_rows(1) for name in places.get(row, ()))
    return found if drawn < len(dataset) else list_names(places)


def list_names(places: Places) -> set[str]:
    return {name for names in places.values() for name in names}
