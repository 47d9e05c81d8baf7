"""FP8 matrix products in a model's layers, through torchao."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.shared.utils.requirements import require_attributes

MULTIPLE = 16


def find_convertible_layers(model: Any, least_features: int) -> list[nn.Linear]:
    """Leave out the output layer, sizes that FP8 kernels do not take, and those that casting would slow down."""
    linears = [module for block in get_blocks(model) for module in block.modules() if type(module) is nn.Linear]
    return [each for each in linears if all(n >= least_features and n % MULTIPLE == 0 for n in each.weight.shape)]


def convert(module: nn.Module, layers: list[nn.Linear], recipe: str, emulate: bool, gather: bool = False) -> Any:
    """Convert layers to FP8. With `gather`, FSDP casts a shard before it is gathered, which halves the bytes."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=emulate, enable_fsdp_float8_all_gather=gather)
    chosen = set(layers)
    module = convert_to_float8_training(module, config=config, module_filter_fn=lambda layer, _: layer in chosen)
    if gather:  # parallel/shards.py unwraps such a weight
        require_attributes(next(filter(is_converted, module.modules())).weight, "_tensor")
    return module


def make_linear_function(recipe: str, emulate: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a converted layer as a function of its input and weight."""
    layer = nn.Linear(MULTIPLE, MULTIPLE, bias=False, device="meta")
    layer = convert(layer, [layer], recipe, emulate)

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        return cast(Tensor, torch.func.functional_call(layer, {"weight": weight}, inputs))

    return multiply


def refresh_scales(model: nn.Module) -> None:
    """After weights changed: find the scales of all gathered ones in one all-reduce, instead of one each."""
    from torchao.float8 import precompute_float8_dynamic_scale_for_fsdp

    precompute_float8_dynamic_scale_for_fsdp(model)


def is_converted(module: nn.Module) -> bool:
    return type(module).__name__ == "Float8Linear"


def forward_in_high_precision(layer: Any, inputs: Tensor) -> Tensor:
    """A converted layer's forward without FP8 inputs, whose shared scale makes a token's rounding depend on others."""
    weight = layer.weight.to_original_precision() if hasattr(layer.weight, "to_original_precision") else layer.weight
    return nn.functional.linear(inputs, weight, layer.bias)
