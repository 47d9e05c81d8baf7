"""The download stage: whole archives, or one language's records as the columnar index locates them."""

import gzip
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from llm_foundry.data.cc.crawl.paths import CrawlOptions
from llm_foundry.shared.executors.batch import Advance
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import ResolvedInput
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.manifest import add_counts
from llm_foundry.shared.stages.output_dir import WORK, OutputDir, WorkItem
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.download import RemoteFile, ResumableDownload, fetch_range
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.files import digest, fsync
from llm_foundry.shared.utils.languages import get_related_codes
from llm_foundry.shared.utils.logs import log

RECORDS_PER_FILE = 20_000  # about half a gigabyte
_MOST_RECORD_BYTES = 64 << 20
_LOCATION_COLUMNS = ["warc_filename", "warc_record_offset", "warc_record_length"]
_TRIES = 3  # for bytes that arrive whole and are damaged


def download_archives(crawl: CrawlOptions, out: OutputOptions, tasks: TaskOptions, skip_damaged: bool) -> None:
    inputs = [ResolvedInput.of(crawl.crawl, crawl.list_archives())]
    plan = plan_records(out.script, {"kind": crawl.kind}, InputOptions([crawl.crawl]), out, inputs=inputs)

    def work(folder: OutputDir) -> dict[str, Any]:
        each = partial(_fetch_archive, skip_damaged=skip_damaged)
        return {"kind": "archives"} | plan.entries(run_units("download", plan.items, each, folder, tasks))

    run_stage(plan.job, out, work)


def _fetch_archive(unit: Unit, folder: OutputDir, advance: Advance, skip_damaged: bool) -> dict[str, Any]:
    source = unit.parts[0].source
    partial_file = folder.work / f"{source.hash}.download"  # it outlives a killed run
    for _ in range(_TRIES):
        with partial_file.open("ab") as file, ResumableDownload(source.location, file.tell()) as stream:
            while block := stream.read(1 << 20):
                file.write(block)
                advance(stream.tell() / (stream.size or source.size))
        if problem := _find_damage(partial_file):
            log.warning(f"{source.location} arrived damaged ({problem}).")
            partial_file.unlink()
            continue
        fsync(partial_file)
        size = partial_file.stat().st_size
        shutil.move(partial_file, folder.reserve(f"data/{unit.name}-{Path(source.name).name}"))
        return {"read": 1, "written": 1, "bytes": size}
    failure = f"{source.location} was damaged {_TRIES} times in a row."
    if not skip_damaged:
        raise FoundryError(f"{failure} Add --skip-damaged to count it as rejected and go on.")
    log.warning(f"{failure} It is left out.")
    return {"read": 1, "written": 0, "rejected": {"damaged_file": 1}}


def _find_damage(path: Path) -> str | None:
    """Return what is wrong with an archive, by the checksum of each record's gzip member."""
    try:
        with gzip.open(path) as file:
            if file.read(5) != b"WARC/":
                return "it is no WARC file"
            while file.read(1 << 20):
                pass
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        return first_line(error)
    return None


@dataclass(frozen=True)
class LanguageSelection:
    """Which languages' records to fetch, and over how many connections."""

    language: list[str]
    any_rank: bool = False
    connections: int = 8


def download_language(
    crawl: CrawlOptions, selection: LanguageSelection, out: OutputOptions, tasks: TaskOptions
) -> None:
    if crawl.kind != "warc" or out.append:
        raise UserError("--language fetches WARC records, into a new --output for each --start.")
    codes = sorted({code for language in selection.language for code in get_related_codes(language)})
    tables = crawl.list_paths("cc-index-table", containing="/subset=warc/")
    settings = {"codes": codes, "any_rank": selection.any_rank}
    scans = [WorkItem(f"{n:05d}", digest([settings, n, path]), 1, (n, path)) for n, path in enumerate(tables)]
    inputs = [{"name": path} for path in tables]
    job = StageJob(out.script, settings, inputs, unit_keys=frozenset(item.key for item in scans))

    def work(folder: OutputDir) -> dict[str, Any]:
        found = run_units("index", scans, _ScanIndex(crawl, codes, selection.any_rank), folder, tasks)
        lists = [(name, size) for result in found for name, size in result["lists"]]
        if not lists:
            raise UserError(
                f"The index has no page in {', '.join(codes)}. It knows about 160 languages, from CC-MAIN-2018-39 on. "
                "For another, run fineweb2.py on the whole crawl."
            )
        items = [WorkItem(f"{n:05d}", job.fingerprint, size, (n, name)) for n, (name, size) in enumerate(lists)]
        each = _FetchRecords(crawl, selection.connections)
        counts = add_counts(run_units("records", items, each, folder, tasks, [name for name, _ in lists]))
        return {"kind": "archives", "counts": counts, "pages_in_index": sum(result["pages"] for result in found)}

    run_stage(job, out, work)


