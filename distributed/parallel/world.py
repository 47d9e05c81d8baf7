"""This process's rank and device, and sums over all ranks."""

import os
from dataclasses import dataclass

import torch

from llm_foundry.shared.errors import UserError


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    def sum(self, *values: float) -> list[float]:
        """Add up each value over the ranks."""
        return list(values)


def join_world(use_cpu: bool) -> World:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("The trainer runs on one process. Start it with python, or torchrun --nproc-per-node 1.")
    return World(torch.device("cuda", 0) if torch.cuda.is_available() and not use_cpu else torch.device("cpu"))
