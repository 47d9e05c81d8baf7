"""datatrove blocks for web pages whose results depend on the page alone: not on the network, the order or the load.

The published pipeline lets Trafilatura drop paragraphs that it saw on earlier pages, and gives up after one second.
`URLFilter` decides as the stock one, which compares texts as they stand. That passes capitals, IP addresses, subdomains
of a listed subdomain and all 19,586 listed URLs, which `NormalizedURLFilter` rejects. Resiliparse cannot be
interrupted, so a page with over 2,000 nested containers is abandoned at once, unless --page-seconds is 0.
"""

import functools
import importlib.resources
import logging
import re
import signal
import tarfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from datatrove.data import Document
from datatrove.pipeline.base import PipelineStep
from datatrove.pipeline.filters import url_filter

from llm_foundry.data.cc.pages import blocklists
from llm_foundry.shared.utils.files import atomic_write, get_cache_dir
from llm_foundry.shared.utils.hashes import hash_file

_ASSETS = Path(str(importlib.resources.files("datatrove")), "assets")
_WORD_LISTS = ("banned_words", "banned_subwords", "soft_banned_words")
_DEEPEST_NESTING = 2000
# Only elements that stay open until their end tag. Pages leave out thousands of </p>, </li> or </font> at no cost.
_CONTAINER_TAG = re.compile(
    r"<(/?)(div|section|article|aside|main|nav|header|footer|blockquote|center|figure|ul|ol|dl|table)[\s/>]"
)


class _HashedSet:
    """Five million domains as sorted hashes in a mapped file. As a set, they take each task seconds and 500 MB."""

    def __init__(self, path: Path, more: Iterable[str]) -> None:
        self._hashes, self._more = np.load(path, mmap_mode="r"), set(more)

    def __contains__(self, name: str) -> bool:
        wanted = np.uint64(xxhash.xxh3_64_intdigest(name.encode(errors="replace")))
        place = int(self._hashes.searchsorted(wanted))
        return name in self._more or (place < len(self._hashes) and self._hashes[place] == wanted)


def list_blocklists() -> list[Path]:
    """Return the files that datatrove's URL filter reads: an archive of domains and URLs, and then lists of words."""
    (archive,) = _ASSETS.glob("url_filterblacklists*.tar.gz")
    return [archive, *(_ASSETS / f"{name}.txt" for name in _WORD_LISTS)]


@functools.cache
def build_blocklist_cache(cache: Path) -> dict[str, Path]:
    """Return the files of datatrove's two lists, and of its URLs in their normal form. They are made on first use."""
    content = hash_file(archive := list_blocklists()[0])
    paths = {name: cache / f"blocklist-{content}/{name}.npy" for name in ("urls", "normal-urls", "domains")}
    if not all(path.exists() for path in paths.values()):
        with tarfile.open(archive) as lists:
            for name, path in paths.items():
                listed = lists.extractfile(name.removeprefix("normal-")) or ()
                lines = (line.strip() for line in listed if not line.startswith(b"#"))
                if name == "normal-urls":
                    lines = (blocklists.normalize_url(line.decode()).encode() for line in lines)
                with atomic_write(path) as file:
                    np.save(file, np.sort(np.fromiter(map(xxhash.xxh3_64_intdigest, lines), np.uint64)))
    return paths


class URLFilter(url_filter.URLFilter):
    """datatrove's URL filter, offline: with the public suffixes that tldextract ships, and hashed blocklists."""

    _url_list = "urls"

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.tldextractor, self._has_lists = _Host, False

    def download_data(self) -> None:
        if self._has_lists or not self.use_integrated_lists:
            return
        lists = build_blocklist_cache(get_cache_dir())
        self.block_listed_domains: Any = _HashedSet(lists["domains"], self.block_listed_domains)
        self.block_listed_url: Any = _HashedSet(lists[self._url_list], self.block_listed_url)
        for name in _WORD_LISTS:
            setattr(self, name, url_filter.get_list(_ASSETS, f"{name}.txt", getattr(self, name)))
        for number, word in enumerate(self.banned_subwords):
            self.banned_subwords_automaton.add_word(word, number)
        self.banned_subwords_automaton.make_automaton()
        self._has_lists = True


