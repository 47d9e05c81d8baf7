"""The fast path: patches the chosen kernels into a transformers model. Its weights and their names stay."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AttentionInterface

from llm_foundry.distributed.dataloader.documents import Documents
from llm_foundry.distributed.modeling import families, recurrent_layers
from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.experts import ExpertLayer
from llm_foundry.distributed.modeling.kernel_selection import Kernels
from llm_foundry.distributed.modeling.longrope import rotate_by_document
from llm_foundry.distributed.modeling.routing import RouterLoss
from llm_foundry.distributed.ops.attention import Attention
from llm_foundry.distributed.ops.elementwise import Gate, Norm
from llm_foundry.distributed.parallel.context_parallel import ContextParallel
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher
from llm_foundry.distributed.training_config import TrainingConfig
from llm_foundry.shared.utils.errors import UserError
from llm_foundry.shared.utils.requirements import require_attributes

_ABSENT = object()
_REPLACEABLE = {"causal_conv1d_fn", "torch_chunk_gated_delta_rule"}
_REPLACEABLE |= {"mamba2_chunk_scan", "mamba2_split_conv1d_scan_combined"}


class Patches(AbstractContextManager["Patches"]):
    """Replaced attributes, which can be put back to compare with the model's own code. A `with` block ends so."""

    def __init__(self) -> None:
        self._changes: list[tuple[Any, str, Any, Any]] = []

    def __exit__(self, *_: object) -> None:
        self.undo()

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._changes.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def undo(self) -> None:
        for owner, name, old, _ in reversed(self._changes):
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)

    def redo(self) -> None:
        for owner, name, _, new in self._changes:
            setattr(owner, name, new)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        self.undo()
        try:
            yield
        finally:
            self.redo()


def install_kernels(
    model: Any,
    kernels: Kernels,
    routing: RouterLoss | None,
    dispatcher: ExpertDispatcher | None,
    context: ContextParallel | None,
) -> Patches:
    """Patch the kernels in. From then on, a supported family's forward pass needs `documents`."""
    require_attributes(model.config, "_attn_implementation_internal", "_experts_implementation_internal")
    patches = Patches()
    if kernels.attention:
        kernel = partial(context.attend, kernels.attention) if context else kernels.attention
        # transformers builds no mask for a name that it does not know.
        attend = _make_attention_function(kernel)
        attend = attend if kernels.attention_in_graph else torch.compiler.disable(attend)
        AttentionInterface.register(name := f"documents_{id(attend)}", attend)
        # Not set_attn_implementation, which only warns where it cannot, and has no getter with which to undo it.
        patches.set(model.config, "_attn_implementation_internal", name)
    for layer in (each for each in model.modules() if getattr(each, "rope_type", None) == "longrope"):
        original_length = layer.config.rope_parameters["original_max_position_embeddings"]
        patches.set(layer, "forward", partial(rotate_by_document, layer.forward, original_length))
    if context:
        for layer in families.find_layers(model, "RotaryEmbedding"):
            patches.set(layer, "forward", partial(context.split_rope, layer.forward))
    # These loop over the documents, so they stay out of compiled graphs, which then serve every step.
    whole: Any = torch.compiler.disable
    eager = {name: whole(getattr(kernels, name)) for name in ("convolution", "delta_rule", "scan")}
    outside = replace(kernels, **eager)
    recurrent = [(layer, recurrent_layers.gated_delta_net) for layer in families.find_delta_layers(model)]
    for layer, forward in recurrent + [(layer, recurrent_layers.mamba2) for layer in families.find_mamba_layers(model)]:
        if layer.activation not in ("silu", "swish"):
            raise UserError('[model]: the convolutions of a hybrid need hidden_act = "silu".')
        patches.set(layer, "forward", partial(forward, outside, layer))
    for number, (router, experts) in enumerate(families.find_expert_layers(model)):
        assert routing
        layer = ExpertLayer(
            number, router, experts, routing, kernels.grouped_product, dispatcher, kernels.compile_backend
        )
        # transformers' own code cannot run on a part of the experts.
        layer.install(setattr if dispatcher else patches.set)
    if kernels.norm:
        for layer in families.find_layers(model, "RMSNorm"):
            patches.set(layer, "forward", partial(_norm, kernels.norm, layer, families.get_norm_offset(model)))
    if kernels.gate:
        for layer in families.find_swiglu_layers(model):
            patches.set(layer, "forward", partial(_feed_forward, kernels.gate, layer))
    if kernels.rotation:  # a function of the family's module, and no method
        patches.set(sys.modules[type(model).__module__], "apply_rotary_pos_emb", kernels.rotation)
    return patches


def compile_blocks(model: Any, patches: Patches, training: TrainingConfig) -> None:
    """Compile each layer. Those of one kind share their code, so the time does not grow with the depth."""
    torch.compiler.reset()  # an earlier phase's graphs would count towards the limit
    settings: Any = torch._dynamo.config
    settings.recompile_limit = 64  # kinds of layer, times training and validation, times the sizes of their batches
    settings.optimize_ddp = False  # it would cut a layer at DDP's buckets, which already overlap between layers
    settings.suppress_errors = training.torch_compile is None
    backend = training.torch_compile_backend
    # Without it, a fused RMSNorm before rowwise scales is known to end in NaN (pytorch/pytorch#150859).
    options: Any = {"emulate_precision_casts": True} if (training.fp8, backend) == ("rowwise", "inductor") else None
    for block in get_blocks(model):
        patches.set(block, "forward", torch.compile(block.forward, backend=backend, dynamic=False, options=options))


def disable_builtin_kernels(model: Any) -> Patches:
    """Keep transformers' own code from the kernels that it would take up by itself, which may be the faulty ones."""
    patches, family = Patches(), sys.modules[type(model).__module__]
    if families.find_expert_layers(model):
        patches.set(model.config, "_experts_implementation_internal", "eager")
    for name in vars(family).keys() & _REPLACEABLE if families.has_fast_path(model) else ():
        function = getattr(family, name)
        if isinstance(function, torch.nn.Module):  # as the `kernels` package wraps it, where that is installed
            function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
        patches.set(family, name, inspect.unwrap(function))
    return patches


def _make_attention_function(kernel: Attention) -> Any:
    def attend(
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: None,
        *,
        documents: Documents,
        scaling: float | None = None,
        sliding_window: int | None = None,
        dropout: float = 0.0,
        **_: Any,
    ) -> tuple[Tensor, None]:
        # Under autocast, RoPE and norms leave queries and keys in float32.
        q, k, v = (part.to(value.dtype).transpose(1, 2).flatten(0, 1) for part in (query, key, value))
        return kernel(q, k, v, documents, scaling, sliding_window, dropout).unflatten(0, (len(query), -1)), None

    return attend


def _norm(kernel: Norm, layer: Any, offset: float, inputs: Tensor) -> Tensor:
    return kernel(inputs, layer.weight, layer.eps if offset else layer.variance_epsilon, offset)


def _feed_forward(kernel: Gate, layer: Any, inputs: Tensor) -> Tensor:
    return cast(Tensor, layer.down_proj(kernel(layer.gate_proj(inputs), layer.up_proj(inputs))))
