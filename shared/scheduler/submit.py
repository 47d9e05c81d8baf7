"""Submits one script as one Slurm job.

Templates do not name --requeue, which some sites refuse. A job that can continue gets it here unless `requeue = no`,
and is submitted without it if Slurm refuses.
"""

import uuid
from pathlib import Path

from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.scheduler.job_files import (
    JobCommand,
    JobTemplate,
    SbatchOptions,
    requeue_option,
    submit,
    to_sbatch_options,
)
from llm_foundry.shared.scheduler.job_logs import read_exit_status, tail_log
from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import ResourceRequest, allocate
from llm_foundry.shared.utils.errors import FoundryError, UserError, make_error
from llm_foundry.shared.utils.logs import log


def load_slurm_profile(cluster: str | None) -> ClusterProfile:
    site = ClusterProfile.load(cluster)
    if site["scheduler"] != "slurm":
        raise UserError(f"{site['name']} has no Slurm. Submit the command as one job, with tools/submit.py.")
    return site


def make_job_name(label: str) -> str:
    """Return a job name by which the queue can be searched."""
    return f"{''.join(char if char.isalnum() else '_' for char in label)}-{uuid.uuid4().hex[:8]}"


def build_job_options(
    site: ClusterProfile, template: JobTemplate, request: ResourceRequest, name: str
) -> SbatchOptions:
    usual, allocation = template.usual, allocate(site, request, template.usual)
    has_workers = usual.cpus > 1 and not allocation.gpus and request.memory is None
    if has_workers and (fitting := allocation.memory * usual.cpus // usual.memory) < allocation.cpus - 1:
        log.warning(f"A node's memory may be enough for only {fitting} workers. If it runs out, give fewer --cpus.")
    resources = to_sbatch_options(site, allocation)
    output = f"{slurm.escape_log_path(Path.cwd())}/slurm-%x-%j.out"
    requeue = requeue_option(site, True) if template.continues else {}
    return template.options | resources | requeue | {"job-name": name, "output": output}


def submit_and_wait(site: ClusterProfile, options: SbatchOptions, command: JobCommand, wait: bool) -> str:
    """Submit a job and return its id. With `wait`, also wait for it, and fail as it does."""
    job = submit(site, options, command)
    name = str(options["job-name"])
    path = Path(f"slurm-{name}-{job}.out")
    log.info(f"Submitted job {job}. Its log will be {path}")
    if wait:
        slurm.wait_for([name])
        if (status := read_exit_status(path)) != 0:
            message = "\n  ".join([f"Job {job} failed. {path} ends:", *tail_log(path)])
            raise make_error(message, status or FoundryError.exit_code)
    return job
