"""What an array stage asks of Slurm: for each task, and for the small job that follows each array.

A --time above the site's limit is cut to it, since tasks continue. Unless a partition is named, arrays avoid those that
run fewer of a user's jobs at once than the array would. More tasks than Slurm's MaxArraySize become several arrays.
"""

from llm_foundry.shared.scheduler.profile import ClusterProfile
from llm_foundry.shared.scheduler.resources import Allocation, ResourceRequest, allocate, count_jobs_at_once, shorten
from llm_foundry.shared.scheduler.submit import load_slurm_profile
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.logs import log

TASK = Allocation(time=8 * 3600, memory=4 << 10)
FOLLOW_UP = Allocation(time=3600, memory=8 << 10)
FOLLOW_UP_LOG = "logs/slurm/stage.log"


def load_array_profile(cluster: str | None) -> ClusterProfile:
    site = load_slurm_profile(cluster)
    if site.in_containers:
        raise UserError("Jobs in containers cannot submit others, as --executor slurm needs. Use tools/submit.py.")
    return site


def allocate_tasks(site: ClusterProfile, asked: ResourceRequest, at_once: int) -> Allocation:
    """Return what each task gets, on a partition that runs `at_once` of them if there is one."""
    allocation = allocate(site, shorten(site, asked, TASK, at_once), TASK)
    if (most := count_jobs_at_once(site, allocation.partition)) < at_once:
        log.warning(
            f"The partition {allocation.partition} runs {most} job(s) of a user at once, so the tasks take turns."
        )
    return allocation


def follow_up_request(of_tasks: ResourceRequest) -> ResourceRequest:
    return ResourceRequest(partition=None if of_tasks.gpus else of_tasks.partition)
