"""The routers' balance loss and z-loss, and the experts' load.

    balance = experts x sum over experts of (choices per token) x (mean probability)
    z       = mean of logsumexp(logits) squared

Both are over the tokens of the global batch without padding, and averaged over the layers. The choices carry no
gradient, so once they are known each micro-batch can add its own part of the gradient.

As in transformers, an even load gives a balance loss of the number of experts per token.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from llm_foundry.distributed.dataloader.batches import MicroBatch
from llm_foundry.shared.training.compiled import Backend, maybe_compile
from llm_foundry.shared.training.world import World

_CHOICES, _PROBABILITIES, _Z = range(3)


class RouterLoss:
    """Counts the experts' load over a step, and attaches the routers' losses to the backward pass."""

    def __init__(
        self, layers: int, experts: int, world: World, balance_coef: float, z_coef: float, lagging: bool
    ) -> None:
        """If `lagging`, the choices are those of the step before, which saves counting them ahead."""
        self._world, self._balance_coef, self._z_coef = world, balance_coef, z_coef
        self._counts_ahead = bool(balance_coef) and not lagging
        self.load = torch.zeros(layers, experts, device=world.device)
        """Each expert's choices per token. Between steps it is that of the last one, which a checkpoint holds."""
        self.attention_mask: Tensor | None = None
        """Which tokens of the pass under way are no padding."""
        self._latest = torch.zeros(3, layers, experts, device=world.device)
        self._sums, self._tokens = torch.zeros_like(self._latest), 1
        self._ahead: Tensor | None = None

    def observe(self, layer: int, logits: Tensor, choices: Tensor, shares: Tensor, backend: Backend | None) -> Tensor:
        """Note a router's work, and return `shares` such that their backward pass also trains the router."""
        assert self.attention_mask is not None
        attention_mask = self.attention_mask.reshape(-1, 1).float()
        with torch.no_grad():
            chosen, probabilities, z = self._latest[:, layer]
            # Overwritten and not added to, since activation checkpointing comes here twice.
            chosen.zero_().scatter_add_(0, choices.flatten(), attention_mask.expand(choices.shape).flatten())
            probabilities[:], z[:] = maybe_compile(_sum_scores, backend)(logits.detach(), attention_mask)

        def gradient(logits: Tensor) -> Tensor:
            # Times the ranks, like the main loss, since DDP and FSDP average over them.
            weights = attention_mask * (self._world.size / (self._tokens * len(self.load)))
            arguments = logits.detach(), self.load[layer], weights, self._balance_coef, self._z_coef
            return cast(Tensor, maybe_compile(_compute_gradient, backend)(*arguments))

        return cast(Tensor, _WithGradient.apply(shares, logits, gradient))  # type: ignore[no-untyped-call]

    def begin_step(self, tokens: int, micro_batches: Sequence[MicroBatch], route: Callable[[MicroBatch], Any]) -> None:
        """Count the choices of all micro-batches but the first, which its own forward pass counts."""
        self._tokens = max(tokens, 1)
        self._sums.zero_()
        if self._counts_ahead:
            self._ahead = torch.zeros_like(self.load)
            for micro_batch in micro_batches[1:]:
                with torch.no_grad():
                    route(micro_batch)
                self._ahead += self._latest[_CHOICES]

    def before_backward(self) -> None:
        self._sums += self._latest
        if self._ahead is not None:
            self.load.copy_(self._average_over_ranks(self._ahead + self._latest[_CHOICES]))
            self._ahead = None

    def end_step(self) -> dict[str, Tensor]:
        """Return the step's metrics, on the device."""
        means = self._average_over_ranks(self._sums)
        load = means[_CHOICES]
        self.load.copy_(torch.where(means.isfinite().all(), load, self.load))  # NaN scores choose arbitrary experts
        relative = load / load.mean(1, keepdim=True)
        return {
            "balance_loss": load.shape[1] * (load * means[_PROBABILITIES]).sum(1).mean(),
            "router_z_loss": means[_Z].mean(),
            "expert_load": relative.amax(1),
            "expert_load_max": relative.max(),
            "expert_load_min": relative.min(),
            "unused_experts": (load == 0).sum(),
        }

    def _average_over_ranks(self, sums: Tensor) -> Tensor:
        if self._world.size > 1:
            torch.distributed.all_reduce(sums)
        return sums / self._tokens


def _sum_scores(logits: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums over the tokens of each expert's probability, and of the z-loss."""
    scores = logits.float()
    z = scores.logsumexp(1, keepdim=True).square()
    return (scores.softmax(1) * attention_mask).sum(0), (z * attention_mask).sum()


def _compute_gradient(logits: Tensor, load: Tensor, weights: Tensor, balance_coef: float, z_coef: float) -> Tensor:
    """Return the logits' gradient under both losses, with a weight for each token."""
    scores = logits.float()
    probabilities = scores.softmax(1)
    balance = len(load) * (load - (probabilities * load).sum(1, keepdim=True))
    factor = balance_coef * balance + z_coef * 2 * scores.logsumexp(1, keepdim=True)
    return (probabilities * factor * weights).to(logits.dtype)


class _WithGradient(torch.autograd.Function):
    """Attaches a gradient to a layer's output. A loss that left by another way would get past FSDP's hooks."""

    @staticmethod
    def forward(ctx: Any, passed_on: Tensor, logits: Tensor, gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.gradient = gradient
        return passed_on

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.gradient(*ctx.saved_tensors), None
