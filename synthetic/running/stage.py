"""The stage that runs a workflow: check the input, generate what is missing, and join the blocks into files."""

import argparse
import shutil
from collections import Counter
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

from llm_foundry.shared import flags
from llm_foundry.shared.errors import StoppedEarly, UserError
from llm_foundry.shared.files import digest, read_json
from llm_foundry.shared.flags import InputOptions, OutputOptions, TaskOptions
from llm_foundry.shared.folder import Folder, Item
from llm_foundry.shared.inputs.discovery import discover
from llm_foundry.shared.inputs.units import Unit
from llm_foundry.shared.logs import log
from llm_foundry.shared.manifest import find_manifest, sizes_on_disk
from llm_foundry.shared.progress import progress
from llm_foundry.shared.record_stage import Plan, plan_records
from llm_foundry.shared.stage import Job, last_finished, run_stage
from llm_foundry.shared.tasks import run_units
from llm_foundry.synthetic.running.blocks import BLOCKS, Block
from llm_foundry.synthetic.running.runner import SPEEDS, Generation, Share
from llm_foundry.synthetic.running.survey import Surveyed, survey, unit_folder
from llm_foundry.synthetic.running.workflow import Workflow
from llm_foundry.synthetic.serving import served
from llm_foundry.synthetic.serving.client import FAILED
from llm_foundry.synthetic.serving.options import Sampling, ServerOptions

CPUS_PER_GPU, MEBIBYTES_PER_GPU = 8, 48 << 10  # for a task of an array, as in the templates


@dataclass(frozen=True)
class Run:
    """What the flags of `add_run_flags` say."""

    script: str
    reading: InputOptions
    out: OutputOptions
    tasks: TaskOptions
    server: ServerOptions
    sampling: Sampling
    limit: int | None = None
    retry_failed: bool = False

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Run":
        groups: list[Any] = [InputOptions, OutputOptions, TaskOptions, ServerOptions, Sampling]
        reading, out, tasks, server, sampling = (flags.options(group, args) for group in groups)
        return cls(args.script, reading, out, tasks, server, sampling, args.limit, args.retry_failed)


def run_workflow(workflow: Workflow, settings: dict[str, Any], run: Run, **entries: Any) -> None:
    """`settings` are those of the workflow that change its results. `entries` go into the manifest."""
    if run.reading.download_only:
        discover(run.reading)
        served.download(run.server)
        return
    root = run.out.output
    settings = settings | served.identity(run.server) | asdict(run.sampling) | {"limit": run.limit}
    plan = plan_records(
        run.script, settings, run.reading, run.out, [run.server.model] * served.is_served_here(run.server)
    )
    job = _with_retries(plan.job, run)

    def work(folder: Folder) -> dict[str, Any]:
        _drop_other_blocks(plan, root)
        units = survey(plan, workflow, folder, run.out.keep_rejected, run.limit)
        _generate(workflow, units, run, folder, job.settings.get("retry", 0))
        counts = [each for unit in units for each in _collect(unit, folder)]
        return {"kind": "records", "model": run.server.model} | entries | plan.entries(counts) | _speed(root)

    try:
        run_stage(job, run.out, work)
    except StoppedEarly as stopped:
        log.info(stopped)
    if not run.out.dry_run and (manifest := find_manifest(root)):
        if failed := manifest["counts"]["rejected"].get(FAILED):
            log.warning(f"{failed:,} were rejected as failed. To try those alone again, add --retry-failed.")
        else:
            shutil.rmtree(root / BLOCKS, ignore_errors=True)


def _with_retries(job: Job, run: Run) -> Job:
    """Each retry changes the output, and so its fingerprint. The command without the flag accepts any of them."""
    earlier = last_finished(run.out.output)
    retry = earlier.get("settings", {}).get("retry", 0) if earlier else 0
    if earlier is None or earlier["fingerprint"] != _as_retry(job, retry).fingerprint:
        return job
    # A retry that has begun to replace the files cannot be taken back.
    root, files = run.out.output, earlier["files"]
    is_half_joined = not find_manifest(root) and sizes_on_disk(root, files) != files
    if not ((run.retry_failed or is_half_joined) and FAILED in earlier["counts"]["rejected"]):
        return _as_retry(job, retry)
    if not (root / BLOCKS).is_dir():
        raise UserError(f"--retry-failed needs {root / BLOCKS}. Was the folder copied without it?")
    return replace(_as_retry(job, retry + 1), extends=earlier["fingerprint"])


