"""A model together with its loss: the one module that the loop calls."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from llm_foundry.distributed.feeding.batches import MicroBatch
from llm_foundry.distributed.modeling.architecture import is_masked
from llm_foundry.distributed.modeling.fused_loss import LogitTransform, fused_cross_entropy
from llm_foundry.shared.tokens.dataset import NOT_TRAINED


class Objective(nn.Module):
    """Returns a micro-batch's loss, summed over its targets. The caller divides by the global count.

    The two switches start on the fast path. `checks.verify` turns off what the model cannot have.
    """

    def __init__(self, model: Any, bf16: bool) -> None:
        super().__init__()
        self.model = model
        self.bf16 = bf16
        self.masked = is_masked(model.config)
        self.fused = True
        self.packed = True
        """Whether restarting position_ids keeps documents apart. If not, each has a pass of its own."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.transform = LogitTransform(scale, getattr(config, "final_logit_softcapping", None))

    def forward(self, batch: MicroBatch, compute: Callable[[MicroBatch], Tensor] | None = None) -> Tensor:
        """`compute` replaces the loss, for checks: a sharded model has its weights only inside this call."""
        with torch.autocast(batch.input_ids.device.type, torch.bfloat16, enabled=self.bf16):
            if compute:
                return compute(batch)
            loss = self.fused_loss if self.fused else self.plain_loss
            return loss(batch) if self.packed else torch.stack([loss(one) for one in _documents(batch)]).sum()

    def logits(self, batch: MicroBatch) -> Tensor:
        inputs: dict[str, Any] = {"use_cache": False}
        if self.masked:  # a row is one document, and its padding starts the positions again
            inputs = {
                "attention_mask": batch.position_ids
                == torch.arange(batch.input_ids.shape[1], device=batch.input_ids.device)
            }
        elif self.packed:  # transformers finds documents by their positions only if there is no cache and no mask
            inputs["position_ids"] = batch.position_ids
        logits: Tensor = self.model(input_ids=batch.input_ids, **inputs).logits
        return logits

    def hidden(self, batch: MicroBatch) -> Tensor:
        """Run the model up to its output layer, which is left a single token to work on."""
        caught = []

        def catch(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            caught.append(inputs[0])
            return inputs[0][..., :1, :].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(catch):
            self.logits(batch)
        return caught[0]

    def fused_loss(self, batch: MicroBatch) -> Tensor:
        head = self.model.get_output_embeddings()
        hidden, targets = self.hidden(batch).flatten(0, -2), batch.targets.flatten()
        if self.masked:  # few positions have a target
            hidden, targets = hidden[targets != NOT_TRAINED], targets[targets != NOT_TRAINED]
        return fused_cross_entropy(hidden, head.weight, head.bias, targets, self.transform)

    def plain_loss(self, batch: MicroBatch) -> Tensor:
        logits = self.logits(batch).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, batch.targets.flatten(), ignore_index=NOT_TRAINED, reduction="sum")


def _documents(batch: MicroBatch) -> list[MicroBatch]:
    flat = [tensor.reshape(1, -1) for tensor in batch]
    starts = (flat[1][0] == 0).nonzero().flatten().tolist()
    return [MicroBatch(*(tensor[:, start:stop] for tensor in flat)) for start, stop in pairwise([*starts, None])]
