"""The output layer and its cross-entropy as one operation, which never holds all logits.

Logits of (tokens, vocabulary) and their gradients are a small model's largest tensors by far. Here one
chunk of tokens at a time is projected, turned into its gradient in place, and multiplied back at once.
Nothing is computed twice: the backward pass only scales what the forward pass left. Frozen rows get no gradient.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm_foundry.shared.tokens.dataset import IGNORE_INDEX

# Logits in one chunk. Each chunk also passes over the weight's gradient, so smaller ones are slower.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}
CACHED_ROWS = 2048


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits: `cap * tanh(scale * logits / cap)`, or without a cap only the scale."""

    scale: float = 1.0
    cap: float | None = None


@dataclass(frozen=True)
class TrainedRows:
    """Rows of the output layer that take the gradient in place of its frozen weight or bias, and have their values."""

    ids: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def fused_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    rows: TrainedRows | None = None,
) -> Tensor:
    """Return the summed loss of hidden (tokens, width) against targets (tokens), in float32."""
    device, rows = hidden.device.type, rows or TrainedRows()
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    with torch.autocast(device, enabled=False):
        loss: Tensor = _FusedCrossEntropy.apply(  # type: ignore[no-untyped-call]
            hidden.to(dtype),
            weight,
            bias,
            rows.weight,
            rows.bias,
            rows.ids,
            targets,
            transform,
            torch.is_grad_enabled(),
        )
    return loss


class _FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weight_rows: Tensor | None,
        bias_rows: Tensor | None,
        ids: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        training: bool,
    ) -> Tensor:
        tokens, vocabulary = len(hidden), len(weight)
        size = max(1, min(tokens, CHUNK_LOGITS[hidden.device.type] // vocabulary))
        matrix = weight.to(hidden.dtype)
        trained = (targets != IGNORE_INDEX).unsqueeze(1)
        columns = targets.clamp(min=0).unsqueeze(1)
        losses = hidden.new_empty((tokens, 1), dtype=torch.float32)
        buffer = hidden.new_empty((size, vocabulary))
        widened = buffer.float()  # made once: a CPU takes ten times as long to fill new memory as to copy
        hidden_grad = torch.empty_like(hidden) if training and hidden.requires_grad else None
        weight_grad, bias_grad, weight_rows_grad, bias_rows_grad = (
            torch.zeros_like(each, dtype=torch.float32)
            if training and each is not None and each.requires_grad
            else None
            for each in (weight, bias, weight_rows, bias_rows)
        )

        for start in range(0, tokens, size):
            chunk = slice(start, start + size)
            inputs = hidden[chunk]
            product = torch.mm(inputs, matrix.T, out=buffer[: len(inputs)])  # (chunk, vocabulary)
            logits = product if widened is buffer else widened[: len(inputs)].copy_(product)
            if bias is not None:
                logits += bias
            if transform.scale != 1:
                logits *= transform.scale
            if transform.cap:
                squashed = torch.tanh(logits.div_(transform.cap))
                torch.mul(squashed, transform.cap, out=logits)
            log_probs = torch.log_softmax(logits, dim=1, out=logits)
            torch.gather(log_probs, 1, columns[chunk], out=losses[chunk])
            if not training:
                continue

            grad = log_probs.exp_().scatter_(1, columns[chunk], -1.0, reduce="add")  # softmax - one-hot
            if transform.cap:
                grad *= squashed.square_().neg_().add_(1)
            # The rest of the chain rule is a factor per token: cheaper on (chunk, width) than on the logits.
            factor = trained[chunk] * transform.scale
            if bias_grad is not None:
                bias_grad.addmv_(grad.T, factor.squeeze(1))
            if bias_rows_grad is not None:
                bias_rows_grad.addmv_(grad.index_select(1, ids).T, factor.squeeze(1))
            grad = grad if widened is buffer else product.copy_(grad)
            if hidden_grad is not None:
                torch.mm(grad, matrix, out=hidden_grad[chunk]).mul_(factor)
            if weight_grad is not None:
                _add_product(weight_grad, grad.T, inputs * factor)
            if weight_rows_grad is not None:
                _add_product(weight_rows_grad, grad.index_select(1, ids).T, inputs * factor)

        ctx.gradients = (hidden_grad, weight_grad, bias_grad, weight_rows_grad, bias_rows_grad)
        return -torch.where(trained, losses, 0).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # with no other owner, autograd need not copy them
        return *(grad if grad is None else grad.mul_(loss_grad) for grad in gradients), None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    # Summing many chunks in bfloat16 would lose the small ones. A CPU is twice as fast on rows that fit its cache.
    rows, right = CACHED_ROWS if total.is_cpu else len(total), right.to(left.dtype)
    for part, own in zip(total.split(rows), left.split(rows), strict=True):
        part += own @ right
