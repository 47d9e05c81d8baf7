"""The stage that runs a workflow: check the input, generate what is missing, and join the blocks into files.

In the manifest, `counts.read` counts input records, while `written` and `rejected` count results, of which a record may
have several. `serving` adds up the requests of all runs, and a run stays with the Hub commit in `model_commit`.
--overwrite discards only replies that were made with other settings or inputs. An output with failures keeps its blocks
in .foundry/blocks-v1/, for --retry-failed.
"""

import gzip
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.shared.generation.duplicates import DuplicateFilter
from llm_foundry.shared.generation.flags import WorkflowOptions
from llm_foundry.shared.generation.journal import BLOCKS
from llm_foundry.shared.generation.numbered import plan_numbered
from llm_foundry.shared.generation.prescan import ScannedUnit, get_unit_folder, scan_input
from llm_foundry.shared.generation.request_seeds import SEED_BITS, keeps_released_seeds
from llm_foundry.shared.generation.retries import apply_retries
from llm_foundry.shared.generation.runner import SPEEDS
from llm_foundry.shared.generation.sharding import COMMITS, generate_missing, read_commit
from llm_foundry.shared.generation.workflow import Workflow
from llm_foundry.shared.inputs.discovery import ResolvedInput, discover_inputs
from llm_foundry.shared.record_stage import RecordPlan, plan_records
from llm_foundry.shared.serving import served_model
from llm_foundry.shared.serving.client import FAILED
from llm_foundry.shared.stages.fingerprint import settings_of
from llm_foundry.shared.stages.manifest import Manifest, find_manifest
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import clean_up_finished, run_stage
from llm_foundry.shared.utils.errors import StoppedEarly
from llm_foundry.shared.utils.files import read_json, write_json
from llm_foundry.shared.utils.logs import log

_CONTENTS = f"{BLOCKS}/contents.json"  # of the inputs from which the blocks were made

Summarize = Callable[[OutputDir, dict[str, Any], Iterator[dict[str, Any]]], None]
"""Writes more files, given the stage's counts and the rows of data/."""


def download_for_workflow(run: WorkflowOptions) -> None:
    if run.reading.input:
        discover_inputs(run.reading)
    served_model.download(run.server)


def run_workflow(
    workflow: Workflow,
    settings: dict[str, Any],
    run: WorkflowOptions,
    also_reads: Sequence[ResolvedInput] = (),
    summarize: Summarize | None = None,
    count: int | None = None,
    **entries: Any,
) -> None:
    """Run the stage. `settings` are the workflow's that change its results. `entries` go into the manifest.

    `also_reads` are inputs that the workflow has read itself. A hash of what it took from them belongs in `settings`.
    With `count`, the workflow gets that many empty records in place of an input.
    """
    if run.reading.download_only:
        download_for_workflow(run)
        return
    root = run.out.output
    settings = settings | served_model.get_settings(run.server) | settings_of(run.sampling) | {"limit": run.limit}
    settings |= {} if keeps_released_seeds(run.out) else SEED_BITS
    other_files = [run.server.model] * served_model.is_local(run.server) + [found.spec for found in also_reads]
    contents = served_model.get_contents(run.server, has_schema=bool(settings.get("schema")))
    if count:
        plan = plan_numbered(count, settings, run.out, other_files, contents)
    else:
        plan = plan_records(run.out.script, settings, run.reading, run.out, other_files, contents=contents)
    inputs = plan.job.inputs + [identity for found in also_reads for identity in found.identities]
    job = apply_retries(replace(plan.job, inputs=inputs), root, run.retry_failed)

    def work(folder: OutputDir) -> dict[str, Any]:
        _drop_stale_blocks(plan, root)
        units = scan_input(plan, workflow, folder, run.out.keep_rejected, run.limit)
        generate_missing(workflow, units, run, folder, job.settings)
        _drop_other_blocks(plan, root)  # only now, so that a mistyped command with --overwrite costs no reply
        duplicates = DuplicateFilter(workflow, run.out.keep_rejected) if count else None
        counts = {unit.item.name: _join_blocks(unit, folder, duplicates) for unit in units}
        totals = plan.entries([each for of_unit in counts.values() for each in of_unit])
        if summarize:
            written = [name for name, of_unit in counts.items() if any(each["written"] for each in of_unit)]
            summarize(folder, totals["counts"], _read_data(root, written))
        commit = read_commit(run.server.model, root)
        model = {"model": run.server.model} | ({"model_commit": commit} if commit else {})
        return {"kind": "records"} | model | entries | totals | _summarize_speed(root)

    try:
        run_stage(job, run.out, work)
    except StoppedEarly as stopped:
        log.info(stopped)
    if manifest := find_manifest(root):
        if failed := manifest["counts"]["rejected"].get(FAILED):
            log.warning(f"{failed:,} were rejected as failed. To try those alone again, add --retry-failed.")
        elif (root / BLOCKS).exists():
            clean_up_finished(root, lambda current: _drop_blocks(root, current))


