"""The environment that torchrun and Slurm give a process: its rank, its CPUs and its GPUs."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_foundry.shared.scheduler.slurm import expand_nodelist
from llm_foundry.shared.utils.errors import UserError

NVIDIA_DEVICE = Path("/dev/nvidiactl")


def get_rank_info() -> tuple[int, int, int]:
    """Return the rank, the number of ranks and the rank on this node, as torchrun or srun gave them."""
    # Not SLURM_NTASKS: a batch script has that too, when it starts a single process without srun.
    for names in (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
        if names[1] in os.environ:
            rank, size, local_rank = (int(os.environ.get(name, 0)) for name in names)
            return rank, size, local_rank
    return 0, 1, 0


def set_master_address() -> tuple[str, int]:
    """Set MASTER_ADDR and MASTER_PORT, which torchrun and the templates do themselves and a bare srun does not."""
    if "MASTER_ADDR" not in os.environ:
        if not (nodes := os.environ.get("SLURM_STEP_NODELIST")) or not shutil.which("scontrol"):
            raise UserError("The ranks do not know where to meet. Set MASTER_ADDR to the name of the first node.")
        os.environ["MASTER_ADDR"] = expand_nodelist(nodes)[0]
    # Below the ephemeral ports, and different for jobs that share a node.
    os.environ.setdefault("MASTER_PORT", str(20_000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10_000))
    return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])


def get_job_dir() -> Path | None:
    """Return the folder that shared/shell/job.sh made for this job, and removes at its end."""
    return Path(name) if (name := os.environ.get("LLM_FOUNDRY_JOB_FOLDER")) else None


def count_gpus() -> int:
    """Return the GPUs that this job was given, or outside a job those of the machine."""
    given = get_allocated_gpus()
    return len(list(NVIDIA_DEVICE.parent.glob("nvidia[0-9]*"))) if given is None else given


def get_allocated_gpus() -> int | None:
    """Return how many GPUs a scheduler or the user allows this process. None if nobody has said."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return 0 if visible in ("", "-1", "NoDevFiles") else len(visible.split(","))
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) if "SLURM_JOB_ID" in os.environ else None


def unusable_gpu_error(built_for_cuda: str | None) -> str | None:
    """Return why a job whose torch finds no GPU must fail, or None if there is no GPU to be had."""
    if get_allocated_gpus() and (built_for_cuda or NVIDIA_DEVICE.exists()):
        host, build = socket.gethostname(), describe_build(built_for_cuda)
        return f"This job has GPUs on {host}, but torch ({build}) cannot use them. tools/doctor.py says why."
    return None


def describe_build(built_for_cuda: str | None) -> str:
    return f"built for CUDA {built_for_cuda}" if built_for_cuda else "a CPU build"


def count_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A site need not bind jobs to their CPUs. HTCondor tells a job its share through OpenMP's variable.
    share = "OMP_NUM_THREADS" if "_CONDOR_JOB_AD" in os.environ else "SLURM_CPUS_ON_NODE"
    return min(cpus, int(os.environ.get(share) or cpus))


def find_free_port(host: str = "127.0.0.1") -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


@contextmanager
def set_environ(**values: str) -> Iterator[None]:
    """Set environment variables, and restore the whole environment at the end of the block."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
