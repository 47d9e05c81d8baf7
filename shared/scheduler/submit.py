"""One script as one Slurm job."""

import uuid
from pathlib import Path

from llm_foundry.shared.scheduler import slurm
from llm_foundry.shared.scheduler.job_files import (
    Command,
    Options,
    Template,
    exit_status,
    log_end,
    resource_options,
    submit,
)
from llm_foundry.shared.scheduler.profile import Site
from llm_foundry.shared.scheduler.request import Request
from llm_foundry.shared.scheduler.resources import Allocation, allocate
from llm_foundry.shared.utils.errors import FoundryError, UserError, error_with_code
from llm_foundry.shared.utils.logs import log


def slurm_site(cluster: str | None) -> Site:
    site = Site.load(cluster)
    if site["scheduler"] != "slurm":
        raise UserError(f"{site['name']} has no Slurm. Submit the command as one job, with tools/submit.py.")
    return site


def unique_name(label: str) -> str:
    """Return a job name by which the queue can be searched."""
    return f"{''.join(char if char.isalnum() else '_' for char in label)}-{uuid.uuid4().hex[:8]}"


def job_options(site: Site, template: Template, request: Request, name: str) -> Options:
    resources = resource_options(site, allocate(site, request, template.usual))
    output = f"{slurm.log_pattern(Path.cwd())}/slurm-%x-%j.out"
    return template.options | resources | {"job-name": name, "output": output}


def submit_and_follow(site: Site, options: Options, command: Command, wait: bool) -> str:
    """Submit a job and return its id. With `wait`, also wait for it, and fail as it does."""
    job = submit(site, options, command)
    name = str(options["job-name"])
    path = Path(f"slurm-{name}-{job}.out")
    log.info(f"Submitted job {job}. Its log will be {path}")
    if wait:
        slurm.wait_for([name])
        if (status := exit_status(path)) != 0:
            message = "\n  ".join([f"Job {job} failed. {path} ends:", *log_end(path)])
            raise error_with_code(message, status or FoundryError.exit_code)
    return job


TASK = Allocation(time=8 * 3600, memory=4 << 10)
FOLLOWER = Allocation(time=3600, memory=8 << 10)
FOLLOWER_LOG = "logs/slurm/stage.log"


def array_site(cluster: str | None) -> Site:
    site = slurm_site(cluster)
    if site.in_containers:
        raise UserError("Jobs in containers cannot submit others, as --executor slurm needs. Use tools/submit.py.")
    return site


def follower_request(of_tasks: Request) -> Request:
    return Request(partition=None if of_tasks.gpus else of_tasks.partition)
