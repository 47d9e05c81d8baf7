"""Activation checkpointing: layers that are computed again in the backward pass, to save memory."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.fast_path import Patches
from llm_foundry.distributed.training_config import TrainingConfig


def apply_activation_checkpointing(model: Any, patches: Patches, training: TrainingConfig) -> None:
    """Checkpoint the first layers, whose turn in the backward pass comes when the others have freed their memory."""
    blocks = get_blocks(model)
    for block in blocks[: training.count_recomputed(len(blocks))]:
        # Around the compiled code. Inside it, one uncompiled kernel would undo compiling.
        patches.set(block, "forward", partial(checkpoint, block.forward, use_reentrant=False))