@dataclass(frozen=True)
class _ScanIndex:
    """Reads four columns of one index file, and writes the places of the wanted records as short lists."""

    crawl: CrawlOptions
    codes: list[str]
    any_rank: bool

    def __call__(self, table: tuple[int, str], folder: OutputDir, advance: Advance) -> dict[str, Any]:
        number, url = table[0], self.crawl.get_url(table[1])
        pattern = f"{'(^|,)' if self.any_rank else '^'}({'|'.join(self.codes)})(,|$)"
        lists: list[tuple[str, int]] = []
        pending: list[Any] = []

        def write(rows: Any) -> None:
            lists.append((f"{WORK}/places/{number}-{len(lists)}.parquet", len(rows)))
            with folder.create(lists[-1][0]) as file:
                pyarrow.parquet.write_table(rows, file)

        try:
            index = pyarrow.parquet.ParquetFile(RemoteFile(url), pre_buffer=False)
            has_languages = "content_languages" in index.schema_arrow.names
            for group in range(index.num_row_groups if has_languages else 0):
                languages = index.read_row_group(group, ["content_languages"], use_threads=False).column(0)
                wanted = pyarrow.compute.match_substring_regex(languages, pattern).fill_null(False)
                if pyarrow.compute.any(wanted).as_py():  # the other columns are far larger
                    places = index.read_row_group(group, _LOCATION_COLUMNS, use_threads=False).filter(wanted)
                    pending = [pyarrow.concat_tables([*pending, places])]
                    while len(pending[0]) >= RECORDS_PER_FILE:
                        write(pending[0][:RECORDS_PER_FILE])
                        pending = [pending[0][RECORDS_PER_FILE:]]
                advance(group / index.num_row_groups)
        except pyarrow.ArrowInvalid as error:
            raise FoundryError(f"{url} is no table of the index: {first_line(error)}.") from None
        if pending and len(pending[0]):
            write(pending[0])
        return {"lists": lists, "pages": index.metadata.num_rows}


@dataclass(frozen=True)
class _FetchRecords:
    crawl: CrawlOptions
    connections: int

    def __call__(self, places: tuple[int, str], folder: OutputDir, advance: Advance) -> dict[str, Any]:
        table = pyarrow.parquet.read_table(folder.root / places[1])
        rows = list(zip(*(table.column(name).to_pylist() for name in _LOCATION_COLUMNS), strict=True))
        written = size = 0
        name = f"data/{places[0]:05d}-{self.crawl.crawl}.warc.gz"
        with folder.create(name) as file, ThreadPoolExecutor(self.connections) as pool:
            for start in range(0, len(rows), window := 32 * self.connections):
                for record in filter(None, pool.map(self._fetch, rows[start : start + window])):
                    written, size = written + 1, size + file.write(record)
                advance(start / len(rows))
            if len(rows) - written > max(1, len(rows) // 100):
                raise FoundryError(f"{len(rows) - written:,} of {len(rows):,} records are not where the index says.")
        rejected = {"damaged": len(rows) - written} if written < len(rows) else {}
        return {"read": len(rows), "written": written, "rejected": rejected, "bytes": size}

    def _fetch(self, place: tuple[str, int, int]) -> bytes | None:
        path, start, length = place
        for _ in range(_TRIES if 0 < length <= _MOST_RECORD_BYTES else 0):
            if _is_one_record(record := fetch_range(self.crawl.get_url(path), start, start + length)):
                return record
        log.warning(f"{path} has no whole record at byte {start:,}.")
        return None


def _is_one_record(member: bytes) -> bool:
    unpacker = zlib.decompressobj(wbits=31)
    try:
        head = unpacker.decompress(member, _MOST_RECORD_BYTES)
    except zlib.error:
        return False
    return head.startswith(b"WARC/") and unpacker.eof and not unpacker.unused_data
