"""A run from start to end. Rank 0 owns the output folder, the data's preparation, the metrics and the trackers."""

import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from transformers.utils import logging as transformers_logging

from llm_foundry.alignment.feeding.preparing import Preparation
from llm_foundry.alignment.feeding.sources import fetch
from llm_foundry.alignment.training.arguments import trl_config
from llm_foundry.alignment.training.checkpoints import Checkpoints
from llm_foundry.alignment.training.config import RunConfig
from llm_foundry.alignment.training.loop import Harness
from llm_foundry.alignment.training.method import Method
from llm_foundry.shared.errors import FoundryError, StoppedEarly, UserError
from llm_foundry.shared.flags import OutputOptions
from llm_foundry.shared.folder import WORK, Folder
from llm_foundry.shared.logs import log
from llm_foundry.shared.model_files import download_models, pinned
from llm_foundry.shared.model_names import hub_repositories
from llm_foundry.shared.stage import Job, run_stage
from llm_foundry.shared.stopping import StopRequest
from llm_foundry.shared.tracking.energy import Energy
from llm_foundry.shared.tracking.metrics import METRICS, append_metrics, read_metrics, restore_metrics
from llm_foundry.shared.tracking.trackers import RunInfo, Trackers
from llm_foundry.shared.world import World, joined_world

_SHOWN = ("loss", "reward", "rewards/margins", "accuracy")


def train(kind: type[Method], config: RunConfig, out: OutputOptions, stop: StopRequest) -> None:
    transformers_logging.disable_progress_bar()
    datasets.disable_progress_bars()
    bases, with_code = hub_repositories([config.model]), config.training.get("trust_remote_code") is True
    reference = config.reference and pinned(config.reference, "--reference", with_code)
    config = replace(config, model=pinned(config.model, with_code=with_code), reference=reference)
    if config.reading.download_only:
        fetch(config)
        download_models(kind.models(config), with_code)
        return
    method = kind(config)
    trains = not (out.dry_run or config.prepare_only)
    with joined_world(method.training.get("use_cpu", False) or not trains, method.training["ddp_timeout"]) as world:
        run = Run(method, world, out, stop)
        if len(set(world.patiently.gather(run.job.fingerprint))) > 1:
            raise FoundryError("The ranks see different models or inputs. All nodes must share those folders.")
        arguments = run.arguments() if trains else None
        try:
            if world.is_main:
                run.lead(arguments, bases)
            elif world.patiently.any(False):
                run.train(arguments, None)
        except StoppedEarly as stopped:
            log.info(stopped)
            if trains:
                stop.confirm()


class Run:
    def __init__(self, method: Method, world: World, out: OutputOptions, stop: StopRequest) -> None:
        self.method, self.config, self.world, self.out, self.stop = method, method.config, world, out, stop
        self.data = Preparation(method.encoder, self.config, out, method.training["seed"])
        reads = [*self.data.reads, *map(Path, method.models(self.config))]
        settings = method.settings() | {"data": self.data.settings}
        self.job = Job(f"alignment/{method.name}.py", settings, self.data.inputs, reads, frozenset([self.data.key]))
        self.scratch = out.output / WORK / self.job.fingerprint
        self.checkpoints = Checkpoints(self.scratch / "checkpoints")
        self._others_told = self._claimed = False

    def arguments(self) -> Any:
        """Return TRL's config. On another number of ranks, a run keeps its global batch."""
        values = self.method.trl_values(self.world)
        if start := self.checkpoints.newest():
            batch, rows = start.record["global_batch"], values.get("per_device_train_batch_size", 8)
            values["gradient_accumulation_steps"], left = divmod(batch, rows * self.world.size)
            if left:
                raise UserError(
                    f"This run's global batch of {batch} does not divide into {self.world.size} rank(s) of {rows}. "
                    "Change the number of ranks, or trade training.per_device_train_batch_size for accumulation."
                )
        return trl_config(self.method.config_class, values, self.config, self.world, self.out.output / "logs")

    def lead(self, arguments: Any, bases: list[str]) -> None:
        """Run the stage, and tell the other ranks whether there is anything to train."""
        try:
            run_stage(self.job, self.out, lambda folder: self._work(folder, arguments) | {"base_models": bases})
        finally:
            if not self._others_told:
                self.world.patiently.any(False)

    def _work(self, folder: Folder, arguments: Any) -> dict[str, Any]:
        entries = self.data.prepare()
        if self.config.prepare_only:
            raise StoppedEarly("The input is ready. The same command without --prepare-only trains on it.")
        start, metrics = self.checkpoints.newest(), folder.reserve(METRICS)
        restore_metrics(metrics, start.folder if start else None)
        info = RunInfo(self.job.settings, self.config.tracking, folder.root / f"logs/tracking-{self.scratch.name[:8]}")
        with closing(Trackers(info, read_metrics(metrics))) as trackers:
            self._others_told = self.world.patiently.any(True)
            energy = self.train(arguments, trackers)
            last = self.checkpoints.newest()
            assert last  # the last step is always saved
            with folder.staging() as staged:
                self.method.export(last, staged)
            trackers.log_model("main", folder.root)
        return entries | {"kind": "model", "step": last.step, "global_batch": last.record["global_batch"]} | energy

    def train(self, arguments: Any, trackers: Trackers | None) -> dict[str, float]:
        """Train on this rank until the last checkpoint is on disk. Returns the run's energy."""
        if trackers:
            self.scratch.mkdir(exist_ok=True)
        energy = Energy(self.config.tracking, self.world, self.scratch / "energy.json")
        metrics = self.out.output / METRICS

        def record(values: dict[str, Any]) -> None:
            values |= energy.totals()
            if trackers:
                trackers.log(line := append_metrics(metrics, values))
                log.info(_summary(line))
                if line["step"]:
                    self._claim()

        def keep_milestone() -> None:
            if trackers:
                self._keep_milestone(trackers)
            self.world.wait_for_all()

        if start := self.checkpoints.newest():
            log.info(f"Continuing from step {start.step}")
            keep_milestone()  # a kill may have come between the checkpoint and its model
        try:
            if not (start and start.record["last"]):
                every = self.config.saving.milestone_steps
                harness = Harness(self.world, self.checkpoints, self.stop, metrics, record, every, keep_milestone)
                self.method.assemble(arguments, *self.data.open(), self.world, self.scratch).run(harness)
        except StoppedEarly:
            energy.totals(final=True)
            raise
        return energy.totals(final=True)

    def _claim(self) -> None:
        """From the first step on, other settings into this folder need --overwrite."""
        if not self._claimed:
            folder = Folder(self.out.output)
            folder.reserve(METRICS)
            folder.mark_done("training", self.job.fingerprint, {})
            self._claimed = True

    def _keep_milestone(self, trackers: Trackers) -> None:
        newest, every, folder = self.checkpoints.newest(), self.config.saving.milestone_steps, Folder(self.out.output)
        if newest and every and newest.step % every == 0:
            name = f"step-{newest.step}"
            if folder.result(name, self.job.fingerprint) is None:
                with folder.staging() as staged:
                    self.method.export(newest, model := staged / "milestones" / name)
                    shutil.copyfile(newest.folder / METRICS, model / METRICS)  # on the Hub, it alone has the tokens
                folder.mark_done(name, self.job.fingerprint, {})
            trackers.log_milestone(folder.root / "milestones" / name)


def _summary(line: dict[str, Any]) -> str:
    keys = [prefix + key for prefix in ("", "eval_") for key in _SHOWN if line.get(prefix + key) is not None]
    return ", ".join([f"step {line['step']}", *(f"{key} {line[key]:.4f}" for key in keys)])
