"""Takedown lists: files of URLs, domains or ids as people save them, and the records that they name."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llm_foundry.data.cc.pages import blocklists
from llm_foundry.data.filters.duplicates.sources import get_source
from llm_foundry.shared.inputs.records import Record, get_field
from llm_foundry.shared.inputs.rows import normalize_key
from llm_foundry.shared.inputs.units import read_lines
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.urls import normalize_url, split_host

_TITLE_LINES, _SEPARATORS = 20, ",;\t"
_HEADINGS = {
    "urls": re.compile(r"(\w+_)?(urls?|uris?|links?)(_\w+)?|address|pages?"),
    "domains": re.compile(r"(\w+_)?(domains?|hosts?|(web)?sites?)(_\w+)?|urls?"),
    "ids": re.compile(r"((doc|document|record)_?)?ids?"),
}
_ADDRESS = re.compile(
    r"<?(?:(?:https?|ftp)://|//)?(?:\*\.)?(?:[^\s/?#@,;:.*]+\.)+[^\s/?#@,;:.*]+\.?(?::\d+)?(?:[/?#].*)?", re.I
)
_UNIT = re.compile(r"/\d{5,}(?=/\d+$)")  # in FILE/UNIT/ROW, the id of a record that came without one
_SECOND_COLUMN = re.compile(r"\t|[\s,;](?:https?://|www\.)", re.I)


@dataclass(frozen=True)
class ListOptions:
    """The flags that name documents."""

    urls: list[Path] | None = None
    domains: list[Path] | None = None
    ids: list[Path] | None = None
    url_key: str = "url"

    @property
    def files(self) -> list[tuple[str, Path]]:
        return [(kind, path) for kind in _HEADINGS for path in getattr(self, kind) or ()]


class TakedownList:
    """The entries of all lists. Each table leads from one spelling to the entries as they were typed."""

    def __init__(self, options: ListOptions) -> None:
        if not options.files:
            raise UserError("Name the documents with --urls, --domains or --ids.")
        self.url_key = options.url_key
        self.pages: dict[str, set[str]] = defaultdict(set)
        self.sites: dict[str, set[str]] = defaultdict(set)
        self.ids: dict[str, set[str]] = defaultdict(set)
        self._rows: dict[str, set[str]] = defaultdict(set)
        typed = []
        for kind, path in options.files:
            if not (entries := list(_read_entries(path, kind))):
                raise UserError(f"--{kind} {path} has no entry.")
            for entry in entries:
                self._add(kind, entry)
            typed += entries
        self.entries = list(dict.fromkeys(typed))

    def _add(self, kind: str, entry: str) -> None:
        if kind == "ids":
            self.ids[_drop_brackets(entry)].add(entry)
            if _UNIT.search(entry):
                self._rows[_UNIT.sub("", entry)].add(entry)
        elif kind == "domains" or not re.search("[/?]", entry) or "*." in split_host(entry)[0] or entry.endswith("/*"):
            self.sites[blocklists.normalize_url(entry.replace("*.", "", 1).removesuffix("*"))].add(entry)
        else:
            self.pages[normalize_url(entry)].add(entry)

    @property
    def has_urls(self) -> bool:
        return bool(self.pages or self.sites)

    def get_url(self, record: Record) -> str | None:
        url = get_field(record.to_row(), self.url_key)
        return url if isinstance(url, str) and url else None

    def match_id(self, record: Record) -> set[str]:
        names = (record.id, name_record(record)) if self.ids else ()
        return {entry for name in names for entry in self.ids.get(_drop_brackets(name), ())}

    def match_row(self, record: Record) -> set[str]:
        """Return the made-up ids of its file and row. Their unit's number changes when a file is added before it."""
        names = (record.id, name_record(record)) if self._rows else ()
        return {entry for name in names for entry in self._rows.get(_UNIT.sub("", name), ())}

    def match_url(self, url: str | None) -> set[str]:
        """Return the entries that name a page, its site, or a folder above it."""
        if not url:
            return set()
        pages = {url, url.partition("#")[0]} if self.pages else ()  # an entry without a route names all routes
        found = {entry for page in pages for entry in self.pages.get(normalize_url(page), ())}
        if self.sites:
            host, path = blocklists.split_url(url)
            places = (
                domain + start
                for domain in blocklists.list_domains(host)
                for start in ("", *blocklists.list_prefixes(path))
            )
            found.update(entry for place in places for entry in self.sites.get(place, ()))
        return found


