"""The mixture-of-experts layer, as grouped matrix products. It drops no token.

What lies before, between and after the products is compiled piece by piece. So the products may be any kernel, the
all-to-alls stay outside the graphs, and all layers share the code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from llm_foundry.distributed.modeling.routing import RouterLoss
from llm_foundry.distributed.ops.compiled import Backend, mark_rows_dynamic, maybe_compile
from llm_foundry.distributed.ops.grouped_mm import GroupedProduct
from llm_foundry.distributed.parallel.expert_parallel import ExpertDispatcher
from llm_foundry.distributed.parallel.permutation import permute_rows, sort_by_expert, sum_copies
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
    compile_backend: Backend | None = None

    def install(self, patch: Callable[[Any, str, Any], None]) -> None:
        patch(self.router, "forward", partial(_route, self.router))
        patch(self.experts, "forward", self.forward)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, routed: tuple[Tensor, Tensor]) -> Tensor:
        (logits, shares), device = routed, hidden_states.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden_states.dtype
        shares = self.routing.observe(self.number, logits, top_k_index, shares, self.compile_backend)
        choices = top_k_index.flatten()
        order, inverse = sort_by_expert(choices)
        # bincount would wait for the device.
        counts = choices.new_zeros(logits.shape[1]).scatter_add_(0, choices, torch.ones_like(choices))
        apply = partial(self.dispatcher.dispatch_and_combine, self._apply) if self.dispatcher else self._apply
        with torch.autocast(device, enabled=False):  # on a GPU it would sum in a float32 copy
            rows, shares = maybe_compile(_gather, self.compile_backend)(hidden_states, shares, order, inverse, dtype)
            results, combine = apply(rows, shares, counts), maybe_compile(_combine, self.compile_backend)
            return cast(Tensor, combine(results, order, inverse, top_k_index.shape[1], hidden_states.dtype))

    def _apply(self, rows: Tensor, shares: Tensor, counts: Tensor) -> Tensor:
        stacks = self.experts.gate_up_proj, self.experts.down_proj
        gate_and_up, down = (to_local(stack).to(rows.dtype) for stack in stacks)
        projected = self.product(rows, gate_and_up, counts)
        if self.dispatcher:  # the routers decide how many rows arrive
            mark_rows_dynamic(projected, shares)
        gated = maybe_compile(_gate, self.compile_backend)(projected, shares, self.experts.act_fn)
        return self.product(gated, down, counts)


def _route(router: Any, hidden_states: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """Run a router, and put its logits with the experts' shares, which are all that a model hands on to them."""
    logits, shares, choices = type(router).forward(router, hidden_states)
    return logits, (logits, shares), choices


def _gather(
    hidden: Tensor, shares: Tensor, order: Tensor, inverse: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return a row and a share for each choice of each token, sorted by expert."""
    rows = permute_rows(hidden.to(dtype), order, inverse, shares.shape[1])
    return rows, permute_rows(shares.to(dtype).reshape(-1, 1), order, inverse)


def _gate(projected: Tensor, shares: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
    """Weight by the shares here, before the last product. After it, the backward pass would need that one's result."""
    gate, up = projected.chunk(2, -1)
    return activation(gate) * up * shares


def _combine(results: Tensor, order: Tensor, inverse: Tensor, choices: int, dtype: torch.dtype) -> Tensor:
    return sum_copies(results, order, inverse, choices).to(dtype)