def _drop_blocks(root: Path, manifest: Manifest) -> None:
    if FAILED not in manifest["counts"]["rejected"]:
        shutil.rmtree(root / BLOCKS, ignore_errors=True)


def _drop_stale_blocks(plan: RecordPlan, root: Path) -> None:
    """A unit keeps its folder's name after an edit that leaves its file's size and samples as they were."""
    changed = plan.job.changed_inputs(read_json(root / _CONTENTS)) if (root / _CONTENTS).exists() else []
    for item in plan.items:
        if not plan.job.includes(item.key, changed) and (root / get_unit_folder(item)).exists():
            shutil.rmtree(root / get_unit_folder(item))
    if not any((root / get_unit_folder(item)).exists() for item in plan.items):
        shutil.rmtree(root / SPEEDS, ignore_errors=True)
    write_json(root / _CONTENTS, {"contents": dict(plan.job.contents)})


def _drop_other_blocks(plan: RecordPlan, root: Path) -> None:
    ours = {root / name for name in (*map(get_unit_folder, plan.items), SPEEDS, COMMITS, _CONTENTS)}
    for other in set((root / BLOCKS).glob("*")) - ours:
        shutil.rmtree(other) if other.is_dir() else other.unlink()


def _join_blocks(unit: ScannedUnit, folder: OutputDir, duplicates: DuplicateFilter | None) -> list[dict[str, Any]]:
    """Write a unit's files, and return the counts of its blocks."""
    blocks = [unit.unusable, *(block.get_file(folder.root) for block in unit.blocks)]
    if duplicates:
        blocks = [duplicates.filter_block(block, folder) for block in blocks]
    name = f"{unit.item.name}.jsonl.gz"
    files: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        for place, content in (part for block in blocks for part in block.read_parts()):
            if place not in files:
                files[place] = stack.enter_context(folder.create(f"{place}/{name}"))
            files[place].write(content)
    if "rejected" not in files and (old := folder.root / "rejected" / name).exists():
        folder.reserve(f"rejected/{name}")  # which refuses a file that is not ours
        old.unlink()
    return [(block.read_header() or {})["counts"] for block in blocks]


def _read_data(root: Path, units: list[str]) -> Iterator[dict[str, Any]]:
    for name in units:
        with gzip.open(root / f"data/{name}.jsonl.gz") as file:
            yield from map(json.loads, file)


def _summarize_speed(root: Path) -> dict[str, Any]:
    """Return what all runs and tasks did together. The rate is one server's, without the time that it took to start."""
    total: Counter[str] = Counter()
    for path in (root / SPEEDS).glob("*.json"):
        total.update(read_json(path))
    seconds = total.pop("seconds", 0)
    rate = round(total["completion_tokens"] / seconds, 1) if seconds else None
    log.info(f"{total['replies']:,} replies to {total['requests']:,} requests, at {rate or 0:,.0f} tokens per second")
    return {"tokens_per_second": rate, "serving": {"seconds": round(seconds, 2), **total}}
