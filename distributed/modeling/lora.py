"""LoRA: a frozen linear layer also computes `scale * B @ A`, and only A and B are trained.

It computes what peft does, which the trainer's core may not import. The layers keep their weights' names, as the
fast path and checkpoints need. shared/models/checkpoints.py merges the product into the weight for every reader.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.families import find_expert_layers
from llm_foundry.distributed.training_config import LoraSettings
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.seeds import derive_seed


def add_lora(model: Any, lora: LoraSettings) -> None:
    """Give each target that is frozen its A and B, still without values."""
    layers = [layer for layer in _find_targets(model, lora.target_modules) if not layer.weight.requires_grad]
    if not layers:
        raise UserError("[lora] has nothing to adapt: training.train_only trains all of its targets whole.")
    for layer in layers:
        like: Any = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        layer.lora_A = nn.Parameter(torch.empty(lora.r, layer.in_features, **like))
        layer.lora_B = nn.Parameter(torch.empty(layer.out_features, lora.r, **like))
        layer.register_buffer("lora_scale", torch.empty((), **like))
        layer.lora_dropout, layer.__class__ = lora.lora_dropout, _with_lora(layer.__class__)


def iter_initial_lora(model: Any, lora: LoraSettings, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield peft's initial values, from (seed, name) alone. B is zero, so the model starts as it was."""
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            generator, bound = torch.Generator().manual_seed(derive_seed(seed, "lora", name)), layer.in_features**-0.5
            yield f"{name}.lora_A", torch.empty(layer.lora_A.shape).uniform_(-bound, bound, generator=generator)
            yield f"{name}.lora_B", torch.zeros(layer.lora_B.shape)
            yield f"{name}.lora_scale", torch.tensor(lora.scale)


def _find_targets(model: Any, targets: str | list[str]) -> list[Any]:
    # Not the output layer and the routers, whose weights the fast path reads without calling them.
    inside = {module for block in get_blocks(model) for module in block.modules()}
    inside -= {module for router, _ in find_expert_layers(model) for module in router.modules()}
    linear = {name: each for name, each in model.named_modules() if each in inside and isinstance(each, nn.Linear)}
    if isinstance(targets, str):
        patterns = {targets: ".*" if targets == "all-linear" else targets}
    else:
        patterns = {ending: rf"(.*\.)?{re.escape(ending)}" for ending in targets}
    for target, pattern in patterns.items():
        if not any(re.fullmatch(pattern, name) for name in linear):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear)) or "none"
            raise UserError(
                f"lora.target_modules: '{target}' is no linear layer in the model's layers. It has: {known}."
            )
    return [layer for name, layer in linear.items() if any(re.fullmatch(each, name) for each in patterns.values())]


@cache
def _with_lora(base: Any) -> Any:
    """Return a subclass of nn.Linear, or of torchao's FP8 layer, that adds the update.

    torch.compile shares code between layers by their classes. It would overlook a hook that only some layers have, and
    compile each layer anew for a patched `forward`.
    """

    def forward(layer: Any, inputs: Tensor) -> Any:
        reduced = nn.functional.linear(nn.functional.dropout(inputs, layer.lora_dropout, layer.training), layer.lora_A)
        return base.forward(layer, inputs) + nn.functional.linear(reduced * layer.lora_scale, layer.lora_B)

    return type(base.__name__, (base,), {"forward": forward})
