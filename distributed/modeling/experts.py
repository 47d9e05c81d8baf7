"""The mixture-of-experts layer, as grouped matrix products. It drops no token."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.modeling.routing import RouterLoss
from llm_foundry.distributed.ops.grouped_mm import GroupedProduct
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher
from llm_foundry.distributed.parallel.shards import to_local


@dataclass(frozen=True)
class ExpertLayer:
    """Stands in for the forward pass of transformers' experts."""

    number: int
    router: Any
    experts: Any
    routing: RouterLoss
    product: GroupedProduct
    dispatcher: ExpertDispatcher | None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(hidden_states, self.router.weight)  # models do not hand them on
        shares = self.routing.observe(self.number, logits, top_k_index, top_k_weights)
        choices = top_k_index.flatten()
        order = choices.argsort(stable=True)
        # bincount would wait for the device.
        counts = choices.new_zeros(logits.shape[1]).scatter_add_(0, choices, torch.ones_like(choices))
        rows = hidden_states.to(logits.dtype).index_select(0, order // top_k_index.shape[1])
        apply = partial(self.dispatcher.dispatch_and_combine, self._apply) if self.dispatcher else self._apply
        results = apply(rows, counts)
        by_token = torch.empty_like(results).index_copy_(0, order, results).view(*shares.shape, -1)
        # No view, on which a later += would lose the hook of FSDP.
        return (shares.to(results.dtype)[:, None] @ by_token)[:, 0].to(hidden_states.dtype, copy=True)

    def _apply(self, rows: Tensor, counts: Tensor) -> Tensor:
        stacks = self.experts.gate_up_proj, self.experts.down_proj
        gate_and_up, down = (to_local(stack).to(rows.dtype) for stack in stacks)
        gate, up = self.product(rows, gate_and_up, counts).chunk(2, -1)
        return self.product(self.experts.act_fn(gate) * up, down, counts)
