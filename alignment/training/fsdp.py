"""FSDP2, with each layer a group and the embeddings and the head left to the root, and loading a model for it.

accelerate gives the head a group of its own. TRL's fused loss reads the head's weight without calling it, so that group
can stay sharded, and its gradient is then never summed over the ranks.

TRL and peft need a model that is not sharded yet, and on the meta device its adapters, buffers and a new head would
get no values. So from_pretrained loads it as usual, but of each matrix in the layers a rank keeps only its own rows.

Some things are still held whole in host memory:
- on each rank, GRPO's reward models, and until training starts the embeddings and the head;
- on each rank until training starts, a quantised model, and one with `lora.use_dora`, `modules_to_save` or
  `layer_replication`;
- on rank 0, the model in float32 while it writes a milestone, the output, or vLLM's copy with added tokens.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from llm_foundry.alignment.base_model import BaseModel
from llm_foundry.shared.utils.requirements import require_attributes


def load_shards(base: BaseModel, dtype: Any, args: Any) -> Any:
    """Load a model. Under FSDP, its layers' matrices read as NaN and take no memory, until `apply_fsdp` shards it."""
    if not args.fsdp or getattr(base.config, "quantization_config", None):
        return base.load(dtype)
    in_layers: set[nn.Module] = set()

    def note_layer(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.ModuleList) and child is not None:
            in_layers.update(child.modules())

    def keep_own_rows(module: nn.Module, _: str, weight: nn.Parameter) -> None:
        is_loaded = getattr(weight, "_is_hf_initialized", False) and not weight.is_meta
        if is_loaded and module in in_layers and weight.ndim > 1 and "own_rows" not in vars(weight):
            vars(weight)["own_rows"] = _get_own_rows(weight.data, args).clone()
            weight.data = weight.new_full((), torch.nan).expand(weight.shape)

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or threads would read the whole model ahead
    with (
        register_module_module_registration_hook(note_layer),
        register_module_parameter_registration_hook(keep_own_rows),
    ):
        return base.load(dtype)


def _get_own_rows(whole: torch.Tensor, args: Any) -> torch.Tensor:
    """Return the rows that fully_shard leaves to this rank."""
    size = -(-len(whole) // args.world_size)
    return whole[args.process_index * size : (args.process_index + 1) * size]


def _restore_own_rows(module: nn.Module, args: Any) -> None:
    """Put the rows that `load_shards` kept where fully_shard takes them from. It drops the others unread."""
    for weight in module.parameters():
        if (rows := vars(weight).pop("own_rows", None)) is not None:
            weight.data = torch.empty(weight.shape, dtype=weight.dtype)
            _get_own_rows(weight.data, args).copy_(rows)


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
        _restore_own_rows(layer, args)
        fully_shard(layer, reshard_after_forward=args.fsdp_config["reshard_after_forward"], **settings)
    _restore_own_rows(model, args)
    fully_shard(model, **settings)


@contextmanager
def shard_references_by_layer(trl_module: Any, args: Any, **helpers: Any) -> Iterator[None]:
    """Make TRL shard a reference model by layer. As one group, each GPU would gather it whole.

    `helpers` replace more of that module's functions, such as those that would load or read all of its weights.
    """

    def prepare(model: Any, _: Any) -> Any:
        apply_fsdp(model, args)
        return model.eval()

    helpers["prepare_fsdp"] = prepare
    require_attributes(trl_module, *helpers)
    own = {name: getattr(trl_module, name) for name in helpers}
    vars(trl_module).update(helpers)
    try:
        yield
    finally:
        vars(trl_module).update(own)
