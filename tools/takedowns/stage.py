"""The stage that writes a corpus without the listed documents. Nothing of their text stays in its output."""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.inputs.records import Record
from llm_foundry.shared.record_stage import RecordPlan, UnitOutput, map_records, plan_records
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.formatting import format_list, strip_controls
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.takedowns.lists import ListOptions, TakedownList, name_record

UNMATCHED = "unmatched.txt"


def take_down(
    reading: InputOptions, out: OutputOptions, tasks: TaskOptions, lists: ListOptions, listed: TakedownList
) -> None:
    tables = {"pages": listed.pages, "sites": listed.sites, "ids": listed.ids}
    settings = {name: digest(sorted(sorted(typed) for typed in table.values())) for name, table in tables.items()}
    files = [str(path) for _, path in lists.files]
    plan = plan_records(out.script, settings | {"url_key": lists.url_key}, reading, out, files)
    process = _Remover(listed, _find_subsets(plan, reading))
    map_records(plan, process, out, tasks, _TextlessRejects, partial(_write_unmatched, listed), kind="records")
    if manifest := find_manifest(out.output):
        _warn(out.output, manifest["counts"], listed)


class _TextlessRejects(UnitOutput):
    """Saves a rejected record without its text. That goes for an unreadable row too, which may be a listed one."""

    def reject(self, record: Record, reason: str, measure: float | None = None, limit: float | None = None) -> None:
        super().reject(Record(record.id, "", record.metadata), reason, measure, limit)


@dataclass(frozen=True)
class _Remover:
    listed: TakedownList
    subsets: dict[str, str]

    def __call__(self, records: Iterator[Record], output: UnitOutput) -> None:
        for record in records:
            url = self.listed.get_url(record)
            output.totals.update(["without_url"] if url is None and self.listed.has_urls else [])
            ids = self.listed.match_id(record)
            if entries := sorted(self.listed.match_url(url) | ids):
                output.tables["named"].update(json.dumps([entry, name_record(record)]) for entry in ids)
                output.tables["entries"].update(entries)
                output.reject(Record(record.id, "", {"url": url, "entries": entries}), "takedown")
            else:
                output.tables["rows"].update(json.dumps([it, record.id]) for it in self.listed.match_row(record))
                output.write(record, self.subsets.get(output.name))


def _find_subsets(plan: RecordPlan, reading: InputOptions) -> dict[str, str]:
    """Map units to their subsets, if the input is one stage with a folder for each language or the like."""
    folder = Path(reading.input[0]).expanduser()
    if len(reading.input) > 1 or not (find_manifest(folder) or {}).get("counts", {}).get("subsets"):
        return {}
    places = {unit.name: Path(unit.parts[0].source.location).resolve().parent for unit in plan.units}
    return {name: place.relative_to(folder.resolve() / "data").as_posix() for name, place in places.items()}


def _write_unmatched(listed: TakedownList, folder: OutputDir, counts: dict[str, Any]) -> None:
    matched = counts.pop("entries", {})  # a list may be too long for a manifest
    if problem := _find_shared_ids(counts.pop("named", {})) or _find_moved_ids(counts.pop("rows", {}), matched):
        folder.clear_work()  # so that the corrected list needs no --overwrite
        folder.prepare()
        raise UserError(strip_controls(problem))
    if counts.get("without_url") == counts["written"] + counts["rejected"].get("takedown", 0) and not matched:
        raise UserError(f"No record has a field '{listed.url_key}'. Give --url-key and --overwrite, or list --ids.")
    unmatched = [entry for entry in listed.entries if entry not in matched]
    with folder.create(UNMATCHED) as file:
        file.writelines(f"{entry}\n".encode() for entry in unmatched)
    counts["unmatched_entries"] = len(unmatched)


def _find_shared_ids(pairs: Iterable[str]) -> str | None:
    names = defaultdict(list)
    for entry, name in map(json.loads, pairs):
        names[entry].append(name)
    if not (shared := [sorted(found) for found in names.values() if len(found) > 1]):
        return None
    return f"{len(shared):,} id(s) are in several sources. List those that you mean, such as {format_list(shared[0])}."


def _find_moved_ids(pairs: Iterable[str], matched: Container[str]) -> str | None:
    if not (moved := [f"{entry} may be {now}" for entry, now in map(json.loads, pairs) if entry not in matched]):
        return None
    return (
        f"Ids that were made from a file's name change when inputs are added: {format_list(moved)}. "
        "Look at these records, and list their new ids in place of the old ones."
    )


def _warn(output: Path, counts: dict[str, Any], listed: TakedownList) -> None:
    if without_url := counts.get("without_url"):
        log.warning(f"{without_url:,} records have no '{listed.url_key}', so no URL or domain can name them.")
    if homes := sorted(entry for page, typed in listed.pages.items() if "/" not in page for entry in typed):
        first = strip_controls(format_list(homes))
        log.warning(f"{len(homes):,} entries name only a home page. For whole sites, give them to --domains: {first}")
    if unmatched := (output / UNMATCHED).read_bytes().decode().split("\n")[:-1]:
        share, first = f"{len(unmatched):,} of {len(listed.entries):,}", strip_controls(format_list(unmatched))
        log.warning(f"{share} entries matched nothing, and are in {output / UNMATCHED}: {first}")
