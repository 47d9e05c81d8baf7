"""A pretraining run from start to end, on the driver in shared/training/driver.py."""

import gc
import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from llm_foundry.distributed.checkpointing import loader
from llm_foundry.distributed.checkpointing.export import export_to_output
from llm_foundry.distributed.checkpointing.generation_config import GenerationSettings
from llm_foundry.distributed.dataloader.mixture import resolve_sources
from llm_foundry.distributed.modeling.architecture import load_pretrained_config
from llm_foundry.distributed.modeling.weights import fetch_new_tokens, fetch_weight_files
from llm_foundry.distributed.ops.attention import load_hub_attention
from llm_foundry.distributed.planner.auto import choose_layout
from llm_foundry.distributed.planner.epoch_limit import limit_epochs
from llm_foundry.distributed.run_config import PretrainingConfig
from llm_foundry.distributed.runs.phase_configs import naming_phase
from llm_foundry.distributed.runs.phases import RunPlan, plan_run
from llm_foundry.distributed.training.build import build_trainer
from llm_foundry.distributed.training.identity import choose_separate_run_folder
from llm_foundry.distributed.training.inputs import open_training_data
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training.plan import TrainingPlan
from llm_foundry.distributed.training.validation import describe_scores
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.checkpoints import list_checkpoints, list_step_folders
from llm_foundry.shared.models.files import resolve_revision
from llm_foundry.shared.models.names import list_hub_repos, parse_hub_name
from llm_foundry.shared.models.tokenizer import load_tokenizer
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.decision import find_last_manifest, find_stored_job
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.lock import lock_output
from llm_foundry.shared.stages.manifest import Manifest, find_manifest
from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.stages.output_dir import OutputDir
from llm_foundry.shared.stages.runner import run_stage
from llm_foundry.shared.tokens.dataset import hash_datasets
from llm_foundry.shared.training.driver import MetricsLogger, TrainingDriver
from llm_foundry.shared.training.world import World, init_world
from llm_foundry.shared.utils.config import diff_settings
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log


def train(configs: list[PretrainingConfig], out: OutputOptions, stop: StopRequest) -> None:
    """Train a run, given the config of each of its phases."""
    transformers_logging.disable_progress_bar()
    config = configs[0]
    bases = list_hub_repos([name] if (name := config.model.get("name_or_path")) else [])
    model = config.model | ({"name_or_path": resolve_revision(str(name), "The model")} if bases else {})
    if config.download_only:
        _download(replace(config, model=model))
        return
    with init_world(config.training.use_cpu or out.dry_run, config.training.ddp_timeout) as world:
        configs = [replace(each, model=model, sources=resolve_sources(each)) for each in configs]
        if config.limit_epochs and not config.phase:
            configs = [limit_epochs(configs[0], open_training_data(configs[0]), _count_ranks(configs, world, out))]
        if config.separate_runs:
            folder = choose_separate_run_folder(configs[0], open_training_data(configs[0]))
            configs = [replace(each, checkpoint=folder) for each in configs]
        PretrainingDriver(configs, world, out, stop, bases).run()


