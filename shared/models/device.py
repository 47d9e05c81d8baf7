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


def has_fast_bfloat16(device: str) -> bool:
    """Tell whether the hardware multiplies in bfloat16. That beats float32 by far, and emulating it is slow."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
