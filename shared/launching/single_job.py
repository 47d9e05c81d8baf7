"""One script as one Slurm job."""

import argparse
import uuid
from pathlib import Path

from llm_foundry.shared.errors import FoundryError, UserError, error_with_code
from llm_foundry.shared.flags import Request, options
from llm_foundry.shared.launching import slurm
from llm_foundry.shared.launching.job_files import (
    Command,
    Options,
    Template,
    exit_status,
    log_end,
    resource_options,
    submit,
)
from llm_foundry.shared.launching.resources import allocate
from llm_foundry.shared.launching.site import Site
from llm_foundry.shared.logs import log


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


def sent_to_slurm(args: argparse.Namespace) -> bool:
    """Serve --executor for a stage that is one task. Tell whether a job of its own took the work."""
    if args.executor == "local" or args.dry_run or getattr(args, "download_only", False):
        return False
    if args.executor != "slurm":
        log.info(f"This stage is one task, so it runs here and not on {args.executor}.")
        return False
    site, name = slurm_site(args.cluster), unique_name(Path(args.script).stem)
    command = Command(args.script, [*args.words, "--executor", "local"])
    job_lines = job_options(site, Template.of(args.script), options(Request, args), name)
    job = submit_and_follow(site, job_lines, command, args.wait)
    if not args.wait:
        slurm.pass_on_dependents(job)
    return True
