"""Process groups: this process's rank and device, and collectives on small host values."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from llm_foundry.shared.scheduler import environment
from llm_foundry.shared.training.openmp import spin_only_when_idle
from llm_foundry.shared.utils.errors import FoundryError, UserError, first_line
from llm_foundry.shared.utils.logs import log

T = TypeVar("T")

_LONG_TIMEOUT = timedelta(hours=2)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Timed out waiting")


@dataclass(frozen=True)
class World:
    """This process's device and rank, and the gloo groups over all ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    host_group: Any = None
    """Gloo, so that its collectives never wait for a GPU."""
    long_timeout_group: Any = None
    saving_group: Any = None
    """For the thread that writes checkpoints, whose collectives must not mix with the loop's."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, *values: float, long_timeout: bool = False) -> list[float]:
        """Add up each value over the ranks. `long_timeout` is for where a rank may rightly be long at its files."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, group=self.long_timeout_group if long_timeout else self.host_group)
        return totals.tolist()

    def any(self, flag: bool, long_timeout: bool = False) -> bool:
        return self.sum(flag, long_timeout=long_timeout)[0] > 0

    def barrier(self) -> None:
        self.any(False, long_timeout=True)

    def all_gather(self, value: T, long_timeout: bool = False) -> list[T]:
        """Return every rank's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.long_timeout_group if long_timeout else self.host_group)
        return values

    def find_first(self, value: T | None) -> T | None:
        """Return the value of the first rank that has one. If none has, it costs one small all-reduce."""
        if not self.any(value is not None):
            return None
        return next(each for each in self.all_gather(value) if each is not None)

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, which may be large and long in coming."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.long_timeout_group)
        return values[0]


@contextmanager
def init_world(use_cpu: bool, timeout_seconds: int) -> Iterator[World]:
    """Select this rank's device, and set up the process groups for the block."""
    rank, size, local_rank = environment.get_rank_info()
    device = _select_device(use_cpu, local_rank)
    if folder := environment.get_job_dir():  # ranks that compile into one cache corrupt it on a shared file system
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / f"triton-{rank}"))
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / f"inductor-{rank}"))
    ranks = nullcontext(World(device)) if size == 1 else _open_process_groups(device, rank, size, timeout_seconds)
    with spin_only_when_idle(), ranks as world:
        yield world


@contextmanager
def _open_process_groups(device: torch.device, rank: int, size: int, timeout_seconds: int) -> Iterator[World]:
    ours = not dist.is_initialized()
    if ours:
        environment.set_master_address()
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds), rank=rank, world_size=size)
    level = log.level
    log.setLevel(level if rank == 0 else logging.ERROR)
    try:
        timeouts = (timedelta(seconds=timeout_seconds), _LONG_TIMEOUT, _LONG_TIMEOUT)
        yield World(device, rank, size, *(dist.new_group(backend="gloo", timeout=timeout) for timeout in timeouts))
    except RuntimeError as error:
        if _LOST_PEER.search(str(error)):
            advice = "The same command continues from the newest checkpoint."
            raise FoundryError(f"Rank {rank} lost another rank ({first_line(error)[:200]}). {advice}") from None
        raise
    finally:
        log.setLevel(level)
    if ours:  # only after success: with a rank gone, this would wait for it
        dist.destroy_process_group()


def _select_device(use_cpu: bool, local_rank: int) -> torch.device:
    if use_cpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _fall_back_to_cpu(local_rank)
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    bound_by_slurm = visible == 1 and "LOCAL_RANK" not in os.environ  # each task sees its own GPU alone
    if local_rank >= visible and not bound_by_slurm:
        raise UserError(f"This node has {visible} visible GPU(s), but more ranks. Start one rank for each GPU.")
    torch.cuda.set_device(device := torch.device("cuda", 0 if bound_by_slurm else local_rank))
    return device


def _fall_back_to_cpu(local_rank: int) -> None:
    """Refuse or warn before training on the CPU: a job must not spend its GPU hours there unnoticed."""
    if complaint := environment.unusable_gpu_error(torch.version.cuda):
        raise FoundryError(f"{complaint} To train on the CPU, set training.use_cpu.")
    if (environment.get_allocated_gpus() or environment.NVIDIA_DEVICE.exists()) and local_rank == 0:
        host, build = socket.gethostname(), environment.describe_build(torch.version.cuda)
        log.warning(f"*** NO USABLE GPU on {host}: torch is {build}. RUNNING ON THE CPU, WITH GLOO. ***")


def reshard(model: torch.nn.Module) -> None:
    """Reshard FSDP's weights, which stay gathered after a forward pass without a backward one."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
