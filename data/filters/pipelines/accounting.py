"""Runs one block over a unit's documents, and accounts for each that goes in or comes out.

A document with a new id stands for the one whose id it extends, as `a-1` does `a`, or else for the last that went in. A
rejected record has the text that the block was given.
"""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from tempfile import SpooledTemporaryFile
from typing import Any

from datatrove.data import Document

from llm_foundry.shared.inputs.records import MalformedRecord, Record, to_json_value
from llm_foundry.shared.record_stage import UnitOutput
from llm_foundry.shared.utils.errors import FoundryError, UserError, find_disk_full
from llm_foundry.shared.utils.user_code import UserFile

_SPOOL_BYTES = 16 << 20
_PART = re.compile(r"[\W_][^\W_]{1,20}\Z")  # such as the -2 of a chunk's id


def make_record(document: Document) -> Record:
    try:
        return Record(str(document.id), to_json_value(document.text), to_json_value(document.metadata))
    except MalformedRecord as problem:
        raise UserError(f"A block made {document.id} a record that cannot be stored: {problem}.") from None


def get_counters(block: Any) -> dict[Any, Any]:
    """Return the totals of what a block has counted with `stat_update`, such as the lines that C4's rules removed."""
    return {key: each.total for key, each in getattr(getattr(block, "stats", None), "stats", {}).items()}


class CountedBlock(AbstractContextManager["CountedBlock"]):
    """A block between two counters. It is also the block's `exclusion_writer`, and so learns a filter's reasons.

    A block may hold documents back, so one that has not come out is known to be dropped only at the end. Until then,
    its text waits in a temporary file.
    """

    def __init__(self, name: str, block: Any, code: UserFile, output: UnitOutput) -> None:
        self.name, self.block, self.code, self.output = name, block, code, output
        self._spool = SpooledTemporaryFile(_SPOOL_BYTES, dir=str(output.folder.work))  # noqa: SIM115
        self._inside: dict[str, list[int]] = {}
        """For the id of each document that has gone in and not come out, its places in the spool."""
        self._last_id = self._last_taken = ""
        self._earlier_error: Exception | None = None

    def __exit__(self, *_: object) -> None:
        return None

    def write(self, document: Document, rank: int = 0) -> None:
        """Reject a filter's document, with the text that it had before: some filters empty it."""
        record, place = make_record(document), self._take(str(document.id))
        reason = record.metadata.pop("filter_reason", None)
        if place is not None:
            record.text = (before := self._load(place)).text
            if earlier := before.metadata.get("filter_reason"):  # as in FineWeb-2's removed documents
                record.metadata["filter_reason"] = earlier
                reason = reason if reason != earlier or f"dropped_{reason}" in get_counters(self.block) else None
        self.output.reject(record, str(reason or f"dropped_by_{self.name}"))

    def run(self, documents: Iterator[Document], start: Callable[[Iterator[Document]], Any]) -> Iterator[Document]:
        """Yield what `start`, which calls the block, makes of the documents."""
        if hasattr(self.block, "exclusion_writer"):  # only now, as the same filter may stand in the list twice
            self.block.exclusion_writer = self
        with self._spool:
            fed = self._feed(documents)
            try:
                if (made := start(fed)) is None:
                    raise TypeError("it must yield the documents that it keeps")
                for document in made:
                    _check_document(document)
                    self._take(str(document.id))
                    yield document
            except Exception as error:
                if self._earlier_error or isinstance(error, FoundryError | MemoryError) or find_disk_full(error):
                    raise self._earlier_error or error from None
                raise self._explain(error) from None
            if self._earlier_error:  # which the block has caught
                raise self._earlier_error
            for _ in fed:  # what a block that stops early has left
                pass
            for place in sorted(place for places in self._inside.values() for place in places):
                self.output.reject(self._load(place), f"dropped_by_{self.name}")

    def _feed(self, documents: Iterator[Document]) -> Iterator[Document]:
        try:
            for document in documents:
                if not self._inside:
                    self._spool.seek(0)
                    self._spool.truncate()
                self._last_id = str(document.id)
                self._inside.setdefault(self._last_id, []).append(self._spool.seek(0, 2))
                self._spool.write(pickle.dumps(make_record(document)))
                yield document
        except Exception as error:
            self._earlier_error = error
            raise

    def _take(self, name: str) -> int | None:
        """Return the place of the document that one with this id stands for, or count it as added.

        A new id stands for the document that it extends, or else for the last that went in.
        """
        keys = [name, _PART.sub("", name)]
        for key in keys if self._last_taken in keys else [*keys, self._last_id]:
            if places := self._inside.get(key):
                self._last_taken = key
                if len(places) == 1:
                    del self._inside[key]
                return places.pop()
        self.output.totals["added"] += 1
        return None

    def _load(self, place: int) -> Record:
        self._spool.seek(place)
        record: Record = pickle.load(self._spool)
        return record

    def _explain(self, error: Exception) -> UserError:
        where = f" at record {self._last_id}" if self._last_id else ""
        problem = self.code.explain(error, f"failed in {self.name}{where}")
        if error.args == ("url",) and hasattr(self.block, "groups"):
            return UserError(f'{problem} For records without URLs, give it groups_to_compute=["summary", "histogram"].')
        return problem


def _check_document(document: Any) -> None:
    if not isinstance(document, Document):
        raise TypeError(f"it yields a {type(document).__name__}, and no Document")
    if not (isinstance(document.text, str) and isinstance(document.metadata, dict)) or document.media:
        raise TypeError("a Document's text must be a str and its metadata a dict, and it can have no media")
