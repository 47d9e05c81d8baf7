"""Running a recipe's steps: one after the other in this process, or as a chain of Slurm jobs.

A step that continues after its time limit gets as much of its `time` as the site allows. In containers, a step with
`array` runs as one job. So does one without GPUs under `whole_nodes`, with as many workers as fit on a node.
"""

import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.scheduler.arrays import FOLLOW_UP, TASK, allocate_tasks, follow_up_request, load_array_profile
from llm_foundry.shared.scheduler.environment import count_gpus, get_job_dir
from llm_foundry.shared.scheduler.job_files import (
    JobCommand,
    JobTemplate,
    SbatchOptions,
    render_sbatch,
    requeue_option,
    submit,
)
from llm_foundry.shared.scheduler.job_logs import EXIT_LINE, UNFINISHED, redirect_log
from llm_foundry.shared.scheduler.profile import SHELL, ClusterProfile
from llm_foundry.shared.scheduler.resources import Allocation, ResourceRequest, allocate, shorten
from llm_foundry.shared.scheduler.submit import build_job_options, make_job_name
from llm_foundry.shared.stages.manifest import STATE_DIR, find_manifest
from llm_foundry.shared.stages.status import rerun_command
from llm_foundry.shared.utils.errors import UserError, make_error
from llm_foundry.shared.utils.files import digest, get_cache_dir
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log, log_to_file
from llm_foundry.tools.pipeline.offline import list_login_steps
from llm_foundry.tools.pipeline.recipe import RecipeStep
from llm_foundry.tools.pipeline.run_folder import RunFolder, StepRecord


def make_run_folder(
    root: Path, command: str, steps: list[RecipeStep], pending: Iterable[RecipeStep], on_slurm: bool
) -> RunFolder:
    names = {step.name for step in pending}
    records = [
        StepRecord(
            step.name,
            os.path.relpath(step.output, root) if step.output else None,
            [] if step.after_any else sorted(step.after),
            skipped=step.name not in names,
            job_name=make_job_name(step.name) if on_slurm and step.name in names else None,
        )
        for step in steps
    ]
    return RunFolder(root, rerun_command(command), os.getcwd(), records)


def download(steps: list[RecipeStep], again: bool = True) -> None:
    """Fetch what the steps need on offline nodes. Without `again`, pass over those for which that was done."""
    for step in steps:
        done = get_cache_dir() / "downloaded" / digest([step.script.name, step.argv])
        if step.script.takes("--download-only") and (again or not done.exists()):
            _run(replace(step, argv=[*step.argv, "--download-only"]), "task")
            done.parent.mkdir(parents=True, exist_ok=True)
            done.touch()


def run_here(run: RunFolder, step: RecipeStep) -> None:
    """Run a step, and end this process as the step does unless it finishes."""
    if status := run_logged(run, step):
        how = "stopped before its end" if status == UNFINISHED else "failed"
        raise make_error(f"The step {step.name} {how}. The same command continues from there.", status)


def run_logged(run: RunFolder, step: RecipeStep) -> int:
    """Run a step, and return the exit status with which its log ends."""
    path, status = run.log(step.name), 1
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with log_to_file(path):
            try:
                _run(step, JobTemplate.of(step.script.name).mode)
                stopped = step.output and (step.output / STATE_DIR).exists() and find_manifest(step.output) is None
                status = UNFINISHED if stopped else 0
            except SystemExit as failure:  # the script has logged why, which a traceback would bury
                status = int(failure.code or 0)
    finally:
        with path.open("a") as file:
            file.write(f"{EXIT_LINE}{status}\n")
    return status


def _run(step: RecipeStep, mode: str) -> None:
    gpus, nodes = (count_gpus(), int(os.environ.get("SLURM_JOB_NUM_NODES", 1))) if mode == "ranks" else (0, 1)
    environment = os.environ | slurm.get_venv_variables() | step.variables
    if nodes > 1 or "LLM_FOUNDRY_VENV" in step.variables:
        starter = ["bash", str(SHELL / "job.sh"), mode]
        environment |= {"LLM_FOUNDRY_NESTED": "yes"} if get_job_dir() else {}
    elif gpus > 1:
        starter = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        starter += ["--nproc-per-node", str(gpus), "--"]
    elif step.variables:
        starter = [sys.executable]
    else:
        step.script.run(*step.argv)
        return
    log.info(f"$ {step.script.show(step.argv)}")
    argv = [*starter, str(ROOT / step.script.name), *step.argv]
    with subprocess.Popen(argv, env=environment, stderr=subprocess.PIPE, text=True, errors="replace") as process:
        for line in process.stderr or ():
            print(line, end="", file=sys.stderr, flush=True)
            log.debug(line.rstrip())  # for the step's log file
    if status := process.returncode:
        raise SystemExit(status if status > 0 else 128 - status)


