"""What an array stage asks of Slurm: for each task, and for the small job that follows each array."""

from llm_foundry.shared.errors import UserError
from llm_foundry.shared.flags import Request
from llm_foundry.shared.launching.resources import Allocation
from llm_foundry.shared.launching.single_job import slurm_site
from llm_foundry.shared.launching.site import Site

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
