"""A post-training run from start to end, on the driver in shared/training/driver.py."""

import math
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from transformers.utils import logging as transformers_logging

from llm_foundry.alignment.preprocessing.migration import get_legacy_settings
from llm_foundry.alignment.preprocessing.prepare import DatasetBuilder
from llm_foundry.alignment.preprocessing.sources import download_inputs
from llm_foundry.alignment.run_config import PostTrainingConfig
from llm_foundry.alignment.training import history
from llm_foundry.alignment.training.arguments import build_trl_config
from llm_foundry.alignment.training.checkpoints import CheckpointManager, TrlCheckpoint
from llm_foundry.alignment.training.method import TrainingMethod
from llm_foundry.alignment.training.trainer_mixin import DivergenceError, RunContext
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.models.checkpoints import list_step_folders
from llm_foundry.shared.models.files import download_models, resolve_revision
from llm_foundry.shared.models.names import list_hub_repos
from llm_foundry.shared.models.tokenizer import pin_tokenizer
from llm_foundry.shared.scheduler.preemption import StopRequest
from llm_foundry.shared.stages.decision import find_last_manifest, find_stored_job
from llm_foundry.shared.stages.fingerprint import StageJob
from llm_foundry.shared.stages.manifest import find_manifest
from llm_foundry.shared.stages.metrics import METRICS
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.stages.runner import clean_up_finished, run_stage
from llm_foundry.shared.training.driver import MetricsLogger, TrainingDriver
from llm_foundry.shared.training.world import World, init_world
from llm_foundry.shared.utils.errors import FoundryError, StoppedEarly, UserError
from llm_foundry.shared.utils.files import digest
from llm_foundry.shared.utils.logs import log

_CONSOLE_METRICS = ("loss", "reward", "rewards/margins", "accuracy")


def train(method: type[TrainingMethod], config: PostTrainingConfig, out: OutputOptions, stop: StopRequest) -> None:
    """Run a method of post-training on this rank, from start to export."""
    transformers_logging.disable_progress_bar()
    datasets.disable_progress_bars()
    bases, with_code = list_hub_repos([config.model]), config.training.get("trust_remote_code") is True
    reference = config.reference and resolve_revision(config.reference, "--reference", with_code)
    teacher = config.teacher and resolve_revision(config.teacher, "--teacher", with_code)
    model = resolve_revision(config.model, with_code=with_code)
    config = replace(config, model=model, reference=reference, teacher=teacher)
    if config.reading.download_only:
        download_inputs(config)
        download_models(method.list_models(config), with_code)
        return
    opened = method(config)
    trains = not (out.dry_run or config.prepare_only)
    with init_world(opened.training.get("use_cpu", False) or not trains, opened.training["ddp_timeout"]) as world:
        PostTrainingDriver(opened, world, out, stop, bases).run()