class PretrainingDriver(TrainingDriver):
    """A pretraining run: its plan, its checkpoint folder and the export of its last checkpoint."""

    def __init__(
        self, configs: list[PretrainingConfig], world: World, out: OutputOptions, stop: StopRequest, bases: list[str]
    ) -> None:
        config = configs[0]
        super().__init__(world, stop, config.tracking, out.output / METRICS, config.checkpoint / "energy.json")
        self.config, self.out, self.bases = config, out, bases
        self._written_before = loader.read_newest_record(config.checkpoint)
        self.plan = _make_checked_plan(configs, world, out)
        self.state = self.plan.first.get_initial_state()
        for line in self.plan.summary:
            log.info(line)

    def run_main_rank(self) -> None:
        job, finished = _make_job(self.config, self.plan, self.out), find_last_manifest(self.out.output)
        if finished and _may_replace(job, self.plan, finished) and not self.out.overwrite:
            job = replace(job, extends=finished["fingerprint"])
        run_stage(job, self.out, self._train_and_export)

    def _train_and_export(self, folder: OutputDir) -> dict[str, Any]:
        root, plan, start = self.config.checkpoint, self.plan.last, self.plan.first.start
        root.mkdir(parents=True, exist_ok=True)
        with lock_output(root / loader.LOCK, root):
            if loader.read_newest_record(root) != self._written_before:
                raise FoundryError(f"Another job wrote to {root} while this one started. Run it again.")
            if start and start.step < max(list_step_folders(root), default=0):
                loader.roll_back_to(start, "damaged" if start.damaged else "abandoned")
            if link := self.config.link_checkpoints:
                link.parent.mkdir(parents=True, exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(os.path.relpath(root.resolve(), link.parent.resolve()))
            folder.reserve(METRICS)
            with self.open_trackers(self.plan.settings, root / "tracking", start.folder if start else None) as trackers:
                for saved in list_checkpoints(root):  # a kill may have cut an upload, and a local run starts anew
                    if any(saved.glob("*.safetensors")):
                        trackers.log_milestone(saved)
                energy = self.train_on_all_ranks(trackers)
                last = start
                if last is None or last.step < plan.total_steps:
                    last = loader.find_checkpoint(root, plan.total_steps)
                # Without --tokenizer, the checkpoint may still hold one.
                entries = export_to_output(last, folder, None if plan.artifacts.tokenizer is None else plan.artifacts)
                trackers.log_model("main", folder.root)
        if scores := list(self.state.validation.values()):
            log.info("\n".join(map(describe_scores, scores)))
            entries["validation"] = scores
        return entries | {"run": plan.run, "seq_len": plan.mixture.seq_len, "base_models": self.bases} | energy

    def train(self, logger: MetricsLogger) -> None:
        (config, plan), *later = self.plan.left
        if start := plan.start:
            log.info(f"Continuing from {start.folder}")
            for change in diff_settings(start.record["settings"], plan.settings):
                log.info(f"Changed since then: {change}")
        seconds_needed = self._train_phase(config, plan, logger)
        for config, plan in later:
            self.check_result()
            has_trained = self.state.step > (start.step if start else 0)  # each job trains at least one step
            if has_trained and (reason := self.world.find_first(self.stop.reason(2 * seconds_needed))):
                raise StoppedEarly.at_step(self.state.step, reason)
            _release_memory()
            plan = replace(plan, start=loader.find_checkpoint(config.checkpoint, self.state.step))
            self.state = replace(plan.get_initial_state(), unlogged=None, validation=self.state.validation)
            log.info(f"step {self.state.step + 1}: {config.phase} begins")
            seconds_needed = self._train_phase(config, plan, logger)

    def _train_phase(self, config: PretrainingConfig, plan: TrainingPlan, logger: MetricsLogger) -> float:
        """Train to the plan's last step. Returns the seconds that building a trainer and saving have taken."""
        started = time.monotonic()
        config = choose_layout(config, plan, self.world)
        layout = ParallelLayout(config.parallel, self.world, config.training.ddp_timeout)
        trainer = build_trainer(config, plan, layout, logger, self.stop)
        seconds = time.monotonic() - started
        trainer.run(self.state)
        return seconds + trainer.saver.longest_seconds

    def check_result(self) -> None:
        if (divergence := self.state.divergence).diverged:
            good = divergence.find_last_good(list_step_folders(self.config.checkpoint))
            back = f"Go back with rewind.py --to-step {good}" if good else "Start again with another --checkpoint"
            raise FoundryError(
                f"{divergence.describe()} No model is exported. {back}, and lower the learning rate or skip batches. "
                "If the rise is meant, raise training.max_loss_rise."
            )


def _release_memory() -> None:
    """Free the last phase's model, which its hooks and compiled graphs still refer to."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _count_ranks(configs: list[PretrainingConfig], world: World, out: OutputOptions) -> int:
    """Refuse ranks that a layout does not divide. A dry run in one process stands for the fewest that share rows."""
    if out.dry_run and world.size == 1:
        return math.lcm(*(config.parallel.context for config in configs))
    for config in configs:
        with naming_phase(config.phase):
            config.parallel.get_mesh_shape(world.size)
    return world.size


def _make_checked_plan(configs: list[PretrainingConfig], world: World, out: OutputOptions) -> RunPlan:
    """Plan from the newest checkpoint that is whole. Its bytes are read only if the run is going to load them."""
    stored, root, ranks = find_stored_job(out.output), configs[0].checkpoint, _count_ranks(configs, world, out)
    plan = plan_run(configs, ranks, own := loader.find_newest(root), stored)
    if len(set(world.all_gather((plan.first.run, plan.first.get_initial_state().step), long_timeout=True))) > 1:
        raise FoundryError(f"The ranks see different checkpoints. {root} must be shared by all nodes.")
    manifest = find_manifest(out.output) if world.is_main else None
    is_finished = manifest is not None and _make_job(configs[0], plan, out).matches(manifest)
    if (start := plan.first.start) and not out.dry_run and not world.any(is_finished, long_timeout=True):
        if own is None:
            start.check(world)
        elif (whole := loader.find_newest(root, lambda each: each.check(world), until=start.step)) != start:
            plan = plan_run(configs, ranks, whole, stored)
    for problem in plan.first.start.damaged.values() if plan.first.start else ():
        log.warning(f"{problem}. That checkpoint is passed over.")
    return plan


def _make_job(config: PretrainingConfig, plan: RunPlan, out: OutputOptions) -> StageJob:
    datasets, validation = [dataset for each in plan.phases for dataset in each.mixture.datasets], plan.last.validation
    reads = [dataset.folder for dataset in [*datasets, *validation]]
    reads += [Path(name) for name in (config.tokenizer, config.model.get("name_or_path"), config.branch_from) if name]
    contents = {name: content for each in plan.phases for name, content in each.contents.items()}
    contents |= hash_datasets(validation) | plan.last.artifacts.contents()
    inputs = list({dataset.key: dataset.identity() for dataset in datasets}.values())
    job = StageJob(out.script, plan.settings, inputs, reads, contents=contents)
    if config.phase:
        return job  # its settings describe all its steps
    if not plan.first.start and (manifest := find_manifest(out.output)) and job.matches(manifest):
        return job  # its checkpoints are gone, and its past with them
    # The fingerprint has the latest settings alone, which runs with different pasts can share.
    return replace(job, contents=contents | {"the run's earlier steps": digest(plan.last.stretches)})


def _may_replace(job: StageJob, plan: RunPlan, finished: Manifest) -> bool:
    """Tell whether a finished model gives way without --overwrite: only to further training of its own run."""
    if not plan.first.start or finished.get("run") != plan.first.run:
        return False
    old, new, steps = finished["settings"], plan.settings, plan.last.total_steps
    if "phases" in new:  # its model is always the one that the config describes
        return True
    if (finished["counts"]["steps"], old["rewinds"]) != (steps, new["rewinds"]):
        return True
    # The same weights are exported again, which is harmless if all that changed is such as logging or validation.
    return not job.changed_inputs(finished) and all(old.get(k) == new.get(k) for k in ("model", "pinned_tokenizer"))


def _download(config: PretrainingConfig) -> None:
    if (name := config.model.get("name_or_path")) and parse_hub_name(name):
        load_pretrained_config(name)
        fetch_weight_files(name)
        fetch_new_tokens(name)
        GenerationSettings.from_pretrained(name)
    if (name := config.tokenizer or name) and parse_hub_name(name):
        load_tokenizer(name)
    if "/" in config.training.attn_implementation:
        load_hub_attention(config.training.attn_implementation)
