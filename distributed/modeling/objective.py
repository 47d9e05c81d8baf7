"""The training objective: a model together with its loss, as the one module that the loop calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.distributed.modeling.families import has_fast_path
from llm_foundry.distributed.modeling.fast_path import Patches, disable_builtin_kernels
from llm_foundry.distributed.modeling.fused_loss import LogitTransform, TrainedRows, fused_cross_entropy
from llm_foundry.distributed.modeling.kernel_selection import Kernels
from llm_foundry.distributed.modeling.new_rows import NewRows, get_new_rows
from llm_foundry.distributed.modeling.routing import RouterLoss
from llm_foundry.distributed.parallel.context_parallel import ContextParallel
from llm_foundry.shared.models.meta_model import is_masked_lm
from llm_foundry.shared.tokens.dataset import IGNORE_INDEX
from llm_foundry.shared.training.world import reshard


class Objective(nn.Module):
    """Returns a micro-batch's loss, summed over its targets. The caller divides by the global count.

    Under context parallelism it takes the whole micro-batch, and returns the loss of this rank's slice.
    The two switches start on the fast path. `checks.verify_model` turns off what the model cannot have.
    """

    def __init__(
        self,
        model: Any,
        bf16: bool,
        patches: Patches,
        routing: RouterLoss | None,
        kernels: Kernels,
        new_rows: NewRows | None,
        context: ContextParallel | None,
    ) -> None:
        super().__init__()
        self.model, self.bf16, self.patches, self.routing = model, bf16, patches, routing
        self.kernel_names, self.new_rows, self.context = kernels.names, new_rows, context
        self.compile_backend = kernels.compile_backend
        self.masked = is_masked_lm(model.config)
        self.fused = True
        self.packed = True
        """Whether the model is told where documents begin. If not, each row must hold a single one."""
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.transform = LogitTransform(scale, getattr(config, "final_logit_softcapping", None))

    def forward(self, batch: MicroBatch, compute: Callable[[MicroBatch], Tensor] | None = None) -> Tensor:
        """Return the loss, or what `compute` gives: a sharded model has its weights only inside this call."""
        batch = self.context.split_batch(batch) if self.context else batch
        with torch.autocast(batch.input_ids.device.type, torch.bfloat16, enabled=self.bf16):
            return (compute or (self.compute_fused_loss if self.fused else self.compute_plain_loss))(batch)

    @contextmanager
    def reference_mode(self) -> Iterator[None]:
        """Run as transformers does, with each row as one document."""
        with self.patches.suspend(), disable_builtin_kernels(self.model) as plain:
            plain.set(self, "packed", False)
            plain.set(self, "context", None)
            yield

    def compute_logits(self, batch: MicroBatch) -> Tensor:
        inputs: dict[str, Any] = {"use_cache": False}
        if self.masked:
            inputs = {"attention_mask": batch.attention_mask}
        elif self.packed:  # transformers finds documents by their positions only if there is no cache and no mask
            inputs["position_ids"] = batch.documents.positions
            inputs |= {"documents": batch.documents} if has_fast_path(self.model) else {}
        if self.routing:
            self.routing.attention_mask = batch.attention_mask
        return cast(Tensor, self.model(input_ids=batch.input_ids, **inputs).logits)

    def compute_hidden(self, batch: MicroBatch) -> Tensor:
        """Run the model up to its output layer, which is left a single token and gives zeros for it."""
        head, caught = self.model.get_output_embeddings(), []

        def catch(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            caught.append(inputs[0])
            return inputs[0][..., :1, :].detach()

        with head.register_forward_pre_hook(catch), Patches() as patches:
            # Autocast would cast the whole weight, even for one token.
            patches.set(head, "forward", lambda token: token.new_zeros(*token.shape[:-1], len(head.weight)))
            self.compute_logits(batch)
        return caught[0]

    def compute_fused_loss(self, batch: MicroBatch) -> Tensor:
        head = self.model.get_output_embeddings()
        hidden, targets = self.compute_hidden(batch).flatten(0, -2), batch.targets.flatten()
        if self.masked:  # few positions have a target
            hidden, targets = hidden[targets != IGNORE_INDEX], targets[targets != IGNORE_INDEX]
        ids = self.new_rows.ids if self.new_rows else None
        rows = TrainedRows(ids, get_new_rows(head, "weight"), get_new_rows(head, "bias"))
        return fused_cross_entropy(hidden, head.weight, head.bias, targets, self.transform, rows, self.compile_backend)

    def compute_plain_loss(self, batch: MicroBatch) -> Tensor:
        logits = self.compute_logits(batch).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, batch.targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")


@contextmanager
def eval_mode(objective: Objective) -> Iterator[None]:
    """Run without dropout or gradients."""
    objective.eval()
    with torch.no_grad():
        yield
    reshard(objective)
    objective.train()
