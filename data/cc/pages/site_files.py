"""Sites' saved robots.txt and tdmrep.json files: finding them in archives and folders, and an index of them on disk.

Nothing is fetched from a site. A crawl has tens of millions of these files, so tasks scan the archives, and the index
is an SQLite file in the cache that is named by its content.

The archives of --input are read once more for these files. Of several copies the latest counts, and a folder's before
any archive's. A 404 means no rules, and a 403 or 5xx is ignored. Five saved redirects are followed, and 512 KiB of a
file are read. A host without a file takes that of its other scheme, or of its name with or without `www.`. Building the
index sorts in $TMPDIR.
"""

import gzip
import io
import json
import re
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import urljoin

from warcio.statusandheaders import StatusAndHeadersParser, StatusAndHeadersParserException

from llm_foundry.data.cc.pages import bodies
from llm_foundry.data.cc.pages.blocklists import OFFLINE_SUFFIXES
from llm_foundry.data.cc.pages.warc import read_entries
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import ResolvedInput, discover_inputs
from llm_foundry.shared.inputs.rows import DamagedFile
from llm_foundry.shared.inputs.sources import guess_format
from llm_foundry.shared.inputs.units import Unit, plan_units
from llm_foundry.shared.record_stage import RecordPlan
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.utils.decoding import detect_bom
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest, fsync, get_cache_dir, open_gzip
from llm_foundry.shared.utils.hashes import digest_files, hash_file
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.urls import split_host

ROBOTS, TDMREP = "/robots.txt", "/.well-known/tdmrep.json"
_MOST_BYTES, _MOST_REDIRECTS = 512 << 10, 5  # RFC 9309 asks for 500 KiB and five
_MOST_RECORD_BYTES = 64 << 20
_FOUND_IN_INPUT = "site_files"  # kept in the output, for the archives of a later --append
_AFTER_ALL_DATES = "9999"
_SAVED_PATH = re.compile(r".*?/([^/]+?)(?:(/\.well-known/tdmrep\.json)|[/._-]robots\.txt|\.txt)", re.IGNORECASE)
_ORIGIN = re.compile(r"<?(?:(https?):)?(?://)?[^/?#]*?(?::(\d+))?(?:[/?#>]|$)")


class SiteFile(NamedTuple):
    """A site's answer for one of its files: the content, or the URL that it redirects to."""

    url: str
    date: str
    content: str = ""
    redirect: str | None = None


def _split_url(url: str) -> tuple[str, str, str]:
    """Return the scheme, the host with any unusual port, and the path."""
    (host, path), origin = split_host(url), _ORIGIN.match(url.strip().lower())
    assert origin
    return origin[1] or "https", host if origin[2] in (None, "80", "443") else f"{host}:{origin[2]}", path


def _normalize(url: str) -> str:
    return "{}://{}{}".format(*_split_url(url))


def _decode(body: bytes) -> str:
    if len(body) > _MOST_BYTES:  # half a rule would match more than the whole
        body = body[:_MOST_BYTES].rpartition(b"\n")[0]
    return body.decode(detect_bom(body) or "utf-8", "replace").removeprefix("\ufeff")


@dataclass(frozen=True)
class SiteFileIndex:
    """The saved files by URL. Of several copies, the latest counts."""

    paths: tuple[Path, ...]
    depends_on_input: bool = False

    def find(self, page_url: str, path: str) -> str | None:
        """Return a file of a page's site, or else that of the other scheme, or of the host with or without www."""
        scheme, host, _ = _split_url(page_url)
        hosts = host, host[4:] if host.startswith("www.") else f"www.{host}"
        for name, protocol in product(hosts, (scheme, "http" if scheme == "https" else "https")):
            if (content := self._follow(f"{protocol}://{name}{path}")) is not None:
                return content
        return None

    def _follow(self, url: str) -> str | None:
        query = "SELECT date, redirect, content FROM files WHERE url = ? ORDER BY date DESC"
        for _ in range(_MOST_REDIRECTS + 1):
            if not (rows := [row for each in self._connections for row in each.execute(query, [url]).fetchmany()]):
                break
            _, url, content = max(rows, key=lambda row: row[0])
            if not url:
                return zlib.decompress(content).decode()
        return None

    @cached_property
    def _connections(self) -> list[sqlite3.Connection]:
        # As immutable it takes no locks, which many clusters' file systems lack.
        return [sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True) for path in self.paths]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths, self.depends_on_input)


