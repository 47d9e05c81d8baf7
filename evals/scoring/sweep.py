"""A whole command: find what is missing, score it, and account for what failed."""

import gc
import json
import os
import socket
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from llm_foundry.evals.benchmarks.catalogue import Benchmark, is_data_path, split_language
from llm_foundry.evals.benchmarks.kinds import INSTRUCTIONS, NO_LID
from llm_foundry.evals.results.store import SCORES, SCRIPT
from llm_foundry.evals.scoring.models import EvalModel, download, is_on_hub
from llm_foundry.evals.scoring.plan import EvalPlan
from llm_foundry.evals.scoring.processes import assign_devices, score_in_processes
from llm_foundry.evals.scoring.settings import EvalOptions, EvalSettings
from llm_foundry.evals.scoring.worker import score_model
from llm_foundry.shared.models.language_id import FastTextIdentifier
from llm_foundry.shared.scheduler.environment import count_gpus
from llm_foundry.shared.scheduler.job_logs import UNFINISHED
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.dry_run import Action, DryRunExit, DryRunResult
from llm_foundry.shared.stages.fingerprint import StageJob, settings_of
from llm_foundry.shared.stages.manifest import MANIFEST, STATE_DIR, find_manifest
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly, UserError, first_line, make_error
from llm_foundry.shared.utils.files import write_json
from llm_foundry.shared.utils.logs import log, log_to_file


def run_sweep(settings: EvalSettings, options: EvalOptions) -> None:
    if options.download_only:
        _download(settings, options)
        return
    _check_output(options.output)
    stop = StopRequest()
    try:
        if options.worker:
            plan = EvalPlan.build(settings, options, [EvalModel(**json.loads(options.worker))])
            plan.check()
            with log_to_file(_make_log_path(options.output)):
                score_model(plan, plan.models[0], stop)
        else:
            _sweep(EvalPlan.build(settings, options), stop)
    except StoppedEarly:
        if options.worker:
            raise SystemExit(UNFINISHED) from None
        stop.confirm()
        raise make_error("Stopped before the time limit. The same command scores the rest.", UNFINISHED) from None


def _check_output(root: Path) -> None:
    if root.exists() and not root.is_dir():
        raise UserError(f"--output {root} is a file. It must be a folder.")
    is_ours = all((root / name).is_dir() for name in ("results", "logs"))
    taken = [name for name in (MANIFEST, STATE_DIR, SCORES, "config.json") if (root / name).exists()]
    if taken and not is_ours:
        raise UserError(f"--output {root} holds a {taken[0]} that no evaluation wrote. Choose another folder.")


def _make_log_path(root: Path) -> Path:
    """Name a log for this process. Appends from several nodes to one file are not safe on every file system."""
    for name in ("logs", "results"):
        (root / name).mkdir(parents=True, exist_ok=True)
    return root / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{socket.gethostname()}-{os.getpid()}.log"


def _sweep(plan: EvalPlan, stop: StopRequest) -> None:
    started, store, options = time.monotonic(), plan.store, plan.options
    plan.check()
    if plan.mistakes and (options.dry_run or not plan.models or not plan.benchmarks):
        raise UserError(" ".join(plan.mistakes))
    missing = {model: own for model in plan.models[options.get_shard()] if (own := plan.list_missing(model))}
    outdated = {kind: plan.filter_outdated(store.entries(kind)) for kind in ("entries", "failures")}
    unrecorded = plan.list_unrecorded()
    if options.dry_run:
        is_tidy = store.is_published() and not unrecorded and not any(outdated.values())
        action = Action.NOTHING if is_tidy and not missing else Action.RUN
        details = {
            "benchmarks": {benchmark.name: plan.summarize(benchmark) for benchmark in plan.benchmarks},
            "missing": {str(model): [benchmark.name for benchmark in own] for model, own in missing.items()},
        }
        raise DryRunExit(DryRunResult(action, SCRIPT, settings_of(plan.settings), str(options.output), details))
    variables = assign_devices(options.workers, options.gpus_per_model) if missing else []
    log_file = _make_log_path(store.root)
    if gone := outdated["entries"]:
        log.info(
            f"{len(gone):,} earlier score(s) leave the table, such as {gone[0].model} on {gone[0].benchmark}: "
            "the weights, data or settings have changed. To keep both, use another label or output."
        )
    for kind, entries in outdated.items():
        for entry in entries:
            store.remove(entry, kind)
    for entry in unrecorded:
        store.record(entry)
    store.publish()
    count = sum(map(len, missing.values()))
    log.info(f"{count:,} score(s) to compute, for {len(plan.models)} model(s) on {len(plan.benchmarks)} benchmark(s).")
    if missing:
        (store.root / MANIFEST).unlink(missing_ok=True)
        for model, own in missing.items():
            for benchmark in own:
                store.remove(plan.make_entry(model, benchmark), "failures")
        with log_to_file(log_file):
            log.debug(options.command)
            if count > 1 and (len(variables) > 1 or count_gpus()):
                score_in_processes(plan, list(missing), variables, stop)
            else:
                _score_here(plan, list(missing), stop)
        for entry in plan.list_unrecorded():  # the same weights under a second name
            store.record(entry)
        store.publish()
    _finish(plan, list(missing), time.monotonic() - started)