def name_record(record: Record) -> str:
    """Return its id, after its source if it has one, since two sources may number their records alike."""
    return f"{source}:{record.id}" if (source := get_source(record)) else record.id


def _drop_brackets(name: str) -> str:
    return name.replace("<", "").replace(">", "")  # FineWeb's ids are in angle brackets


def _read_entries(path: Path, kind: str) -> Iterator[str]:
    if not path.is_file():
        raise UserError(f"--{kind} {path}: no such file.")
    has_begun = False
    for number, cell in _read_cells(path, kind):
        cell = cell if kind == "ids" else re.sub(r"^#.*|\s#\s.*", "", cell)  # an id may start with #
        if not (entry := cell.strip(" \t\xa0\ufeff\u200b\"'")):
            continue
        if kind == "ids" or (_ADDRESS.fullmatch(entry) and not _SECOND_COLUMN.search(entry)):
            has_begun = True
            yield entry
        elif has_begun or re.search(r"\w\.\w", entry):
            raise UserError(
                f"{path}, line {number}: {entry[:80]!r} is not one URL or domain. Give one in each line, or a table "
                f"with a column named {kind[:-1]}."
            )
        else:
            log.warning(f"{path}, line {number}: {entry[:80]!r} is taken for a title.")


def _read_cells(path: Path, kind: str) -> Iterator[tuple[int, str]]:
    """Yield a table's column for this kind of entry, or else the lines."""
    lines = [(number, line.lstrip("\ufeff")) for number, line in read_lines(path) if not re.fullmatch("sep=.", line)]
    if header := _find_header([line for _, line in lines[:_TITLE_LINES]], kind, path):
        first, separator, column = header
    elif {".csv", ".tsv"}.intersection(map(str.lower, path.suffixes)):
        first, column = 0, None
        separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for _, line in lines))
    else:
        yield from ((number, line.strip().rstrip(",;")) for number, line in lines)
        return
    reader = csv.reader(
        (line + "\n" for _, line in lines[first:]), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            number, filled = lines[first + reader.line_num - 1][0], [cell for cell in cells if cell.strip()]
            if column is None and len(filled) > 1:
                raise UserError(f"{path}, line {number} has several columns. Add a header that names one {kind[:-1]}.")
            yield number, "".join(filled if column is None else cells[column : column + 1])
    except csv.Error as error:
        raise UserError(
            f"{path}, line {lines[first + reader.line_num - 1][0]}: a quote is misplaced ({error})."
        ) from None


def _find_header(head: list[str], kind: str, path: Path) -> tuple[int, str, int | None] | None:
    """Return the first line below the header, the separator and the column. A title has fewer cells than a header."""
    found = []
    for number, line in enumerate(head, 1):
        if re.search(r"://|\w\.[a-z]{2}", line):  # the entries have begun
            break
        for separator in _SEPARATORS:
            names = [
                normalize_key(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            ]
            if columns := [place for place, name in enumerate(names) if _HEADINGS[kind].fullmatch(name)]:
                found.append((sum(map(bool, names)), len(names), number, separator, names, columns))
    if not found:
        return None
    _, width, number, separator, names, columns = max(found, key=lambda each: each[:3])
    columns = [place for place in columns if names[place] in (kind, kind[:-1])] or columns
    if len(columns) > 1:
        both = " and ".join(names[place] for place in columns)
        raise UserError(f"{path} has the columns {both}. Rename the one that you mean to {kind[:-1]}.")
    if width == 1:  # a comma in a line is then a part of its URL
        return number, "\t", None
    return number, separator, columns[0]
