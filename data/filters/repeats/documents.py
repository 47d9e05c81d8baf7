"""The stage of exact.py: one key for each document, from its text or its URL.

Keys are 128-bit xxh3 hashes, so the chance of any false match among a billion documents is about 1 in 10**21. Of a URL,
the scheme, user, `www.`, port, host's case, trailing slash, percent-escapes, `utm_*`, `fbclid`, `gclid` and `msclkid`
are ignored, and the fragment unless it starts with `#/` or `#!`. Other parameters and their order count.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from xxhash import xxh3_128_digest

from llm_foundry.data.filters.duplicates.copies import COPIES_KEY, UNJOINED_KEY, count_copies
from llm_foundry.data.filters.duplicates.sources import SourceNames, name_inputs
from llm_foundry.data.filters.duplicates.swapping import undo_revision
from llm_foundry.data.filters.repeats import stored
from llm_foundry.data.filters.repeats.firsts import AFTER, NO_KEY, KeyRun, Numbers, match_keys, place_runs
from llm_foundry.data.filters.repeats.recounting import ID_KEY, recount_earlier
from llm_foundry.data.filters.repeats.spool import FastOutput, FoundKeys, HashUnit, WriteUnit
from llm_foundry.shared.executors.run import run_units
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.discovery import discover_inputs
from llm_foundry.shared.inputs.records import Record, get_field
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.record_stage import plan_records
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.manifest import hash_stage
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.utils.logs import log
from llm_foundry.shared.utils.urls import normalize_url

_HOST = re.compile(r"[^/\s#]+[.:][^/\s#]+([/#]|$)")


@dataclass(frozen=True)
class ExactSettings:
    """What makes two documents the same."""

    ALWAYS_RECORDED: ClassVar = ("by",)

    by: str = "text"
    url_key: str = "url"


def remove_copies(
    reading: InputOptions,
    out: OutputOptions,
    tasks: TaskOptions,
    settings: ExactSettings,
    against: Sequence[Path] = (),
    names: Sequence[str] | None = None,
) -> None:
    if reading.download_only:
        discover_inputs(reading)
        return
    undo_revision(out)
    others = [stored.ExactOutput.open(root, settings.by) for root in against]
    found = stored.find_inputs(reading, out, settings.by)
    inputs = name_inputs([each for each, _ in found], names)
    recorded = settings_of(settings) | ({"against": [output.fingerprint for output in others]} if others else {})
    read_outputs = [*others, *(output for _, output in found if output)]
    contents = {key: value for output in read_outputs for key, value in hash_stage(output.manifest).items()}
    plan = plan_records(out.script, recorded, reading, out, list(map(str, against)), inputs, contents)
    sources, joins = SourceNames.of(plan, inputs), stored.select_new_joins(plan, found)
    joined_files = {source.location for each, output in found if output for source in each.sources}
    joined_units = {unit.name for unit in plan.units if unit.parts[0].source.location in joined_files}
    earlier = stored.ExactOutput.open(out.output, settings.by, plan.earlier).entry if plan.earlier else {}

    def work(folder: OutputDir) -> dict[str, Any]:
        before = [run for output in others for run in output.read_runs()]
        joined = earlier.get("joined", []) + [run for output in joins for run in output.copy_runs(folder)]
        items = [replace(item, key=plan.job.fingerprint) for item in plan.items] if joins else plan.items
        hash_unit = HashUnit(reading, stored.HASHES, _HashDocuments(settings, joined_units))
        hashed = run_units("hashes", items, hash_unit, folder, tasks)

        old_units = earlier.get("units", [])
        runs = place_runs([*old_units, *hashed])
        after = [KeyRun(run["file"], run["keys"], AFTER) for run in joined]
        matches = match_keys([*before, *chain(*runs), *after], plan.job.fingerprint, folder, tasks)

        write_unit = WriteUnit(out.keep_rejected, matches, partial(_write_firsts, bool(others), joined_units))
        counts = write_unit.run(plan, hashed, runs[len(old_units) :], sources, folder, tasks)
        units = [{"runs": a["runs"], "copies": b.pop("copies", 0)} for a, b in zip(hashed, counts, strict=True)]
        entries = plan.entries(counts + sources.count_earlier(plan)) | sources.entries()
        if without := entries["counts"].get("without_url"):
            log.warning(f"{without:,} record(s) have no URL in '{settings.url_key}' (--url-key), and are all kept.")
        units = recount_earlier(plan, runs, matches, sources.of_earlier, folder, tasks) + units
        hashes = {"format_version": stored.FORMAT_VERSION, "units": units, "joined": joined}
        return {"kind": "records", **entries, "hashes": hashes}

    run_stage(plan.job, out, work)


def identify_page(url: object) -> str | None:
    """Return what the URLs of one page share, or None for what is no URL, such as `n/a`."""
    return page if isinstance(url, str) and _HOST.match(page := normalize_url(url)) else None


@dataclass(frozen=True)
class _HashDocuments:
    settings: ExactSettings
    joined_units: Collection[str]

    def __call__(self, unit: Unit, records: list[Record]) -> tuple[bytes, Numbers, None]:
        counts = np.fromiter(map(count_copies, records), np.int64)
        if unit.name in self.joined_units:  # its output's hashes have the counts
            counts[:] = 0
        return b"".join(self._iter_keys(records)), counts, None

    def _iter_keys(self, records: list[Record]) -> Iterator[bytes]:
        if self.settings.by == "text":
            return (xxh3_128_digest(record.text) for record in records)
        pages = (identify_page(get_field(record.to_row(), self.settings.url_key)) for record in records)
        return (xxh3_128_digest(page) if page else NO_KEY for page in pages)


def _write_firsts(
    is_against: bool,
    joined_units: Collection[str],
    records: list[Record],
    _: None,
    found: FoundKeys,
    output: FastOutput,
) -> None:
    is_first = found.first == np.arange(found.start, found.start + len(records))
    output.totals["copies"] += int(found.size[is_first].sum())
    for record, is_kept, first, size in zip(
        records, is_first.tolist(), found.first.tolist(), found.size.tolist(), strict=True
    ):
        record.metadata[ID_KEY] = first
        if not is_kept:
            output.reject(record, "duplicate")
            continue
        if not size:
            output.totals["without_url"] += 1
        record.metadata[COPIES_KEY] = size or count_copies(record)
        if is_against:
            record.metadata[UNJOINED_KEY] = True
        elif output.name in joined_units:
            record.metadata.pop(UNJOINED_KEY, None)
        output.write(record)