def _score_here(plan: EvalPlan, models: list[EvalModel], stop: StopRequest) -> None:
    for model in models:
        if model is not models[0]:
            if stop.reason(0):
                raise StoppedEarly
            gc.collect()  # the last model's weights
        if plan.list_untried(model):
            score_model(plan, model, stop)


def _finish(plan: EvalPlan, own: list[EvalModel], seconds: float) -> None:
    failures = defaultdict(list)
    for model in own:
        for benchmark in plan.list_missing(model):
            failures[plan.store.get_failure(plan.make_entry(model, benchmark))].append(f"{model} on {benchmark.name}")
    more = {error: f" and {len(pairs) - 1} more" if pairs[1:] else "" for error, pairs in failures.items()}
    lines = [f"{pairs[0]}{more[error]}: {error}" for error, pairs in failures.items()]
    root = plan.store.root
    if lines or plan.mistakes:
        message = " ".join([*plan.mistakes, *lines, f"All other scores are in {root / SCORES}."])
        raise FoundryError(message) if lines else UserError(message)
    if not any(map(plan.list_missing, plan.models)):  # other tasks of an array may still be at work
        keys = [entry.key for entry in plan.store.entries()]
        job = StageJob(SCRIPT, settings_of(plan.settings), [{"fingerprint": key} for key in keys])
        if (find_manifest(root) or {}).get("fingerprint") != job.fingerprint:
            entries = {"kind": "scores", "counts": {"results": len(keys)}, "files": {}, "logs": []}
            write_json(root / MANIFEST, job.manifest(plan.options.command, seconds, entries))
    log.info(f"The scores are in {root / SCORES}")


def _download(settings: EvalSettings, options: EvalOptions) -> None:
    """Download Hub models and data sets. Local ones may be outputs that are not made yet."""
    from llm_foundry.evals.benchmarks.loading import load_benchmark

    include = [folder for folder in options.include_path or [] if folder.is_dir()]
    paths = {word: split_language(word)[1] for word in options.benchmarks or ()}
    present = [word for word, path in paths.items() if not is_data_path(path) or os.path.isfile(path)]
    wanted = present if options.benchmarks else None
    models = list(filter(is_on_hub, options.model))
    plan = EvalPlan.build(settings, replace(options, model=models, benchmarks=wanted, include_path=include, probe=None))

    def fetch(what: EvalModel | Benchmark) -> None:
        log.info(f"Fetching {what if isinstance(what, EvalModel) else what.name}")
        try:
            if isinstance(what, EvalModel):
                download(what)
            elif plan.catalogue.get_kind(what) == INSTRUCTIONS and settings.lid_model != NO_LID:
                FastTextIdentifier.from_name(settings.lid_model)
            elif not what.data and (include == (options.include_path or []) or plan.catalogue.knows(what)):
                plan.catalogue.check(what)
                load_benchmark(what, options.encoding, keep_copies=True)
        except Exception as error:  # one that is gated must not keep the others away
            raise UserError(f"{what.name}: {error if isinstance(error, UserError) else first_line(error)}") from None

    plan.try_each(fetch, [*(model for model in plan.models if model.commit), *plan.benchmarks])
    if plan.mistakes:
        raise UserError(" ".join(plan.mistakes))
