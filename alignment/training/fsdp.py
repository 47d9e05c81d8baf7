"""FSDP2, with each layer a group and the embeddings and the head left to the root.

accelerate gives the head a group of its own. TRL's fused loss reads the head's weight without calling it, so that group
can stay sharded, and its gradient is then never summed over the ranks.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from llm_foundry.shared.utils.requirements import require_attributes


def apply_fsdp(model: Any, args: Any) -> None:
    require_attributes(model, "_no_split_modules")
    half = torch.bfloat16 if args.bf16 else None
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(args.device.type, (args.world_size,)),
        "mp_policy": MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32),
        "offload_policy": CPUOffloadPolicy(args.device.type == "cuda")
        if args.fsdp_config["cpu_offload"]
        else OffloadPolicy(),
    }
    layers = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    for layer in reversed(layers):  # inner ones first
        fully_shard(layer, reshard_after_forward=args.fsdp_config["reshard_after_forward"], **settings)
    fully_shard(model, **settings)


@contextmanager
def shard_references_by_layer(trl_module: Any, args: Any) -> Iterator[None]:
    """Make TRL shard a reference model by layer. As one group, each GPU would gather it whole."""

    def prepare(model: Any, _: Any) -> Any:
        apply_fsdp(model, args)
        return model.eval()

    require_attributes(trl_module, "prepare_fsdp")
    own, trl_module.prepare_fsdp = trl_module.prepare_fsdp, prepare
    try:
        yield
    finally:
        trl_module.prepare_fsdp = own
