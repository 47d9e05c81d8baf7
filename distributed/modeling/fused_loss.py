"""The output layer and its cross-entropy as one operation, which holds a bounded number of logits.

Logits of (tokens, vocabulary) and their gradients are a small model's largest tensors by far. Here one
chunk of tokens at a time is projected, turned into its gradient in place, and multiplied back at once.
Nothing is computed twice: the backward pass only scales what the forward pass left. Frozen rows get no gradient.
If one chunk holds all tokens, the weight's product waits for the backward pass, and needs no sum or scaling after it.

The step from logits to gradient is written twice: as a formula for a compiler to fuse, and in place for eager PyTorch.

Liger's fused cross-entropy is not used, because it waits for the GPU.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llm_foundry.shared.tokens.dataset import IGNORE_INDEX
from llm_foundry.shared.training.compiled import Backend, mark_rows_dynamic, maybe_compile

# Logits in one eager chunk. Each chunk also passes over the weight's gradient, so smaller ones are slower.
CHUNK_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}
# The vocabulary is padded to a multiple of this, since cuBLAS's fast kernels need aligned rows.
VOCABULARY_MULTIPLE = {"cpu": 1, "cuda": 64}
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
    compile_backend: Backend | None = None,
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
            compile_backend,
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
        backend: Backend | None,
    ) -> Tensor:
        tokens, vocabulary, device = len(hidden), len(weight), hidden.device.type
        padded = vocabulary + -vocabulary % VOCABULARY_MULTIPLE[device]
        trains_weight = training and weight.requires_grad
        size = _choose_chunk_size(hidden, padded, backend is not None, trains_weight)
        deferred = trains_weight and size == tokens
        matrix = _pad_rows(weight, padded, hidden.dtype)
        offsets = None if bias is None else _pad_rows(bias, padded, torch.float32)
        trained = (targets != IGNORE_INDEX).unsqueeze(1)
        columns = targets.clamp(min=0).unsqueeze(1)
        losses = hidden.new_empty((tokens, 1), dtype=torch.float32)
        buffer = hidden.new_empty((size, padded))
        # Made once: a CPU takes ten times as long to fill new memory as to copy.
        widened = buffer if backend else buffer.float()

        def allocate_gradient(source: Tensor | None, like: Any) -> Tensor | None:
            if not (training and source is not None and source.requires_grad):
                return None
            return (torch.empty_like if tokens else torch.zeros_like)(like, dtype=torch.float32)

        sources, shapes = (weight, bias, weight_rows, bias_rows), (matrix, offsets, weight_rows, bias_rows)
        weight_grad, bias_grad, weight_rows_grad, bias_rows_grad = totals = list(
            map(allocate_gradient, (None if deferred else weight, *sources[1:]), shapes)
        )
        hidden_grad = torch.empty_like(hidden) if training and hidden.requires_grad else None

        for start in range(0, tokens, size):
            chunk, first = slice(start, start + size), start == 0
            inputs = hidden[chunk]
            logits = torch.mm(inputs, matrix.T, out=buffer[: len(inputs)])  # (chunk, padded)
            arguments = (logits, columns[chunk], offsets, vocabulary, transform, training)
            if backend:
                mark_rows_dynamic(*arguments[:2])  # the last chunk is shorter, and a masked model's targets vary
                losses[chunk] = maybe_compile(_score, backend)(*arguments)
            else:
                losses[chunk] = _score_in_place(logits if widened is buffer else widened[: len(inputs)], *arguments)

            # Ignored tokens and the scale are left to the (chunk, width) side, which is smaller than the logits.
            grad, counted = logits, trained[chunk].to(logits.dtype)
            if hidden_grad is not None:
                torch.mm(grad, matrix, out=hidden_grad[chunk])
            if weight_grad is not None:
                _add_product(weight_grad, grad.T, inputs * counted, first)
            if bias_grad is not None:
                _add_product(bias_grad[None], counted.T, grad, first)
            if weight_rows_grad is not None:
                _add_product(weight_rows_grad, grad.index_select(1, ids).T, inputs * counted, first)
            if bias_rows_grad is not None:
                _add_product(bias_rows_grad[None], counted.T, grad.index_select(1, ids), first)

        ctx.hidden_grad, ctx.trained, ctx.scale = hidden_grad, trained, transform.scale
        ctx.vocabulary, ctx.weight_dtype = vocabulary, weight.dtype
        ctx.save_for_backward(*((buffer, hidden) if deferred else ()))
        ctx.totals = [
            None if total is None or source is None else (total[: len(source)], source.dtype)
            for total, source in zip(totals, sources, strict=True)
        ]
        return torch.where(trained, losses, 0).sum()

    @staticmethod
    def backward(ctx: Any, loss_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, totals, factor = ctx.hidden_grad, ctx.totals, loss_grad * ctx.scale
        ctx.hidden_grad = ctx.totals = None  # with no other owner, autograd need not copy them

        def finish(total: Tensor, dtype: torch.dtype) -> Tensor:
            """Scale a sum and give it its weight's type, in one pass."""
            return torch.mul(total, factor, out=total if total.dtype == dtype else torch.empty_like(total, dtype=dtype))

        grads, token_factors = [each and finish(*each) for each in totals], ctx.trained * factor
        if hidden_grad is not None:
            hidden_grad.mul_(token_factors)
        if saved := ctx.saved_tensors:
            logits_grad, hidden = saved
            weight_grad = hidden.new_empty((logits_grad.shape[1], hidden.shape[1]), dtype=ctx.weight_dtype)
            _add_product(
                weight_grad, logits_grad.T, torch.mul(hidden, token_factors, out=torch.empty_like(hidden)), True
            )
            grads[0] = weight_grad[: ctx.vocabulary]
        return hidden_grad, *grads, None, None, None, None, None