class NormalizedURLFilter(URLFilter):
    """The URL filter, which also rejects what a list's author meant: any spelling of an entry, and all below it.

    The stock filter compares texts as they stand, so none of its own URLs, which lack a scheme, ever matches.
    """

    _url_list = "normal-urls"

    def __init__(self, entries: Sequence[str] = (), **settings: Any) -> None:
        """`entries` are those of `read_blocklist`."""
        super().__init__(**settings)
        self.block_listed_domains = {entry for entry in entries if "/" not in entry}
        self.block_listed_url = {entry for entry in entries if "/" in entry}

    def filter(self, document: Document) -> bool | tuple[bool, str]:
        if (verdict := super().filter(document)) is not True:
            return verdict  # type: ignore[no-any-return]
        host, path = blocklists.split_url(document.metadata["url"])
        domains = blocklists.list_domains(host)
        for domain in domains:
            if domain in self.block_listed_domains:
                return False, "subdomain" if len(domain) > len(_Host(host).registered_domain) > 0 else "domain"
        urls = (domain + start for start in blocklists.list_prefixes(path) for domain in domains)
        return (False, "url") if any(url in self.block_listed_url for url in urls) else True


class _Host:
    """A URL's host, under the names that the stock filter reads."""

    def __init__(self, url: str) -> None:
        parts = blocklists.OFFLINE_SUFFIXES(url)
        self.registered_domain, self.fqdn = parts.top_domain_under_public_suffix, parts.fqdn


class ExtractionTimeout(BaseException):
    """A page took too much CPU time. It is no Exception, because extractors catch those and return other text."""


@contextmanager
def _limit_cpu_time(seconds: float) -> Iterator[None]:
    """Raise `ExtractionTimeout` after so much CPU time, which a busy node does not use up as it does the clock's."""
    if not seconds or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> None:
        raise ExtractionTimeout

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _run_trafilatura(html: str) -> str | None:
    from trafilatura import extract

    from llm_foundry.data.cc.pages.trafilatura_patch import use_cached_xpaths

    logging.getLogger("trafilatura").setLevel(logging.CRITICAL)  # it logs an error for each page that is no page
    with use_cached_xpaths():  # with deduplicate, it would drop paragraphs that it saw on earlier pages
        text: str | None = extract(html, favor_precision=True, include_comments=False, deduplicate=False)
    return text


def is_nested_too_deeply(html: str) -> bool:
    """Tell whether Resiliparse would hang: its time is quadratic in the nesting, and no signal interrupts it."""
    unclosed, depth = Counter[str](), 0
    for slash, name in _CONTAINER_TAG.findall(html.lower()):
        if not slash or unclosed[name]:
            step = -1 if slash else 1
            unclosed[name] += step
            if (depth := depth + step) > _DEEPEST_NESTING:
                return True
    return False


def _run_resiliparse(html: str) -> str:
    from resiliparse.extract.html2text import extract_plain_text

    text = extract_plain_text(html, main_content=True, list_bullets=False, alt_texts=False, comments=False)
    return "\n".join(filter(None, map(str.strip, text.split("\n"))))  # one line for each block, as Trafilatura has it


EXTRACTORS = {"trafilatura": _run_trafilatura, "resiliparse": _run_resiliparse}


class Extractor(PipelineStep):
    """Replaces each document's HTML by its main text, in this process."""

    type, name = "Extractor", "Main text"

    def __init__(self, method: str = "trafilatura", cpu_seconds: float = 30) -> None:
        super().__init__()
        self.method, self.cpu_seconds = method, cpu_seconds
        self._is_loaded = False

    def extract(self, html: str) -> str:
        """Return a page's main text, or raise `ExtractionTimeout`."""
        if not self._is_loaded:  # importing is not the first page's time
            EXTRACTORS[self.method]("<html><body><p>a</p></body></html>")
            self._is_loaded = True
        if self.method == "resiliparse" and self.cpu_seconds and is_nested_too_deeply(html):
            raise ExtractionTimeout
        with _limit_cpu_time(self.cpu_seconds):
            return EXTRACTORS[self.method](html) or ""

    def run(self, data: Iterable[Document], rank: int = 0, world_size: int = 1) -> Iterator[Document]:
        for document in data:
            try:
                document.text = self.extract(document.text)
            except ExtractionTimeout:
                self.stat_update("abandoned")
                continue
            self.stat_update("forwarded" if document.text else "dropped")
            if document.text:
                yield document
