"""The mixture-of-experts layer, as grouped matrix products. It drops no token.

What lies between and after the products is compiled piece by piece. So the products may be any kernel, the
all-to-alls stay outside the graphs, and all layers share the code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llm_foundry.distributed.modeling.routing import RouterLoss
from llm_foundry.distributed.ops.grouped_mm import GroupedProduct
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher
from llm_foundry.distributed.parallel.permutation import Permutation, count_keys
from llm_foundry.distributed.parallel.shards import to_local
from llm_foundry.shared.training.compiled import Backend, mark_rows_dynamic, maybe_compile


@dataclass(frozen=True)
class ExpertLayer:
    """Stands in for the forward pass of transformers' experts."""

    number: int
    router: Any
    experts: Any
    routing: RouterLoss
    product: GroupedProduct
    dispatcher: ExpertDispatcher | None
    compile_backend: Backend | None = None

    def install(self, patch: Callable[[Any, str, Any], None]) -> None:
        patch(self.router, "forward", partial(_route, self.router))
        patch(self.experts, "forward", self.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, routed: tuple[Tensor, Tensor]) -> Tensor:
        (logits, shares), device = routed, hidden_states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
        shares = self.routing.observe(self.number, logits, top_k_index, shares, self.compile_backend)
        with torch.autocast(device, enabled=False):  # on a GPU it would sum in a float32 copy
            arguments = hidden_states, top_k_index, shares.to(dtype)
            if not self.dispatcher:
                return self._apply(*arguments)
            own_experts = len(to_local(self.experts.down_proj))
            return self.dispatcher.dispatch_and_combine(self._apply, *arguments, own_experts, self.compile_backend)

    def _apply(self, hidden: Tensor, choices: Tensor, shares: Tensor, chosen: int | None = None) -> Tensor:
        """Return each row's weighted sum over this rank's experts. If it has only some, `chosen` choices are theirs."""
        stacks = self.experts.gate_up_proj, self.experts.down_proj
        gate_and_up, down = (to_local(stack).to(shares.dtype) for stack in stacks)
        by_expert, counts = Permutation.from_keys(choices, self.compile_backend, chosen), count_keys(choices, len(down))
        projected = self.product(by_expert.copy_rows(hidden, shares.dtype), gate_and_up, counts)
        shares = shares.reshape(-1, 1).index_select(0, by_expert.order)
        if not self.compile_backend and down.shape[1] < down.shape[2]:  # uncompiled, weighting is a pass of its own
            gate, up = projected.chunk(2, -1)
            narrower = self.product(self.experts.act_fn(gate) * up, down, counts)
            return by_expert.sum_copies(narrower * shares, hidden.dtype)
        if self.dispatcher:  # the routers decide how many rows arrive
            mark_rows_dynamic(projected, shares)
        gated = maybe_compile(_gate, by_expert.backend)(projected, shares, self.experts.act_fn)
        return by_expert.sum_copies(self.product(gated, down, counts), hidden.dtype)


def _route(router: Any, hidden_states: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """Run a router, and put its logits with the experts' shares, which are all that a model hands on to them."""
    first, shares, last = type(router).forward(router, hidden_states)
    logits = first if first.is_floating_point() else last  # Granite has them last in transformers 5.17
    return first, (logits, shares), last


def _gate(projected: Tensor, shares: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Weight by the shares here, before the last product. After it, the backward pass would need that one's result."""
    gate, up = projected.chunk(2, -1)
    return activation(gate) * up * shares