def _as_retry(job: Job, number: int) -> Job:
    return replace(job, settings=job.settings | {"retry": number}) if number else job


def _drop_other_blocks(plan: Plan, root: Path) -> None:
    ours = {root / unit_folder(item) for item in plan.items}
    present = set((root / BLOCKS).glob("*"))
    for other in present - ours - ({root / SPEEDS} if present & ours else set()):
        shutil.rmtree(other)


def _generate(workflow: Workflow, units: list[Surveyed], run: Run, folder: Folder, retry: int) -> None:
    pending = [(unit.item, block) for unit in units for block in unit.blocks if not block.is_done(folder.root, retry)]
    if not pending:
        return
    model = served.Served.of(run.server, run.sampling)
    generation = Generation(workflow, model, run.sampling, run.reading, run.out.keep_rejected, retry)
    if run.tasks.executor == "local":
        (share,), total = _shares(pending, 1), sum(len(block.positions) for unit in units for block in unit.blocks)
        with progress("Generating", total, before := total - share.records) as report:
            generation.do(share, folder, lambda done: report(before + done * share.records))
        return
    items = []
    for share in _shares(pending, run.tasks.tasks or 1):
        key = digest([retry, [(block.folder, block.positions.start) for _, some in share.blocks for block in some]])
        items.append(Item(key, key, share.records, share))
    tasks = _with_room(run.tasks, run.server, workflow.runs_code)
    run_units("generate", items, generation.as_array_task, folder, replace(tasks, tasks=len(items)))


def _with_room(tasks: TaskOptions, server: ServerOptions, runs_code: bool) -> TaskOptions:
    """Agents' code gets as much as one GPU does."""
    gpus, parts = tasks.gpus, int(runs_code)
    if served.is_served_here(server):
        gpus = server.tensor_parallel * server.pipeline_parallel * (server.data_parallel or 1) if gpus is None else gpus
        parts += max(gpus, 1)
    cpus, memory = tasks.cpus or CPUS_PER_GPU * parts or None, tasks.memory or MEBIBYTES_PER_GPU * parts or None
    return replace(tasks, gpus=gpus, cpus=cpus, memory=memory)


def _shares(pending: list[tuple[Item[Unit], Block]], tasks: int) -> list[Share]:
    """Give each task a run of neighbouring blocks, so that it reads few files, with about as many records."""
    total, before = sum(len(block.positions) for _, block in pending), 0
    runs: dict[int, list[tuple[Item[Unit], Block]]] = {}
    for item, block in pending:
        runs.setdefault(before * tasks // total, []).append((item, block))
        before += len(block.positions)
    return [
        Share(number, [(item, [block for _, block in pairs]) for item, pairs in groupby(run, lambda pair: pair[0])])
        for number, run in enumerate(runs.values())
    ]


def _collect(unit: Surveyed, folder: Folder) -> list[dict[str, Any]]:
    """Write a unit's files, and return the counts of its blocks."""
    blocks, name = [unit.unusable, *(block.sealed(folder.root) for block in unit.blocks)], f"{unit.item.name}.jsonl.gz"
    files: dict[str, BinaryIO] = {}
    with ExitStack() as stack:
        for place, content in (part for block in blocks for part in block.parts()):
            if place not in files:
                files[place] = stack.enter_context(folder.create(f"{place}/{name}"))
            files[place].write(content)
    if "rejected" not in files and (old := folder.root / "rejected" / name).exists():
        folder.reserve(f"rejected/{name}")  # which refuses a file that is not ours
        old.unlink()
    return [(block.header() or {})["counts"] for block in blocks]


def _speed(root: Path) -> dict[str, Any]:
    """Return what all runs and tasks did together. The rate is one server's, without the time that it took to start."""
    total: Counter[str] = Counter()
    for path in (root / SPEEDS).glob("*.json"):
        total.update(read_json(path))
    seconds = total.pop("seconds", 0)
    rate = round(total["completion_tokens"] / seconds, 1) if seconds else None
    log.info(f"{total['replies']:,} replies to {total['requests']:,} requests, at {rate or 0:,.0f} tokens per second")
    return {"tokens_per_second": rate, "serving": {"seconds": round(seconds, 2), **total}}
