"""This process's rank and device, and agreement among the ranks on small host values."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from llm_foundry.shared.errors import FoundryError, UserError, first_line
from llm_foundry.shared.logs import log

T = TypeVar("T")

_PATIENCE = timedelta(hours=2)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting")


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None
    """Gloo, so that its collectives never wait for a GPU."""
    patient_group: Any = None
    saving_group: Any = None
    """For the thread that writes checkpoints, whose collectives must not mix with the loop's."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def patiently(self) -> "World":
        """The same world, for where a rank may rightly be long at its files."""
        return replace(self, host_group=self.patient_group)

    def sum(self, *values: float) -> list[float]:
        """Add up each value over the ranks."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, group=self.host_group)
        return totals.tolist()

    def any(self, holds: bool) -> bool:
        return self.sum(holds)[0] > 0

    def wait_for_all(self) -> None:
        self.patiently.any(False)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values


def launched_as() -> tuple[int, int, int]:
    """Return the rank, the number of ranks and the rank on this node, as torchrun or srun gave them."""
    # Not SLURM_NTASKS: a batch script has that too, when it starts a single process without srun.
    for names in (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
        if names[1] in os.environ:
            rank, size, local_rank = (int(os.environ.get(name, 0)) for name in names)
            return rank, size, local_rank
    return 0, 1, 0


@contextmanager
def joined_world(use_cpu: bool, timeout_seconds: int) -> Iterator[World]:
    rank, size, local_rank = launched_as()
    device = _device(use_cpu, local_rank)
    if size == 1:
        yield World(device)
        return
    ours = not dist.is_initialized()
    if ours:
        _find_first_node()
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds), rank=rank, world_size=size)
    level = log.level
    log.setLevel(level if rank == 0 else logging.ERROR)
    try:
        timeouts = (timedelta(seconds=timeout_seconds), _PATIENCE, _PATIENCE)
        yield World(device, rank, size, *(dist.new_group(backend="gloo", timeout=timeout) for timeout in timeouts))
    except RuntimeError as error:
        if _LOST_PEER.search(str(error)):
            raise FoundryError(
                f"Rank {rank} lost another rank ({first_line(error)[:200]}). "
                "The same command continues from the newest checkpoint."
            ) from None
        raise
    finally:
        log.setLevel(level)
    if ours:  # only after success: with a rank gone, this would wait for it
        dist.destroy_process_group()


def _device(use_cpu: bool, local_rank: int) -> torch.device:
    if use_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    bound_by_slurm = visible == 1 and "LOCAL_RANK" not in os.environ  # each task sees its own GPU alone
    if local_rank >= visible and not bound_by_slurm:
        raise UserError(f"This node has {visible} visible GPU(s), but more ranks. Start one rank for each GPU.")
    torch.cuda.set_device(device := torch.device("cuda", 0 if bound_by_slurm else local_rank))
    return device


def _find_first_node() -> None:
    """Say where the ranks meet, which torchrun does itself and srun does not."""
    if "MASTER_ADDR" not in os.environ:
        if not (nodes := os.environ.get("SLURM_STEP_NODELIST")) or not shutil.which("scontrol"):
            raise UserError("The ranks do not know where to meet. Set MASTER_ADDR to the name of the first node.")
        names = subprocess.run(["scontrol", "show", "hostnames", nodes], capture_output=True, text=True, check=True)
        os.environ["MASTER_ADDR"] = names.stdout.split()[0]
    # Below the ephemeral ports, and different for jobs that share a node.
    os.environ.setdefault("MASTER_PORT", str(20_000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10_000))
