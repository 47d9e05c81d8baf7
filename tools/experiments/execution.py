"""Plans and starts an experiment's steps, with the recipe runner."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from llm_foundry.shared.scheduler.job_logs import read_exit_status
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.stages.manifest import MANIFEST
from llm_foundry.shared.training.scaling_law import LADDER_FILE
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.logs import log
from llm_foundry.tools.experiments.cost import format_costs
from llm_foundry.tools.experiments.grid import RECORD, ExperimentGrid
from llm_foundry.tools.experiments.jobs import make_report_step, order_jobs, share_nodes
from llm_foundry.tools.experiments.sharing import SharedSteps
from llm_foundry.tools.pipeline import launch, run_folder
from llm_foundry.tools.pipeline.planning import RecipePlan, plan_steps
from llm_foundry.tools.pipeline.recipe import RecipeStep
from llm_foundry.tools.pipeline.run_folder import RunFolder, lock_run
from llm_foundry.tools.pipeline.status import read_statuses
from llm_foundry.tools.pipeline.workers import run_side_by_side

_TABLES = ("scores.jsonl", "scores.csv", "verdicts.jsonl", "verdicts.csv", "verdicts.tex")
_SOURCES = "sources.toml"
_WRITTEN = (*_TABLES, "report.html", _SOURCES)
_WRITTEN_BY_OTHERS = (run_folder.RECORD, MANIFEST)


@dataclass(frozen=True)
class ExperimentOptions:
    """The flags of tools/experiment.py that say how its steps run."""

    command: str
    executor: str = "local"
    runs_per_node: int | None = None
    overwrite: bool = False
    keep: list[str] | None = None


class ExperimentRunner:
    """An experiment's steps, on this machine or as a chain of Slurm jobs."""

    def __init__(self, shared: SharedSteps, options: ExperimentOptions, site: ClusterProfile) -> None:
        self.shared, self.options, self.site = shared, options, site
        self.root, self.grid, self.on_slurm = shared.root, shared.make_grid(), options.executor == "slurm"
        self.steps = [step.with_overwrite() if options.overwrite else step for step in shared.steps.values()]

    def print_plan(self) -> None:
        self._check_folder()
        plan = self._plan()
        if self.on_slurm:
            launch.print_chain(self.site, *self._arrange(plan.pending))
        for name, reason in plan.changed.items():
            print(f"# The output of {name} ({self.grid.name_runs(name)}) goes only with --overwrite: {reason}")
        print(format_costs(self.grid.runs, self.steps, plan.pending, self.site["cluster"]))

    def start(self) -> RunFolder:
        """Submit the jobs, or run the steps to their end."""
        self._check_folder()
        with lock_run(self.root):
            plan = self._plan(refuse_changes=not self.options.overwrite)
            is_on_slurm = self.on_slurm and bool(plan.pending)  # a report alone is not worth a wait in the queue
            run, jobs = self._arrange(plan.pending, is_on_slurm)
            self._remove_conclusions()
            self.grid.write(self.root)
            self.shared.write_links()
            if is_on_slurm:
                launch.submit_chain(self.site, run, jobs)
            else:
                run.write()
                skipped = {step.name for step in run.steps if step.skipped}
                run_side_by_side(run, plan.pending, skipped, self.options.runs_per_node)
                launch.run_here(run, jobs[-1])
        return run

    def run_steps(self, names: Collection[str]) -> None:
        """Do the work of a job that several runs share."""
        if not (run := RunFolder.read(self.root)) or set(names) - self.shared.steps.keys():
            raise UserError(f"{self.shared.experiment.path} has changed since this job was queued. Submit it again.")
        finished = {step.name for step in read_statuses(self.root) if step.state == "finished"}
        steps = [step for step in self.steps if step.name in names and step.name not in finished]
        run_side_by_side(run, steps, finished, self.options.runs_per_node)
        if left := [step.name for step in steps if read_exit_status(run.log(step.name)) != 0]:
            raise FoundryError(f"These steps are not finished: {', '.join(left)}.")

    def _check_folder(self) -> None:
        taken = [name for name in (*_WRITTEN, LADDER_FILE, *_WRITTEN_BY_OTHERS) if (self.root / name).exists()]
        if taken and not (self.root / RECORD).exists():
            raise UserError(f"--output {self.root} holds {taken[0]}, which no experiment wrote. Choose another folder.")

    def _remove_conclusions(self) -> None:
        """Other commands read these, and must not find those of earlier settings. The report writes them anew."""
        if earlier := ExperimentGrid.read(self.root):
            if earlier.ladder:
                (self.root / LADDER_FILE).unlink(missing_ok=True)
            if any(run.is_proxy for run in earlier.runs):
                (self.root / _SOURCES).unlink(missing_ok=True)

    def _plan(self, refuse_changes: bool = False) -> RecipePlan:
        """A mistake is refused before anything runs, but a step that has failed before does not hold up the others."""
        earlier = RunFolder.read(self.root)
        failed = {step.name for step in self.steps if earlier and read_exit_status(earlier.log(step.name))}
        try:
            plan = plan_steps(self.steps, self.options.keep or (), may_fail=failed)
            if refuse_changes:
                plan.refuse_changes()
        except UserError as error:
            names = "|".join(map(re.escape, self.shared.steps))
            named = re.sub(rf"(?<!/)({names})(?=:)", lambda it: f"{it[0]} ({self.grid.name_runs(it[0])})", str(error))
            raise UserError(named) from None
        self._warn_of_equal_runs()
        return plan

    def _warn_of_equal_runs(self) -> None:
        first = {tuple(run.steps): run for run in reversed(self.grid.runs)}
        if run := next((run for run in self.grid.runs if first[tuple(run.steps)] is not run), None):
            log.warning(f"The runs '{first[tuple(run.steps)]}' and '{run}' are one: no step uses what they differ in.")

    def _arrange(self, pending: list[RecipeStep], on_slurm: bool = True) -> tuple[RunFolder, list[RecipeStep]]:
        """Return the record of all steps, and what is started for them. The last of that is the report."""
        argv = [str(self.shared.experiment.path), "--output", str(self.root), *["--overwrite"] * self.options.overwrite]
        per_node = self.options.runs_per_node or 1
        nodes = share_nodes(self.grid.runs, pending, per_node, argv) if on_slurm and per_node > 1 else []
        node_of = {step.name: node.name for node, steps in nodes for step in steps}
        added = [node for node, _ in nodes]
        jobs = order_jobs([step for step in pending if step.name not in node_of] + added, node_of)
        added.append(make_report_step(self.root, jobs))
        run = launch.make_run_folder(self.root, self.options.command, self.steps + added, pending + added, on_slurm)
        job_names = {step.name: step.job_name for step in run.steps}
        records = [replace(step, job_name=job_names[node_of.get(step.name, step.name)]) for step in run.steps]
        return replace(run, steps=records), [*jobs, added[-1]]