def _job(site: ClusterProfile, step: RecipeStep, name: str) -> tuple[SbatchOptions, JobCommand]:
    template = JobTemplate.of(step.script.name)
    command = JobCommand(step.script.name, step.argv, template.mode, step.variables)
    try:
        if step.array and site["whole_nodes"] == "yes" and not step.request.gpus:
            step = _fill_one_node(site, step, step.array)
            command = replace(command, argv=step.argv)
        if not step.array or site.in_containers:
            request = replace(step.request, **_whole_step(step))
            request = shorten(site, request, template.usual) if template.continues else request
            return build_job_options(site, template, request, name), command
        # To refuse it before it is queued.
        allocate_tasks(load_array_profile(site["cluster"]), step.request, step.array)
        argv = [*step.argv, "--executor", "slurm", "--no-wait", "--tasks", str(step.array)]
        argv += replace(step.request, gpus=step.request.gpus or None).to_argv()
        lines = build_job_options(site, JobTemplate(usual=FOLLOW_UP), follow_up_request(step.request), name)
        return lines | requeue_option(site, False), replace(command, argv=argv)
    except UserError as error:
        raise UserError(f"{step.name}: {error}") from None


def _fill_one_node(site: ClusterProfile, step: RecipeStep, tasks: int) -> RecipeStep:
    """Turn an array, of which each task would hold a whole node, into one job with as many workers as fit."""
    cpus, memory = step.request.cpus or TASK.cpus, step.request.memory or TASK.memory
    wanted = Allocation(cpus=tasks * cpus, memory=tasks * memory)
    node = allocate(site, ResourceRequest(step.request.partition), wanted)
    workers = max(1, min(node.cpus // cpus, node.memory // memory))
    argv = step.argv if "--workers" in step.argv else [*step.argv, "--workers", str(workers)]
    request = replace(step.request, gpus=0, cpus=workers * cpus, memory=workers * memory)
    return replace(step, argv=argv, request=request, array=None)


def _whole_step(step: RecipeStep) -> dict[str, None]:
    """An array's CPUs and memory are one task's, and too few for one job that does the work of all."""
    return {"cpus": None, "memory": None} if step.array else {}


def _list_login_steps(site: ClusterProfile, pending: list[RecipeStep]) -> list[RecipeStep]:
    return list_login_steps(pending) if site["offline"] == "yes" else []


def print_chain(site: ClusterProfile, run: RunFolder, pending: list[RecipeStep]) -> None:
    here = _list_login_steps(site, pending)
    names = {step.name for step in pending if step not in here}
    for step in pending:
        if step in here:
            print(f"# ---- {step.name}, on this login node, since compute nodes are offline\n")
            continue
        options, command = _job(site, step, step.name)
        after = ", after " + ", ".join(sorted(step.after & names)) if step.after & names else ""
        options["output"] = str(run.log(step.name))
        print(f"# ---- {step.name}{after}\n{render_sbatch(site, options, command)}")


def wait_for_chain(run: RunFolder) -> None:
    while slurm.find_jobs(run.all_job_names()):  # an array step's jobs get their name when it starts
        slurm.wait_for(run.all_job_names())


def submit_chain(site: ClusterProfile, run: RunFolder, pending: list[RecipeStep]) -> None:
    """Submit all steps or none. At an offline site, first do here what needs the internet."""
    names = {step.name: str(step.job_name) for step in run.steps}
    here = _list_login_steps(site, pending)
    jobs = [(step, *_job(site, step, names[step.name])) for step in pending if step not in here]
    run.write()
    for step in here:
        log.info(f"{step.name} runs on this login node, since compute nodes are offline.")
        run_here(run, step)
    if site["offline"] == "yes":
        download([step for step, *_ in jobs], again=False)
    ids: dict[str, str] = {}
    held = []
    try:
        for step, options, command in jobs:
            # The first are held until the last is in: an array step passes on only the dependents that exist.
            needs = ":".join(ids[name] for name in sorted(step.after) if name in ids)
            kind = "afterany" if step.after_any else "afterok"
            order = [f"--dependency={kind}:{needs}", "--kill-on-invalid-dep=yes"] if needs else ["--hold"]
            ids[step.name] = submit(site, options | redirect_log(run.log(step.name)), command, *order)
            held += [] if needs else [ids[step.name]]
        slurm.release(held)
    except BaseException:
        slurm.cancel(ids.values())
        raise
    for name, job in ids.items():
        log.info(f"{name}: job {job}")