class PostTrainingDriver(TrainingDriver):
    """A post-training run: its data, the earlier job that it may continue, and the export of its models."""

    def __init__(
        self, method: TrainingMethod, world: World, out: OutputOptions, stop: StopRequest, bases: list[str]
    ) -> None:
        self.method, self.config, self.out, self.bases = method, method.config, out, bases
        self.data = DatasetBuilder(method.encoder, self.config, out, method.training["seed"])
        reads = [*self.data.reads, *map(Path, method.list_models(self.config))]
        stored = find_stored_job(out.output)
        self.job = StageJob(
            out.script,
            method.settings(stored) | {"data": self.data.settings} | get_legacy_settings(self.data, stored),
            self.data.inputs,
            reads,
            frozenset([self.data.key]),
            contents=self.data.contents | method.contents(stored),
            passed_over=self.data.passed_over,
        )
        self.scratch = out.output / WORK / self.job.fingerprint
        self.checkpoints = CheckpointManager(self.scratch / history.CHECKPOINTS)
        self._claimed = False
        self._find_earlier_work()
        # The metrics of a finished model stay as they are until its extension replaces it.
        metrics = (self.scratch if self.job.extends else out.output) / METRICS
        super().__init__(world, stop, self.config.tracking, metrics, self.scratch / history.ENERGY)
        if len(set(world.all_gather(digest(self.job.record()), long_timeout=True))) > 1:
            raise FoundryError("The ranks see different models or inputs. All nodes must share those folders.")
        self.arguments = None if out.dry_run or self.config.prepare_only else self._build_arguments()

    def _find_earlier_work(self) -> None:
        """Find the checkpoint to continue from: this job's newest, or else that of an earlier job that it extends."""
        self._latest, self._earlier_job = self.checkpoints.find_newest(), None
        if self._latest and any(map(self.job.changed_inputs, self._latest.stretches)):
            self._latest = None
        if not self._latest and not self.out.overwrite:
            other = history.EarlierJob.find(self.job, self.out.output)
            if other and other.can_be_continued_by(self.job, self.method.training):
                self._latest, self._earlier_job = other.newest, other
        earlier = {each["fingerprint"] for each in self._latest.stretches} if self._latest else set()
        earlier |= {self._earlier_job.scratch.name} if self._earlier_job else set()
        finished = (find_last_manifest(self.out.output) or {}).get("fingerprint")
        extends = finished if finished in earlier - {self.job.fingerprint} else None
        self.job = replace(self.job, unit_keys=self.job.unit_keys | earlier, extends=extends)

    def _build_arguments(self) -> Any:
        """Return TRL's config. On another number of ranks, a run keeps its global batch."""
        values = self.method.get_trl_values(self.world)
        if start := self._latest:
            batch, rows = start.record["global_batch"], values.get("per_device_train_batch_size", 8)
            values["gradient_accumulation_steps"], left = divmod(batch, rows * self.world.size)
            if left:
                raise UserError(
                    f"This run's global batch of {batch} does not divide into {self.world.size} rank(s) of {rows}. "
                    "Change the number of ranks, or trade training.per_device_train_batch_size for accumulation."
                )
        return build_trl_config(self.method.config_class, values, self.config, self.world, self.out.output / "logs")

    def run_main_rank(self) -> None:
        root = self.out.output
        self._protect_extension()
        start = self._earlier_job.find_start() if self._earlier_job and not self.out.dry_run else None
        run_stage(self.job, self.out, partial(self._train_and_export, inherited=start))
        if find_manifest(root):
            clean_up_finished(root, lambda manifest: history.drop_superseded(root, manifest["fingerprint"]))

    def _protect_extension(self) -> None:
        """Refuse to rerun a finished model's command while a longer run of it, maybe days of work, is unfinished."""
        finished, other = find_last_manifest(self.out.output), history.EarlierJob.find(self.job, self.out.output)
        if self.out.overwrite or not (finished and other and self.job.matches(finished)):
            return
        if other.newest.step > finished["step"] and not other.newest.record["diverged"]:
            raise UserError(
                f"An extension of {self.out.output} has reached step {other.newest.step}. Its own command continues "
                f"it. To drop it and go back to the model of step {finished['step']}, give --overwrite."
            )

    def _train_and_export(self, folder: OutputDir, inherited: TrlCheckpoint | None) -> dict[str, Any]:
        pin_tokenizer(self.method.base.tokenizer, self.method.base.config)  # a refusal must come before the training
        if self._earlier_job:
            self._take_over(self._earlier_job, inherited, folder)
        entries = self.data.prepare()
        if self.config.prepare_only:
            raise StoppedEarly("The input is ready. The same command without --prepare-only trains on it.")
        start = self.checkpoints.find_newest() if self._earlier_job else self.checkpoints.find_resume_point()
        folder.reserve(METRICS)
        self.scratch.mkdir(exist_ok=True)
        tracking_dir = folder.root / f"logs/tracking-{self.scratch.name[:8]}"
        with self.open_trackers(self.job.settings, tracking_dir, start.metrics.parent if start else None) as trackers:
            try:
                energy = self.train_on_all_ranks(trackers)
            except DivergenceError as failure:
                self._record_divergence(failure, folder)
                raise
            last = self.checkpoints.find_newest()
            assert last  # the last step is always saved
            self._refuse_diverged(last)
            with folder.staging() as staged:
                self.method.export(last, staged)
                shutil.copyfile(self.metrics, staged / METRICS)
            if not self.out.remote:
                history.keep_last(last, self.scratch, folder.root)
            trackers.log_model("main", folder.root)
        entries |= {"kind": "model", "step": last.step, "global_batch": last.record["global_batch"]}
        entries |= last.record.get("data", {})
        return entries | {"stretches": history.summarize_stretches(self.job, last), "base_models": self.bases} | energy

    def _take_over(self, earlier_job: history.EarlierJob, start: TrlCheckpoint | None, folder: OutputDir) -> None:
        """Continue an earlier job from `start`, and drop its milestones beyond that, which are trained anew."""
        for step, path in list_step_folders(folder.root / "milestones").items():
            if step > (start.step if start else 0):
                folder.forget(path.name)
                own = f"milestones/{path.name}/"
                folder.remove_except({name for name in folder.list_owned() if not name.startswith(own)})
        if start:
            self._claim()
        else:
            folder.forget("training")
        earlier_job.hand_over(start, self.scratch)

    def _record_divergence(self, failure: DivergenceError, folder: OutputDir) -> None:
        """Record a divergence, so that a job with another learning rate can take over."""
        if newest := self.checkpoints.find_newest():
            newest.update_record(diverged=str(failure), last_good=failure.last_good)
        else:
            folder.forget("training")

    def _refuse_diverged(self, last: TrlCheckpoint) -> None:
        if what := last.record.get("diverged"):
            rise = last.record["divergence"]["previous"] - last.record["divergence"]["best"]
            if rise > (self.config.run_control.max_loss_rise or -math.inf):
                allow = "If that is intended, raise training.max_loss_rise."
                raise DivergenceError(f"{what} No model is written. {allow}", last.record["last_good"])
            last.update_record(diverged=False)

    def train(self, logger: MetricsLogger) -> None:
        log_step, keep_milestone = partial(self._log_step, logger), partial(self._keep_milestone, logger)
        if start := self.checkpoints.find_newest():
            log.info(f"Continuing from step {start.step}")
            keep_milestone()  # a kill may have come between the checkpoint and its model
        if not (start and start.record["last"] and self._is_own(start)):
            parts = self.job, self.world, self.checkpoints, self.stop, self.metrics, self.config.run_control
            trainer = self.method.build_trainer(self.arguments, *self.data.open(), self.world, self.scratch)
            trainer.run(RunContext(*parts, log_step, keep_milestone))

    def _log_step(self, logger: MetricsLogger, values: dict[str, Any]) -> None:
        logger.log(values)
        log.info(_format_metrics(values))
        if self.world.is_main and values["step"]:
            self._claim()

    def _is_own(self, checkpoint: TrlCheckpoint) -> bool:
        return all(each["fingerprint"] == self.job.fingerprint for each in checkpoint.stretches[-1:])

    def _claim(self) -> None:
        """Mark the folder as this job's. From the first step on, other settings need --overwrite."""
        if not self._claimed:
            folder = OutputDir(self.out.output)
            folder.reserve(METRICS)
            folder.mark_done("training", self.job.fingerprint, {})
            self._claimed = True

    def _keep_milestone(self, logger: MetricsLogger) -> None:
        newest = self.checkpoints.find_newest() if self.world.is_main else None
        every, folder = self.config.run_control.milestone_steps, OutputDir(self.out.output)
        if newest and every and newest.step % every == 0 and self._is_own(newest):
            name = f"step-{newest.step}"
            if folder.get_result(name, self.job.fingerprint) is None:
                with folder.staging() as staged:
                    self.method.export(newest, model := staged / "milestones" / name)
                    shutil.copyfile(newest.metrics, model / METRICS)  # the Hub's only record of its token count
                folder.mark_done(name, self.job.fingerprint, {})
            logger.log_milestone(folder.root / "milestones" / name)
        self.world.barrier()


def _format_metrics(line: dict[str, Any]) -> str:
    keys = [prefix + key for prefix in ("", "eval_") for key in _CONSOLE_METRICS if line.get(prefix + key) is not None]
    keys += [key for key in line if key.startswith("eval_loss/")]
    return ", ".join([f"step {line['step']}", *(f"{key} {line[key]:.4f}" for key in keys)])
