"""A run from start to end. Rank 0 owns the output folder, the metrics and the trackers."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.modeling.architecture import pretrained_config
from llm_foundry.distributed.modeling.weights import weight_files
from llm_foundry.distributed.operations.attention import from_hub
from llm_foundry.distributed.parallel.layout import Layout
from llm_foundry.distributed.saving.checkpoints import LOCK, newest
from llm_foundry.distributed.saving.export import export_into
from llm_foundry.distributed.saving.generation import GenerationSettings
from llm_foundry.distributed.saving.saver import Saver
from llm_foundry.distributed.training.assembly import build_trainer
from llm_foundry.distributed.training.config import RunConfig
from llm_foundry.distributed.training.loop import Progress
from llm_foundry.distributed.training.plan import Plan, make_plan, own_checkpoints
from llm_foundry.shared.checkpoints import saved_steps
from llm_foundry.shared.config import differences
from llm_foundry.shared.errors import FoundryError, StoppedEarly
from llm_foundry.shared.files import digest
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.folder import Folder
from llm_foundry.shared.locks import exclusive
from llm_foundry.shared.logs import log
from llm_foundry.shared.model_files import pinned
from llm_foundry.shared.model_names import hub_repositories, on_hub
from llm_foundry.shared.stage import Job, last_finished, run_stage
from llm_foundry.shared.stopping import StopRequest
from llm_foundry.shared.tokenizer_files import load_tokenizer
from llm_foundry.shared.tracking.energy import Energy
from llm_foundry.shared.tracking.metrics import METRICS, append_metrics, read_metrics, restore_metrics
from llm_foundry.shared.tracking.trackers import RunInfo, Trackers
from llm_foundry.shared.world import joined_world


def train(config: RunConfig, out: OutputOptions, stop: StopRequest) -> None:
    transformers_logging.disable_progress_bar()
    bases = hub_repositories([name] if (name := config.model.get("name_or_path")) else [])
    if bases:
        config = replace(config, model=config.model | {"name_or_path": pinned(str(name), "The model")})
    if config.download_only:
        _download(config)
        return
    with joined_world(config.training.use_cpu or out.dry_run, config.training.ddp_timeout) as world:
        config = own_checkpoints(config) if config.separate_runs else config
        layout, plan = Layout(config.parallel, world, config.training.ddp_timeout), make_plan(config, world.size)
        if len(set(world.patiently.gather((plan.run, plan.progress.get("step"))))) > 1:
            raise FoundryError(f"The ranks see different checkpoints. {config.checkpoint} must be shared by all nodes.")
        for line in plan.data_table():
            log.info(line)
        try:
            if world.is_main:
                _lead(config, plan, layout, out, stop, bases)
            elif world.patiently.any(False):
                _train(config, plan, layout, stop, None, None)
        except StoppedEarly as stopped:
            log.info(stopped)
            stop.confirm()


def _download(config: RunConfig) -> None:
    if (name := config.model.get("name_or_path")) and on_hub(name):
        pretrained_config(name)
        weight_files(name)
        GenerationSettings.of(name)
    if (name := config.tokenizer or name) and on_hub(name):
        load_tokenizer(name)
    if "/" in config.training.attn_implementation:
        from_hub(config.training.attn_implementation)


def _lead(
    config: RunConfig, plan: Plan, layout: Layout, out: OutputOptions, stop: StopRequest, bases: list[str]
) -> None:
    """Run the stage, and tell the other ranks whether there is anything to train."""
    reads = [dataset.folder for dataset in [*plan.mixture.datasets, *plan.validation]]
    reads += [Path(name) for name in (config.tokenizer, config.model.get("name_or_path"), config.branch_from) if name]
    job = Job("distributed/train.py", plan.settings, [dataset.identity() for dataset in plan.mixture.datasets], reads)
    # A run may replace its own finished model, and no other.
    if plan.start and (finished := last_finished(out.output)) and finished.get("run") == plan.run:
        job = replace(job, extends=finished["fingerprint"])
    started = False

    def work(folder: Folder) -> dict[str, Any]:
        nonlocal started
        config.checkpoint.mkdir(parents=True, exist_ok=True)
        with exclusive(config.checkpoint / LOCK, config.checkpoint), ExitStack() as stack:
            if (latest := newest(config.checkpoint)) and digest(latest.record) != digest(
                plan.start and plan.start.record
            ):
                raise FoundryError(f"Another job wrote to {config.checkpoint} while this one started. Run it again.")
            metrics = folder.reserve(METRICS)
            restore_metrics(metrics, plan.start.folder if plan.start else None)
            trackers = _start_trackers(config, plan, metrics)
            stack.callback(trackers.close)
            started = layout.world.patiently.any(True)
            energy = _train(config, plan, layout, stop, metrics, trackers)
            last = newest(config.checkpoint) or plan.start
            assert last is not None  # the last step is always saved
            entries = export_into(last, folder)
            trackers.log_model("main", folder.root)
        return entries | {"run": plan.run, "base_models": bases} | energy

    try:
        run_stage(job, out, work)
    finally:
        if not started:
            layout.world.patiently.any(False)


def _start_trackers(config: RunConfig, plan: Plan, metrics: Path) -> Trackers:
    run = RunInfo(plan.settings, config.tracking, config.checkpoint / "tracking")
    trackers = Trackers(run, read_metrics(metrics))
    for folder in saved_steps(config.checkpoint):  # a kill may have cut an upload, and a local run starts anew
        if any(folder.glob("*.safetensors")):
            trackers.log_milestone(folder)
    return trackers


def _train(
    config: RunConfig, plan: Plan, layout: Layout, stop: StopRequest, metrics: Path | None, trackers: Trackers | None
) -> dict[str, float]:
    """Train on this rank until the last checkpoint is on disk. Returns the run's energy."""
    _log_start(plan)
    energy = Energy(config.tracking, layout.world, config.checkpoint / "energy.json")

    def record(values: dict[str, Any]) -> None:
        values |= energy.totals()
        if metrics and trackers:
            trackers.log(append_metrics(metrics, values))

    origin = config.model.get("name_or_path")
    parts = (plan.model_config, plan.tokenizer, GenerationSettings.of(origin) if origin and metrics else None)
    describers = [part for part in parts if part is not None]
    on_milestone = trackers.log_milestone if trackers else lambda folder: None
    saver = Saver(config.checkpoint, config.training.save_total_limit, layout.world, metrics, describers, on_milestone)
    stopped = None
    try:
        build_trainer(config, plan, layout, saver, record, stop).run(Progress(**plan.progress))
    except StoppedEarly as request:
        stopped = request
    except BaseException:
        with suppress(Exception):  # the save under way is the last good state; the first error is the one to show
            saver.wait()
        raise
    saver.wait()
    layout.world.wait_for_all()  # a launcher ends all ranks with the first, and rank 0 may still be publishing
    totals = energy.totals(final=True)
    if stopped:
        raise stopped
    return totals


def _log_start(plan: Plan) -> None:
    if start := plan.start:
        log.info(f"Continuing from {start.folder}")
        changes = differences(start.record["settings"], plan.settings)
        for change in changes:
            log.info(f"Changed since then: {change}")
        if changes and start.step == plan.total_steps:
            log.warning("No step is left, so the changes do not affect the model. For a new run, change --checkpoint.")
