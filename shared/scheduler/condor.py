"""Submits one script as one HTCondor job."""

import math
import shlex
import shutil
import subprocess
from pathlib import Path

from llm_foundry.shared.scheduler.job_files import JobCommand
from llm_foundry.shared.scheduler.job_logs import UNFINISHED
from llm_foundry.shared.scheduler.profile import SHELL, ClusterProfile
from llm_foundry.shared.scheduler.resources import Allocation
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.install import ROOT
from llm_foundry.shared.utils.logs import log


def submit_to_condor(
    site: ClusterProfile, allocation: Allocation, command: JobCommand, name: str, dry_run: bool
) -> None:
    description, script = _job_files(site, allocation, command, name)
    if dry_run:
        print(description + "".join(f"# {line}\n" for line in [f"---- {name}.sh", *script.splitlines()]), end="")
        return
    if not shutil.which("condor_submit"):
        raise UserError("condor_submit is not on PATH. Run this on the cluster's login node.")
    if hidden := [path for path in (Path.cwd(), ROOT) if path.resolve().is_relative_to(Path.home().resolve())]:
        raise UserError(f"Jobs cannot see {hidden[0]}, which is in your home. Work below {site['workspace']}.")
    folder = Path.home() / "llm-foundry-jobs"  # HTCondor takes jobs from home, which its containers cannot see
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.sub").write_text(description)
    (folder / f"{name}.sh").write_text(script)
    (folder / f"{name}.sh").chmod(0o755)
    if subprocess.call(["condor_submit", f"{name}.sub"], cwd=folder):
        raise UserError(f"HTCondor refused {folder / name}.sub, for the reason above.")
    log.info(f"The job's log will be in {site['workspace']}/logs, under its cluster number.")


def _job_files(site: ClusterProfile, allocation: Allocation, command: JobCommand, name: str) -> tuple[str, str]:
    """Return HTCondor's submit file, and the script NAME.sh that it runs."""
    if command.secrets():
        raise UserError("An argument holds a credential, and HTCondor would show it to other users.")
    hours = math.ceil(allocation.time / 3600)
    lines = [
        f"executable = {name}.sh",
        "arguments = $(ClusterId)",
        *(f"{kind} = {name}-$(ClusterId).{kind}" for kind in ("output", "error", "log")),
        "should_transfer_files = YES",
        'transfer_output_files = ""',
        f"request_cpus = {allocation.cpus}",
        f"request_memory = {allocation.memory} MB",
        "request_disk = 40 GB",  # for the unpacked environment
        *([f"request_gpus = {allocation.gpus}", *site["condor_gpu_lines"].split(";")] if allocation.gpus else []),
        *site["condor_lines"].split(";"),
        f"+MaxRuntimeHours = {hours}",
        f'environment = "LLM_FOUNDRY_JOB_SECONDS={hours * 3600}"',
        f"on_exit_remove = ExitCode =!= {UNFINISHED} || NumJobStarts > {site['max_requeues'] or 0}",
        *([f"notify_user = {site['mail']}", "notification = Error"] if site["mail"] else []),
        "queue",
    ]
    starter = f'{shlex.quote(str(SHELL / "condor-job.sh"))} "$1"'
    script = f"#!/bin/bash -l\n{command.shell(site, starter)}"  # a login shell reads the site's /etc/profile
    return "".join(f"{line.strip()}\n" for line in lines if line.strip()), script
