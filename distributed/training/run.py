"""A run from start to end. Rank 0 owns the output folder, the metrics and the trackers."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.checkpointing.checkpoints import LOCK, find_checkpoint, last_written, make_newest, newest
from llm_foundry.distributed.checkpointing.export import export_into
from llm_foundry.distributed.checkpointing.generation_config import GenerationSettings
from llm_foundry.distributed.checkpointing.saver import Saver
from llm_foundry.distributed.modeling.architecture import pretrained_config
from llm_foundry.distributed.modeling.weights import weight_files
from llm_foundry.distributed.ops.attention import from_hub
from llm_foundry.distributed.run_config import RunConfig
from llm_foundry.distributed.training.build import build_trainer
from llm_foundry.distributed.training.identity import own_checkpoints
from llm_foundry.distributed.training.parallelize import Layout
from llm_foundry.distributed.training.plan import Plan, make_plan, training_data
from llm_foundry.shared.models.checkpoints import list_checkpoints, list_step_folders
from llm_foundry.shared.models.files import resolve_revision
from llm_foundry.shared.models.names import list_hub_repos, parse_hub_name
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.metrics import METRICS, append_metrics, read_metrics, restore_metrics
from llm_foundry.shared.stages.options import OutputOptions
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import StageJob, find_last_manifest, find_stored_job, run_stage
from llm_foundry.shared.tokens.dataset import dataset_contents
from llm_foundry.shared.training.energy import Energy
from llm_foundry.shared.training.trackers import RunInfo, Trackers
from llm_foundry.shared.training.world import World, joined_world
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log


def train(config: RunConfig, out: OutputOptions, stop: StopRequest) -> None:
    transformers_logging.disable_progress_bar()
    bases = list_hub_repos([name] if (name := config.model.get("name_or_path")) else [])
    if bases:
        config = replace(config, model=config.model | {"name_or_path": resolve_revision(str(name), "The model")})
    if config.download_only:
        _download(config)
        return
    with joined_world(config.training.use_cpu or out.dry_run, config.training.ddp_timeout) as world:
        config = own_checkpoints(config, training_data(config)) if config.separate_runs else config
        layout, written_before = (
            Layout(config.parallel, world, config.training.ddp_timeout),
            last_written(config.checkpoint),
        )
        plan = _checked_plan(config, world, out)
        for line in plan.data_table():
            log.info(line)
        try:
            if world.is_main:
                _lead(config, plan, layout, out, stop, bases, written_before)
            elif world.patiently.any(False):
                _train(config, plan, layout, stop, None, None)
        except StoppedEarly as stopped:
            log.info(stopped)
            stop.confirm()


def _checked_plan(config: RunConfig, world: World, out: OutputOptions) -> Plan:
    """Plan from the newest checkpoint that is whole. Its bytes are read only if the run is going to load them."""
    stored = find_stored_job(out.output)
    plan = make_plan(config, world.size, own := newest(config.checkpoint), stored)
    if len(set(world.patiently.gather((plan.run, plan.progress().step)))) > 1:
        raise FoundryError(f"The ranks see different checkpoints. {config.checkpoint} must be shared by all nodes.")
    manifest = find_manifest(out.output) if world.is_main else None
    is_finished = manifest is not None and _job(config, plan, out.output).made(manifest)
    if plan.start and not out.dry_run and not world.patiently.any(is_finished):
        if own is None:
            plan.start.check(world)
        elif (whole := newest(config.checkpoint, lambda each: each.check(world))) != own:
            plan = make_plan(config, world.size, whole, stored)
    for problem in plan.start.damaged.values() if plan.start else ():
        log.warning(f"{problem}. That checkpoint is passed over.")
    return plan


def _job(config: RunConfig, plan: Plan, output: Path) -> StageJob:
    reads = [dataset.folder for dataset in [*plan.mixture.datasets, *plan.validation]]
    reads += [Path(name) for name in (config.tokenizer, config.model.get("name_or_path"), config.branch_from) if name]
    contents = plan.contents | dataset_contents(plan.validation) | plan.description.contents()
    inputs = [dataset.identity() for dataset in plan.mixture.datasets]
    job = StageJob("distributed/train.py", plan.settings, inputs, reads, contents=contents)
    if not plan.start and (manifest := find_manifest(output)) and job.made(manifest):
        return job  # its checkpoints are gone, and its past with them
    # The fingerprint has the latest settings alone, which runs with different pasts can share.
    return replace(job, contents=contents | {"the run's earlier steps": digest(plan.stretches)})


def _may_replace(job: StageJob, plan: Plan, finished: dict[str, Any]) -> bool:
    """Tell whether a finished model gives way without --overwrite: only to further training of its own run."""
    if not plan.start or finished.get("run") != plan.run:
        return False
    old, new = finished["settings"], plan.settings
    if (finished["counts"]["steps"], old["rewinds"]) != (plan.total_steps, new["rewinds"]):
        return True
    # The same weights are exported again, which is harmless if all that changed is such as logging or validation.
    return not job.changed_inputs(finished) and all(old.get(k) == new.get(k) for k in ("model", "pinned_tokenizer"))


def _download(config: RunConfig) -> None:
    if (name := config.model.get("name_or_path")) and parse_hub_name(name):
        pretrained_config(name)
        weight_files(name)
        GenerationSettings.of(name)
    if (name := config.tokenizer or name) and parse_hub_name(name):
        load_tokenizer(name)
    if "/" in config.training.attn_implementation:
        from_hub(config.training.attn_implementation)


def _lead(
    config: RunConfig,
    plan: Plan,
    layout: Layout,
    out: OutputOptions,
    stop: StopRequest,
    bases: list[str],
    written_before: object,
) -> None:
    """Run the stage, and tell the other ranks whether there is anything to train."""
    job, finished = _job(config, plan, out.output), find_last_manifest(out.output)
    if finished and _may_replace(job, plan, finished) and not out.overwrite:
        job = replace(job, extends=finished["fingerprint"])
    started = False

    def work(folder: OutputDir) -> dict[str, Any]:
        nonlocal started
        config.checkpoint.mkdir(parents=True, exist_ok=True)
        with lock_output(config.checkpoint / LOCK, config.checkpoint), ExitStack() as stack:
            if last_written(config.checkpoint) != written_before:
                raise FoundryError(f"Another job wrote to {config.checkpoint} while this one started. Run it again.")
            if plan.start and plan.start.damaged:
                make_newest(plan.start, "damaged")
            metrics = folder.reserve(METRICS)
            restore_metrics(metrics, plan.start.folder if plan.start else None)
            trackers = _start_trackers(config, plan, metrics)
            stack.callback(trackers.close)
            started = layout.world.patiently.any(True)
            energy = _train(config, plan, layout, stop, metrics, trackers)
            last = plan.start
            if last is None or last.step < plan.total_steps:
                last = find_checkpoint(config.checkpoint, plan.total_steps)
            # Without --tokenizer, the checkpoint may still hold one.
            entries = export_into(last, folder, plan.description if plan.description.tokenizer is not None else None)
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
    for folder in list_checkpoints(config.checkpoint):  # a kill may have cut an upload, and a local run starts anew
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

    on_milestone = trackers.log_milestone if trackers else lambda folder: None
    keep = config.training.save_total_limit
    saver = Saver(config.checkpoint, keep, layout.world, metrics, plan.description, on_milestone)
    stopped, done = None, plan.progress()
    try:
        build_trainer(config, plan, layout, saver, record, stop).run(done)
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
    if done.divergence.diverged:
        good = done.divergence.last_good(list_step_folders(config.checkpoint))
        back = f"Go back with rewind.py --to-step {good}" if good else "Start again with another --checkpoint"
        raise FoundryError(
            f"{done.divergence.describe()} No model is exported. {back}, and lower the learning rate or skip batches. "
            "If the rise is meant, raise training.max_loss_rise."
        )
    return totals


def _log_start(plan: Plan) -> None:
    if start := plan.start:
        log.info(f"Continuing from {start.folder}")
        for change in diff_settings(start.record["settings"], plan.settings):
            log.info(f"Changed since then: {change}")
