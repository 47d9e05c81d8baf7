"""The device on which a single process runs a model."""

import torch

from llm_foundry.shared.scheduler.environment import unusable_gpu_error
from llm_foundry.shared.utils.errors import FoundryError


def choose_device() -> str:
    if torch.cuda.device_count():  # it opens no CUDA context, which vLLM's own processes would inherit
        return "cuda"
    if complaint := unusable_gpu_error(torch.version.cuda):
        raise FoundryError(complaint)
    return "cpu"