def _choose_chunk_size(hidden: Tensor, vocabulary: int, compiled: bool, trains_weight: bool) -> int:
    """Return the tokens in a chunk. Compiled chunks are larger, within the memory that the eager loss takes."""
    (tokens, width), size = hidden.shape, CHUNK_LOGITS[hidden.device.type] // vocabulary
    if compiled and hidden.itemsize == 2:
        size *= 3  # a logit takes 2 bytes, without the 4 of its float32 copy
        if trains_weight and tokens <= size + width:  # a single chunk never holds the cast weight beside its gradient
            return max(1, tokens)
    return max(1, min(tokens, size))


def _score(
    logits: Tensor, targets: Tensor, bias: Tensor | None, vocabulary: int, transform: LogitTransform, training: bool
) -> Tensor:
    """Return each token's loss. If `training`, overwrite the logits with their gradient, less the scale's factor.

    It reads the logits three times. A value that two of these passes shared would be stored, in float32.
    """
    ids = torch.arange(logits.shape[1], device=logits.device)
    scaled = (logits.float() if bias is None else logits.float() + bias) * transform.scale
    chosen = (logits.gather(1, targets).float() + (0 if bias is None else bias[targets])) * transform.scale

    def cap(scores: Tensor) -> Tensor:
        return transform.cap * torch.tanh(scores / transform.cap) if transform.cap else scores

    def without_padding(scores: Tensor) -> Tensor:
        return scores.masked_fill(ids >= vocabulary, -torch.inf) if vocabulary < len(ids) else scores

    largest = cap(without_padding(scaled).amax(1, keepdim=True))
    log_sum = largest + (without_padding(cap(scaled)) - largest).exp().sum(1, keepdim=True).log()
    if training:
        scores = cap(scaled)
        grad = (without_padding(scores) - log_sum).exp() - (ids == targets).float()  # softmax - one-hot
        logits.copy_(grad * (1 - (scores / transform.cap).square()) if transform.cap else grad)
    return log_sum - cap(chosen)


def _score_in_place(
    scores: Tensor,
    logits: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    vocabulary: int,
    transform: LogitTransform,
    training: bool,
) -> Tensor:
    """Do what `_score` does, in the float32 memory of `scores`. That is `logits` itself if they are float32."""
    scores.copy_(logits)
    if bias is not None:
        scores += bias
    if transform.scale != 1:
        scores *= transform.scale
    if transform.cap:
        squashed = torch.tanh(scores.div_(transform.cap))
        torch.mul(squashed, transform.cap, out=scores)
    scores[:, vocabulary:] = -torch.inf
    losses = -torch.log_softmax(scores, dim=1, out=scores).gather(1, targets)
    if training:
        scores.exp_().scatter_(1, targets, -1.0, reduce="add")
        if transform.cap:
            scores *= squashed.square_().neg_().add_(1)
        logits.copy_(scores)
    return losses


def _pad_rows(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Cast a tensor and append rows of zeros, in one pass."""
    if rows == len(tensor):
        return tensor.to(dtype)
    padded = tensor.new_empty((rows, *tensor.shape[1:]), dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded


def has_float32_output(tensor: Tensor) -> bool:
    """Tell whether the device can add a product of bfloat16 matrices straight to a float32 one."""
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Add a product to a float32 sum, or begin a sum with it. In bfloat16, small chunks would be lost."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(not first))
    elif has_float32_output(total):
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not first), out=total)
    else:  # a CPU is twice as fast on rows that fit its cache
        rows = CACHED_ROWS if total.is_cpu else len(total)
        for part, own in zip(total.split(rows), left.split(rows), strict=True):
            (part.copy_ if first else part.add_)(own @ right)
