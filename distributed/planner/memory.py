"""Peak memory: the most bytes that a rank's tensors take during a step.

Activations are what autograd saves in a short pass with fake tensors, scaled to the micro-batch. The rest is counted.
A compiled dense layer saves about a third less. That is not counted on, since compiling may fail and fall back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling.architecture import get_blocks
from llm_foundry.distributed.modeling.families import FAMILIES
from llm_foundry.distributed.modeling.fused_loss import CHUNK_LOGITS
from llm_foundry.distributed.modeling.kernel_selection import Kernels
from llm_foundry.distributed.ops import attention
from llm_foundry.distributed.ops.recurrences import CHUNK
from llm_foundry.distributed.planner.workload import Workload
from llm_foundry.distributed.training.build import parallelize_model
from llm_foundry.distributed.training.muon import BATCH_VALUES, BUCKET_VALUES
from llm_foundry.distributed.training.parallelize import ParallelLayout
from llm_foundry.distributed.training_config import ParallelConfig, TrainingConfig
from llm_foundry.shared.models.meta_model import build_empty_model
from llm_foundry.shared.training.world import World


def measure_activations(
    architecture: Any, training: TrainingConfig, new_tokens: Sequence[int], sharded: bool
) -> list[float]:
    """Return the bytes that a token leaves for the backward pass in each layer, and last outside the layers."""
    bf16 = training.bf16 is not False
    plain = TrainingConfig(bf16=bf16, train_only=training.train_only, lora=training.lora)
    # Any expert's product saves as much as the right one's.
    kernels = Kernels(grouped_product=lambda rows, weights, counts: rows @ weights[0].T)
    kernels.attention = attention.sdpa if architecture.get_text_config().model_type in FAMILIES else None
    batches = [MicroBatch.from_tensors(*[torch.arange(CHUNK).repeat(rows, 1)] * 3) for rows in (1, 2)]
    with FakeTensorMode() as fake:
        layout = ParallelLayout(ParallelConfig(), World(torch.device("cpu")))
        model = build_empty_model(architecture, "cpu", torch.bfloat16 if bf16 and sharded else torch.float32)
        objective, blocks = parallelize_model(model, plain, layout, kernels, new_tokens), get_blocks(model)
        saved: dict[torch.UntypedStorage, int] = {}
        place = [len(blocks)]
        for number, block in enumerate(blocks):
            block.register_forward_pre_hook(lambda *_, number=number: place.append(number))
            block.register_forward_hook(lambda *_: place.append(len(blocks)))

        def note(tensor: torch.Tensor) -> torch.Tensor:
            saved.setdefault(tensor.untyped_storage(), place[-1])
            return tensor.detach()

        growth = [0.0] * (len(blocks) + 1)
        for sign, batch in zip((-1, 1), batches, strict=True):  # the difference leaves out the weights
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                objective(batch.map(fake.from_tensor), objective.compute_hidden)
            for storage, owner in saved.items():
                growth[owner] += sign * storage.nbytes() / CHUNK
            saved.clear()
    return growth


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's bytes at one moment of a step, by what they hold."""

    weights: float
    optimizer: float
    gradients: float
    activations: float = 0
    buffers: float = 0
    """Gathered or cast weights, the loss's logits, and gradients on their way."""

    @property
    def total(self) -> float:
        return self.weights + self.optimizer + self.gradients + self.activations + self.buffers


def estimate_peak_memory(work: Workload, per_token: list[float]) -> MemoryEstimate:
    """Return the fullest of the moments that can be the peak."""
    sizes, parallel, training, value = work.sizes, work.parallel, work.training, work.value_bytes
    _, shards, degree = parallel.get_mesh_shape(work.ranks)
    share = 0 if work.sharded and parallel.cpu_offload else 4 / shards
    for_muon = sizes.for_muon if training.optim == "muon" else 0
    end = MemoryEstimate(share * sizes.total, share * (2 * sizes.trained - for_muon), share * sizes.trained)
    # Gradients are there from the start if an earlier micro-batch left them, or in DDP's buckets.
    accumulates = work.accumulation > 1
    start = end if accumulates or (work.ranks > 1 and not work.sharded) else replace(end, gradients=0)
    if work.sharded and accumulates and not parallel.sync_each_batch:
        start = replace(end, gradients=4 * (sizes.trained - sizes.trained_experts * (1 - 1 / degree)))

    *inside, outside = (work.micro_tokens * size for size in per_token)
    if parallel.context > 1:  # attention's output is kept before and after its all-to-all, and keys may be repeated
        heads, key_heads, head_size = sizes.heads
        more = heads + 2 * (math.lcm(key_heads, parallel.context) - key_heads)
        inside = [size + work.micro_tokens * more * head_size * value for size in inside]
    layer_input = work.micro_tokens * sizes.width * (value if work.sharded else 4)
    recomputed, all_recomputed = work.recomputed, work.recomputed == len(inside)
    kept = outside + layer_input * recomputed + sum(inside[recomputed:])

    layers = [dense + experts / degree for dense, experts in zip(sizes.dense, sizes.experts, strict=True)]
    layer, head = max(layers), sizes.vocabulary * sizes.width
    logits = min(work.micro_tokens * sizes.vocabulary, CHUNK_LOGITS["cuda"])
    head_grad, layer_grad = sizes.trained_head, min(layer, sizes.trained - sizes.trained_rest)
    in_loss = 4 * head_grad + (6 * logits + 2 * head if value == 2 else 4 * logits)
    if work.sharded:
        whole = value * (sizes.rest + (0 if parallel.reshard_after_forward else sum(layers) - layer))
        held = whole + value * layer * (1 + (parallel.prefetch_layers if parallel.reshard_after_forward else 0))
        in_backward = held + value * head_grad + 4 * layer_grad  # the layer before is being reduced
        at_end = value * sizes.rest + 4 * sizes.trained_rest + 4 * layer_grad
    else:
        held = whole = 2 * sum(layers[recomputed:]) if value == 2 else 0  # autocast's copies
        in_backward, at_end = held + 4 * head_grad, 8 * head_grad
    exchanged = max(min(for_muon / shards, BUCKET_VALUES), sizes.largest / degree)
    orthogonalised = max(min(for_muon / work.ranks, BATCH_VALUES), sizes.largest / degree)
    keeps_weights = work.sharded and accumulates
    moments = [
        replace(start, activations=kept, buffers=whole + value * layer * work.sharded + in_loss),
        # A layer's own gradients of activations come to about a third of what it saved.
        replace(start, activations=kept + max(inside) * (all_recomputed + 1 / 3), buffers=in_backward),
        replace(start, activations=max(inside), buffers=at_end + (whole - value * sizes.rest) * keeps_weights),
        replace(end, activations=max(inside), buffers=max(at_end, in_backward if all_recomputed else 0)),
        replace(end, buffers=2 * value * (exchanged + 2 * orthogonalised) if for_muon else 0),
    ]
    return max(moments, key=lambda moment: moment.total)