@dataclass(frozen=True)
class SiteFileSources:
    """What --robots names."""

    archives: list[ResolvedInput] = field(default_factory=list)
    files: list[tuple[str, Path]] = field(default_factory=list)
    """Each with its URL, without a scheme."""

    @classmethod
    def find(cls, places: Sequence[Path]) -> "SiteFileSources":
        with_archives, files = [], []
        for place in places:
            if not place.exists():
                raise UserError(f"--robots {place}: no such file or folder.")
            paths = sorted(filter(Path.is_file, place.rglob("*"))) if place.is_dir() else [place]
            saved = [(url, path) for path in paths if (url := _guess_url(path))]
            if any(guess_format(path.name) == "warc" for path in paths):
                with_archives.append(str(place))
            elif not saved:
                raise UserError(f"--robots {place} has no WARC file, and none named HOST/robots.txt or HOST.txt.")
            elif others := sorted({*paths} - {path for _, path in saved}):
                log.warning(f"--robots: passed over {len(others):,} file(s) that name no host, such as {others[0]}.")
            files += saved
        return cls(discover_inputs(InputOptions(with_archives, expects="archives")), files)

    @cached_property
    def _identity(self) -> str | None:
        archives = [source.checksum() for found in self.archives for source in found.sources]
        files = [[url, hash_file(path)] for url, path in self.files]
        return digest([archives, files]) if archives or files else None

    def settings(self) -> dict[str, Any]:
        return {"robots": self._identity} if self._identity else {}

    def build_index(
        self, plan: RecordPlan, folder: OutputDir, tasks: TaskOptions, scan_input: bool
    ) -> SiteFileIndex | None:
        """Index these files, and with `scan_input` those in the archives that the plan reads."""
        paths = [_store_once(self._identity, self._iter_files(plan, folder, tasks))] if self._identity else []
        own = []
        if scan_input:  # the extraction reports any damage, under the user's tolerance
            scan = _ScanArchive(_FOUND_IN_INPUT, skip_damaged=True)
            items = [item for item in plan.items if ".wet" not in item.unit.parts[0].source.name.lower()]
            names = [each["file"] for each in run_units("scan", items, scan, folder, tasks) if each]
            earlier = [name for name in (plan.earlier or {}).get("files", ()) if name.startswith(_FOUND_IN_INPUT)]
            if own := [folder.root / name for name in earlier + names]:
                paths.append(_store_once(digest_files(own), chain.from_iterable(map(_read_scan, own))))
        if not paths:
            log.info("No site's robots.txt is at hand, so only the pages' own opt-outs count. --robots gives some.")
        return SiteFileIndex(tuple(paths), bool(own)) if paths else None

    def _iter_files(self, plan: RecordPlan, folder: OutputDir, tasks: TaskOptions) -> Iterator[SiteFile]:
        key = plan.job.fingerprint
        items = [WorkItem(unit.name, key, unit.size, unit) for unit in plan_units(self.archives, InputOptions([]))]
        scans = run_units("robots", items, _ScanArchive(f"{WORK}/robots", skip_damaged=False), folder, tasks)
        if not (any(scans) or self.files):
            raise UserError("The archives of --robots hold no robots.txt. Common Crawl's are of the kind robotstxt.")
        for scan in filter(None, scans):
            yield from _read_scan(folder.root / scan["file"])
        for url, path in self.files:
            with path.open("rb") as file:
                content = _decode(file.read(_MOST_BYTES + 1))
            yield from (
                SiteFile(_normalize(f"{each}://{url}"), _AFTER_ALL_DATES, content) for each in ("http", "https")
            )


def _guess_url(path: Path) -> str | None:
    if match := _SAVED_PATH.fullmatch(path.absolute().as_posix()):
        host = OFFLINE_SUFFIXES(match[1])
        if (host.domain and host.suffix) or host.ipv4:
            return match[1] + (TDMREP if match[2] else ROBOTS)
    return None


@dataclass(frozen=True)
class _ScanArchive:
    """Writes an archive's site files, if it has any, to one file in `place`."""

    place: str
    skip_damaged: bool

    def __call__(self, unit: Unit, folder: OutputDir, advance: Advance) -> dict[str, Any]:
        name, file, source = f"{self.place}/{unit.name}.jsonl.gz", None, unit.parts[0].source
        with ExitStack() as stack:
            try:
                for _, entry, body in read_entries(source, _is_site_file, _MOST_RECORD_BYTES, advance):
                    if body and (found := _parse_response(entry, body)):
                        file = file or stack.enter_context(open_gzip(stack.enter_context(folder.create(name))))
                        file.write(json.dumps(found._asdict()).encode() + b"\n")
            except DamagedFile as damage:
                if not self.skip_damaged:
                    raise UserError(f"{source.location} is cut short or damaged: {damage}. Replace it.") from None
        return {"file": name} if file else {}


def _is_site_file(entry: Any) -> bool:
    url = entry.rec_headers.get_header("WARC-Target-URI", "")
    return entry.rec_type in ("response", "resource") and url.rstrip(">").endswith((ROBOTS, TDMREP))


def _parse_response(entry: Any, body: bytes) -> SiteFile | None:
    """Return None for an answer that tells nothing of the file, such as a 403 or a 503."""
    url, date = (entry.rec_headers.get_header(name, "") for name in ("WARC-Target-URI", "WARC-Date"))
    found = SiteFile(_normalize(url), date)
    if entry.rec_type == "resource":
        return found._replace(content=_decode(body))
    with suppress(EOFError, ValueError, StatusAndHeadersParserException, bodies.BadBody):
        headers = StatusAndHeadersParser([], verify=False).parse(stream := io.BytesIO(body))
        if (status := headers.get_statuscode()).startswith("2"):
            return found._replace(content=_decode(bodies.unpack_body(headers, stream.read(), _MOST_BYTES)))
        if status.startswith("3") and (target := headers.get_header("Location")):
            target = _normalize(urljoin(found.url, target))
            return found._replace(redirect=target) if target != found.url else None
        return found if status in ("404", "410") else None
    return None


def _read_scan(path: Path) -> Iterator[SiteFile]:
    with gzip.open(path) as file:
        yield from (SiteFile(**json.loads(line)) for line in file)


def _store_once(identity: str, files: Iterable[SiteFile]) -> Path:
    """Return the index of these files. They are read only if the cache lacks it."""
    if not (path := get_cache_dir().absolute() / "site-files" / f"v1-{identity}.sqlite").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = ((each.url, each.date, each.redirect, zlib.compress(each.content.encode(), 1)) for each in files)
        with TemporaryDirectory(dir=path.parent) as scratch:
            built = Path(scratch, path.name)
            with closing(sqlite3.connect(f"{built.as_uri()}?nolock=1", uri=True)) as database:
                database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE files (url, date, redirect, content)")
                database.executemany("INSERT INTO files VALUES (?, ?, ?, ?)", rows)
                database.executescript("CREATE INDEX by_url ON files (url, date)")  # last, since sorting is quicker
            fsync(built)
            built.replace(path)
    return path
