"""--executor slurm: a phase becomes job arrays, followed by a small job that runs the stage's command again.

That job finds the phase done, and starts the next one or writes the manifest. Nothing has to stay alive in
between, on a login node or in an allocation. A job that hands the work on also hands on the jobs that wait for it.
"""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from datatrove.executor.slurm import SlurmPipelineExecutor

from llm_foundry.shared.executors.batch import WorkBatch, quiet_datatrove
from llm_foundry.shared.executors.options import TaskOptions
from llm_foundry.shared.executors.serialization import PickledAsStock, count_tasks, shared_step
from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.scheduler.job_files import (
    JobCommand,
    SbatchOptions,
    log_options,
    render_sbatch,
    resource_options,
    submit,
)
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import allocate
from llm_foundry.shared.scheduler.submit import (
    ARRAY_TASK,
    FOLLOW_UP,
    FOLLOW_UP_LOG,
    follow_up_request,
    load_array_profile,
    unique_job_name,
)
from llm_foundry.shared.stages.output_dir import WORK, OutputDir
from llm_foundry.shared.stages.runner import HandedToSlurm
from llm_foundry.shared.stages.status import Attempt, Phase
from llm_foundry.shared.utils.errors import FoundryError, UserError
from llm_foundry.shared.utils.logs import log

_FOLLOWS = "LLM_FOUNDRY_FOLLOWS"


def run(batch: WorkBatch[Any], options: TaskOptions) -> None:
    root, attempt = batch.root, Attempt.read(batch.root)
    assert attempt is not None  # the stage has begun
    if attempt.phase == batch.phase and (finished := Phase.read(root)):
        raise finished.error(root)
    site = load_array_profile(options.cluster)
    if not slurm.is_installed():
        raise UserError("sbatch is not on PATH. Run --executor slurm on a Slurm cluster's login node.")
    # The jobs of one command keep one name, also from one cycle of a crawl to the next.
    inherited = os.environ.get(_FOLLOWS) == os.environ.get("SLURM_JOB_NAME", "")
    name = os.environ[_FOLLOWS] if inherited else unique_job_name(Path(options.script).stem)
    of_tasks = resource_options(site, allocate(site, options.request(), ARRAY_TASK)) | {"job-name": name}
    of_follower = resource_options(site, allocate(site, follow_up_request(options.request()), FOLLOW_UP))
    size = int(site["max_array_size"] or 0) or slurm.max_array_size()
    if not size:
        raise UserError("This Slurm has job arrays turned off. Submit the command as one job, with tools/submit.py.")

    tasks, step = count_tasks(batch, options), shared_step(batch, options)
    logs = [f"logs/slurm/{batch.phase}-{number // size}-{number % size}.log" for number in range(tasks)]
    OutputDir(root).own([*logs, FOLLOW_UP_LOG])
    batch.assign_tasks(tasks, logs.__getitem__)
    replace(attempt, job_name=name, phase=batch.phase).write(root)  # first, so that no job is ever off the books

    arrays: list[str] = []
    try:
        for number, first in enumerate(range(0, tasks, size)):
            lines = of_tasks | log_options(root / f"logs/slurm/{batch.phase}-{number}")
            lines["output"] = f"{lines['output']}-%a.log"
            launcher = _Launcher(site, lines, list(range(first, min(first + size, tasks))))
            # A throttle holds for one array, so several take turns.
            after = arrays[-1] if arrays and options.workers else None
            books = root.resolve() / WORK / "executor" / f"{batch.phase}-{number}"
            arrays.append(_ArrayExecutor(launcher, step, tasks, options.workers, books, after).submit())
    except BaseException:
        slurm.cancel(arrays)
        raise
    log.info(f"{batch.phase}: submitted {tasks} task(s) as job {', '.join(arrays)}")

    def follow() -> None:
        lines = of_follower | log_options(root / FOLLOW_UP_LOG) | {"job-name": name, "no-requeue": None}
        words = [*options.words, *([] if inherited else ["--no-wait"])]
        # afterany, so that it also runs to say which task failed.
        command = JobCommand(options.script, words, variables={_FOLLOWS: name})
        follower = submit(site, lines, command, f"--dependency=afterany:{':'.join(arrays)}")
        if options.wait:
            _wait(root, name)
        else:
            slurm.transfer_dependents(follower)
            log.info(f"Job {follower} will go on from there. To watch: foundry status {root}")

    raise HandedToSlurm(follow)


def _wait(root: Path, name: str) -> None:
    slurm.wait_for([name])
    if attempt := Attempt.read(root):  # a finished stage has none
        if attempt.failure:
            raise attempt.failure.error()
        raise FoundryError(f"The jobs have ended, and {root} is not finished. See {root / FOLLOW_UP_LOG}.")


@dataclass(frozen=True)
class _Launcher:
    site: ClusterProfile
    options: SbatchOptions
    ranks: list[int]


class _ArrayExecutor(PickledAsStock, SlurmPipelineExecutor):
    """One array, in our job file.

    The stock file breaks on a space in a path and loads no stack, and the last of several stock arrays has surplus
    jobs.
    """

    def __init__(
        self, launcher: _Launcher, step: Any, tasks: int, workers: int | None, books: Path, after: str | None
    ) -> None:
        self.launcher = launcher
        super().__init__(
            [step],
            tasks,
            time="",
            partition="",
            workers=workers or -1,
            logging_dir=str(books),
            max_array_size=len(launcher.ranks),
            depends_job_id=after,
            run_on_dependency_fail=True,
            skip_completed=False,
            requeue_signals=None,
        )

    def submit(self) -> str:
        def launch(_job_file: str, _id_reader: Any, *flags: str) -> str:
            # With datatrove's --export, Slurm would start a login shell for every task to get its environment.
            kept = [flag for flag in flags if not flag.startswith("--export")]
            return submit(self.launcher.site, *self._job(), *kept)

        with quiet_datatrove(), patch("datatrove.executor.slurm.launch_slurm_job", launch):
            self.launch_job()
        return str(self.job_id)

    def get_incomplete_ranks(self, *_: Any) -> list[int]:
        return self.launcher.ranks

    def _job(self) -> tuple[SbatchOptions, JobCommand]:
        # -P keeps files in the working folder from hiding modules.
        words = ["-m", "datatrove.tools.launch_pickled_pipeline", self.logging_dir.resolve_paths("executor.pik")]
        array = f"0-{len(self.launcher.ranks) - 1}" + (f"%{self.workers}" if self.workers > 0 else "")
        return self.launcher.options | {"array": array, "requeue": None}, JobCommand("-P", words)

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        return render_sbatch(self.launcher.site, *self._job())

    def launch_merge_stats(self) -> None:
        """The manifest has the counts."""
